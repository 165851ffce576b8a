"""The order of the samplers, which each family of servers lets its clients set in its own way."""

import re
from collections.abc import Mapping
from typing import Any, get_args

from hearthd.protocol.requests import Stage

# llama-server's names in `samplers`, by the letters that may stand for them.
_LLAMA_SERVER = {
    "e": "penalties",
    "d": "dry",
    "s": "top_n_sigma",
    "k": "top_k",
    "y": "typ_p",
    "p": "top_p",
    "m": "min_p",
    "x": "xtc",
    "t": "temperature",
}
_STAGES: tuple[str, ...] = get_args(Stage)
_OTHER_NAMES = {
    "typical_p": "typ_p",
    "typ": "typ_p",
    "nucleus": "top_p",
    "temp": "temperature",
    "tfs_z": "tfs",
}
# By their numbers in `sampler_order`. The penalties, number 6, always come first.
_KOBOLD = (("top_k",), ("top_a",), ("top_p", "min_p"), ("tfs",), ("typ_p",), ("temperature",))


def read_order(data: Mapping[str, Any]) -> dict[str, list[str]]:
    """Fields for a Sampling. Some apps send several servers' fields at once, so the first found counts."""
    samplers = data.get("samplers")
    if isinstance(samplers, str):
        samplers = [_LLAMA_SERVER.get(letter) for letter in samplers]
    if listed := _known_names(samplers):
        skipped = [name for name in _LLAMA_SERVER.values() if name not in listed]
        return {"stages": [name for name in listed if name in _STAGES], "skipped_stages": skipped}

    temperature_last = data.get("temperature_last")
    priority = data.get("sampler_priority")
    if isinstance(priority, str):
        priority = re.split(r"[\s,]+", priority)
    if stages := [name for name in _known_names(priority) if name in _STAGES]:
        return {"stages": _with_temperature_last(stages) if temperature_last is True else stages}

    if stages := _kobold_stages(data.get("sampler_order")):
        return {"stages": stages}
    if temperature_last is False:
        return {"stages": ["temperature"]}
    if temperature_last is True:
        return {"stages": []}  # The usual order, whatever the model's file recommends.
    return {}


def _known_names(names: Any) -> list[str]:
    """The samplers in `names` that hearthd knows, in its spelling and once each."""
    if not isinstance(names, list):
        return []
    spellings = {name: name for name in (*_STAGES, *_LLAMA_SERVER.values())} | _OTHER_NAMES
    known = {_bare(spelling): name for spelling, name in spellings.items()}
    respelt = [known.get(_bare(str(name))) for name in names]
    return [name for name in dict.fromkeys(respelt) if name]


def _bare(name: str) -> str:
    return re.sub("[-_]", "", name.lower())


def _with_temperature_last(stages: list[str]) -> list[str]:
    """Stages that are not named follow in the usual order, which ends with the temperature."""
    return [stage for stage in stages if stage != "temperature"]


def _kobold_stages(order: Any) -> list[str]:
    if not isinstance(order, list):
        return []
    numbers = [number for number in order if number in range(len(_KOBOLD))]
    stages = [stage for number in dict.fromkeys(numbers) for stage in _KOBOLD[int(number)]]
    if not stages:
        return []
    if stages[-1] == "temperature":
        stages = _with_temperature_last(stages)
    return ["top_n_sigma", *stages]
