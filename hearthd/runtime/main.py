"""A model's process: loads the model, and then does what the web process asks.

The main thread runs the model. One thread receives messages, and a few render and tokenize prompts.
"""

import logging
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Protocol

from hearthd.child import Channel, relay_log
from hearthd.errors import HearthError, internal_error
from hearthd.protocol.messages import (
    Aborting,
    Call,
    Inspect,
    Load,
    Loading,
    ModelInfo,
    Planned,
    Proceed,
    Result,
)
from hearthd.protocol.stats import Stats

if TYPE_CHECKING:  # It imports llama.cpp, which may fail to load.
    from hearthd.runtime.loader import Loader

log = logging.getLogger(__name__)

_PROMPT_THREADS = 4


class LoadedModel(Protocol):
    info: ModelInfo

    def receive(self, message: Any) -> Callable[[], object] | None:
        """Must not block. For a Call it may return slow work, whose value or error becomes the Result."""

    def serve(self) -> None:
        """Returns after Stop."""


def serve(channel: Channel) -> None:
    order: Load | Inspect = channel.receive()
    relay_log(channel, logging.getLevelNamesMapping()[order.spec.settings.log_level.upper()])
    sys.setswitchinterval(0.001)  # A busy thread otherwise keeps the GIL from the engine for 5 ms at a time.
    model: LoadedModel | None = None
    try:
        loader = _loader(order, channel)
        if isinstance(order, Inspect):
            channel.send(loader.inspect())
            return
        model = _load(order, loader, channel)
        channel.send(model.info)
        threading.Thread(target=_receive, args=(channel, model), name="receiver", daemon=True).start()
        model.serve()
    except BaseException as error:
        if isinstance(error, HearthError) and not model:
            channel.send(error)
        else:
            log.exception("The engine stopped")
        os._exit(1)


def _loader(order: Load | Inspect, channel: Channel) -> "Loader[LoadedModel]":
    if order.spec.settings.kernels:
        # llama.cpp would fuse each RMS norm with the multiplication after it, and offer our kernels neither.
        # It reads this once, when it starts.
        os.environ["GGML_CPU_DISABLE_FUSION"] = "1"
    try:
        from hearthd.runtime.llama import native
    except (ImportError, OSError, RuntimeError) as error:
        raise HearthError(f"Cannot load llama.cpp: {error}. `python app.py doctor` may say why.") from error

    native.on_abort(lambda cause: channel.send(Aborting(cause)))
    # Each kind imports only what it needs.
    if order.spec.file.kind != "chat":
        from hearthd.runtime.embedding_model import EmbeddingLoader

        return EmbeddingLoader(order)
    from hearthd.runtime.chat_loader import ChatLoader

    return ChatLoader(order)


def _load(load: Load, loader: "Loader[LoadedModel]", channel: Channel) -> LoadedModel:
    from hearthd.runtime.engine.cpu_turns import CpuTurns
    from hearthd.runtime.llama.native import end_idle_threads
    from hearthd.runtime.loader import Link

    stats = Stats.in_file(load.stats_descriptor)

    def progress(loading: Loading) -> None:
        stats.note_progress()
        channel.send(loading)

    channel.send(Planned(loader.plan, loader.placement.device_limits))
    loader.placement.install_kernels()  # Meanwhile, another model may be leaving to make room.
    proceed: Proceed = channel.receive()
    model = loader.placement.load(loader.plan.layout, progress)
    turns = CpuTurns(load.cpu_descriptor if loader.plan.uses_cpu else None, stats, end_idle_threads)
    return loader.start(model, Link(channel.send, stats, turns, load.cache_folder, proceed.cache))


def _receive(channel: Channel, model: LoadedModel) -> None:
    def answer(call: Call, work: Callable[[], object]) -> None:
        try:
            value = work()
        except HearthError as error:
            value = error
        except BaseException:  # A panic in llguidance is not an Exception.
            log.exception("A request failed")
            value = internal_error()
        channel.send(Result(call.id, value))

    threads = ThreadPoolExecutor(_PROMPT_THREADS, "prompts")
    try:
        while True:
            message = channel.receive()
            if work := model.receive(message):
                threads.submit(answer, message, work)
    except EOFError:
        pass  # The web process has gone.
    except BaseException:
        log.exception("A message could not be handled")
    os._exit(1)
