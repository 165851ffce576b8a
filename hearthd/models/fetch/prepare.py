"""Downloads and converts in a child process.

The server then never holds the libraries and buffers that this takes, and can abandon even a stalled
download at once.
"""

import logging
import signal
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hearthd.child import Channel, Child, describe_exit, die_with_parent, relay_log
from hearthd.errors import HearthError
from hearthd.models.files import ProgressCallback
from hearthd.models.source import Local, Remote
from hearthd.protocol.messages import Loading

VERSION = 1  # Raise this when the importer's output changes: converted files are then made again.


@dataclass(frozen=True)
class PrepareTask:
    source: Local | Remote
    store: Path
    embedding: bool = False
    inputs: str = ""  # The stamp of a local folder's files.
    most_bytes: int | None = None  # Download no GGUF that is larger, with its projector.
    beside: str = ""  # Fetch only the side files of this file of the repository.

    @property
    def name(self) -> str:
        return self.source.repo.split("/")[1] if isinstance(self.source, Remote) else self.source.path.name


def run(task: PrepareTask, progress: ProgressCallback) -> Path:
    """Returns the GGUF's path. Calls `progress` at least five times a second, so that it can cancel."""
    latest = Loading(f"Looking for {task.name}")
    progress(latest)

    def on_other(message: object) -> None:
        nonlocal latest
        if isinstance(message, Loading):
            latest = message
        progress(latest)

    child = Child(__name__)
    try:
        child.channel.send(task)
        return child.result(Path, on_other)
    except EOFError:
        progress(latest)
        raise HearthError(
            f"Preparing {task.name} ended early: its process {describe_exit(child.process.wait())}. If the "
            "log shows no cause above, memory probably ran out. Start again, or use a GGUF file."
        ) from None
    finally:
        child.close(patience=3)


def serve(channel: Channel) -> None:
    """The child's side."""
    relay_log(channel, logging.WARNING)
    task = channel.receive()

    def stop_when_abandoned(main_thread: int) -> None:
        with suppress(EOFError):
            channel.receive()
        signal.pthread_kill(main_thread, signal.SIGUSR1)  # An exception, so that a conversion cleans up.

    signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        threading.Thread(target=stop_when_abandoned, args=(threading.get_ident(),), daemon=True).start()
        die_with_parent(False)  # That thread ends this process instead.
        try:
            channel.send(_prepare(task, channel.send))
        except HearthError as error:
            channel.send(error)
        except OSError as error:
            fix = f"Check the free space and permissions of {task.store} and of the Hugging Face cache."
            channel.send(HearthError(f"Cannot prepare {task.name}: {error}. {fix}", code="disk_error"))
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)


def _prepare(task: PrepareTask, progress: ProgressCallback) -> Path:
    from hearthd.models.convert import importer, speech

    if isinstance(task.source, Local):
        path = task.source.path
        origin = str(path)
    else:
        from hearthd.models.fetch import hub

        if task.beside:
            return hub.fetch_side_files(task.source, task.beside, task.store, progress)
        path = hub.fetch(
            task.source, task.store, progress, embedding=task.embedding, most_bytes=task.most_bytes
        )
        origin = f"{task.source.repo}@{task.source.revision}"
        if not (path.is_dir() or speech.kind_at(path)):
            return path
    if speech.kind_at(path):
        return speech.convert(
            path, task.store, task.name, origin, (VERSION, task.inputs, str(path)), progress
        )
    inputs_version = (VERSION, task.inputs, path.name)  # A snapshot's folder is named after its commit.
    return importer.convert(path, task.store, task.name, task.source.tag, origin, inputs_version, progress)
