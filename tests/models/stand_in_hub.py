"""The three routes of the Hugging Face hub that downloads use, on loopback."""

import hashlib
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

COMMIT = "c0ffee" + "0" * 34


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # name: {file: bytes}
        self.claimed_size = None  # Listed in place of every file's true size.
        self.claimed_sizes = {}  # The same, by file.
        self.failure = None  # (status, X-Error-Code) for every request.
        self.silent = None  # A request whose path holds this is never answered.
        self.requests = []
        self.downloads = []
        self.bytes_sent = 0
        self.stalling = threading.Event()  # While set, a download stops half way.
        self.stalled = threading.Event()
        self.closing = threading.Event()

    def add_folder(self, repo, folder):
        self.repos[repo] = {file.name: file.read_bytes() for file in folder.iterdir()}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, path = self.server, unquote(self.path.partition("?")[0])
        hub.requests.append(path)
        listing = re.fullmatch(r"/api/models/([^/]+/[^/]+)/(revision|tree)/.+", path)
        file = re.fullmatch(rf"/([^/]+/[^/]+)/resolve/{COMMIT}/(.+)", path)
        if hub.silent and hub.silent in path:
            hub.closing.wait(60)
        elif hub.failure:
            self.reply(hub.failure[0], b"{}", {"X-Error-Code": hub.failure[1]})
        elif listing and listing[1] in hub.repos:
            files = [
                {
                    "type": "file",
                    "oid": COMMIT,
                    "path": name,
                    "size": hub.claimed_size or hub.claimed_sizes.get(name, len(data)),
                }
                for name, data in hub.repos[listing[1]].items()
            ]
            files.append({"type": "directory", "oid": COMMIT, "path": "Q8_0"})
            answer = files if listing[2] == "tree" else {"id": listing[1], "sha": COMMIT}
            self.reply(200, json.dumps(answer).encode(), {})
        elif file and (part := re.fullmatch(r"bytes=0-(\d+)", self.headers.get("Range", ""))):
            self.reply(206, hub.repos[file[1]][file[2]][: int(part[1]) + 1], {})
        elif file:
            data = hub.repos[file[1]][file[2]]
            hub.downloads += [file[2]] if self.command == "GET" else []
            headers = {"ETag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Repo-Commit": COMMIT}
            start = int(self.headers.get("Range", "bytes=0-")[6:].partition("-")[0])
            hub.bytes_sent += len(data) - start if self.command == "GET" else 0
            self.reply(206 if start else 200, data[start:], headers, stall=hub.stalling.is_set())
        else:
            self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def reply(self, status, body, headers, stall=False):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "HEAD":
            return
        with suppress(ConnectionError):
            self.wfile.write(body[: len(body) // 2] if stall else body)
        if stall:
            self.server.stalled.set()
            self.server.closing.wait(60)
