"""Learns what a model is, and whether it can run here, from a process that does not load its weights."""

import time
from collections.abc import Callable

from hearthd.child import Child, describe_exit
from hearthd.errors import HearthError
from hearthd.protocol.messages import Aborting, Inspect, ModelInfo

RUNTIME = "hearthd.runtime.main"


def inspect(message: Inspect, keep_going: Callable[[], None] = lambda: None) -> ModelInfo:
    """Blocks for about a second. `keep_going` is called meanwhile, and may raise."""
    name = message.spec.file.name
    cause = ""
    deadline = time.monotonic() + message.spec.settings.step_timeout

    def on_other(other: object) -> None:
        nonlocal cause
        keep_going()
        if isinstance(other, Aborting):
            cause = other.cause
        if time.monotonic() > deadline:
            raise HearthError(f"llama.cpp did not finish reading {name} within --step-timeout.")

    child = Child(RUNTIME)
    try:
        child.channel.send(message)
        return child.result(ModelInfo, on_other)
    except EOFError:
        cause = cause or f"its process {describe_exit(child.process.wait())}"
        raise HearthError(f"llama.cpp could not load {name}: {cause}", code="bad_model") from None
    finally:
        child.close()
