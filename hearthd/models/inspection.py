"""Learns what a model is, and whether it can run here, from a process that does not load its weights."""

import time
from collections.abc import Callable

from hearthd.child import Child, LogLine, describe_exit
from hearthd.errors import HearthError
from hearthd.protocol.messages import Aborting, Inspect, ModelInfo

RUNTIME = "hearthd.runtime.main"


def inspect(message: Inspect, keep_going: Callable[[], None] = lambda: None) -> ModelInfo:
    """It blocks, for about a second. `keep_going` is called meanwhile, and may raise."""
    name, cause = message.spec.file.name, ""
    deadline = time.monotonic() + message.spec.settings.step_timeout
    child = Child(RUNTIME)
    try:
        child.channel.send(message)
        while time.monotonic() < deadline:
            keep_going()
            match child.channel.receive() if child.channel.has_message(0.2) else None:
                case LogLine() as line:
                    line.write()
                case Aborting(cause):
                    pass
                case ModelInfo() as info:
                    return info
                case HearthError() as error:
                    raise error
        raise HearthError(f"llama.cpp did not finish reading {name} within --step-timeout.")
    except EOFError:
        cause = cause or f"its process {describe_exit(child.process.wait())}"
        raise HearthError(f"llama.cpp could not load {name}: {cause}", code="bad_model") from None
    finally:
        child.close()
