"""Understands the many ways in which people name a model."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qs, unquote

from hearthd.errors import HearthError

_HUB = re.compile(r"(https?://)?(www\.)?(huggingface\.co|hf\.co)/|hf://", re.IGNORECASE)
_REPOSITORY = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(/(blob|resolve|tree|raw)/(?P<revision>[^/]+))?(/(?P<inside>.+))?"
)
_FORMS = "Name a GGUF file, a folder, a hub repository (owner/name:Q4_K_M) or a model that Ollama has."


@dataclass(frozen=True)
class Local:
    path: Path
    tag: str = ""


@dataclass(frozen=True)
class Remote:
    repo: str
    tag: str = ""
    revision: str = "main"
    inside: str = ""  # One file or folder of the repository.


def parse(spec: str) -> Local | Remote:
    """What exists on disk wins over a repository of the same name."""
    spec = spec.strip().strip("\"'")
    if not spec:
        raise HearthError(f"The model's name is empty. {_FORMS}")
    if path := _existing(spec):
        return Local(path)
    location, tag = _split_tag(spec)
    if path := _existing(location):
        return Local(path, tag)
    if location.endswith(".safetensors") and (
        config := _existing(str(Path(location).with_name("config.json")))
    ):
        return Local(config.parent, tag)  # The weights may have been deleted since they were converted.
    if hub := _HUB.match(spec):
        return _from_address(spec[hub.end() :])
    if "://" in spec:
        raise HearthError(f"hearthd downloads from huggingface.co only. Download {spec} and name the file.")
    match = _REPOSITORY.fullmatch(location)
    # owner/name/file.gguf is a file on the hub, unless it starts with a folder here: then it is a typo.
    if (
        not match
        or match["repo"].lower().endswith(".gguf")
        or (match["inside"] and _existing(location.split("/")[0]))
    ):
        raise HearthError(f"There is no file or folder {spec}. {_FORMS}")
    return _remote(match, tag)


def parse_hub_name(name: str) -> Remote:
    """For a name that came over the network. It is never taken for a path, and cannot name another host."""
    hub = _HUB.match(name)
    location, tag = _split_tag(name[hub.end() :] if hub else name)
    match = _REPOSITORY.fullmatch(location)
    # Ollama reads a first part that has a dot as a host.
    if (
        not match
        or match["inside"]
        or match["revision"]
        or ".." in location
        or (not hub and "." in location.split("/")[0])
    ):
        raise HearthError(
            "hearthd downloads from huggingface.co only. Name a repository there, like "
            "hf.co/ggml-org/gemma-3-1b-it-GGUF or hf.co/owner/name:Q4_K_M.",
            param="model",
        )
    return Remote(match["repo"], tag)


def _existing(text: str) -> Path | None:
    # Unlike Path's methods, these accept an unknown ~user and an overlong name.
    text = os.path.expanduser(text.removeprefix("file://"))  # noqa: PTH111
    try:
        os.stat(text)  # noqa: PTH116
    except PermissionError as error:
        if text.startswith(("/", ".")):
            raise HearthError(f"Cannot read {text}: {error.strerror}.") from error
        return None
    except (OSError, ValueError):
        return None
    return Path(text).absolute()


def _split_tag(text: str) -> tuple[str, str]:
    match = re.fullmatch(r"(.+):([\w.-]*)", text)
    location, tag = match.groups() if match else (text, "")
    if tag.lower() == "latest":
        tag = ""
    return location.rstrip("/"), tag


def _from_address(address: str) -> Remote:
    path, _, query = address.partition("#")[0].partition("?")
    location, tag = _split_tag(path)
    match = _REPOSITORY.fullmatch(location)
    if not match or location.startswith(("datasets/", "spaces/")):
        raise HearthError(f"huggingface.co/{address} is not the address of a model. {_FORMS}")
    # The hub's file viewer puts the chosen file in the query.
    return _remote(match, tag, parse_qs(query).get("show_file_info", [""])[0])


def _remote(match: re.Match[str], tag: str, viewed: str = "") -> Remote:
    inside = viewed or unquote(match["inside"] or "")
    return Remote(match["repo"], tag, unquote(match["revision"] or "main"), inside)
