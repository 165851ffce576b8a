"""Finished responses, kept in memory for `previous_response_id`. Each person sees only their own."""

from collections import Counter, OrderedDict
from dataclasses import dataclass

from hearthd import limits
from hearthd.errors import HearthError


@dataclass(frozen=True, slots=True)
class StoredResponse:
    """Holds only its own input and output, so a chain takes no more room than its conversation."""

    previous: str | None
    items: bytes  # Its input and its output, as a JSON list.
    response: bytes


class ResponseStore:
    """When the store is full, the person who holds the most loses their least recently used response."""

    def __init__(
        self, most_bytes: int = limits.STORED_RESPONSE_BYTES, most_responses: int = limits.STORED_RESPONSES
    ) -> None:
        self._most_bytes = most_bytes
        self._least_weight = most_bytes // most_responses  # So that one limit bounds the count too.
        self._responses: dict[str, OrderedDict[str, StoredResponse]] = {}
        self._weights: Counter[str] = Counter()

    def get(self, person_id: str, identity: str) -> StoredResponse:
        response = self._responses.get(person_id, OrderedDict()).get(identity)
        if response is None:
            raise HearthError(
                "No response with that id is stored for you. Responses are kept in memory, until a "
                "restart or until room runs out. Send the whole conversation as input.",
                status=404,
                code="response_not_found",
            )
        return response

    def chain(self, person_id: str, identity: str | None) -> list[StoredResponse]:
        """The responses that lead to `identity`, oldest first."""
        responses = []
        while identity is not None:
            responses.append(self.get(person_id, identity))
            identity = responses[-1].previous
        return responses[::-1]

    def add(self, person_id: str, identity: str, response: StoredResponse) -> None:
        responses = self._responses.setdefault(person_id, OrderedDict())
        responses[identity] = response
        self._weights[person_id] += self._weight(response)
        # Ancestors count as more recently used, so a chain is dropped from its end and the rest stays usable.
        earlier = response.previous
        while earlier is not None and earlier in responses:
            responses.move_to_end(earlier)
            earlier = responses[earlier].previous
        while self._weights.total() > self._most_bytes:
            [(largest, _)] = self._weights.most_common(1)
            self.delete(largest, next(iter(self._responses[largest])))

    def delete(self, person_id: str, identity: str) -> None:
        self._weights[person_id] -= self._weight(self.get(person_id, identity))
        del self._responses[person_id][identity]
        if not self._responses[person_id]:
            del self._responses[person_id]
            del self._weights[person_id]

    def forget(self, person_id: str) -> None:
        self._responses.pop(person_id, None)
        del self._weights[person_id]

    def _weight(self, response: StoredResponse) -> int:
        return max(len(response.items) + len(response.response), self._least_weight)
