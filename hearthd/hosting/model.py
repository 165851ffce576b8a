"""A model as a request sees it: one name, its options, and the process that serves it."""

import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from typing import Any

from hearthd.errors import HearthError, unavailable
from hearthd.hosting.client import ModelClient
from hearthd.hosting.supervisor import Requester, Supervisor
from hearthd.models.catalog import Entry
from hearthd.protocol.messages import ModelInfo
from hearthd.protocol.plans import Layout, Plan
from hearthd.protocol.requests import GenerationRequest

_UNKNOWN_CONTEXT = 4096


@dataclass(frozen=True)
class Model:
    entry: Entry
    supervisor: Supervisor
    own_context: int | None  # Another name on the same process may have a longer context.
    record_use: Callable[[float], None]

    @property
    def name(self) -> str:
        return self.entry.name

    @property
    def kind(self) -> str:
        return self.entry.kind

    @property
    def info(self) -> ModelInfo:
        """Until the model has been inspected or loaded, this claims as little as it can."""
        plan = Plan(Layout(self.own_context or _UNKNOWN_CONTEXT), layers=0, parallel=1, threads=0, memory={})
        return self.supervisor.info or ModelInfo(self.entry.file, {}, "unknown", plan)

    @property
    def context(self) -> int:
        return min(self.info.plan.context, self.own_context or self.info.plan.context)

    @property
    def sees(self) -> bool:
        """Whether to let a picture through. A projector that has not been tried yet gets its chance."""
        info = self.supervisor.info
        return info.sees if info else self.supervisor.spec.projector is not None

    @property
    def thinks_first(self) -> bool:
        """Whether the page has thinking on for this model until someone changes that."""
        effort = self.entry.options.reasoning_effort
        if effort is None:
            return self.info.always_thinks
        return effort != "none" and (self.info.always_thinks or self.info.has_thinking_switch)

    @property
    def capabilities(self) -> list[str]:
        """In Ollama's words. Any chat model can call tools, because calls are held to a grammar."""
        if not self.supervisor.kind.generates:
            return [self.kind]
        offered = {
            "completion": True,
            "tools": True,
            "vision": self.info.sees,
            "thinking": self.info.thinks,
            "insert": self.info.fills_in,
        }
        return [name for name in offered if offered[name]]

    @property
    def problem(self) -> HearthError | None:
        supervisor = self.supervisor
        if supervisor.state not in ("stopped", "failed"):
            return None
        # A single crash does not count as a problem, because the next request starts the model again.
        if supervisor.failure and (supervisor.failing or not supervisor.total_loads):
            return supervisor.failure
        if self.entry.problem:
            return self.entry.problem
        return self.entry.missing() if supervisor.watch.missing else None

    @property
    def state(self) -> str:
        return "failed" if self.problem else self.supervisor.shown_state

    def lease(self, requester: Requester) -> AbstractAsyncContextManager[ModelClient]:
        if self.entry.problem:
            raise unavailable(f"{self.name} cannot be run. {self.entry.problem}", "model_unavailable", 60)
        if requester.person_id:
            self.record_use(time.time())
        return self.supervisor.lease(requester)

    async def load(self, requester: Requester) -> None:
        async with self.lease(requester):
            pass

    async def unload(self) -> None:
        """A model that someone is using stays."""
        if self.supervisor.spec.keep_loaded:
            raise HearthError(f"{self.name} is pinned. Its owner can run `model set {self.name} --no-pin`.")
        await self.supervisor.unload_if_idle()

    def fill_in(self, request: GenerationRequest) -> GenerationRequest:
        request = self.entry.options.fill_in(request)
        if self.own_context and (not request.max_context or self.own_context < request.max_context):
            return replace(request, max_context=self.own_context)
        return request

    def row(self, *, default: bool, last_used: float | None) -> dict[str, Any]:
        supervisor = self.supervisor
        return _row(self.entry, self.problem, default=default, last_used=last_used) | {
            "state": self.state,
            "context": self.context if supervisor.info else None,
            "memory": supervisor.granted.memory if supervisor.granted else {},
        }


def offline_row(entry: Entry, *, default: bool, last_used: float | None) -> dict[str, Any]:
    """A model's row when no server is running."""
    problem = entry.problem
    if not problem and not entry.file.size:
        problem = entry.missing()
    return _row(entry, problem, default=default, last_used=last_used)


def _row(
    entry: Entry, problem: HearthError | None, *, default: bool, last_used: float | None
) -> dict[str, Any]:
    """One model in `model list` and in the owner's view."""
    return entry.as_json() | {
        "state": "failed" if problem else "stopped",
        "last_used": last_used,
        "default": default,
        "assistant": entry.is_assistant,
        "context": None,
        "memory": {},
        "problem": problem.message if problem else "",
        "problem_code": problem.code if problem else "",
    }
