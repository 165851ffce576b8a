"""Runs `python app.py` on loopback, as a user would."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from hearthd.cli import rule_flags
from hearthd.cli.main import build_parser
from hearthd.store.database import Database
from hearthd.store.keys import KeyStore
from hearthd.store.rules import KeyRules

ROOT = Path(__file__).resolve().parent.parent
KEY = "test-key"
APP = (sys.executable, str(ROOT / "app.py"))
SCRIPTED_APP = (sys.executable, "-m", "tests.scripted")


def clean_environment(**extra):
    """The developer's own hearthd settings stay out. None removes a variable."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("HEARTHD_")} | extra
    return {name: str(value) for name, value in env.items() if value is not None}


def run_cli(*args, env=None):
    environment = clean_environment(**(env or {}))
    return subprocess.run(
        [*APP, *map(str, args)], env=environment, capture_output=True, text=True, timeout=60
    )


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result


def user(text):
    return [{"role": "user", "content": text}]


def sse_data(response):
    """The JSON of each data line of a streamed httpx response."""
    for line in response.iter_lines():
        if line.startswith("data: ") and line != "data: [DONE]":
            yield json.loads(line[6:])


class Server:
    """One thread by default: two would spin against each other on a busy machine."""

    def __init__(self, folder, model, *flags, env=None, command=APP, cwd=ROOT, wait=True):
        folder.mkdir(parents=True, exist_ok=True)
        self.state_dir = folder / "state"
        self._scripted = command == SCRIPTED_APP
        self.script = folder / "script.json"
        self._log = folder / "server.log"
        defaults = ["--host", "127.0.0.1", "--port", 0, "--threads", 1, "--state-dir", self.state_dir]
        arguments = [*command, *map(str, [*defaults, *(["--model", model] if model else []), *flags])]
        # A title's tokens would come, at a time of their own, into what most tests count.
        variables = {"HEARTHD_API_KEY": KEY, "HEARTHD_TITLES": "off", "SCRIPT_FILE": self.script}
        environment = clean_environment(**variables | (env or {}))
        with self._log.open("w") as log:
            self.process = subprocess.Popen(arguments, env=environment, cwd=cwd, stdout=log, stderr=log)
        try:
            self.url = wait_until(lambda: self._alive() and re.search(r"listening on (\S+)", self.log))[1]
            headers = {"authorization": f"Bearer {KEY}"}
            self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)
            self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0, timeout=120)
            if wait:
                wait_until(lambda: self._alive() and self._healthy(), 120)
        except BaseException:
            self.process.kill()
            self.process.wait()
            raise

    @property
    def log(self):
        return self._log.read_text()

    @property
    def last_prompt(self):
        """For a scripted server: what the model was given for its latest answer."""
        return self.script.with_name("prompt.txt").read_text()

    def cli(self, *args):
        return run_cli(*args, "--state-dir", self.state_dir)

    def add_key(self, name, *flags):
        """Returns headers that carry the key."""
        args = build_parser().parse_args(["key", "add", name, *map(str, flags)])
        key = KeyStore(Database(self.state_dir)).add(name, args.person, **rule_flags.given(args, KeyRules))
        return {"authorization": f"Bearer {key.secret}"}

    def children(self, module):
        found = []
        for child in psutil.Process(self.process.pid).children():
            with contextlib.suppress(psutil.Error):
                found += [child] if module in child.cmdline() else []
        return found

    def model_processes(self):
        """The oldest first."""
        found = self.children("tests.scripted" if self._scripted else "hearthd.runtime.main")
        return sorted(found, key=lambda child: (child.create_time(), child.pid))

    def health(self):
        return self.http.get("/health").json()

    def chat(self, messages, headers=None, **fields):
        body = {
            "messages": user(messages) if isinstance(messages, str) else messages,
            "max_tokens": 4,
            **fields,
        }
        return self.http.post("/v1/chat/completions", json=body, headers=headers)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return sum(
            sample.value
            for sample in samples
            if sample.name == f"hearthd_{name}" and labels.items() <= sample.labels.items()
        )

    def wait_idle(self):
        wait_until(lambda: self.metric("running") + self.metric("waiting") == 0)

    def say(self, text, delay=0.0):
        """For a scripted server: what each answer will be from now on, and the seconds before each token."""
        (new := self.script.with_suffix(".new")).write_text(json.dumps({"text": text, "delay": delay}))
        new.replace(self.script)  # An earlier test's answer may be reading it.

    def stop(self):
        """SIGTERM. Returns the exit status."""
        self.process.terminate()
        try:
            return self.process.wait(30)
        finally:
            self.process.kill()
            self.http.close()
            self.openai.close()

    def _alive(self):
        assert self.process.poll() is None, self.log
        return True

    def _healthy(self):
        try:
            return self.http.get("/health").status_code == 200
        except httpx.TransportError:
            return False
