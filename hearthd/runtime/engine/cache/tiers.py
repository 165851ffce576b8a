"""Saved model state in RAM and on disk, found by the tokens that produced it.

Sequences are saved in blocks, each addressed by a hash of all before it. So a chat's next turn adds
only its new blocks, common beginnings are stored once, and a lookup does not slow as the cache grows.
"""

from __future__ import annotations

import bisect
import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Callable, Container, Iterable, Iterator, Reversible
from concurrent.futures import Future

from hearthd.protocol.scopes import is_temporary, tag_of
from hearthd.protocol.stats import CACHE_ENTRY_OVERHEAD
from hearthd.runtime.engine.cache.disk import Address, Disk
from hearthd.runtime.engine.tokens import TOKEN_BYTES, common_prefix

BLOCK = 128


def _hash(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()


class Tier:
    """The sizes of the entries in RAM or on disk, least recently used first, kept within a budget."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.used = 0
        self.sizes: OrderedDict[Address, int] = OrderedDict()

    def add(
        self, address: Address, size: int, evict: Callable[[Address], None], keep: Container[Address] = ()
    ) -> bool:
        size += CACHE_ENTRY_OVERHEAD
        if size > self.budget:
            return False
        while self.used + size > self.budget:
            oldest = next(iter(self.sizes))
            if oldest in keep:
                return False
            evict(oldest)
        self.sizes[address] = size
        self.used += size
        return True

    def remove(self, address: Address) -> bool:
        size = self.sizes.pop(address, 0)
        self.used -= size
        return size > 0


class PromptCache:
    """For the engine thread only. `identity` names all that the state depends on besides tokens."""

    def __init__(self, identity: str, ram_budget: int, disk: Disk | None, disk_budget: int) -> None:
        self._identity = identity
        self._disk = disk
        self.ram = Tier(ram_budget)
        self.files = Tier(disk_budget if disk else 0)
        self._states: dict[Address, bytearray] = {}
        # The tokens of the entries that follow each parent, sorted so that common prefixes are adjacent.
        self._index: dict[tuple[bool, bytes], list[bytes]] = {}
        if disk:
            for address, size in disk.scan():
                if self.files.add(address, address.file_size(size), self._leave_disk):
                    self._reindex(address)
                else:
                    disk.delete(address)

    @property
    def enabled(self) -> bool:
        return self.ram.budget > 0 or self.files.budget > 0

    def resize(self, ram_budget: int, disk_budget: int) -> None:
        self.ram.budget = ram_budget
        self.files.budget = disk_budget if self._disk else 0
        for tier, evict in ((self.files, self._leave_disk), (self.ram, self._leave_ram)):
            while tier.used > tier.budget:
                evict(next(iter(tier.sizes)))

    def find_spans(self, scope: str, tokens: array[int]) -> tuple[list[Address], int]:
        """The blocks that cover the longest known prefix, and its length. The last may run on past it."""
        addresses: list[Address] = []
        length = 0
        for parent, block in self._blocks(scope, tokens):
            matches = [(common_prefix(block, other), other) for other in self._neighbours(parent, block)]
            matched, best = max(matches, default=(0, b""))
            if matched:
                addresses.append(Address(False, parent, best))
                length += matched
            if matched < BLOCK:
                break
        return addresses, length

    def find_checkpoint(self, scope: str, tokens: array[int]) -> tuple[Address, int] | None:
        """The latest checkpoint within `tokens`, and its position."""
        for number, (parent, block) in reversed(list(enumerate(self._blocks(scope, tokens)))):
            if (True, parent) not in self._index:
                continue
            for count in range(len(block) // TOKEN_BYTES, 0, -1):
                address = Address(True, parent, block[: count * TOKEN_BYTES])
                if self._holds(address):
                    return address, number * BLOCK + count
        return None

    def read(self, address: Address) -> Future[bytearray | None]:
        """Resolves to None if the entry is gone or damaged."""
        if self._disk and address in self.files.sizes and address not in self._states:
            return self._disk.read(address)
        result: Future[bytearray | None] = Future()
        result.set_result(self._states.get(address))
        return result

    def add_spans(
        self, scope: str, tokens: array[int], save: Callable[[int, int], bytearray]
    ) -> Iterator[None]:
        """Save the blocks that are missing, pausing after each so that the caller can stop early."""
        path: dict[Address, None] = {}  # An ordered set of the blocks so far, which saving must not evict.
        for number, (parent, block) in enumerate(self._blocks(scope, tokens)):
            near = self._neighbours(parent, block)
            known = next((other for other in near if other.startswith(block)), None)
            address = Address(False, parent, known or block)
            path[address] = None
            if known:
                self.touch([address])
                continue
            # If this block extends the last turn's partial block, the partial block is no longer needed.
            for other in near:
                if block.startswith(other):
                    self.discard(Address(False, parent, other))
            start = number * BLOCK
            self._add(address, save(start, start + len(block) // TOKEN_BYTES), path)
            if not self._holds(address):
                break
            yield
        self.touch(path)

    def add_checkpoint(self, scope: str, tokens: array[int], save: Callable[[], bytearray]) -> None:
        *_, (parent, block) = self._blocks(scope, tokens)
        address = Address(True, parent, block)
        if self._holds(address):
            self.touch([address])
        else:
            self._add(address, save())

    def find_tile(self, scope: str, ids: list[int]) -> bytearray | None:
        """A tile's embeddings, which are valid anywhere in a prompt. This call waits for the disk."""
        address = self._tile_address(scope, ids)
        self.touch([address])
        return self.read(address).result()

    def add_tile(self, scope: str, ids: list[int], embeddings: bytearray) -> None:
        address = self._tile_address(scope, ids)
        self.discard(address)  # The tile may be listed with a file that could not be read.
        self._add(address, embeddings)

    def promote(self, address: Address, state: bytearray) -> None:
        """Keep in RAM what was just read from disk."""
        if address not in self._states and self.ram.add(address, len(state), self._leave_ram):
            self._states[address] = state
            self._reindex(address)

    def touch(self, path: Reversible[Address]) -> None:
        # Backwards, so that a chat's last blocks are evicted first. They are useless without the first.
        for address in reversed(path):
            for tier in (self.ram, self.files):
                if address in tier.sizes:
                    tier.sizes.move_to_end(address)

    def discard(self, address: Address) -> None:
        self._leave_ram(address)
        self._leave_disk(address)

    def forget(self, prefix: bytes) -> Future[None]:
        """Discard the entries whose tag starts with `prefix`. The future resolves when the files are gone."""
        for address in [*self._states, *self.files.sizes]:
            if address.parent.startswith(prefix):
                self.discard(address)
        if self._disk:
            return self._disk.caught_up()
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def unlist_files(self, addresses: Iterable[Address]) -> None:
        """Stop using these files without deleting them. Computing their tokens again rewrites them."""
        for address in addresses:
            if self.files.remove(address):
                self._reindex(address)

    def distrust_files(self, addresses: Iterable[Address]) -> None:
        for address in addresses:
            self._leave_disk(address)

    def backlog(self) -> Future[None] | None:
        """If the disk is far behind, a future that resolves when it has caught up. Otherwise None."""
        return self._disk.caught_up() if self._disk and self._disk.behind else None

    def wait_for_disk(self) -> None:
        if backlog := self.backlog():
            backlog.result()

    def close(self, on_progress: Callable[[], None] = lambda: None) -> None:
        if self._disk:
            for address, state in list(self._states.items()):
                if address not in self.files.sizes:
                    self.wait_for_disk()
                    self._write(address, state)
                    on_progress()
            self._disk.close(self.files.sizes)

    def _blocks(self, scope: str, tokens: array[int]) -> Iterator[tuple[bytes, bytes]]:
        tag = tag_of(scope)
        parent = tag + _hash(f"{self._identity}\0{scope}".encode())
        for start in range(0, len(tokens), BLOCK):
            block = tokens[start : start + BLOCK].tobytes()
            yield parent, block
            parent = tag + _hash(parent + block)

    def _tile_address(self, scope: str, ids: list[int]) -> Address:
        parent = tag_of(scope) + _hash(f"{self._identity}\0{scope}\0tiles".encode())
        return Address(checkpoint=True, parent=parent, tokens=_hash(array("i", ids).tobytes()))

    def _neighbours(self, parent: bytes, block: bytes) -> list[bytes]:
        siblings = self._index.get((False, parent), [])
        index = bisect.bisect_left(siblings, block)
        return siblings[max(0, index - 1) : index + 1]

    def _holds(self, address: Address) -> bool:
        return address in self._states or address in self.files.sizes

    def _add(self, address: Address, state: bytearray, keep: Container[Address] = ()) -> None:
        if self.ram.add(address, len(state), self._leave_ram, keep):
            self._states[address] = state
        self._write(address, state, keep)
        self._reindex(address)

    def _write(self, address: Address, state: bytearray, keep: Container[Address] = ()) -> None:
        if not self._disk or self._disk.behind or is_temporary(address.parent):
            return
        if self.files.add(address, address.file_size(len(state)), self._leave_disk, keep):
            self._disk.write(address, state)

    def _leave_ram(self, address: Address) -> None:
        if self.ram.remove(address):
            del self._states[address]
            self._reindex(address)

    def _leave_disk(self, address: Address) -> None:
        if self._disk and self.files.remove(address):
            self._disk.delete(address)
            self._reindex(address)

    def _reindex(self, address: Address) -> None:
        key = address.checkpoint, address.parent
        siblings = self._index.setdefault(key, [])
        index = bisect.bisect_left(siblings, address.tokens)
        is_listed = index < len(siblings) and siblings[index] == address.tokens
        is_held = self._holds(address)
        if is_held and not is_listed:
            siblings.insert(index, address.tokens)
        elif is_listed and not is_held:
            del siblings[index]
        if not siblings:
            del self._index[key]
