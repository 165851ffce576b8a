"""A caller's work, with real processes and no HTTP."""

import asyncio
import contextlib
import sys
import threading

from hearthd.hosting import watch
from hearthd.hosting.host import ModelHost
from hearthd.hosting.supervisor import Requester
from hearthd.models import inspection
from hearthd.models.catalog import Entry
from hearthd.models.find import checked, unchecked
from hearthd.models.kinds import KINDS
from hearthd.ops.metrics import Metrics
from hearthd.protocol.messages import BatchTexts
from hearthd.protocol.requests import GenerationRequest, Message, Sampling
from hearthd.serving.admission import Admission
from hearthd.serving.caller import Caller
from hearthd.serving.documents import DocumentReader
from hearthd.serving.embedding import embed_for_app
from hearthd.serving.generator import Generator
from hearthd.serving.ocr import Ocr
from hearthd.store.database import Database
from hearthd.store.key_cache import KeyCache
from hearthd.store.keys import KeyStore
from hearthd.store.ledger import Ledger
from hearthd.store.watcher import DatabaseWatcher
from settings import Settings
from tests.hosting import counting_kind


@contextlib.asynccontextmanager
async def hosting(folder, *files):
    host, entries = (
        ModelHost(Settings(state_dir=folder, threads=1, ctx=512)),
        [Entry(each, "") for each in files],
    )
    await host.serve(entries, entries, None)
    host.finish_loading()
    try:
        yield host
    finally:
        host.stop()
        await host.wait_stopped()


def test_background_work_answers_and_embeds_and_is_charged(real_model, embedding_model, tmp_path):
    database = Database(tmp_path).prepare()
    KeyStore(database).add("indexer", background=True)

    async def main():
        async with hosting(
            tmp_path, checked(real_model, "chat"), checked(embedding_model, "vectors")
        ) as host:
            ledger = Ledger(database)
            key_cache = KeyCache(database, DatabaseWatcher(database), ledger, None)
            admission = Admission(host, key_cache, ledger)
            [key] = key_cache.keys.values()
            caller = Caller(key, key_cache.person_of(key))
            question = (Message("user", "What is the capital of France?"),)
            request = GenerationRequest(question, sampling=Sampling(temperature=0), max_tokens=12)
            with contextlib.closing(admission.admit(caller, "answer")) as work:
                async with Generator(DocumentReader(tmp_path, Ocr(host)), Metrics(host)).generate(
                    work, work.allowed_models.choose("", "chat"), request, stream=False
                ) as generation:
                    [choice] = await generation.collect()
            with contextlib.closing(admission.admit(caller, "embedding")) as work:
                vectors, tokens = await embed_for_app(
                    work, work.allowed_models.choose("", "embedding"), BatchTexts(["a"], True)
                )
            await ledger.close()
            assert "Paris" in choice.text and vectors[0].count(b",") == 383
            used = generation.usage.prompt_tokens + generation.usage.completion_tokens + tokens
            assert (ledger.tokens_today(work.accounts[1]), set(admission.in_flight)) == (used, set())

    asyncio.run(main())


def test_reading_ahead_that_waits_for_a_model_holds_back_no_tokens_from_an_answer(tmp_path):
    database = Database(tmp_path).prepare()
    KeyStore(database).add("phone", tokens_per_day=100)

    async def main():
        host = ModelHost(Settings(state_dir=tmp_path))
        ledger = Ledger(database)
        key_cache = KeyCache(database, DatabaseWatcher(database), ledger, None)
        admission = Admission(host, key_cache, ledger)
        [key] = key_cache.keys.values()
        caller = Caller(key, key_cache.person_of(key))
        reading, first, second = (
            admission.admit(caller, each) for each in ("read-ahead", "answer", "answer")
        )
        await reading.reserve_tokens(4096)
        await asyncio.wait_for(first.reserve_tokens(4096), 5)
        waiting = asyncio.create_task(second.reserve_tokens(4096))
        await asyncio.sleep(0)
        assert not waiting.done()
        first.close()
        await asyncio.wait_for(waiting, 5)

    asyncio.run(main())


def test_a_new_kind_is_one_entry_and_its_loader_and_can_stream(tiny_model, tmp_path, monkeypatch):
    for name, module in list(sys.modules.items()):
        if name.startswith("hearthd.") and getattr(module, "KINDS", None) is KINDS:
            monkeypatch.setattr(module, "KINDS", counting_kind.WITH_COUNTING)
    monkeypatch.setattr("hearthd.models.find.kind_of", lambda _: "counting")
    monkeypatch.setattr(inspection, "RUNTIME", counting_kind.__name__)

    async def main():
        async with hosting(tmp_path, unchecked(tiny_model, "abacus", "counting")) as host:
            model, updates = host.choose("any name", "counting"), []
            async with model.lease(Requester("someone")) as client:
                assert await client.call(counting_kind.Count(3), on_update=updates.append) == "done"
            assert ([update.value for update in updates], model.capabilities) == ([0, 1, 2], ["counting"])

    asyncio.run(main())


def test_a_model_file_on_a_share_that_stalls_holds_up_nothing(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(watch, "_PATIENCE_SECONDS", 0.05)
    file, recovered, real_stat = checked(tiny_model, "tiny"), threading.Event(), type(tiny_model).stat

    def stalling(path, **options):
        if path == tiny_model:
            assert threading.current_thread() is not threading.main_thread()
            recovered.wait()
        return real_stat(path, **options)

    async def main():
        async with hosting(tmp_path, file) as host:
            model = host.defaults["chat"]
            await model.load(Requester("someone"))
            monkeypatch.setattr(type(tiny_model), "stat", stalling)
            try:
                await model.load(Requester("someone"))
                await model.unload()
                await host.tend()
                assert [row["state"] for row in host.rows()] == ["stopped"]
            finally:
                recovered.set()

    asyncio.run(main())
