"""Models that Ollama or LM Studio has downloaded. They are used where they lie, and never changed."""

import contextlib
import json
import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hearthd.errors import HearthError
from hearthd.models import names
from hearthd.models.options import SAMPLING

log = logging.getLogger("hearthd.models")

_REGISTRY = "registry.ollama.ai"
_LIBRARY = "library"
_OLLAMA_NAME = re.compile(r"((?:\w[\w.-]*/){0,2}\w[\w.-]*)(?::(\w[\w.-]*))?")
_LAYER = "application/vnd.ollama.image."
_FILE_LAYERS = {"lora": "adapter", "projector": "projector"}
_UNUSED_LAYERS = {
    "messages": "messages",
    "template": "TEMPLATE (the GGUF's own serves, or --chat-template-file)",
}
NOT_IN_OLLAMA = (
    " hearthd does not download from Ollama's library: use a GGUF repository on huggingface.co. "
    "`python app.py model import` finds what Ollama has."
)
# Ollama lays these families' files out in its own way. These repositories have files that llama.cpp loads.
_INSTEAD = {
    "gemma3": "ggml-org/gemma-3-4b-it-GGUF",
    "gemma4": "ggml-org/gemma-4-E2B-it-GGUF",
    "gptoss": "ggml-org/gpt-oss-20b-GGUF",
    "qwen35": "unsloth/Qwen3.5-9B-GGUF",
}


@dataclass(frozen=True)
class Foreign:
    name: str
    source: str
    path: Path
    options: dict[str, Any] = field(default_factory=dict)


def ollama_folders() -> list[Path]:
    usual = [Path.home() / ".ollama/models", Path("/usr/share/ollama/.ollama/models")]
    configured = os.environ.get("OLLAMA_MODELS")
    return [Path(configured).expanduser().absolute()] if configured else usual


def lm_studio_folders() -> list[Path]:
    homes = [Path.home() / ".lmstudio", Path.home() / ".cache/lm-studio"]
    with contextlib.suppress(OSError, UnicodeError):
        homes.insert(0, Path((Path.home() / ".lmstudio-home-pointer").read_text().strip()))
    return list(dict.fromkeys((home / "models").resolve() for home in homes))


def in_ollama(name: str) -> Foreign | None:
    match = _OLLAMA_NAME.fullmatch(name)
    if not match:
        return None
    parts = match[1].split("/")
    omitted = [_REGISTRY, _LIBRARY][: 3 - len(parts)]  # A full name is registry/namespace/model.
    location = "/".join([*omitted, *parts, match[2] or "latest"]).lower()
    for folder, manifest in _manifests():
        if manifest.relative_to(folder / "manifests").as_posix().lower() == location:
            return _read_manifest(folder, manifest)
    return None


def everything() -> Iterator[Foreign | HearthError]:
    for folder, manifest in _manifests():
        try:
            yield _read_manifest(folder, manifest)
        except HearthError as error:
            yield error
    files = (str(file) for folder in lm_studio_folders() for file in folder.glob("*/*/**/*"))
    for file in names.models_among(files):
        yield Foreign(names.short_name(file), file, Path(file))


def advice(path: Path, architecture: str) -> str:
    """For a file that llama.cpp cannot load."""
    if not path.name.startswith("sha256-"):
        return ""
    example = f", such as {_INSTEAD[architecture]}" if architecture in _INSTEAD else ""
    return f". Only Ollama reads this layout. Use the same model from huggingface.co{example}."


def _manifests() -> Iterator[tuple[Path, Path]]:
    for folder in ollama_folders():
        try:
            next((folder / "manifests").iterdir(), None)
        except PermissionError:
            log.warning("Cannot read Ollama's models in %s. Add this user to the group that owns it.", folder)
        except OSError:
            continue
        else:
            yield from ((folder, path) for path in sorted(folder.glob("manifests/*/*/*/[!.]*")))


def _read_manifest(folder: Path, manifest: Path) -> Foreign:
    *location, tag = manifest.relative_to(folder / "manifests").parts
    name = "/".join(location).removeprefix(f"{_REGISTRY}/").removeprefix(f"{_LIBRARY}/")
    if tag != "latest":
        name += f":{tag}"
    store = folder / "blobs"
    try:
        blobs = {
            layer["mediaType"].removeprefix(_LAYER): store / Path(layer["digest"].replace(":", "-")).name
            for layer in json.loads(manifest.read_bytes())["layers"] or []
        }
        if "model" not in blobs:
            raise HearthError(f"Ollama's {name} has no GGUF file. It is a cloud model, or in another format.")
        return Foreign(name, name, blobs["model"], _options(name, blobs))
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise HearthError(f"Cannot read Ollama's {name} in {folder}: {error}. Pull it again.") from error


def options_from(parameters: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """A Modelfile's parameters as a model's options, and the names of those with no matching option."""
    rest = dict(parameters)
    options = {key: rest.pop(key) for key in (*SAMPLING, "stop") if key in rest}
    for theirs, ours in (("num_ctx", "ctx"), ("num_predict", "answer_tokens")):
        # Ollama takes zero and less for no limit. A non-number is refused when the options are checked.
        value = rest.pop(theirs, 0)
        if not isinstance(value, int | float) or value > 0:
            options[ours] = value
    return options, list(rest)


def _options(name: str, blobs: dict[str, Path]) -> dict[str, Any]:
    options, left_out = options_from(json.loads(blobs["params"].read_bytes()) if "params" in blobs else {})
    if "system" in blobs:
        options["system_prompt"] = blobs["system"].read_text(errors="replace")
    options |= {key: str(blobs[layer]) for key, layer in _FILE_LAYERS.items() if layer in blobs}
    left_out += [part for layer, part in _UNUSED_LAYERS.items() if layer in blobs]
    if left_out:
        log.warning("These parts of the Modelfile of %s are not used: %s", name, ", ".join(left_out))
    return options
