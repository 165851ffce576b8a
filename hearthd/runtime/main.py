"""A model's process: loads the model, and then does what the web process asks.

The main thread runs the model. One thread receives messages, and a few render and tokenize prompts.
"""

import logging
import os
import pkgutil
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

from hearthd.child import Channel, relay_log
from hearthd.errors import HearthError, for_the_user
from hearthd.models.kinds import KINDS, Kind
from hearthd.protocol.messages import Call, Inspect, Load, ModelInfo, Planned, Proceed, Result

log = logging.getLogger(__name__)

_PROMPT_THREADS = 4


class LoadedModel(Protocol):
    info: ModelInfo

    def receive(self, message: Any) -> Callable[[], object] | None:
        """Must not block. For a Call it may return slow work, whose value or error becomes the Result."""

    def serve(self) -> None:
        """Returns after Stop."""


class Loader(Protocol):
    """What models/kinds.py names for each kind. The constructor plans memory, or raises HearthError."""

    def __init__(self, message: Load | Inspect, send: Callable[[object], None]) -> None: ...

    def inspect(self) -> ModelInfo: ...

    def planned(self) -> Planned: ...

    def get_ready(self) -> None:
        """Work that needs little memory. Meanwhile another model may be leaving."""

    def load(self, message: Load, proceed: Proceed) -> LoadedModel: ...


def serve(channel: Channel) -> None:
    message: Load | Inspect = channel.receive()
    relay_log(channel, logging.getLevelNamesMapping()[message.spec.settings.log_level.upper()])
    sys.setswitchinterval(0.001)  # A busy thread otherwise keeps the GIL from the engine for 5 ms at a time.
    if not message.spec.may_offload:  # Merely starting a GPU's driver takes some of its memory.
        os.environ.update(CUDA_VISIBLE_DEVICES="-1", HIP_VISIBLE_DEVICES="-1", GGML_DISABLE_VULKAN="1")
    model: LoadedModel | None = None
    try:
        loader = _loader_of(KINDS[message.spec.file.kind])(message, channel.send)
        if isinstance(message, Inspect):
            channel.send(loader.inspect())
            return
        channel.send(loader.planned())
        loader.get_ready()
        model = loader.load(message, channel.receive())
        channel.send(model.info)
        threading.Thread(target=_receive, args=(channel, model), name="receiver", daemon=True).start()
        model.serve()
    except BaseException as error:
        if isinstance(error, HearthError) and not model:
            channel.send(error)
        else:
            log.exception("The engine stopped")
        os._exit(1)


def _loader_of(kind: Kind) -> type[Loader]:
    try:
        loader: type[Loader] = pkgutil.resolve_name(kind.loader)
    except (ImportError, OSError, RuntimeError) as error:
        message = (
            f"Cannot load the library that runs {kind.noun}: {error}. `python app.py doctor` may say why."
        )
        raise HearthError(message) from error
    return loader


def _receive(channel: Channel, model: LoadedModel) -> None:
    def answer(call: Call, work: Callable[[], object]) -> None:
        try:
            value = work()
        except BaseException as error:  # A panic in llguidance is not an Exception.
            value = for_the_user(error).copy()  # Its traceback would keep the request alive, in a cycle.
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
