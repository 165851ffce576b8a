"""The prompt cache's files. All reading and writing happens on threads of its own.

A file is a header, its tokens and llama.cpp's state. Anything that does not check out is deleted.
"""

import contextlib
import hashlib
import logging
import os
import struct
import time
import zlib
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from hearthd.protocol.scopes import TAG_BYTES
from hearthd.runtime.engine.tokens import TOKEN_BYTES

log = logging.getLogger(__name__)

_MAGIC = b"hearthd\x02"  # The last byte is the format's version.
_HEADER = struct.Struct("<8s?32sHQI")  # magic, is checkpoint, parent, token bytes, state bytes, CRC-32
_MAX_BACKLOG = 256 << 20


@dataclass(frozen=True, slots=True)
class Address:
    """Names cached state by everything that led to it."""

    checkpoint: bool
    parent: bytes  # The scope's tag, and a hash of the model, the scope and all earlier blocks.
    tokens: bytes

    @property
    def file_name(self) -> str:
        digest = hashlib.blake2b(bytes([self.checkpoint]) + self.parent + self.tokens, digest_size=16)
        return f"{self.parent[:TAG_BYTES].hex()}-{digest.hexdigest()}.kv"

    def file_size(self, state_size: int) -> int:
        return _HEADER.size + len(self.tokens) + state_size

    def checksum(self, state: bytearray) -> int:
        return zlib.crc32(state, zlib.crc32(self.file_name.encode()))


def _read_header(file: BinaryIO) -> tuple[Address, int, int]:
    magic, checkpoint, parent, token_bytes, size, checksum = _HEADER.unpack(file.read(_HEADER.size))
    address = Address(checkpoint, parent, file.read(token_bytes))
    if (
        magic != _MAGIC
        or not token_bytes
        or token_bytes % TOKEN_BYTES
        or address.file_name != Path(file.name).name
        or address.file_size(size) != os.fstat(file.fileno()).st_size
    ):
        raise ValueError("its header is damaged")
    return address, size, checksum


class Disk:
    def __init__(self, folder: Path) -> None:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        self._folder = folder
        # One writer keeps deletes ahead of the writes that they make room for.
        self._writer = ThreadPoolExecutor(1, "cache-writer")
        self._reader = ThreadPoolExecutor(1, "cache-reader")
        self._backlog: dict[Address, bytearray] = {}
        self._failing = False

    def scan(self) -> list[tuple[Address, int]]:
        """Every entry and the size of its state, least recently used first."""
        entries = []
        for path in self._folder.glob("*.part"):
            self._unlink(path)
        for path in self._folder.glob("*.kv"):
            try:
                with path.open("rb") as file:
                    address, size, _ = _read_header(file)
                    entries.append((os.fstat(file.fileno()).st_mtime_ns, address, size))
            except (ValueError, struct.error):
                self._unlink(path)
            except OSError as error:  # No sign of damage: the file may be readable at the next start.
                log.warning("Cannot read the prompt cache file %s: %s", path.name, error.strerror)
        entries.sort(key=lambda entry: entry[0])
        return [(address, size) for _, address, size in entries]

    @property
    def behind(self) -> bool:
        """Whether so much awaits a slow disk that no more should be handed over."""
        return sum(map(len, list(self._backlog.values()))) > _MAX_BACKLOG

    def caught_up(self) -> Future[None]:
        return self._writer.submit(lambda: None)

    def write(self, address: Address, state: bytearray) -> None:
        self._backlog[address] = state
        self._writer.submit(self._write, address, state)

    def read(self, address: Address) -> Future[bytearray | None]:
        """Resolves to None if the file is gone or damaged, and to no bytes if it cannot be read just now."""
        return self._reader.submit(self._read, address)

    def delete(self, address: Address) -> None:
        self._writer.submit(self._unlink, self._folder / address.file_name)

    def close(self, by_age: Iterable[Address]) -> None:
        """Finish writing, and record the order of use in the files' times for the next start."""
        self._reader.shutdown(cancel_futures=True)
        self._writer.shutdown()
        now = time.time_ns()
        for order, address in enumerate(by_age):
            with contextlib.suppress(OSError):
                os.utime(self._folder / address.file_name, ns=(now, now + order * 1000))

    def _write(self, address: Address, state: bytearray) -> None:
        path = self._folder / address.file_name
        part = path.with_suffix(".part")
        checksum = address.checksum(state)
        header = _HEADER.pack(
            _MAGIC, address.checkpoint, address.parent, len(address.tokens), len(state), checksum
        )
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with os.fdopen(os.open(part, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
                file.write(header + address.tokens)
                file.write(state)
            # No fsync: after a power cut the checksum finds what did not reach the disk.
            part.replace(path)
            self._failing = False
        except OSError as error:
            self._unlink(part)
            if not self._failing:
                log.warning("Cannot write the prompt cache in %s: %s", self._folder, error.strerror)
            self._failing = True
        finally:
            self._backlog.pop(address, None)

    def _read(self, address: Address) -> bytearray | None:
        state = self._backlog.get(address)
        if state is not None:
            return state
        try:
            with (self._folder / address.file_name).open("rb") as file:
                _, size, checksum = _read_header(file)
                state = bytearray(size)
                if file.readinto(state) != size or address.checksum(state) != checksum:
                    raise ValueError("its checksum is wrong")
                return state
        except FileNotFoundError:
            return None
        except OSError as error:
            log.warning("Cannot read the prompt cache file %s: %s", address.file_name, error.strerror)
            return bytearray()
        except (ValueError, struct.error) as error:
            log.warning("Discarding the prompt cache file %s: %s", address.file_name, error)
            return None

    @staticmethod
    def _unlink(path: Path) -> None:
        with contextlib.suppress(OSError):
            path.unlink()
