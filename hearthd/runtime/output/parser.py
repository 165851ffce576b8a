"""Parses one answer into reasoning, text and calls, and sets the token mask where it is constrained."""

from hearthd.runtime.grammar.token_mask import Continuation, Phrase, TokenMask
from hearthd.runtime.output.collector import PieceCollector
from hearthd.runtime.output.reasoning import HARMONY, ReasoningTags
from hearthd.runtime.output.spec import OutputSpec
from hearthd.runtime.output.syntaxes import harmony
from hearthd.runtime.output.text_buffer import Parsing, Sink, TextBuffer, discard


class OutputParser:
    def __init__(self, spec: OutputSpec) -> None:
        self.buffer = TextBuffer(spec.alphabet)
        self.output = PieceCollector(spec.alphabet, spec.stops, spec.syntax.new_id)
        self.token_mask = TokenMask(spec.vocab.size, spec.ends)
        self.reasoning_tokens = 0
        self._spec = spec
        self._blank = ""  # White space that is text only if no call follows it.

    def read(self) -> Parsing[None]:
        """Yields for each token, and returns when the answer is complete."""
        spec = self._spec
        if spec.tags is HARMONY and spec.start == "turn":
            yield from self._messages()
        elif spec.tags and spec.start == "reasoning":
            yield from self._think(spec.tags)
        elif spec.constrained:
            yield from self._constrained(spec.tags if spec.start == "turn" else None)
        else:
            # Some models open a block even after the empty one with which the prompt turns thinking off.
            fresh = spec.start != "text"
            yield from self._free(spec.tags if fresh else None, fresh=fresh)

    def close(self) -> None:
        self.buffer.spill(self.buffer.read())
        self.output.text(self._blank)
        self.output.flush()

    def in_text(self) -> bool:
        """False while the tokens can only be a call or a marker, where banned strings do not apply."""
        paths = self.token_mask.paths
        return not paths or "answer" in paths

    def _think(self, tags: ReasoningTags) -> Parsing[None]:
        if (yield from self._reasoning(tags)):
            yield from self._calls()
        elif self._spec.constrained:
            yield from self._constrained(None, newlines=2)
        else:
            yield from self._free(None, fresh=True)

    def _reasoning(self, tags: ReasoningTags) -> Parsing[bool]:
        """True if a call ended the block in place of its closer."""
        budget = self._spec.budget
        self.token_mask.must_go_on = self._spec.constrained
        for _ in self._thoughts(tags):
            if budget is not None and self.reasoning_tokens >= budget and not self.token_mask.paths:
                self.token_mask.paths = {"closer": self._phrase(tags.closer)}
            yield
            self.reasoning_tokens += 1
        self.token_mask.paths.pop("closer", None)
        self.token_mask.must_go_on = False
        return "call" in self.token_mask.paths

    def _thoughts(self, tags: ReasoningTags) -> Parsing[None]:
        buffer, sink = self.buffer, self.output.reasoning
        triggers = self._spec.syntax.reasoning_triggers if self._spec.calls else ()
        yield from buffer.skip("\n")
        while (found := (yield from buffer.until(tags.closer, *triggers, sink=sink))) != tags.closer:
            if self._call_begins(found):
                return
            sink(buffer.read(1))

    def _constrained(self, tags: ReasoningTags | None, newlines: int = 0) -> Parsing[None]:
        """A call or a constrained answer, perhaps after a block of reasoning or a few newlines."""
        spec = self._spec
        gaps = ["\n" * count for count in range(1, newlines + 1)]
        paths: dict[str, Continuation] = {gap: self._phrase(gap) for gap in gaps}
        if tags:
            paths["think"] = self._phrase(tags.opener)
        if spec.calls:
            paths["call"] = spec.calls.start()
        if spec.answer and not spec.must_call:
            paths["answer"] = spec.answer.start()
        choice = yield from self._choose(paths)
        if choice == "call":
            yield from self._calls()
        elif choice == "answer":
            yield from self._answer()
        elif tags and choice == "think":
            yield from self._think(tags)
        else:
            yield from self._constrained(None, newlines - len(choice))

    def _answer(self) -> Parsing[None]:
        assert self._spec.answer
        if self._spec.stops.strings:
            self.output.may_stop = self._spec.answer.start().ends_after
        yield from self._to_the_end(self.buffer.until(sink=self.output.text))

    def _free(self, tags: ReasoningTags | None, *, fresh: bool) -> Parsing[None]:
        spec, buffer = self._spec, self.buffer
        if fresh and (spec.tags or spec.calls):
            yield from buffer.skip(" \n")
        elif fresh and spec.vocab.adds_space:
            yield from buffer.accept(" ")
        buffer.spill = self.output.text
        if tags and (yield from buffer.accept(tags.opener)):
            yield from self._think(tags)
            return
        triggers = spec.syntax.triggers if spec.calls else ()
        if spec.syntax.bare:
            if fresh and self._call_begins((yield from buffer.accept(*triggers))):
                yield from self._calls()
                return
            triggers = ()
        sink: Sink = self._text_before_calls if triggers else self.output.text
        if spec.tags is HARMONY:
            yield from buffer.until(HARMONY.closer, sink=sink)
            return
        markers = (spec.tags.opener, spec.tags.closer) if spec.tags and spec.tags.anywhere else ()
        while True:
            found = yield from buffer.until(*triggers, *markers, sink=sink)
            if spec.tags and found == spec.tags.opener:
                if (yield from self._reasoning(spec.tags)):
                    break
            elif found not in markers:
                if self._call_begins(found):
                    break
                sink(buffer.read(1))
        yield from self._calls()

    def _text_before_calls(self, text: str) -> None:
        text = self._blank + text
        body = text.rstrip()
        self._blank = text[len(body) :]
        self.output.text(body)

    def _call_begins(self, trigger: str | None) -> bool:
        """Put the trigger back and hold the answer to the calls' grammar, unless it has strayed already."""
        if trigger is None or self._spec.calls is None:
            return False
        self.buffer.text = self._spec.alphabet.spell(trigger) + self.buffer.text
        path = self._spec.calls.start()
        if self.buffer.partial or not path.follows(self._spec.alphabet.tokens(self.buffer.text)):
            return False
        self.token_mask.paths = {"call": path}
        return True

    def _calls(self) -> Parsing[None]:
        if self.output.stop_string:
            return
        self._blank, self.buffer.spill = "", discard
        yield from self._to_the_end(self._spec.syntax.read(self.buffer, self.output, self._spec.tools))

    def _messages(self) -> Parsing[None]:
        """gpt-oss answers in a series of messages, and the header of each says what it holds."""
        spec = self._spec
        headers = {"think": HARMONY.opener, "aside": harmony.ASIDE, "final": harmony.FINAL}
        offered = {"think": spec.budget != 0, "aside": not spec.constrained, "final": not spec.must_call}
        while True:
            paths: dict[str, Continuation] = {
                name: self._phrase(headers[name]) for name in headers if offered[name]
            }
            if spec.calls:
                paths["call"] = spec.calls.start()
            choice = yield from self._choose(paths)
            offered[choice] = False
            if choice == "think":
                yield from self._reasoning(HARMONY)
            elif choice == "aside":
                yield from self.buffer.until(HARMONY.closer, sink=self.output.text)
            else:
                break
            yield from self._choose({"header": self._phrase(harmony.NEXT)})
        if choice == "call":
            yield from self._calls()
        elif spec.answer:
            self.token_mask.paths = {"answer": spec.answer.start()}
            yield from self._answer()
        else:
            yield from self.buffer.until(HARMONY.closer, sink=self.output.text)

    def _choose(self, paths: dict[str, Continuation]) -> Parsing[str]:
        """Offer the paths until one is taken. A phrase is read to its end and dropped."""
        self.buffer.read()  # The rest of the token that closed a block was not constrained.
        self.token_mask.paths = paths
        while (choice := self.token_mask.choice()) is None:
            self.buffer.spill = self.output.text if "answer" in self.token_mask.paths else discard
            yield
        self.buffer.spill = discard
        if isinstance(paths[choice], Phrase):
            while not paths[choice].done():
                yield
            self.buffer.read()
            self.token_mask.paths = {}
        return choice

    def _to_the_end(self, parser: Parsing[object]) -> Parsing[None]:
        """Run a parser until the grammar is complete, which spares the step that an end token would take."""
        (path,) = self.token_mask.paths.values()
        for _ in parser:
            if path.done():
                return
            yield

    def _phrase(self, phrase: str) -> Phrase:
        return Phrase(self._spec.alphabet.tokens(self._spec.alphabet.spell(phrase)))
