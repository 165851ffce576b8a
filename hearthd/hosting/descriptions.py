"""Finds out what the models that have not been loaded can do, so that listings are true.

The descriptions are cached in a file, so that a restart need not read every model again.
"""

import asyncio
import contextlib
from collections.abc import Callable
from pathlib import Path

from pydantic import TypeAdapter

from hearthd import __version__
from hearthd.errors import HearthError
from hearthd.hosting.resources import SharedResources
from hearthd.hosting.supervisor import Supervisor
from hearthd.models.files import digest, replace_file, stamp
from hearthd.models.find import check_again
from hearthd.models.inspection import inspect
from hearthd.models.options import PROCESS
from hearthd.protocol.messages import Inspect, ModelInfo, ProcessSpec
from hearthd.protocol.plans import MemoryLimits
from hearthd.threads import in_own_thread

_VERSION = 4


class Describer:
    def __init__(self, state_dir: Path, resources: SharedResources, keep_going: Callable[[], None]) -> None:
        self._path = state_dir / "model-info.json"
        self._resources = resources
        self._keep_going = keep_going
        self._task: asyncio.Task[None] | None = None

    @property
    def is_busy(self) -> bool:
        return self._task is not None and not self._task.done()

    def catch_up(self) -> None:
        if not self.is_busy and self._undescribed():
            self._task = asyncio.create_task(self._describe_all())

    async def wait(self, seconds: float) -> None:
        self.catch_up()
        if self._task and self.is_busy:
            await asyncio.wait([self._task], timeout=seconds)

    def _undescribed(self) -> list[Supervisor]:
        """An RPC worker serves one process at a time, so its models are described only by loading them."""
        return [
            supervisor
            for supervisor in self._resources.supervisors
            if supervisor.state == "stopped"
            and supervisor.spec.file.size
            and not (
                supervisor.info or supervisor.failure or supervisor.spec.settings.rpc or supervisor.retired
            )
        ]

    async def _describe_all(self) -> None:
        adapter = TypeAdapter(dict[str, ModelInfo])
        cached: dict[str, ModelInfo] = {}
        with contextlib.suppress(OSError, ValueError):
            cached = adapter.validate_json(await asyncio.to_thread(self._path.read_bytes))
        for supervisor in self._undescribed():
            key = await in_own_thread(self._key, supervisor)
            if info := cached.get(key):
                supervisor.inspected(supervisor.spec, info)
        while waiting := self._undescribed():
            await self._describe(min(waiting, key=lambda supervisor: supervisor.spec.planning_order))
        described: dict[str, ModelInfo] = {}
        for supervisor in list(self._resources.supervisors):
            if info := supervisor.info:
                key = await in_own_thread(self._key, supervisor)
                described[key] = info
        if described != cached:
            with contextlib.suppress(OSError):
                await asyncio.to_thread(replace_file, self._path, adapter.dump_json(described))

    async def _describe(self, supervisor: Supervisor) -> None:
        spec = supervisor.spec
        try:
            info = await in_own_thread(self._inspect, spec, self._resources.memory.limits_for(supervisor))
            supervisor.inspected(spec, info)
        except HearthError as error:
            supervisor.inspected(spec, error)

    def _inspect(self, spec: ProcessSpec, limits: MemoryLimits) -> ModelInfo:
        check_again(spec.file)
        return inspect(Inspect(spec, limits), self._keep_going)

    def _key(self, supervisor: Supervisor) -> str:
        """A digest of everything that the model's description depends on."""
        spec = supervisor.spec
        settings = spec.settings
        template_stamp = ""
        with contextlib.suppress(OSError):
            template_stamp = stamp([settings.chat_template_file] if settings.chat_template_file else [])
        process_settings = [getattr(settings, name) for name in (*PROCESS, "model_memory")]
        planned_around = self._resources.memory.planned_around()
        return digest(
            _VERSION,
            __version__,
            spec.file.fingerprint,
            spec.projector,
            spec.file.head,
            spec.least_context,
            process_settings,
            template_stamp,
            planned_around,
        )
