"""Makes the server's services, and passes each one those that it needs. Routes find them at `app.ctx`."""

import asyncio
import contextlib
from collections import defaultdict
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from hearthd.api.stored_responses import ResponseStore
from hearthd.api.switches import Switches
from hearthd.hosting.host import ModelHost
from hearthd.hosting.lifecycle import Lifecycle
from hearthd.http.connections import Connections
from hearthd.http.trust import Trust
from hearthd.markdown.renderer import Renderer
from hearthd.ops.metrics import Metrics
from hearthd.protocol.updates import Choice, Usage
from hearthd.serving.admission import Admission
from hearthd.serving.chats.live import LiveChats
from hearthd.serving.chats.prompt import ChatPrompts
from hearthd.serving.documents import DocumentReader
from hearthd.serving.embedder_names import EmbedderNames
from hearthd.serving.generation import Generation
from hearthd.serving.generator import Generator
from hearthd.serving.libraries import Libraries
from hearthd.serving.ocr import Ocr
from hearthd.serving.pins import PinTries
from hearthd.serving.sources import SourceFinder
from hearthd.store.database import Database
from hearthd.store.key_cache import KeyCache
from hearthd.store.ledger import Ledger
from hearthd.store.people import PeopleStore
from hearthd.store.watcher import DatabaseWatcher
from settings import Settings

_DRAIN_SECONDS = 10


@dataclass
class KoboldHistory:
    """One key's work, which only that key can check, abort or time."""

    running: dict[Generation, str] = field(default_factory=dict)  # With the client's `genkey` for each.
    finished: int = 0
    last_usage: Usage = field(default_factory=Usage)
    last_choice: Choice = field(default_factory=lambda: Choice(0))


@dataclass
class Session:
    """What the server holds in memory for one person. `kobold` is by key."""

    chats: LiveChats
    pin_tries: PinTries = field(default_factory=PinTries)
    handover: dict[str, Any] | None = None  # The draft of a browser that is on its way to HTTPS.
    kobold: defaultdict[str, KoboldHistory] = field(default_factory=lambda: defaultdict(KoboldHistory))


class Services(SimpleNamespace):
    """All that the server holds."""

    def __init__(self, settings: Settings, database: Database) -> None:
        self.settings = settings
        self.url = ""  # Where others in the house reach the server.
        self.connections = Connections()
        self.trust = Trust(
            settings.trust_network, settings.trust_host, settings.cors_origin, admin=settings.trust_admin
        )

        self.database = database
        self.watcher = DatabaseWatcher(database)
        self.switches = Switches(settings, database)
        self.ledger = Ledger(database)
        self.key_cache = KeyCache(database, self.watcher, self.ledger, settings.api_key)

        self.host = ModelHost(settings)
        self.lifecycle = Lifecycle(self.host, database, self.watcher)
        self.metrics = Metrics(self.host)

        self.admission = Admission(self.host, self.key_cache, self.ledger)
        self.ocr = Ocr(self.host)
        self.documents = DocumentReader(settings.state_dir, self.ocr)
        self.generator = Generator(self.documents, self.metrics)
        self.libraries = Libraries(database, self.watcher, self.host, self.admission, self.ocr)
        self.sources = SourceFinder(self.libraries, self.host)
        self.embedder_names = EmbedderNames(database, self.watcher, self.host)
        self.timing_cpu = asyncio.Lock()  # Two timings at once would each find the machine busy.
        self.renderer = Renderer()
        self.responses = ResponseStore()
        self.sessions = defaultdict[str, Session](self._new_session)  # By person.
        self._forgetting: set[asyncio.Future[object]] = set()

        self.key_cache.on_keys_changed = self.admission.abort_ended_keys
        self.key_cache.on_person_removed = self._forget_person
        self.key_cache.on_household_changed = self.tell_pages
        self.libraries.on_changed = self.tell_pages
        self.lifecycle.on_models_changed = self._models_changed

    async def end_answers(self) -> None:
        """Stops all answers, and waits for the engines to end them. A large model's step may take a while."""
        self.connections.closing = True
        self.host.stop()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_SECONDS):
                while any(work.busy for work in self.admission.in_flight):  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
        self.host.abandon_jobs()
        await asyncio.gather(*(session.chats.close() for session in self.sessions.values()))
        await asyncio.gather(
            self.documents.close(), self.libraries.close(), self.sources.close(), self.ocr.close()
        )

    def _new_session(self) -> Session:
        prompts = ChatPrompts(PeopleStore(self.database), self.documents, self.sources, self.generator)
        return Session(LiveChats(self.database, self.host, self.admission, prompts, self.generator))

    def _forget_person(self, person_id: str) -> None:
        self.responses.forget(person_id)
        steps = [self.host.forget(person_id), self.documents.forget(person_id)]
        if session := self.sessions.pop(person_id, None):
            steps.insert(0, session.chats.close())
        for step in steps:
            task: asyncio.Future[object] = asyncio.create_task(step)
            self._forgetting.add(task)  # asyncio holds a task only weakly.
            task.add_done_callback(self._forgetting.remove)

    def _models_changed(self) -> None:
        self.libraries.models_changed()
        self.tell_pages()

    def tell_pages(self) -> None:
        """Each open page then asks again who its person is, and what they may use."""
        for session in self.sessions.values():
            session.chats.announce("me")
