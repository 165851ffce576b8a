"""Downloads and converts in a child process.

The server then never holds the libraries and buffers that this takes, and can abandon even a stalled
download at once. The child reports in lines of JSON and stops when its input closes, so it cannot
outlive the server.
"""

import json
import logging
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hearthd.errors import HearthError
from hearthd.models.files import ProgressCallback
from hearthd.models.source import Local, Remote

log = logging.getLogger("hearthd.models")

VERSION = 1  # Raise this when the importer's output changes: converted files are then made again.


@dataclass(frozen=True)
class PrepareTask:
    source: Local | Remote
    store: Path
    embedding: bool = False
    inputs: str = ""  # The stamp of a local folder's files.
    room: int | None = None  # Download no GGUF that is larger.

    @property
    def name(self) -> str:
        return self.source.repo.split("/")[1] if isinstance(self.source, Remote) else self.source.path.name


def run(task: PrepareTask, progress: ProgressCallback) -> Path:
    """Returns the GGUF's path. Calls `progress` five times a second or more, so that it can raise."""
    stage, fraction = f"Looking for {task.name}", None
    progress(stage, fraction)
    command = [sys.executable, "-P", "-c", f"from {__name__} import main; main()"]
    # The same import path finds hearthd in a checkout, an installation or a single file.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
    assert child.stdin and child.stdout
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    reader = threading.Thread(target=_forward, args=(child.stdout, lines), daemon=True)
    reader.start()
    try:
        os.write(child.stdin.fileno(), pickle.dumps(task))
        while True:
            try:
                line = lines.get(timeout=0.2)
            except queue.Empty:
                progress(stage, fraction)
                continue
            match json.loads(line):
                case ["progress", stage, fraction]:
                    progress(stage, fraction)
                case ["warning", message]:
                    log.warning("%s", message)
                case ["done", path]:
                    return Path(path)
                case ["error", message, code]:
                    raise HearthError(message, code=code)
                case _:
                    progress(stage, fraction)
                    raise HearthError(
                        f"Preparing {task.name} ended early with status {child.wait()}. If the log shows no "
                        "cause above, memory probably ran out. Start again, or use a GGUF file."
                    )
    finally:
        child.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            child.wait(3)
        child.kill()
        child.wait()
        reader.join()
        child.stdout.close()


def _forward(output: Iterable[bytes], lines: queue.SimpleQueue[bytes]) -> None:
    for line in output:
        if line.endswith(b"\n"):
            lines.put(line)
    lines.put(b'["ended"]')


def main() -> None:
    """The child's side."""
    # A terminal and systemd signal every process of the server. The server decides what that means.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGUSR1, signal.default_int_handler)
    channel = os.dup(1)
    os.dup2(2, 1)  # Whatever a library prints must not pass for a report.

    def send(*message: object) -> None:
        with suppress(BrokenPipeError):
            os.write(channel, json.dumps(message).encode() + b"\n")

    class Relay(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            send("warning", record.getMessage())

    logging.basicConfig(handlers=[Relay(logging.WARNING)])
    with suppress(KeyboardInterrupt):
        task = pickle.load(sys.stdin.buffer)
        threading.Thread(target=_stop_with_parent, args=(threading.get_ident(),), daemon=True).start()
        try:
            send("done", str(_prepare(task, lambda stage, fraction: send("progress", stage, fraction))))
        except HearthError as error:
            send("error", error.message, error.code)
        except OSError as error:
            fix = f"Check the free space and permissions of {task.store} and of the Hugging Face cache."
            send("error", f"Cannot prepare {task.name}: {error}. {fix}", "disk_error")
        os._exit(0)
    os._exit(1)  # Without waiting for a download's threads.


def _stop_with_parent(main_thread: int) -> None:
    os.read(0, 1)
    signal.pthread_kill(main_thread, signal.SIGUSR1)  # An exception, so that partial files are removed.


def _prepare(task: PrepareTask, progress: ProgressCallback) -> Path:
    from hearthd.models.convert import importer

    if isinstance(task.source, Local):
        path, origin = task.source.path, str(task.source.path)
    else:
        from hearthd.models.fetch import hub

        path = hub.fetch(task.source, progress, embedding=task.embedding, room=task.room)
        origin = f"{task.source.repo}@{task.source.revision}"
        if not path.is_dir():
            return path
    edition = (VERSION, task.inputs, path.name)  # A snapshot's folder is named after its commit.
    return importer.convert(path, task.store, task.name, task.source.tag, origin, edition, progress)
