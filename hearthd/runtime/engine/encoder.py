"""Encodes tiles, pausing between the encoder's operations so that other jobs go on.

The other jobs' steps run inside the encoder's callback, on the same thread. A second thread would bring a
second pool of compute threads, which would spin against the first.
"""

import time
from collections.abc import Callable

import numpy as np

from hearthd.protocol.scopes import readable_from
from hearthd.protocol.stats import Stats
from hearthd.runtime.engine.cache.tiers import PromptCache
from hearthd.runtime.engine.job import Job
from hearthd.runtime.engine.tiles import Tile


class TileEncoder:
    def __init__(self, cache: PromptCache, stats: Stats) -> None:
        self._cache = cache
        self._stats = stats

    def encode(
        self, job: Job, tile: Tile, meanwhile: Callable[[], bool], outranked: Callable[[], bool]
    ) -> None:
        """Set the tile's embeddings, unless the job ends first. Other jobs get half of the time."""
        for scope in readable_from(job.scope):
            if saved := self._cache.find_tile(scope, tile.ids):
                tile.embeddings = np.frombuffer(saved, np.float32).reshape(len(tile.ids), -1)
                return
        resumed_at = time.monotonic()
        owed = 0.0

        def go_on() -> bool:
            nonlocal resumed_at, owed
            self._stats.record_progress()
            paused_at = time.monotonic()
            until = paused_at + owed + (paused_at - resumed_at)
            busy = True
            while busy and not job.ended and (time.monotonic() < until or outranked()):
                busy = meanwhile()
            resumed_at = time.monotonic()
            owed = min(0.0, until - resumed_at)  # A step that overruns shortens the next pauses.
            return not job.ended

        tile.embeddings = tile.encode(go_on)
        if tile.embeddings is not None:
            self._stats.encoded_tiles += 1
            self._cache.add_tile(job.scope, tile.ids, bytearray(tile.embeddings.tobytes()))
