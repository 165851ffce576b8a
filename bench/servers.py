"""Start, restart and stop each server: on loopback, with one model file, thread count and context length.

Everything else is left at the server's own default, except where a comment gives the reason.
"""

import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx
import psutil

from bench import builds
from bench.client import Unmeasured
from bench.models import memory_for
from scripts import native
from settings import Settings

CONTEXT = 8192
TUNING = "-b 64 -ub 64 --spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 12"
MODEL_NAME = "bench"
SECOND_NAME = "second"
_QUIET_SECONDS = 0.4  # Longer than hearthd waits before it starts such work.


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@dataclass
class Server:
    """One server's process. `home` is its state, which a restart keeps."""

    program: str
    model: Path
    threads: int
    home: Path
    context: int = CONTEXT
    second: Path | None = None  # Another model, for the workloads that need two.
    projector: Path | None = None  # hearthd finds it beside the model.
    room_for: int = 2  # How many models may be loaded at once.
    flags: tuple[object, ...] = ()
    port: int = field(default_factory=free_port)
    key: str = field(default_factory=lambda: secrets.token_hex(16))
    process: subprocess.Popen[bytes] | None = None
    peak_bytes: int = 0
    build_variables: dict[str, str] = field(default_factory=dict)  # They choose another build of the kernels.

    ready_path = "/health"
    old_schema_format = False

    def command(self) -> list[object]:
        raise NotImplementedError

    def variables(self) -> dict[str, str]:
        return {}

    def request_options(self) -> dict[str, Any]:
        return {}

    @property
    def models(self) -> dict[str, Path]:
        return {MODEL_NAME: self.model} | ({SECOND_NAME: self.second} if self.second else {})

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def environment(self) -> dict[str, str]:
        """The user's own settings for these servers must not tune them."""
        settings = ("HEARTHD_", "LLAMA_ARG_", "LLAMA_API_KEY", "OLLAMA_", "CONFIG_FILE")
        kept = {name: value for name, value in os.environ.items() if not name.startswith(settings)}
        return kept | self.build_variables | self.variables()

    def start(self) -> None:
        with (self.home / "server.log").open("ab") as file:
            command = [str(part) for part in (*self.command(), *self.flags)]
            self.process = subprocess.Popen(
                command, env=self.environment(), stdin=subprocess.DEVNULL, stdout=file, stderr=file
            )
        deadline = time.monotonic() + 300
        with httpx.Client(base_url=self.url, trust_env=False) as http:
            while self.process.poll() is None and time.monotonic() < deadline:
                with contextlib.suppress(httpx.HTTPError):
                    if http.get(self.ready_path).status_code == 200:
                        return
                time.sleep(0.02)
        raise Unmeasured(f"it did not start: {self.log_tail(400)}")

    def log_tail(self, characters: int) -> str:
        return (self.home / "server.log").read_text(errors="replace")[-characters:].strip()

    def tree(self) -> list[psutil.Process]:
        if self.process is None or self.process.poll() is not None:
            return []
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def peak_megabytes(self) -> float:
        """The most that its processes have held, the mapped model included, across restarts."""
        self.peak_bytes = max(self.peak_bytes, sum(peak_resident(member) for member in self.tree()))
        return self.peak_bytes / 1e6

    def stop(self) -> None:
        self.peak_megabytes()
        if self.process and (members := self.tree()):
            self.process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(30)
            for member in members:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
            self.process.wait()

    def restart(self) -> None:
        self.stop()
        self.start()


def wait_until_quiet(servers: list[Server]) -> None:
    """A server may work on after an answer, as hearthd does to save its cache or to make its shortlist."""

    def cpu_seconds() -> float:
        seconds = 0.0
        for member in (member for server in servers for member in server.tree()):
            with contextlib.suppress(psutil.NoSuchProcess):
                times = member.cpu_times()
                seconds += times.user + times.system
        return seconds

    deadline = time.monotonic() + 60
    while servers and time.monotonic() < deadline:
        before = cpu_seconds()
        time.sleep(_QUIET_SECONDS)
        if cpu_seconds() - before < _QUIET_SECONDS / 10:
            return


def peak_resident(process: psutil.Process) -> int:
    """Linux keeps the exact peak, so nothing has to poll. Elsewhere this is the present size."""
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) * 1024
    with contextlib.suppress(psutil.NoSuchProcess):
        return int(process.memory_info().rss)
    return 0


class Hearthd(Server):
    def command(self) -> list[object]:
        return [
            *(self.program, native.ROOT / "app.py", "--model", self.model, "--host", "127.0.0.1"),
            *("--port", self.port, "--threads", self.threads, "--ctx", self.context),
            *("--state-dir", self.home / "state", *self._second_model_flags()),
        ]

    def _second_model_flags(self) -> list[object]:
        if not self.second:
            return []
        tables = (
            f"[models.{name}]\nsource = {json.dumps(str(path))}\n" for name, path in self.models.items()
        )
        (config := self.home / "hearthd.toml").write_text("".join(tables))
        smaller, larger = sorted(memory_for(path, self.context) for path in self.models.values())
        limit = ["--model-memory", f"{(larger + smaller // 2) >> 20}M"] if self.room_for == 1 else []
        return ["--config", config, *limit]

    def variables(self) -> dict[str, str]:
        return {"HEARTHD_API_KEY": self.key}


