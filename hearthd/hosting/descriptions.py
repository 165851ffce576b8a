"""Finds out what the models that have not been loaded can do, so that listings are true.

What it finds is kept in a file, which is a cache, so that a restart need not read every model again.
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

    def catch_up(self) -> None:
        if (not self._task or self._task.done()) and self._undescribed():
            self._task = asyncio.create_task(self._describe_all())

    async def wait(self, seconds: float) -> None:
        self.catch_up()
        if self._task and not self._task.done():
            await asyncio.wait([self._task], timeout=seconds)

    def _undescribed(self) -> list[Supervisor]:
        """A worker serves one process at a time, so a model that uses one is described only by loading it."""
        return [
            model
            for model in self._resources.models
            if model.state == "stopped"
            and model.spec.file.size
            and not (model.info or model.failure or model.spec.settings.rpc or model.retired)
        ]

    async def _describe_all(self) -> None:
        layout = TypeAdapter(dict[str, ModelInfo])
        known: dict[str, ModelInfo] = {}
        with contextlib.suppress(OSError, ValueError):
            known = layout.validate_json(await asyncio.to_thread(self._path.read_bytes))
        for model in self._undescribed():
            if info := known.get(await in_own_thread(self._key, model)):
                model.inspected(model.spec, info)
        while waiting := self._undescribed():
            await self._describe(min(waiting, key=lambda each: each.spec.planning_order))
        described = {
            await in_own_thread(self._key, model): info
            for model in list(self._resources.models)
            if (info := model.info)
        }
        if described != known:
            with contextlib.suppress(OSError):
                await asyncio.to_thread(replace_file, self._path, layout.dump_json(described))

    async def _describe(self, model: Supervisor) -> None:
        spec = model.spec
        try:
            info = await in_own_thread(self._inspect, spec, self._resources.memory.limits_for(model))
            model.inspected(spec, info)
        except HearthError as error:
            model.inspected(spec, error)

    def _inspect(self, spec: ProcessSpec, limits: MemoryLimits) -> ModelInfo:
        check_again(spec.file)
        return inspect(Inspect(spec, limits), self._keep_going)

    def _key(self, model: Supervisor) -> str:
        spec, settings, template = model.spec, model.spec.settings, ""
        with contextlib.suppress(OSError):
            template = stamp([settings.chat_template_file] if settings.chat_template_file else [])
        shape = [getattr(settings, name) for name in (*PROCESS, "model_memory")]
        around = self._resources.memory.planned_around()
        return digest(
            _VERSION,
            __version__,
            spec.file.fingerprint,
            spec.projector,
            spec.file.head,
            spec.least_context,
            shape,
            template,
            around,
        )
