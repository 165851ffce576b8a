"""Plans and starts a speech model, and runs its calls in turn with the other models."""

import pkgutil
from collections.abc import Callable
from types import MappingProxyType
from typing import Any, Protocol

from hearthd import extras, machine
from hearthd.errors import HearthError
from hearthd.models.bundle import read_bundle
from hearthd.models.files import in_words
from hearthd.models.header import read_metadata
from hearthd.models.kinds import PIPER, WHISPER
from hearthd.protocol.messages import Call, Inspect, Load, Loading, ModelInfo, Planned, Proceed
from hearthd.protocol.plans import RAM, Layout, Plan
from hearthd.protocol.speech import Speak, Transcribe
from hearthd.protocol.stats import Stats
from hearthd.runtime.call_queue import CallQueue
from hearthd.runtime.engine.cpu_lock import CpuLock

# Each architecture's engine, and its peak memory: a multiple of the file's size, and a fixed part.
_ENGINES = MappingProxyType(
    {
        WHISPER: ("hearthd.runtime.speech.whisper:Whisper", 3.0, 260 << 20),
        PIPER: ("hearthd.runtime.speech.piper:Piper", 3.0, 350 << 20),
    }
)


class Engine(Protocol):
    def __init__(self, files: dict[str, bytes], threads: int) -> None: ...

    def run(self, operation: Any, go_on: Callable[[], bool], *, shared: bool) -> object:
        """Calls `go_on` between its long steps, and returns None if that is false.

        The CPU is `shared` while another model wants it, and steps should then be short.
        """


class SpeechModel:
    def __init__(
        self, engine: Engine, info: ModelInfo, stats: Stats, cpu: CpuLock, send: Callable[[object], None]
    ) -> None:
        self.info = info
        self._engine = engine
        self._stats = stats
        self._cpu = cpu
        self._calls = CallQueue(self._run, send)

    def receive(self, message: Any) -> None:
        if isinstance(message, Call) and isinstance(message.operation, Transcribe | Speak):
            self._calls.put(message.id, message.operation, urgent=message.operation.urgent)
        else:
            self._calls.receive(message)

    def serve(self) -> None:
        self._calls.serve()

    def _run(self, operation: Transcribe | Speak, give_up: Callable[[], bool]) -> object:
        """Urgent work keeps the CPU until it is done, since someone is waiting for it in silence."""

        def go_on() -> bool:
            self._stats.record_progress()
            if not operation.urgent:
                self._cpu.take()
            return not give_up()

        if operation.urgent:
            self._cpu.forgive_debt()
        with self._cpu:
            result = self._engine.run(operation, go_on, shared=bool(self._stats.cpu_share))
        self._stats.record_progress()
        return result


class SpeechLoader:
    def __init__(self, message: Load | Inspect, send: Callable[[object], None]) -> None:
        file = message.spec.file
        limits = message.limits
        extras.require_for(file.kind)
        metadata = read_metadata(file.path)
        self._engine, multiple, fixed = _ENGINES[metadata["general.architecture"]]
        needs = int(multiple * file.size) + fixed
        free = limits.by_device[RAM] - limits.pinned.get(RAM, 0)
        if needs > free:
            raise HearthError(
                f"{file.name} does not fit in memory: it needs {in_words(needs)} of RAM, and there is room "
                f"for {in_words(max(0, free))}. Choose a smaller model, or stop other programs.",
                code="model_too_big",
            )
        plan = Plan(Layout(0), 1, 1, message.spec.settings.threads or machine.thread_count(), {RAM: needs})
        self._info = ModelInfo(file, metadata, "unknown", plan)
        self._send = send

    def inspect(self) -> ModelInfo:
        return self._info

    def planned(self) -> Planned:
        return Planned(self._info.plan, {})

    def get_ready(self) -> None:
        pkgutil.resolve_name(self._engine)

    def load(self, message: Load, proceed: Proceed) -> SpeechModel:
        file = self._info.file
        stats = Stats.in_file(message.stats_descriptor)
        self._send(Loading(f"loading {file.name}"))
        try:
            engine: Engine = pkgutil.resolve_name(self._engine)(
                read_bundle(file.path), self._info.plan.threads
            )
        except Exception as error:  # The libraries' errors share no base.
            problem = f"{file.name} could not be loaded: {error}. Remove it, and add it again."
            raise HearthError(problem, status=500, code="bad_model") from error
        machine.trim_heap()
        cpu = CpuLock(message.cpu_descriptor, stats, lambda: None)
        return SpeechModel(engine, self._info, stats, cpu, self._send)
