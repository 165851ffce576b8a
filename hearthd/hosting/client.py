"""The web process's end of one model's process. It runs on the event loop."""

import asyncio
import contextlib
import itertools
import pickle
import signal
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from hearthd.child import HEADER, Child, LogLine, describe_exit, encode
from hearthd.errors import HearthError
from hearthd.models import inspection
from hearthd.protocol.messages import (
    Aborting,
    Call,
    Cancel,
    Load,
    Loading,
    ModelInfo,
    Operation,
    Planned,
    Result,
)
from hearthd.protocol.updates import Update

T = TypeVar("T")

_EXIT_SECONDS = 10.0


@dataclass
class _Pending:
    result: asyncio.Future[Any]
    sent_at: float
    runs_model: bool
    on_update: Callable[[Any], None]


class ModelClient:
    """Every call ends exactly once, whatever becomes of the process."""

    def __init__(self, load: Load, on_loading: Callable[[Loading], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._load = load
        self._child = self._spawn()
        self._on_loading = on_loading
        self._ids = itertools.count()
        self._pending: dict[int, _Pending] = {}
        self._writer: asyncio.StreamWriter | None = None
        self._error: HearthError | None = None
        self._stages: asyncio.Queue[Planned | ModelInfo | HearthError] = asyncio.Queue()
        self._abort_cause = ""
        self.process = self._child.process
        self.killed_because: str | None = None  # An empty reason means the model was not at fault.
        self.finished_work = False  # Whether the model has completed at least one call that ran it.

    async def next_stage(self, expected: type[T]) -> T:
        """A starting process sends Planned, then ModelInfo. An error sent instead is raised."""
        stage = await self._stages.get()
        if isinstance(stage, HearthError):
            raise stage
        assert isinstance(stage, expected)
        return stage

    @property
    def busy(self) -> bool:
        return bool(self._pending)

    def new_id(self) -> int:
        return next(self._ids)

    def call(
        self,
        operation: Operation[T],
        call_id: int | None = None,
        on_update: Callable[[Any], None] = lambda _: None,
    ) -> asyncio.Future[T]:
        """`on_update` gets whatever the model streams before its result."""
        call_id = self.new_id() if call_id is None else call_id
        result: asyncio.Future[T] = self._loop.create_future()
        if self._error:
            result.set_exception(self._error.copy())
        else:
            self.send(Call(call_id, operation))
            self._pending[call_id] = _Pending(result, self._loop.time(), operation.runs_model, on_update)
            result.add_done_callback(lambda _: self.send(Cancel(call_id)) if result.cancelled() else None)
        return result

    def send(self, message: object) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(encode(message))

    def waiting_since(self, progress_at: float) -> float | None:
        """The moment from which a hang is timed. None while nothing is outstanding."""
        times = []
        for pending in self._pending.values():
            if pending.runs_model:
                times.append(max(pending.sent_at, progress_at))
            else:
                times.append(pending.sent_at)
        return min(times, default=None)

    def fail_all(self, error: HearthError) -> None:
        """Fail every outstanding call, and every later call."""
        self._error = self._error or error
        for call_id in list(self._pending):
            self._resolve(Result(call_id, self._error.copy()))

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

    def kill(self, because: str) -> None:
        self.killed_because = because
        self.process.kill()

    async def close(self) -> None:
        """Kill the process if need be. A process that is stuck in the kernel is left behind."""
        self.process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(self.process.wait, _EXIT_SECONDS)

    def describe_end(self, *, overwritten: bool) -> str:
        status = self.process.returncode
        if status is None:
            return "hung up and could not be killed"
        ending = describe_exit(status)
        if overwritten:
            return f"{ending} because the model's file was overwritten"
        if self._abort_cause:
            return f"{ending}: {self._abort_cause}"
        if status == -signal.SIGKILL:
            return f"{ending}, which usually means that memory ran out"
        return ending

    def _spawn(self) -> Child:
        return Child(inspection.RUNTIME, descriptors=(self._load.stats_descriptor, self._load.cpu_descriptor))

    def _receive(self, message: object) -> None:
        match message:
            case list():
                for part in message:
                    self._receive(part)
            case Update():
                if pending := self._pending.get(message.call):
                    pending.on_update(message)
            case Result():
                self._resolve(message)
            case LogLine():
                message.write()
            case Loading():
                self._on_loading(message)
            case Planned() | ModelInfo() | HearthError():
                self._stages.put_nowait(message)
            case Aborting():
                self._abort_cause = message.cause

    def _resolve(self, result: Result) -> None:
        pending = self._pending.pop(result.call, None)
        if pending and not pending.result.done():
            if isinstance(result.value, HearthError):
                pending.result.set_exception(result.value)
            else:
                if pending.runs_model and result.value:
                    self.finished_work = True
                pending.result.set_result(result.value)
