"""Log probabilities in the form that OpenAI's chat and Ollama share."""

from collections.abc import Sequence

from hearthd.api.common.fields import Json
from hearthd.protocol.updates import Logprob


def text_of(token: Logprob) -> str:
    return token.token.decode(errors="replace")


def described(tokens: Sequence[Logprob]) -> list[Json]:
    def entry(token: Logprob) -> Json:
        return {"token": text_of(token), "logprob": token.logprob, "bytes": list(token.token)}

    return [
        {**entry(token), "top_logprobs": [entry(other) for other in token.alternatives]}
        for token in tokens
        if not token.ends_turn
    ]
