"""The web process's end of one model's process. It runs on the event loop."""

import asyncio
import contextlib
import itertools
import pickle
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from hearthd.child import HEADER, Child, LogLine, encode
from hearthd.errors import HearthError
from hearthd.models import inspection
from hearthd.protocol import messages
from hearthd.protocol.messages import (
    Call,
    Cancel,
    Embed,
    Forget,
    Loading,
    ModelInfo,
    Operation,
    Planned,
    Result,
)
from hearthd.protocol.updates import ChoiceUpdate, Finished, Usage

T = TypeVar("T")

_EXIT_SECONDS = 10.0


@dataclass
class _Pending:
    result: asyncio.Future[Any]
    sent_at: float
    runs_model: bool  # Such a call may queue for long, so it is overdue only if the model makes no progress.


@dataclass
class _Stream:
    receive: Callable[[ChoiceUpdate], None]
    unfinished: dict[int, Usage]  # By choice.
    started_at: float


class ModelClient:
    """Every call and every choice ends exactly once, whatever becomes of the process."""

    def __init__(self, load: messages.Load, on_loading: Callable[[Loading], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._load = load
        self._child = self._spawn()
        self._on_loading = on_loading
        self._ids = itertools.count()
        self._pending: dict[int, _Pending] = {}
        self._streams: dict[int, _Stream] = {}
        self._writer: asyncio.StreamWriter | None = None
        self._error: HearthError | None = None
        self.process = self._child.process
        self._stages: asyncio.Queue[Planned | ModelInfo | HearthError] = asyncio.Queue()
        self.abort_cause = ""
        self.finished_work = False  # Whether the model has run to a good end at least once.

    async def next_stage(self, expected: type[T]) -> T:
        """While it starts: its Planned, and then its ModelInfo. Raises the error that it sends instead."""
        stage = await self._stages.get()
        if isinstance(stage, HearthError):
            raise stage
        assert isinstance(stage, expected)
        return stage

    @property
    def busy(self) -> bool:
        return bool(self._pending or self._streams)

    def new_id(self) -> int:
        return next(self._ids)

    def call(self, operation: Operation[T], call_id: int | None = None) -> asyncio.Future[T]:
        call_id = self.new_id() if call_id is None else call_id
        result: asyncio.Future[T] = self._loop.create_future()
        if self._error:
            result.set_exception(self._error.copy())
        else:
            self.send(Call(call_id, operation))
            self._pending[call_id] = _Pending(
                result, self._loop.time(), isinstance(operation, Embed | Forget)
            )
            result.add_done_callback(lambda _: self.send(Cancel(call_id)) if result.cancelled() else None)
        return result

    def start(self, start: messages.Start, choices: int, receive: Callable[[ChoiceUpdate], None]) -> None:
        """Run a prepared request. `receive` gets updates even after a cancel, so that usage is recorded."""
        unfinished = {index: Usage() for index in range(choices)}
        self._streams[start.call] = _Stream(receive, unfinished, self._loop.time())
        self.send(start)
        if self._error:
            self._loop.call_soon(self.fail_all, self._error)

    def send(self, message: object) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(encode(message))

    def waiting_since(self, progress_at: float) -> float | None:
        """The moment from which a hang is timed. None while nothing is outstanding."""
        queued = [stream.started_at for stream in self._streams.values()]
        queued += [pending.sent_at for pending in self._pending.values() if pending.runs_model]
        direct = [pending.sent_at for pending in self._pending.values() if not pending.runs_model]
        return min([*direct, *(max(since, progress_at) for since in queued)], default=None)

    def fail_all(self, error: HearthError) -> None:
        """End all that is outstanding, and all that comes later."""
        self._error = self._error or error
        for call_id in list(self._pending):
            self._resolve(Result(call_id, self._error.copy()))
        for call_id, stream in list(self._streams.items()):
            for index, usage in list(stream.unfinished.items()):
                finished = Finished("error", usage, self._error.copy())
                self._update(ChoiceUpdate(call_id, index, finished, [], usage))

    async def run(self) -> None:
        """Exchange messages until the process hangs up."""
        reader, self._writer = await asyncio.open_unix_connection(sock=self._child.channel.socket)
        self.send(self._load)
        try:
            with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
                while True:
                    (size,) = HEADER.unpack(await reader.readexactly(HEADER.size))
                    self._receive(pickle.loads(await reader.readexactly(size)))
        finally:
            self._writer.transport.abort()

    async def close(self) -> int | None:
        """Kill the process if need be. Returns its status, or None if it is stuck in the kernel."""
        self.process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(self.process.wait, _EXIT_SECONDS)
        return self.process.returncode

    def _spawn(self) -> Child:
        return Child(inspection.RUNTIME, descriptors=(self._load.stats_descriptor, self._load.cpu_descriptor))

    def _receive(self, message: object) -> None:
        match message:
            case list():
                for update in message:
                    self._update(update)
            case Result():
                self._resolve(message)
            case LogLine():
                message.write()
            case Loading():
                self._on_loading(message)
            case Planned() | ModelInfo() | HearthError():
                self._stages.put_nowait(message)
            case messages.Aborting():
                self.abort_cause = message.cause

    def _resolve(self, result: Result) -> None:
        pending = self._pending.pop(result.call, None)
        if pending and not pending.result.done():
            if isinstance(result.value, HearthError):
                pending.result.set_exception(result.value)
            else:
                self.finished_work |= pending.runs_model and result.value is not None
                pending.result.set_result(result.value)

    def _update(self, update: ChoiceUpdate) -> None:
        if stream := self._streams.get(update.call):
            stream.unfinished[update.index] = update.usage
            if isinstance(update.event, Finished):
                self.finished_work |= update.event.reason in ("stop", "length")
                del stream.unfinished[update.index]
            if not stream.unfinished:
                del self._streams[update.call]
            stream.receive(update)
