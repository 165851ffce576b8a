"""Finished responses, kept in memory for `previous_response_id`. Each person sees only their own."""

from collections import Counter, OrderedDict
from dataclasses import dataclass

from hearthd import limits
from hearthd.errors import HearthError


@dataclass(frozen=True, slots=True)
class Turn:
    """Holds only what is new in it, so a chain takes no more room than its conversation."""

    previous: str | None
    items: bytes  # Its input and its output, as a JSON list.
    response: bytes


class ResponseStore:
    """When it is full, whoever holds the most loses what they have used least recently."""

    def __init__(
        self, most_bytes: int = limits.STORED_RESPONSE_BYTES, most_turns: int = limits.STORED_RESPONSES
    ) -> None:
        self._room = most_bytes
        self._least_weight = most_bytes // most_turns  # So that one limit bounds the count too.
        self._turns: dict[str, OrderedDict[str, Turn]] = {}
        self._weights: Counter[str] = Counter()

    def get(self, owner: str, identity: str) -> Turn:
        turn = self._turns.get(owner, OrderedDict()).get(identity)
        if turn is None:
            raise HearthError(
                "No response with that id is stored for you. Responses are kept in memory, until a "
                "restart or until room runs out. Send the whole conversation as input.",
                status=404,
                code="response_not_found",
            )
        return turn

    def chain(self, owner: str, identity: str | None) -> list[Turn]:
        """The turns that lead to `identity`, oldest first."""
        turns = []
        while identity is not None:
            turns.append(self.get(owner, identity))
            identity = turns[-1].previous
        return turns[::-1]

    def add(self, owner: str, identity: str, turn: Turn) -> None:
        turns = self._turns.setdefault(owner, OrderedDict())
        turns[identity] = turn
        self._weights[owner] += self._weight(turn)
        # Earlier turns count as used later, so a chain is dropped from its end and stays whole meanwhile.
        earlier = turn.previous
        while earlier is not None and earlier in turns:
            turns.move_to_end(earlier)
            earlier = turns[earlier].previous
        while self._weights.total() > self._room:
            [(largest, _)] = self._weights.most_common(1)
            self.delete(largest, next(iter(self._turns[largest])))

    def delete(self, owner: str, identity: str) -> None:
        self._weights[owner] -= self._weight(self.get(owner, identity))
        del self._turns[owner][identity]
        if not self._turns[owner]:
            del self._turns[owner], self._weights[owner]

    def forget(self, owner: str) -> None:
        self._turns.pop(owner, None)
        del self._weights[owner]

    def _weight(self, turn: Turn) -> int:
        return max(len(turn.items) + len(turn.response), self._least_weight)
