"""Parses one answer into reasoning, text and calls, and sets the token mask where it is constrained."""

from dataclasses import dataclass

from hearthd.runtime.grammar.token_mask import Continuation, Phrase, TokenMask
from hearthd.runtime.output.collector import PieceCollector
from hearthd.runtime.output.reasoning import HARMONY, ReasoningTags
from hearthd.runtime.output.spec import OutputSpec
from hearthd.runtime.output.syntaxes import harmony
from hearthd.runtime.output.text_buffer import Parsing, Sink, TextBuffer, discard


@dataclass
class _HeldCalls:
    """Calls inside a thought. They count only if the thought or the turn ends with them."""

    output: PieceCollector
    text: str  # The calls as the model wrote them. They become reasoning if the model keeps thinking.
    tokens: int = 0


class OutputParser:
    def __init__(self, spec: OutputSpec) -> None:
        self.buffer = TextBuffer(spec.marker_characters)
        self.output = PieceCollector(spec.marker_characters, spec.stops, spec.syntax.new_id)
        self.token_mask = TokenMask(spec.vocab.size, spec.ends)
        self.reasoning_tokens = 0
        self.budget = spec.budget
        self._spec = spec
        self._held: _HeldCalls | None = None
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

    def end_turn(self) -> None:
        """The model has ended its turn by itself."""
        if self._held and not self.buffer.text:
            self._make_held_calls()

    def close(self) -> None:
        if self._held:
            self.buffer.read()
            self._hold_no_longer()
        self.buffer.spill(self.buffer.read())
        self.output.text(self._blank)
        self.output.flush()

    def in_text(self) -> bool:
        """False while the tokens can only be a call or a marker, where banned strings do not apply."""
        paths = self.token_mask.paths
        return not paths or "answer" in paths

    def _think(self, tags: ReasoningTags) -> Parsing[None]:
        yield from self._reasoning(tags)
        if self.output.calls:
            return
        if self._spec.constrained:
            yield from self._constrained(None, newlines=2)
        else:
            yield from self._free(None, fresh=True)

    def _reasoning(self, tags: ReasoningTags) -> Parsing[None]:
        """Reads one block, and closes it for the model when the budget is spent."""
        self.token_mask.must_go_on = self._spec.constrained
        for _ in self._thoughts(tags):
            is_spent = self.budget is not None and self.reasoning_tokens >= self.budget
            if is_spent and not self.token_mask.paths and not self._held:
                # Without the newline that it was trained on, a model may not see that its thought has ended.
                newline = "\n" if tags.gap else ""
                self.token_mask.paths = {"closer": self._phrase(newline + tags.closer)}
            unread = len(self.buffer.text)
            yield
            if self._held:
                self._held.text += self.buffer.text[unread:]
                self._held.tokens += 1
            else:
                self.reasoning_tokens += 1
        self.token_mask.paths.pop("closer", None)
        self.token_mask.must_go_on = False

    def _thoughts(self, tags: ReasoningTags) -> Parsing[None]:
        buffer = self.buffer
        sink = self.output.reasoning
        triggers = self._spec.syntax.reasoning_triggers if self._spec.calls else ()
        yield from buffer.skip("\n")
        while not self.output.calls:
            marker = yield from buffer.until(tags.closer, *triggers, sink=sink)
            if marker == tags.closer:
                return
            if self._call_begins(marker):
                yield from self._calls_in_thought(tags)
            else:
                sink(buffer.read(1))

    def _calls_in_thought(self, tags: ReasoningTags) -> Parsing[None]:
        spec = self._spec
        buffer = self.buffer
        mask = self.token_mask
        held = _HeldCalls(PieceCollector(spec.marker_characters, spec.stops, spec.syntax.new_id), buffer.text)
        self._held = held
        while True:
            yield from spec.syntax.read_call(buffer, held.output, spec.tools)
            may_call_again = not mask.paths["call"].done()
            # The model is now free to end its turn, close the thought, call again or think on.
            mask.paths = {}
            mask.must_go_on = False
            yield from buffer.skip(" \n")
            marker = yield from buffer.accept(tags.closer, *spec.syntax.reasoning_triggers)
            if marker == tags.closer or (marker and not may_call_again):
                self._make_held_calls()
                return
            if not self._call_begins(marker):
                self._hold_no_longer()
                mask.must_go_on = spec.constrained
                return

    def _make_held_calls(self) -> None:
        assert self._held
        self.output.take_calls(self._held.output)
        self._held = None

    def _hold_no_longer(self) -> None:
        """The calls were only a part of the reasoning."""
        assert self._held
        self.output.reasoning(self._held.text.removesuffix(self.buffer.text))
        self.reasoning_tokens += self._held.tokens
        self._held = None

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
        spec = self._spec
        buffer = self.buffer
        if fresh and (spec.tags or spec.calls):
            yield from buffer.skip(" \n")
        elif fresh and spec.vocab.adds_space:
            yield from buffer.accept(" ")
        buffer.spill = self.output.text
        if tags and (yield from buffer.accept(tags.opener)):
            yield from self._think(tags)
            return
        if fresh and (yield from self._untagged_call_begins()):
            yield from self._untagged_calls()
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
            marker = yield from buffer.until(*triggers, *markers, sink=sink)
            if spec.tags and marker == spec.tags.opener:
                yield from self._reasoning(spec.tags)
                if self.output.calls:
                    return
            elif marker not in markers:
                if self._call_begins(marker):
                    break
                sink(buffer.read(1))
        yield from self._calls()

    def _untagged_call_begins(self) -> Parsing[bool]:
        """Whether a call begins without its tags. The parser and grammar then go on as if it had them."""
        starts = self._spec.syntax.untagged_starts(self._spec.tools)
        match = yield from self.buffer.peek_with_any_spacing(*starts)
        if match is None:
            return False
        start, following = match
        as_written = self.buffer.text
        # The grammar wants one space before the arguments. If nothing follows yet, the model writes it.
        self.buffer.text = f" {following.strip()}" if following else ""
        if self._call_begins(starts[start]):
            return True
        self.buffer.text = as_written
        return False

    def _untagged_calls(self) -> Parsing[None]:
        """Untagged calls come in a list or on separate lines, so the grammar holds only inside each call."""
        spec = self._spec
        while True:
            yield from spec.syntax.read_untagged_call(self.buffer, self.output, spec.tools)
            self.token_mask.paths = {}
            if not spec.parallel_calls or not (yield from self._another_untagged_call_begins()):
                return

    def _another_untagged_call_begins(self) -> Parsing[bool]:
        """Drops whatever lies between two calls. A blank line ends the calls."""
        while (yield from self.buffer.until("{", "\n\n")) == "{":
            self.buffer.unread("{")
            if (yield from self._untagged_call_begins()):
                return True
            self.buffer.read(1)
        return False

    def _text_before_calls(self, text: str) -> None:
        text = self._blank + text
        body = text.rstrip()
        self._blank = text[len(body) :]
        self.output.text(body)

    def _call_begins(self, trigger: str | None) -> bool:
        """Put the trigger back and hold the answer to the calls' grammar, unless it has strayed already."""
        if trigger is None or self._spec.calls is None:
            return False
        self.buffer.unread(trigger)
        path = self._spec.calls.start()
        if self.buffer.partial or not path.follows(self._spec.marker_characters.tokens(self.buffer.text)):
            return False
        self.token_mask.paths = {"call": path}
        return True

    def _calls(self) -> Parsing[None]:
        if self.output.stop_string:
            return
        self._blank = ""
        self.buffer.spill = discard
        yield from self._to_the_end(self._each_call())

    def _each_call(self) -> Parsing[None]:
        """After a call the turn ends, unless the model begins another of its own accord."""
        syntax = self._spec.syntax
        while True:
            yield from syntax.read_call(self.buffer, self.output, self._spec.tools)
            self.token_mask.voluntary = "call"
            yield from self.buffer.until(syntax.next_call)
            if syntax.next_call == ",":
                # The mask may have chosen the token that ended the call, and a comma can be a part of it.
                yield from self.buffer.skip(" \n")
            self.buffer.unread(syntax.next_call)
            self.token_mask.voluntary = None

    def _messages(self) -> Parsing[None]:
        """gpt-oss answers in a series of messages, and the header of each says what it holds."""
        spec = self._spec
        headers = {"think": HARMONY.opener, "aside": harmony.ASIDE, "final": harmony.FINAL}
        offered = {"think": self.budget != 0, "aside": not spec.constrained, "final": not spec.must_call}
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
        """Offer the paths until the model takes one. A phrase is read to its end and dropped."""
        self.buffer.read()  # The rest of the token that closed a block was not constrained.
        self.token_mask.paths = paths
        self.token_mask.voluntary = None if self._spec.must_call else "call"
        choice = self.token_mask.choice()
        while choice is None:
            self.buffer.spill = self.output.text if "answer" in self.token_mask.paths else discard
            yield
            choice = self.token_mask.choice()
        self.token_mask.voluntary = None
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
        return Phrase(self._spec.marker_characters.tokens(self._spec.marker_characters.spell(phrase)))
