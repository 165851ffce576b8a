"""Builds the prompt of a plain completion. Control tokens in its text are meant as such."""

from hearthd.errors import HearthError
from hearthd.protocol import Ask
from hearthd.runtime.llama.vocab import Vocab
from hearthd.runtime.prompt.builder import Prompt, with_bos
from hearthd.runtime.prompt.escaping import Shield

_CHARACTERS_A_TOKEN = 12  # More than prose ever has. Older text than this allows for is dropped unread.


class RawPrompter:
    def __init__(self, vocab: Vocab, shield: Shield) -> None:
        self._vocab = vocab
        self._shield = shield

    def prompt(self, ask: Ask, limit: int | None) -> Prompt:
        if isinstance(ask.prompt, tuple):
            self._vocab.check(ask.prompt, "prompt")
            memory = self._shield.encode_raw(ask.memory, limit)
            return self._framed(ask, [*memory.tokens, *ask.prompt], memory.whole, limit)
        encoded = self._shield.encode_raw(ask.memory + (ask.prompt or ""), limit)
        return self._framed(ask, encoded.tokens, encoded.whole, limit)

    def trimmed(self, ask: Ask, whole: Prompt, room: int, limit: int) -> Prompt:
        """Drop the prompt's start in large steps, so that the next requests cut at the same place."""
        memory = self._shield.encode_raw(ask.memory, limit)
        free = room - len(self._framed(ask, memory.tokens, memory.whole, limit).tokens)
        if free < 1:
            return whole
        unread = 0
        if isinstance(ask.prompt, str):
            stride = _CHARACTERS_A_TOKEN * room
            start = max(len(ask.prompt) // stride - 1, 0) * stride
            tokens = self._shield.encode_raw(ask.prompt[start:]).tokens
            unread = start * len(tokens) // max(len(ask.prompt) - start, 1)
        else:
            tokens = list(ask.prompt or ())
        step = max(free // 4, 1)
        cut = max(-((free - len(tokens)) // step), 0) * step
        kept = self._framed(ask, memory.tokens + tokens[cut:], True, limit)
        return Prompt(kept.tokens, dropped_tokens=unread + cut)

    def _framed(self, ask: Ask, tokens: list[int], whole: bool, limit: int | None) -> Prompt:
        vocab = self._vocab
        if ask.suffix:
            if vocab.fim_prefix is None or vocab.fim_suffix is None or vocab.fim_middle is None:
                raise HearthError(
                    "This model has no fill-in-the-middle tokens, so it cannot use suffix. "
                    "Leave suffix out, or serve a code model.",
                    param="suffix",
                )
            suffix = self._shield.encode_raw(ask.suffix, limit)
            tokens = [vocab.fim_prefix, *tokens, vocab.fim_suffix, *suffix.tokens, vocab.fim_middle]
            whole = whole and suffix.whole
        if not tokens and vocab.bos is not None:
            tokens = [vocab.bos]
        return Prompt(with_bos(vocab, tokens), whole)
