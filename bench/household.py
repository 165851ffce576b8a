"""A server with no flags, and one person's device, for the benchmarks that use the page's routes."""

import json
import os
import re
import secrets
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import httpx
import psutil

from bench.servers import Hearthd, peak_resident
from scripts import native


class Household:
    def __init__(self, parent: Path, model: Path, *flags: object) -> None:
        self.folder = parent / "server"
        self.folder.mkdir()
        self._server = Hearthd(sys.executable, model, len(os.sched_getaffinity(0)), self.folder, flags=flags)
        self._server.start()
        self.key, self.url = self._server.key, self._server.url
        headers = {"authorization": f"Bearer {self.key}"}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=600, trust_env=False)

    def close(self) -> None:
        self._server.stop()

    def processes(self) -> list[psutil.Process]:
        return self._server.tree()

    def peak_megabytes(self) -> list[int]:
        """Of each of its processes."""
        return [peak_resident(each) // 10**6 for each in self._server.tree()]

    def command(self, *words: str, check: bool = True) -> str:
        command = [
            sys.executable,
            str(native.ROOT / "app.py"),
            *words,
            "--state-dir",
            str(self.folder / "state"),
        ]
        return subprocess.run(command, capture_output=True, text=True, check=check).stdout

    def sign_in_as(self, person: str, *flags: str) -> None:
        printed = self.command("key", "add", person, *flags)
        self.key = re.findall(r"hd-\w+", printed)[0]
        self.http.headers["authorization"] = f"Bearer {self.key}"

    def get(self, path: str) -> Any:
        return self.http.get(path).raise_for_status().json()

    def post(self, path: str, body: dict[str, Any]) -> Any:
        return self.http.post(path, json=body).raise_for_status().json()

    def ask(self, chat: str, text: str, **fields: Any) -> tuple[dict[str, Any], float]:
        """The finished answer, and the seconds to its first token."""
        body = {"id": secrets.token_hex(8), "question": secrets.token_hex(8), "content": text, **fields}
        began, first = time.perf_counter(), 0.0
        self.post(f"/chats/{chat}/answers", body)
        with self.http.stream("GET", f"/chats/{chat}/events") as response:
            for news in (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: ")):
                if not first and (news.get("content") or ("chat" in news and not news["chat"]["writing"])):
                    first = time.perf_counter() - began
                if "chat" in news and not news["chat"]["writing"]:
                    return news["chat"]["messages"][-1], first
        raise ConnectionError("the answer did not end")

    def cached_tokens(self) -> float:
        lines = self.http.get("/metrics").text.splitlines()
        return sum(
            float(line.split()[-1]) for line in lines if line.startswith("hearthd_reused_tokens_total")
        )

    def prompt_rate(self, text: str) -> float:
        reply = self._generate(f"{secrets.token_hex(4)} {text}", 1)
        return float(1e9 * reply["prompt_eval_count"] / reply["prompt_eval_duration"])

    def answer_rate(self, text: str) -> float:
        reply = self._generate(text, 128)
        return float(1e9 * reply["eval_count"] / reply["eval_duration"])

    def _generate(self, prompt: str, tokens: int) -> Any:
        options = {"num_predict": tokens, "temperature": 0}
        return self.post("/api/generate", {"prompt": prompt, "stream": False, "options": options})
