"""Turns a request into prompt tokens."""

from dataclasses import dataclass

from hearthd.chat.finder import Finder
from hearthd.chat.reply import Reply
from hearthd.chat.request import Ask
from hearthd.chat.shield import Encoded, Shield
from hearthd.chat.template import CHATML, Template
from hearthd.engine.vocab import Vocab
from hearthd.errors import HearthError, context_overflow


@dataclass(frozen=True)
class Prepared:
    tokens: list[int]
    max_tokens: int
    dropped_messages: int
    dropped_tokens: int
    vocab: Vocab
    stops: Finder

    def reply(self) -> Reply:
        return Reply(self.vocab, self.stops)


class Chat:
    def __init__(self, vocab: Vocab, template: str | None, *, context: int, max_output: int | None) -> None:
        self.template_source = template or CHATML
        self.tool_syntax = "generic"
        self.thinks = False
        self._vocab, self._context, self._max_output = vocab, context, max_output
        self._shield = Shield(vocab, self.template_source)
        bos, eos = ("" if t is None else vocab.detokenize([t]) for t in (vocab.bos, vocab.eos))
        self._template = Template(self.template_source, self._shield, bos, eos)

    def prepare(self, ask: Ask) -> Prepared:
        context = min(self._context, ask.max_context or self._context)
        encoded = self._encode(ask, context)
        if len(encoded.tokens) >= context:
            raise context_overflow(len(encoded.tokens), context, at_least=not encoded.whole)
        if not encoded.tokens:
            raise HearthError("The prompt is empty. Send some text.", param="prompt")
        most = min(context - len(encoded.tokens), ask.max_tokens or context, self._max_output or context)
        return Prepared(encoded.tokens, most, 0, 0, self._vocab, Finder(ask.stop))

    def count(self, ask: Ask) -> int:
        return len(self._encode(ask, None).tokens)

    def _encode(self, ask: Ask, limit: int | None) -> Encoded:
        if isinstance(ask.prompt, tuple):
            self._vocab.check(ask.prompt, "prompt")
            return Encoded(list(ask.prompt))
        if ask.prompt is None:
            messages = [{"role": m.role, "content": self._shield.mark(m.content)} for m in ask.messages]
            text = self._template.render(messages, {})
        else:
            text = ask.memory + ask.prompt
        encoded = self._shield.encode(text, limit)
        if self._vocab.add_bos and self._vocab.bos is not None and encoded.tokens[:1] != [self._vocab.bos]:
            encoded.tokens.insert(0, self._vocab.bos)
        return encoded
