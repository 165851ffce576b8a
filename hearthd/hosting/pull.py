"""Adds a model from the hub while the server runs."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncGenerator

from hearthd.errors import HearthError
from hearthd.hosting.lifecycle import Lifecycle
from hearthd.hosting.model import Model
from hearthd.models import catalog, catalog_edit, removal
from hearthd.models.catalog import Entry
from hearthd.models.source import parse_hub_name
from hearthd.protocol.messages import Loading
from hearthd.protocol.plans import MemoryLimits
from hearthd.threads import in_own_thread

_REPORT_SECONDS = 0.25


class Pull:
    """Without `save_as`, the model keeps the name that it was asked for by, as in Ollama."""

    def __init__(
        self, lifecycle: Lifecycle, name: str, damaged: Model | None = None, save_as: str = ""
    ) -> None:
        self._lifecycle = lifecycle
        self._host = lifecycle.host
        self._source = parse_hub_name(damaged.entry.source if damaged else name.strip())
        self._damaged = damaged
        self._asked_for = catalog_edit.check_name(name.strip().removeprefix("https://"))
        self._name = catalog_edit.check_name(save_as) if save_as else self._asked_for
        # The latest report of each stage that has not been passed on, so that every bar reaches its end.
        self._reports = deque([Loading(f"Looking for {self._source.repo}")])
        self._abandoned = False

    async def run(self) -> AsyncGenerator[Loading, None]:
        """Yields progress. Closing the generator stops the download, which a later pull resumes."""
        work = asyncio.create_task(
            in_own_thread(self._add, self._host.entries, self._host.memory.limits_for(None))
        )
        try:
            while not work.done():
                await asyncio.wait([work], timeout=_REPORT_SECONDS)
                while len(self._reports) > 1:
                    yield self._reports.popleft()
                yield self._reports[0]
            work.result()
            if self._damaged:
                self._damaged.supervisor.reset()
            await self._lifecycle.refresh()
        finally:
            self._abandoned = True
            with contextlib.suppress(HearthError):
                await work

    def _add(self, others: list[Entry], limits: MemoryLimits) -> None:
        settings = self._host.settings
        if self._damaged:
            removal.discard_download(self._damaged.entry)
        file, _ = catalog.locate(self._source, settings.state_dir, self._report)
        source = self._damaged.entry.source if self._damaged else self._asked_for
        entry = catalog.renamed(Entry(file, source), self._name)
        # From here on the model is added even if nobody waits, or its files would take room unseen.
        self._reports.append(Loading("Checking that it runs here"))
        catalog_edit.add(settings, entry, others, limits, self._source.repo, self._host.check_running)

    def _report(self, loading: Loading) -> None:
        self._host.check_running()
        if self._abandoned:
            raise HearthError("The download was stopped.")
        last = self._reports[-1]
        if (loading.stage, loading.size) == (last.stage, last.size):
            self._reports[-1] = loading
        else:
            self._reports.append(loading)
