"""Log probabilities in the form that OpenAI's chat and Ollama share."""

from collections.abc import Sequence

from hearthd.api.common.fields import Json
from hearthd.runtime.engine.job import SampledToken
from hearthd.runtime.llama.vocab import Vocab


def described(vocab: Vocab, tokens: Sequence[SampledToken]) -> list[Json]:
    def entry(token: int, logprob: float | None) -> Json:
        piece = vocab.piece(token)
        return {"token": piece.decode(errors="replace"), "logprob": logprob, "bytes": list(piece)}

    return [
        {**entry(token.id, token.logprob), "top_logprobs": [entry(*other) for other in token.alternatives]}
        for token in tokens
        if token.id not in vocab.end_tokens
    ]
