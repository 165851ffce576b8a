"""Follows one answer through its reasoning, its text and its calls, steering it where it is constrained."""

from hearthd.runtime.grammar.token_mask import Path, Phrase, Steering
from hearthd.runtime.output.collector import Output
from hearthd.runtime.output.reasoning import HARMONY, Block
from hearthd.runtime.output.spec import Plan
from hearthd.runtime.output.syntaxes import harmony
from hearthd.runtime.output.text_buffer import Feed, Reading, Sink, discard


class Reader:
    def __init__(self, plan: Plan) -> None:
        self.feed = Feed(plan.alphabet)
        self.output = Output(plan.alphabet, plan.stops, plan.syntax.new_id)
        self.steering = Steering(plan.vocab.size, plan.ends)
        self.reasoning_tokens = 0
        self._plan = plan
        self._blank = ""  # White space that is text only if no call follows it.

    def read(self) -> Reading[None]:
        """Yields for each token, and returns when the answer is complete."""
        plan = self._plan
        if plan.block is HARMONY and plan.start == "turn":
            yield from self._messages()
        elif plan.block and plan.start == "reasoning":
            yield from self._think(plan.block)
        elif plan.constrained:
            yield from self._constrained(plan.block if plan.start == "turn" else None)
        else:
            # Some models open a block even after the empty one with which the prompt turns thinking off.
            fresh = plan.start != "text"
            yield from self._free(plan.block if fresh else None, fresh=fresh)

    def close(self) -> None:
        self.feed.spill(self.feed.read())
        self.output.text(self._blank)
        self.output.flush()

    def in_text(self) -> bool:
        """False while the tokens can only be a call or a marker, where banned strings do not apply."""
        paths = self.steering.paths
        return not paths or "answer" in paths

    def _think(self, block: Block) -> Reading[None]:
        yield from self._reasoning(block)
        if self._plan.constrained:
            yield from self._constrained(None, newlines=2)
        else:
            yield from self._free(None, fresh=True)

    def _reasoning(self, block: Block) -> Reading[None]:
        budget = self._plan.budget
        self.steering.must_go_on = self._plan.constrained
        for _ in self._thoughts(block):
            if budget is not None and self.reasoning_tokens >= budget and not self.steering.paths:
                self.steering.paths = {"closer": self._phrase(block.closer)}
            yield
            self.reasoning_tokens += 1
        self.steering.paths = {}
        self.steering.must_go_on = False

    def _thoughts(self, block: Block) -> Reading[None]:
        yield from self.feed.skip("\n")
        yield from self.feed.until(block.closer, sink=self.output.reasoning)

    def _constrained(self, block: Block | None, newlines: int = 0) -> Reading[None]:
        """A call or a constrained answer, perhaps after a block of reasoning or a few newlines."""
        plan = self._plan
        gaps = ["\n" * count for count in range(1, newlines + 1)]
        paths: dict[str, Path] = {gap: self._phrase(gap) for gap in gaps}
        if block:
            paths["think"] = self._phrase(block.opener)
        if plan.calls:
            paths["call"] = plan.calls.start()
        if plan.answer and not plan.must_call:
            paths["answer"] = plan.answer.start()
        choice = yield from self._choose(paths)
        if choice == "call":
            yield from self._calls()
        elif choice == "answer":
            yield from self._answer()
        elif block and choice == "think":
            yield from self._think(block)
        else:
            yield from self._constrained(None, newlines - len(choice))

    def _answer(self) -> Reading[None]:
        assert self._plan.answer
        if self._plan.stops.strings:
            self.output.may_stop = self._plan.answer.start().ends_after
        yield from self._to_the_end(self.feed.until(sink=self.output.text))

    def _free(self, block: Block | None, *, fresh: bool) -> Reading[None]:
        plan, feed = self._plan, self.feed
        if fresh and (plan.block or plan.calls):
            yield from feed.skip(" \n")
        elif fresh and plan.vocab.adds_space:
            yield from feed.accept(" ")
        feed.spill = self.output.text
        if block and (yield from feed.accept(block.opener)):
            yield from self._think(block)
            return
        triggers = plan.syntax.triggers if plan.calls else ()
        if plan.syntax.bare:
            if fresh and self._call_begins((yield from feed.accept(*triggers))):
                yield from self._calls()
                return
            triggers = ()
        sink: Sink = self._text_before_calls if triggers else self.output.text
        if plan.block is HARMONY:
            yield from feed.until(HARMONY.closer, sink=sink)
            return
        tags = (plan.block.opener, plan.block.closer) if plan.block and plan.block.anywhere else ()
        while True:
            found = yield from feed.until(*triggers, *tags, sink=sink)
            if plan.block and found == plan.block.opener:
                yield from self._reasoning(plan.block)
            elif found not in tags:
                if self._call_begins(found):
                    break
                sink(feed.read(1))
        yield from self._calls()

    def _text_before_calls(self, text: str) -> None:
        text = self._blank + text
        body = text.rstrip()
        self._blank = text[len(body) :]
        self.output.text(body)

    def _call_begins(self, trigger: str | None) -> bool:
        """Put the trigger back and hold the answer to the calls' grammar, unless it has strayed already."""
        if trigger is None or self._plan.calls is None:
            return False
        self.feed.text = self._plan.alphabet.spell(trigger) + self.feed.text
        path = self._plan.calls.start()
        if self.feed.partial or not path.follows(self._plan.alphabet.tokens(self.feed.text)):
            return False
        self.steering.paths = {"call": path}
        return True

    def _calls(self) -> Reading[None]:
        if self.output.stop_string:
            return
        self._blank, self.feed.spill = "", discard
        yield from self._to_the_end(self._plan.syntax.read(self.feed, self.output, self._plan.tools))

    def _messages(self) -> Reading[None]:
        """gpt-oss answers in a series of messages, and the header of each says what it holds."""
        plan = self._plan
        headers = {"think": HARMONY.opener, "aside": harmony.ASIDE, "final": harmony.FINAL}
        offered = {"think": plan.budget != 0, "aside": not plan.constrained, "final": not plan.must_call}
        while True:
            paths: dict[str, Path] = {name: self._phrase(headers[name]) for name in headers if offered[name]}
            if plan.calls:
                paths["call"] = plan.calls.start()
            choice = yield from self._choose(paths)
            offered[choice] = False
            if choice == "think":
                yield from self._reasoning(HARMONY)
            elif choice == "aside":
                yield from self.feed.until(HARMONY.closer, sink=self.output.text)
            else:
                break
            yield from self._choose({"header": self._phrase(harmony.NEXT)})
        if choice == "call":
            yield from self._calls()
        elif plan.answer:
            self.steering.paths = {"answer": plan.answer.start()}
            yield from self._answer()
        else:
            yield from self.feed.until(HARMONY.closer, sink=self.output.text)

    def _choose(self, paths: dict[str, Path]) -> Reading[str]:
        """Offer the paths until one is taken. A phrase is read to its end and dropped."""
        self.feed.read()  # The rest of the token that closed a block was not steered.
        self.steering.paths = paths
        while (choice := self.steering.choice()) is None:
            self.feed.spill = self.output.text if "answer" in self.steering.paths else discard
            yield
        self.feed.spill = discard
        if isinstance(paths[choice], Phrase):
            while not paths[choice].done():
                yield
            self.feed.read()
            self.steering.paths = {}
        return choice

    def _to_the_end(self, parser: Reading[object]) -> Reading[None]:
        """Run a parser until the grammar is complete, which spares the step that an end token would take."""
        (path,) = self.steering.paths.values()
        for _ in parser:
            if path.done():
                return
            yield

    def _phrase(self, phrase: str) -> Phrase:
        return Phrase(self._plan.alphabet.tokens(self._plan.alphabet.spell(phrase)))
