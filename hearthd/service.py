"""The model's life: found, loaded and served on one thread, which the app's listeners start and stop."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from hearthd import machine
from hearthd.errors import HearthError, unavailable
from hearthd.models.find import ModelFile, check_unchanged, find_model
from hearthd.options import Options
from hearthd.runtime.engine.engine import Engine, shutting_down
from hearthd.stats import Stats

if TYPE_CHECKING:
    from hearthd.runtime.chat import RequestPreparer
    from hearthd.runtime.engine.scheduler import Scheduler
    from hearthd.runtime.llama.embedder import Embedder
    from hearthd.runtime.llama.vocab import Vocab

log = logging.getLogger(__name__)

_REPORT_SECONDS = 3.0
_ABANDON_SECONDS = 3.0


@dataclass(frozen=True)
class Embedding:
    file: ModelFile
    embedder: Embedder


@dataclass(frozen=True)
class LoadedModel:
    """All that requests need once the model has loaded."""

    file: ModelFile
    metadata: dict[str, Any]
    context: int
    parallel: int
    vocab: Vocab
    chat: RequestPreparer
    engine: Engine
    embedding: Embedding | None
    load_seconds: float
    loaded_at: float  # Unix time


class ModelHost:
    """`on_change` is called from the engine thread when loading moves on, ends or fails."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.stats = Stats()
        self.stage = "starting"
        self.fraction: float | None = None
        self.ready: LoadedModel | None = None
        self.failure: str | None = None
        self.stopping = False
        # For rendering and tokenizing. Its own, so that it can be drained before the vocabulary is freed.
        self.workers = ThreadPoolExecutor(4, "prompts")
        self._resources = ExitStack()
        self._reported_at = 0.0
        self._load_moved_at: float | None = None  # While the engine is loading its model.
        self._on_change: Callable[[], None] = lambda: None
        self._thread = threading.Thread(target=self._live, name="engine", daemon=True)

    def start(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._thread.start()

    def require_ready(self) -> LoadedModel:
        if self.stopping:
            raise shutting_down()
        if self.ready is None:
            raise unavailable(f"The model is not ready yet ({self.status}). Try again shortly.", "loading")
        return self.ready

    @property
    def status(self) -> str:
        if self.ready:
            return f"serving {self.ready.file.name}"
        return self.stage if self.fraction is None else f"{self.stage}, {self.fraction:.0%}"

    def is_alive(self, *, longest_step: float) -> bool:
        since = (self._load_moved_at or self.ready.engine.busy_since) if self.ready else None
        return self._thread.is_alive() and (since is None or time.monotonic() - since < longest_step)

    def stop(self) -> None:
        """End every job. Returns at once."""
        self.stopping = True
        if self.ready:
            self.ready.engine.stop()

    def close(self) -> None:
        """Wait for the prompt cache to reach the disk, then free the model."""
        self.stop()
        self.workers.shutdown(cancel_futures=True)
        if self._thread.is_alive():
            # A download that is stuck on the network cannot be told to stop.
            self._thread.join(None if self.ready else _ABANDON_SECONDS)
        if not self._thread.is_alive():
            self._resources.close()

    def _live(self) -> None:
        try:
            self.ready = self._load()
            if self.stopping:
                self.ready.engine.stop()
            self._on_change()
            self.ready.engine.serve()
        except HearthError as error:
            if not self.stopping:
                self.failure = error.message
        except BaseException as error:
            log.exception("The engine stopped")
            self.failure = f"the engine stopped: {error!r}"
        if self.failure:
            self._on_change()

    def _load(self) -> LoadedModel:
        # Imported here so that the port opens, and other commands run, without waiting for llama.cpp.
        from hearthd.runtime.chat import RequestPreparer
        from hearthd.runtime.llama.native import Model
        from hearthd.runtime.llama.vocab import Vocab
        from hearthd.runtime.loader import Loader

        started = time.monotonic()
        options = self.options
        template = self._custom_template()
        file = self._find(options.model)
        loader = Loader(options, file)
        self._note("preparing the kernels", None)
        kernels = loader.kernels

        def load_model() -> Model:
            def progress(fraction: float) -> bool:
                if self.ready:
                    self._load_moved_at = time.monotonic()
                elif not self.stopping:
                    self._note(f"loading {file.name}", fraction)
                return not self.stopping

            return loader.model(file.path, progress)

        # Weights that come and go cannot lend their vocabulary to other threads.
        lasting = Model.vocabulary_only(file.path) if options.idle_unload else load_model()
        self._resources.callback(lasting.close)
        vocab = Vocab(lasting)
        template = template or lasting.metadata("tokenizer.chat_template")
        chat = RequestPreparer(vocab, template, context=loader.context, max_output=options.max_tokens)

        embedding = None
        if options.embedding_model:
            embedding_file = self._find(options.embedding_model, embedding=True)
            embedding = Embedding(embedding_file, loader.embedder(embedding_file))
            self._resources.callback(embedding.embedder.close)

        def build(wake: Callable[[], None]) -> Scheduler:
            self._load_moved_at = time.monotonic()
            try:
                with ExitStack() as on_failure:
                    model = lasting
                    if options.idle_unload:
                        model = load_model()
                        on_failure.callback(model.close)
                        check_unchanged(file)
                    runner = loader.runner(model, owns_model=model is not lasting)
                    on_failure.callback(runner.close)
                    scheduler = loader.scheduler(runner, self.stats, wake)
                    on_failure.pop_all()
                    return scheduler
            finally:
                self._load_moved_at = None

        engine = Engine(build, options.idle_unload)
        parallel = engine.load().backend.sequences
        seconds = time.monotonic() - started
        log.info(
            "Loaded %s in %.1f s: context %d, parallel %d, threads %d, on %s, with %s CPU kernels",
            *(file.name, seconds, loader.context, parallel, loader.threads),
            ", ".join(device.name for device in loader.devices) or "the CPU",
            kernels,
        )
        return LoadedModel(
            file,
            loader.metadata,
            loader.context,
            parallel,
            vocab,
            chat,
            engine,
            embedding,
            seconds,
            time.time(),
        )

    def _custom_template(self) -> str | None:
        path = self.options.chat_template_file
        try:
            return path.read_text("utf-8-sig") if path else None
        except (OSError, UnicodeError) as error:
            raise HearthError(f"--chat-template-file: cannot read {path}: {error}") from error

    def _find(self, spec: str | None, *, embedding: bool = False) -> ModelFile:
        def progress(stage: str, fraction: float | None) -> None:
            if self.stopping:
                raise shutting_down()
            self._note(stage, fraction)

        cache, state = machine.cache_home(), self.options.state_dir
        return find_model(spec, cache_dir=cache, state_dir=state, progress=progress, embedding=embedding)

    def _note(self, stage: str, fraction: float | None) -> None:
        due = stage != self.stage or time.monotonic() - self._reported_at > _REPORT_SECONDS
        self.stage, self.fraction = stage, fraction
        if due:
            self._reported_at = time.monotonic()
            log.info("%s%s", self.status[0].upper(), self.status[1:])
            self._on_change()