class LlamaServer(Server):
    def command(self) -> list[object]:
        return [
            *(self.program, *self._model_flags(), "--host", "127.0.0.1", "--port", self.port),
            *("--threads", self.threads, "--threads-batch", self.threads, "--ctx-size", self.context),
        ]

    def _model_flags(self) -> list[object]:
        """With two models it runs as a router."""
        if not self.second:
            sight = ["--mmproj", self.projector, "--image-max-tokens", Settings().picture_tokens]
            return ["--model", self.model, *(sight if self.projector else [])]
        sections = (f"[{name}]\nmodel = {path}\n" for name, path in self.models.items())
        (presets := self.home / "models.ini").write_text("".join(sections))
        return ["--models-preset", presets, "--models-max", self.room_for]


class TunedLlamaServer(LlamaServer):
    def command(self) -> list[object]:
        return [*super().command(), *TUNING.split()]


class LlamaServerWithoutFlashAttention(LlamaServer):
    """Its best setting deep in a chat on a CPU."""

    def command(self) -> list[object]:
        return [*super().command(), "-fa", "off"]


class LlamaServerWithoutRepacking(LlamaServer):
    """Its best setting for reading a prompt in some formats."""

    def command(self) -> list[object]:
        return [*super().command(), "--no-repack"]


class Ollama(Server):
    ready_path = "/api/version"

    def command(self) -> list[object]:
        return [self.program, "serve"]

    def variables(self) -> dict[str, str]:
        return {
            "HOME": str(self.home),
            "OLLAMA_MODELS": str(self.home / "models"),
            "OLLAMA_HOST": f"127.0.0.1:{self.port}",
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_MAX_LOADED_MODELS": str(self.room_for),
        }

    def start(self) -> None:
        if self.projector:
            raise Unmeasured("its picture budget cannot be set")
        super().start()
        for name, path in self.models.items():
            if not (recipe := self.home / f"{name}.Modelfile").exists():
                self._create(name, path, recipe)

    def _create(self, model_name: str, path: Path, recipe: Path) -> None:
        # Its default repeat penalty would make greedy answers differ from the other servers'.
        parameters = {"num_thread": self.threads, "num_ctx": self.context, "repeat_penalty": 1.0}
        lines = [f'FROM "{path}"', *(f"PARAMETER {name} {value}" for name, value in parameters.items())]
        recipe.write_text("\n".join(lines) + "\n")
        command = [self.program, "create", model_name, "--file", str(recipe)]
        result = subprocess.run(command, env=self.environment(), capture_output=True, text=True)
        if result.returncode:
            raise Unmeasured(f"it did not take the model: {result.stderr[-200:].strip()}")


class PythonServer(Server):
    ready_path = "/v1/models"
    old_schema_format = True

    def command(self) -> list[object]:
        if self.second or self.projector:
            raise Unmeasured("the benchmark gives it one text model")
        return [
            *(self.program, "-m", "llama_cpp.server", "--model", self.model, "--n_ctx", self.context),
            *("--n_threads", self.threads, "--n_threads_batch", self.threads),
            # By default a new request cuts the running answer short, which would leave nothing to time.
            *("--interrupt_requests", "false"),
        ]

    def variables(self) -> dict[str, str]:
        return {"HOST": "127.0.0.1", "PORT": str(self.port)}  # These outrank its flags.

    def request_options(self) -> dict[str, Any]:
        return {"repeat_penalty": 1.0}  # As for Ollama.


KINDS: dict[str, type[Server]] = {
    "hearthd": Hearthd,
    "llama-server": LlamaServer,
    "fa-off": LlamaServerWithoutFlashAttention,
    "no-repack": LlamaServerWithoutRepacking,
    "tuned": TunedLlamaServer,
    "ollama": Ollama,
    "python": PythonServer,
}


def find_program(name: str, given: str | None) -> str:
    """Raises SetupError, with the way to get it, when the server is absent."""
    if given and not shutil.which(given):
        raise native.SetupError(f"{given} is not a program.")
    if issubclass(KINDS[name], LlamaServer):
        return given or builds.llama_server()
    if name == "ollama":
        if program := given or shutil.which("ollama"):
            return program
        raise native.SetupError("it is not on PATH. Install it (conda-forge has it), or give --ollama PATH.")
    python = given or sys.executable
    probe = [python, "-c", "import llama_cpp.server.app, uvicorn"]
    if name == "python" and subprocess.run(probe, capture_output=True).returncode:
        raise native.SetupError("give --python PATH, an interpreter that has llama-cpp-python[server].")
    return python
