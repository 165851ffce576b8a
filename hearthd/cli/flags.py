"""The settings as flags, laid out for --help."""

import argparse
from collections.abc import Collection
from typing import Any

from settings import TABLES, Settings, default_of, flag_of, is_list

# How --help groups the settings, the most wanted first. The rest come last.
_GROUPS = {
    "everyday settings": (
        "model",
        "embedding_model",
        "draft_model",
        "port",
        "host",
        "ctx",
        "config",
        "state_dir",
        "backup_dir",
    ),
    "access": ("api_key", "cors_origin", "trust_network", "trust_admin", "trust_host", "tls_cert", "tls_key"),
    "memory and GPUs": (
        *("model_memory", "idle_unload", "cache_ram", "cache_disk", "kv_type"),
        *("gpu_layers", "cpu_experts", "device", "tensor_split", "rpc", "mmap", "mlock"),
    ),
}
_METAVARS = {
    "NAME": ("model", "draft_model", "embedding_model", "device", "trust_host", "time_zone", "libraries"),
    "FILE": ("config", "chat_template_file", "lora", "projector", "tls_cert", "tls_key"),
    "SIZE": ("model_memory", "cache_ram", "cache_disk"),
    "TIME": ("idle_unload", "step_timeout"),
    "N": (
        *("port", "ctx", "parallel", "threads", "batch", "gpu_layers", "cpu_experts"),
        *("queue", "max_tokens", "picture_tokens", "answer_tokens", "top_k", "repeat_last_n", "seed"),
    ),
    "TEXT": ("system_prompt", "stop"),
    "X": ("temperature", "top_p", "min_p", "typical_p"),
}


def add_flags(
    parser: argparse.ArgumentParser, *, only: Collection[str] | None = None, without: Collection[str] = ()
) -> None:
    """Settings that are not in `only` are accepted, but left out of the help."""
    grouped = {name for names in _GROUPS.values() for name in names}
    others = tuple(name for name in Settings.model_fields if name not in {*grouped, *TABLES})
    for title, names in (_GROUPS | {"other settings": others}).items():
        group = parser.add_argument_group(title) if only is None else parser
        for name in names:
            if name in without:
                continue
            details = _flag_details(name)
            if only is not None and name not in only:
                details["help"] = argparse.SUPPRESS
            group.add_argument(flag_of(name), default=argparse.SUPPRESS, **details)


def metavar_of(name: str) -> str:
    for metavar, names in _METAVARS.items():
        if name in names:
            return metavar
    return name.rpartition("_")[2].upper()


def _flag_details(name: str) -> dict[str, Any]:
    metavar = metavar_of(name)
    if name == "config":
        return {"help": "A TOML file of settings", "metavar": metavar}
    field = Settings.model_fields[name]
    text = f"{field.description} ({'repeatable; ' if is_list(name) else ''}default: {default_of(name)})"
    if field.annotation is bool:
        return {"help": text, "action": argparse.BooleanOptionalAction}
    return {"help": text, "action": "append" if is_list(name) else "store", "metavar": metavar}
