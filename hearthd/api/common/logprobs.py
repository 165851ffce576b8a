"""Log probabilities in the form that OpenAI's chat and Ollama share."""

import orjson

from hearthd.api.common.fields import Json
from hearthd.protocol.updates import Logprob


def text_of(token: Logprob) -> str:
    return token.token.decode(errors="replace")


def written(value: object) -> orjson.Fragment:
    """Serializes early: JSON takes a tenth of the memory of its objects, and no time when it is sent."""
    return orjson.Fragment(bytes(memoryview(orjson.dumps(value))))


def described(token: Logprob | None) -> list[orjson.Fragment]:
    """One entry, or none for the token that ends a turn."""

    def entry(token: Logprob) -> Json:
        return {"token": text_of(token), "logprob": token.logprob, "bytes": list(token.token)}

    if not token or token.ends_turn:
        return []
    return [written({**entry(token), "top_logprobs": list(map(entry, token.alternatives))})]
