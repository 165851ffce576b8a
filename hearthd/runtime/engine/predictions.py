"""Remembers which token the model found likeliest after each short run of tokens, and guesses from that."""

from array import array
from collections import OrderedDict
from collections.abc import Sequence

from hearthd.protocol.scopes import is_stored_chat, person_prefix, tag_of
from hearthd.runtime.engine.drafters import Acceptance, Guess

_SLOTS = 1 << 17  # 13 bytes each. A newer run replaces the run in its slot.
_MOST_TABLES = 8
_MOST_VOTES = 4
_MOST_GUESSES = 4
_MEMORY = 200
# How often a prediction is right, by its run's length: with one vote, and with more.
_EXPECTED = {1: (0.12, 0.3), 2: (0.25, 0.5), 3: (0.35, 0.65)}


class Predictions:
    """A hash table from short runs of tokens to the token that the model found likeliest after them.

    A prediction gains a vote when the model repeats it, and loses a vote when the model predicts otherwise.
    """

    def __init__(self) -> None:
        self.tags: set[bytes] = set()  # The tags of the scopes whose words this table may hold.
        self.clear()

    def clear(self) -> None:
        """Empty the table, also for running answers that use it."""
        self._runs = array("q", [0]) * _SLOTS  # The runs' hashes.
        self._tokens = array("i", [0]) * _SLOTS
        self._votes = array("b", [0]) * _SLOTS
        self._acceptances = {
            length: [Acceptance(rate, _MEMORY) for rate in rates] for length, rates in _EXPECTED.items()
        }

    def learn(self, tokens: Sequence[int], likeliest: int) -> None:
        for length in _EXPECTED:
            run = hash(tuple(tokens[-length:]))
            slot = run % _SLOTS
            is_known = self._runs[slot] == run
            if is_known and self._tokens[slot] == likeliest:
                self._votes[slot] = min(self._votes[slot] + 1, _MOST_VOTES)
            elif is_known and self._votes[slot] > 1:
                self._votes[slot] -= 1
            else:
                self._runs[slot] = run
                self._tokens[slot] = likeliest
                self._votes[slot] = 1

    def guesses(self, tokens: Sequence[int]) -> list[Guess]:
        latest = list(tokens[-max(_EXPECTED) :])
        guesses: list[Guess] = []
        while len(guesses) < _MOST_GUESSES:
            guess = self._best_after(latest)
            if guess is None:
                break
            guesses.append(guess)
            latest.append(guess.token)
        return guesses

    def _best_after(self, tokens: Sequence[int]) -> Guess | None:
        candidates = []
        for length, (once, repeatedly) in self._acceptances.items():
            run = hash(tuple(tokens[-length:]))
            slot = run % _SLOTS
            if self._runs[slot] == run:
                candidates.append(Guess(self._tokens[slot], repeatedly if self._votes[slot] > 1 else once))
        return max(candidates, key=lambda guess: guess.acceptance.rate, default=None)


class PredictionTables:
    """People never share a table: it holds a person's words, which an answer's speed would reveal.

    Each of the prompt cache's scopes has its own table, except that a person's stored chats share a table.
    Tables are kept only in RAM.
    """

    def __init__(self) -> None:
        self._tables: OrderedDict[bytes, Predictions] = OrderedDict()

    def of(self, scope: str) -> Predictions:
        tag = tag_of(scope)
        key = person_prefix(tag) if is_stored_chat(scope) else tag
        if key not in self._tables:
            self._tables[key] = Predictions()
        self._tables.move_to_end(key)
        if len(self._tables) > _MOST_TABLES:
            _, oldest = self._tables.popitem(last=False)
            oldest.clear()
        self._tables[key].tags.add(tag)
        return self._tables[key]

    def forget(self, prefix: bytes) -> None:
        """One chat's words cannot be taken out of a table, so the whole table is emptied."""
        for table in self._tables.values():
            if any(tag.startswith(prefix) for tag in table.tags):
                table.clear()
