"""Builds the prompt of a plain completion. Control tokens in its text are meant as such."""

from hearthd.errors import HearthError
from hearthd.protocol.requests import GenerationRequest
from hearthd.runtime.llama.vocab import Vocab
from hearthd.runtime.prompt.builder import Prompt, with_bos
from hearthd.runtime.prompt.escaping import ControlTokenEscaper

_CHARACTERS_A_TOKEN = 12  # More than prose ever has. Older text than this allows for is dropped unread.


class RawPromptBuilder:
    def __init__(self, vocab: Vocab, escaper: ControlTokenEscaper) -> None:
        self._vocab = vocab
        self._escaper = escaper

    def prompt(self, request: GenerationRequest, limit: int | None) -> Prompt:
        if isinstance(request.prompt, tuple):
            self._vocab.check(request.prompt, "prompt")
            memory = self._escaper.encode_raw(request.memory, limit)
            return self._framed(request, [*memory.tokens, *request.prompt], memory.whole, limit)
        encoded = self._escaper.encode_raw(request.memory + (request.prompt or ""), limit)
        return self._framed(request, encoded.tokens, encoded.whole, limit)

    def trimmed(self, request: GenerationRequest, whole: Prompt, room: int, limit: int) -> Prompt:
        """Drop the prompt's start in large steps, so that the next requests cut at the same place."""
        memory = self._escaper.encode_raw(request.memory, limit)
        free = room - len(self._framed(request, memory.tokens, memory.whole, limit).tokens)
        if free < 1:
            return whole
        unread = 0
        if isinstance(request.prompt, str):
            stride = _CHARACTERS_A_TOKEN * room
            start = max(len(request.prompt) // stride - 1, 0) * stride
            tokens = self._escaper.encode_raw(request.prompt[start:]).tokens
            unread = start * len(tokens) // max(len(request.prompt) - start, 1)
        else:
            tokens = list(request.prompt or ())
        step = max(free // 4, 1)
        cut = max(-((free - len(tokens)) // step), 0) * step
        kept = self._framed(request, memory.tokens + tokens[cut:], True, limit)
        return Prompt(kept.tokens, dropped_tokens=unread + cut)

    def _framed(
        self, request: GenerationRequest, tokens: list[int], whole: bool, limit: int | None
    ) -> Prompt:
        vocab = self._vocab
        if request.suffix:
            if vocab.fim_prefix is None or vocab.fim_suffix is None or vocab.fim_middle is None:
                raise HearthError(
                    "This model has no fill-in-the-middle tokens, so it cannot use suffix. "
                    "Leave suffix out, or serve a code model.",
                    param="suffix",
                )
            suffix = self._escaper.encode_raw(request.suffix, limit)
            tokens = [vocab.fim_prefix, *tokens, vocab.fim_suffix, *suffix.tokens, vocab.fim_middle]
            whole = whole and suffix.whole
        if not tokens and vocab.bos is not None:
            tokens = [vocab.bos]
        return Prompt(with_bos(vocab, tokens), whole)
