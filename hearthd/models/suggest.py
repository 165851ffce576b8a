"""Says of each recommended model whether it fits this machine, and how fast it would be."""

import contextlib
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hearthd import __version__, machine
from hearthd.child import Child, describe_exit
from hearthd.errors import HearthError
from hearthd.models import recommended
from hearthd.models.catalog import Entry, hub_repository, normal
from hearthd.models.files import digest, read_json, write_json
from hearthd.models.recommended import Cost, Recommended
from hearthd.protocol.plans import CpuSpeed

_RECORD_VERSION = 1
# A whole model's speed, as a share of the bare products'. `python -m bench.estimates` checks them.
_WRITING_SHARE = 0.9
_READING_SHARE = 0.83
# In tokens a second. Slower writing falls behind a reader, and slower reading makes sources a long wait.
_LEAST_WRITING = 10
_LEAST_READING = 100


def cpu_speed(threads: int) -> CpuSpeed:
    """It is measured once for a machine, which blocks for about a second."""
    if known := known_cpu_speed(threads):
        return known
    speed = measure_cpu(threads)
    if speed.was_quiet:
        with contextlib.suppress(OSError):  # It is then measured again next time.
            write_json(_record_for(threads), _RECORD_VERSION, speed=asdict(speed))
    return speed


def known_cpu_speed(threads: int) -> CpuSpeed | None:
    saved = read_json(_record_for(threads), _RECORD_VERSION).get("speed")
    return CpuSpeed(**saved) if saved else None


def _record_for(threads: int) -> Path:
    identity = digest(machine.cpu_features(), threads, __version__)
    return machine.cache_home() / "speed" / f"{identity}.json"


def measure_cpu(threads: int) -> CpuSpeed:
    child = Child("hearthd.runtime.speed")
    try:
        child.channel.send(threads)
        return child.result(CpuSpeed, lambda _: None)
    except EOFError:
        ending = describe_exit(child.process.wait())
        raise HearthError(f"Timing this machine failed: its process {ending}. Try again.") from None
    finally:
        child.close()


def tokens_a_second(cost: Cost, speed: CpuSpeed) -> tuple[int, int]:
    """Of reading a prompt, and of writing an answer."""
    reading = _READING_SHARE * speed.multiplications_a_second / cost.weights_a_token
    writing = _WRITING_SHARE * speed.bytes_a_second / cost.bytes_a_token
    return round(reading), round(writing)


def entry_for(model: Recommended, entries: Sequence[Entry]) -> Entry | None:
    """The catalog's copy of it, under any name and in any quantization."""
    repos = {normal(model.repo)}
    if model is recommended.DEFAULT:
        repos.add(normal(recommended.EARLIER_DEFAULT_REPO))

    def is_copy(entry: Entry) -> bool:
        if model.kind == "speech":  # One repository holds all the voices.
            return normal(model.name) in normal(entry.source)
        return normal(hub_repository(entry.source)) in repos

    copies = [entry for entry in entries if is_copy(entry)]
    return min(copies, key=lambda entry: entry.is_assistant, default=None)


def suggestions(
    speed: CpuSpeed, memory: int, entries: Sequence[Entry], defaults: Sequence[str]
) -> list[dict[str, Any]]:
    """`memory` is what one model may take, and `defaults` are names. Chat models come first, the best first.

    `suits` marks those that fit and are quick enough. The smallest is never too slow.
    """
    others = [model for model in recommended.EVERY if not model.cost]
    rows = []
    for model in [*reversed(recommended.CHAT), *others]:
        entry = entry_for(model, entries)
        needs = model.cost.memory if model.cost else model.download
        reading, writing = tokens_a_second(model.cost, speed) if model.cost else (None, None)
        is_slow = reading is not None and writing is not None and not _is_quick(reading, writing)
        rows.append(
            {
                "name": model.name,
                "source": model.source,
                "kind": model.kind,
                "note": model.note,
                "language": model.language,
                "download": model.download,
                "memory": needs,
                "fits": needs <= memory,
                "reading": reading,
                "writing": writing,
                "suits": needs <= memory and (not is_slow or model is recommended.FALLBACK),
                "added_as": entry.name if entry else None,
                "default": bool(entry and entry.name in defaults),
            }
        )
    return rows


def _is_quick(reading: int, writing: int) -> bool:
    return reading >= _LEAST_READING and writing >= _LEAST_WRITING
