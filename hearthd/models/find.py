"""Finds the model to serve. One that is ready costs a few small reads: no network and no heavy import."""

import logging
import re
from contextlib import suppress
from pathlib import Path

from hearthd import machine
from hearthd.errors import HearthError
from hearthd.models import names
from hearthd.models.fetch import prepare
from hearthd.models.files import ProgressCallback, digest, in_words, read_note, stamp, write_note
from hearthd.models.header import read_metadata
from hearthd.models.source import Local, Remote, parse
from hearthd.protocol.messages import ModelFile

log = logging.getLogger("hearthd.models")

DEFAULT = "ggml-org/gemma-4-E2B-it-GGUF"
FALLBACK = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_EMBEDDING = "sentence-transformers/all-MiniLM-L6-v2"
_HEADROOM = 1 << 30  # What the default model needs beside its weights: context, buffers and the server.
_CHOICE_VERSION = 1


def find_model(
    spec: str | None, *, cache_dir: Path, state_dir: Path, progress: ProgressCallback, embedding: bool = False
) -> ModelFile:
    """Download and convert as needed. With no `spec`, find the default model."""
    store = cache_dir.absolute() / "models"
    if spec is None and not embedding:
        return _default(store, state_dir / "default-model.json", progress)
    source = parse(DEFAULT_EMBEDDING if spec is None else spec)
    if isinstance(source, Remote):
        return _prepared(prepare.PrepareTask(source, store, embedding), progress)
    return _local(source, store, embedding, progress)


def check_again(model: ModelFile, *, embedding: bool) -> ModelFile:
    """The file as it is now. If it has changed, its fingerprint makes it a new model to the prompt cache."""
    return _checked(model.path, model.name, embedding)


def check_fits(model: ModelFile, *, gpu_memory: int) -> None:
    memory = machine.available_memory()
    if model.size > memory + gpu_memory:
        gpu = f" and {in_words(gpu_memory)} of GPU memory" if gpu_memory else ""
        raise HearthError(
            f"{model.name} does not fit in memory: its weights take {in_words(model.size)}, and "
            f"{in_words(memory)} of memory{gpu} is free. Choose a smaller model or quantization, "
            "stop other programs, or raise the memory limit of the service or container.",
            code="model_too_big",
        )


def _default(store: Path, choice: Path, progress: ProgressCallback) -> ModelFile:
    fallback = prepare.PrepareTask(Remote(FALLBACK), store)
    undo = f"Choose another with --model, or delete {choice} to try {DEFAULT} again."
    if reason := read_note(choice, _CHOICE_VERSION).get("reason"):
        log.warning("Using the small model %s, as before. The reason was: %s %s", FALLBACK, reason, undo)
        return _prepared(fallback, progress)
    try:
        room = max(0, machine.available_memory() - _HEADROOM)
        return _prepared(prepare.PrepareTask(Remote(DEFAULT), store, room=room), progress)
    except HearthError as error:
        if error.code in ("model_not_found", "model_too_big"):
            log.warning("%s Using the small model %s instead. %s", error.message, FALLBACK, undo)
            model = _prepared(fallback, progress)
            _remember(choice, _CHOICE_VERSION, reason=error.message)
            return model
        if error.code != "hub_unreachable":
            raise
        # An outage says nothing about the next start, so it is not remembered.
        log.warning("%s Trying the small model %s for this run.", error.message, FALLBACK)
        return _prepared(fallback, progress)


def _local(source: Local, store: Path, embedding: bool, progress: ProgressCallback) -> ModelFile:
    path = source.path
    if path.suffix == ".safetensors" or path.name in ("config.json", "model.safetensors.index.json"):
        path = path.parent
    if not path.is_dir():
        if source.tag:
            raise HearthError(f"{path} is one file, so :{source.tag} cannot apply. Leave it out.")
        return _checked(path, names.short_name(path.name), embedding)
    try:
        files = sorted(file for file in (*path.glob("*"), *path.glob("*/*")) if file.is_file())
    except OSError as error:
        raise HearthError(f"Cannot read {error.filename}: {error.strerror}.") from error
    listing = [file.relative_to(path).as_posix() for file in files]
    if not source.tag and len(several := names.different_models(listing)) > 1:
        raise HearthError(f"{path} holds several models. Name one of them: {', '.join(several[:10])}.")
    if chosen := names.choose_file(listing, source.tag, embedding=embedding, place=str(path)):
        return _checked(path / chosen, names.short_name(chosen), embedding)
    inputs = stamp(file for file in files if file.suffix in (".safetensors", ".json", ".jinja"))
    return _prepared(
        prepare.PrepareTask(Local(path.resolve(), source.tag), store, embedding, inputs), progress
    )


def _prepared(task: prepare.PrepareTask, progress: ProgressCallback) -> ModelFile:
    """The file that `task` made last time if it is still sound, or else a new one."""
    name = re.sub(r"(?i)[-_.]gguf$", "", task.name)
    note = task.store / f"{task.name}-{digest(task.source, task.embedding)}.json"
    known = read_note(note, prepare.VERSION)
    if known.get("inputs") == task.inputs:
        with suppress(HearthError):
            return _checked(Path(str(known.get("file"))), name, task.embedding)
    path = prepare.run(task, progress)
    model = _checked(path, name, task.embedding)
    _remember(note, prepare.VERSION, inputs=task.inputs, file=str(path))
    return model


def _remember(path: Path, version: int, **values: str) -> None:
    try:
        write_note(path, version, **values)
    except OSError as error:
        log.warning("Cannot write %s (%s), so the next start will look again.", path, error.strerror)


def _checked(path: Path, name: str, embedding: bool) -> ModelFile:
    shards = [path.with_name(shard) for shard in names.shards(path.name)]
    if len(shards) > 1 and (missing := [shard.name for shard in shards if not shard.exists()]):
        raise HearthError(
            f"{name} is split into {len(shards)} shards, and {path.parent} lacks {', '.join(missing[:5])}. "
            "Download every shard into that folder."
        )
    metadata, *_ = [read_metadata(shard) for shard in shards]
    if (count := metadata.get("split.count") or 1) != len(shards):
        raise HearthError(
            f"{path} is one of {count} shards, but its name does not say so. Keep the shards together "
            "under their own names (NAME-00001-of-0000N.gguf and so on)."
        )
    architecture = metadata.get("general.architecture")
    if architecture in (None, "clip") or metadata.get("general.type") in ("adapter", "imatrix", "mmproj"):
        raise HearthError(f"{path} is a side file (a projector or an adapter). Name the model itself.")
    encoder = metadata.get(f"{architecture}.attention.causal") is False
    if encoder and not embedding:
        raise HearthError(f"{name} makes embeddings and cannot chat. Pass it as --embedding-model.")
    if embedding and not encoder and not metadata.get(f"{architecture}.pooling_type"):
        raise HearthError(f"{name} is not an embedding model. Try --embedding-model {DEFAULT_EMBEDDING}.")
    size = sum(shard.stat().st_size for shard in shards)
    return ModelFile(name, shards[0], size, digest(str(shards[0].resolve()), stamp(shards)))
