"""A stand-in for SearXNG. `reply` is its status, its body and the pause before each byte."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

TIDES = {"title": "Tides", "url": "https://example.org/tides", "content": "High tide is at noon."}


class Engine(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append((parse_qs(urlsplit(self.path).query), dict(self.headers)))
        status, body, pause = self.server.reply
        self.send_response(status)
        self.send_header("location", "/elsewhere")
        self.end_headers()
        for byte in body if pause else ():
            time.sleep(pause)
            self.wfile.write(bytes([byte]))
        self.wfile.write(b"" if pause else body)

    def log_message(self, *_):
        pass


@contextmanager
def search_engine():
    with ThreadingHTTPServer(("127.0.0.1", 0), Engine) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        server.reply, server.handle_error = (
            (200, json.dumps({"results": [TIDES]}).encode(), 0),
            lambda *_: None,
        )
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server
        server.shutdown()
