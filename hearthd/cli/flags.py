"""The settings as flags, laid out for --help."""

import argparse
from collections.abc import Collection
from typing import Any

from settings import TABLES, Settings, default_of, flag_of, is_list

# How --help groups the settings, the most wanted first. The rest come last.
_GROUPS = {
    "everyday settings": ("model", "embedding_model", "port", "host", "ctx", "config", "state_dir"),
    "access": ("api_key", "cors_origin", "trust_network", "trust_admin", "trust_host", "tls_cert", "tls_key"),
    "memory and GPUs": (
        *("model_memory", "idle_unload", "cache_ram", "cache_disk", "kv_type"),
        *("gpu_layers", "cpu_experts", "device", "tensor_split", "rpc", "mmap", "mlock"),
    ),
}
_METAVARS = {
    "NAME": ("model", "embedding_model", "device", "trust_host"),
    "FILE": ("config", "chat_template_file", "lora", "projector", "tls_cert", "tls_key"),
    "SIZE": ("model_memory", "cache_ram", "cache_disk"),
    "TIME": ("idle_unload", "step_timeout"),
    "N": (
        *("port", "ctx", "parallel", "threads", "batch", "gpu_layers", "cpu_experts"),
        *("queue", "max_tokens", "picture_tokens"),
    ),
}


def add_flags(
    parser: argparse.ArgumentParser, *, hidden: bool = False, without: Collection[str] = ()
) -> None:
    grouped = {name for names in _GROUPS.values() for name in names}
    others = tuple(name for name in Settings.model_fields if name not in {*grouped, *TABLES})
    for title, names in (_GROUPS | {"other settings": others}).items():
        group = parser if hidden else parser.add_argument_group(title)
        for name in [name for name in names if name not in without]:
            details = _flag_details(name)
            if hidden and name not in ("config", "state_dir"):
                details["help"] = argparse.SUPPRESS
            group.add_argument(flag_of(name), default=argparse.SUPPRESS, **details)


def _flag_details(name: str) -> dict[str, Any]:
    metavar = next(
        (word for word, names in _METAVARS.items() if name in names), name.rpartition("_")[2].upper()
    )
    if name == "config":
        return {"help": "A TOML file of settings", "metavar": metavar}
    field = Settings.model_fields[name]
    text = f"{field.description} ({'repeatable; ' if is_list(name) else ''}default: {default_of(name)})"
    if field.annotation is bool:
        return {"help": text, "action": argparse.BooleanOptionalAction}
    return {"help": text, "action": "append" if is_list(name) else "store", "metavar": metavar}
