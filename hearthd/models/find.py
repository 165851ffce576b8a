"""Finds the model to serve. A ready model costs a few small reads: no network and no heavy import."""

import glob
import logging
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from hearthd import machine
from hearthd.errors import HearthError
from hearthd.models import names, recommended, side_files
from hearthd.models.fetch import prepare
from hearthd.models.files import ProgressCallback, digest, read_json, relocated, stamp, write_json
from hearthd.models.header import read_metadata
from hearthd.models.kinds import KINDS, kind_of
from hearthd.models.source import Local, Remote, parse
from hearthd.protocol.messages import Loading, ModelFile

log = logging.getLogger("hearthd.models")

DEFAULT = recommended.DEFAULT.source
FALLBACK = recommended.FALLBACK.source
_HEADROOM = 1 << 30  # What the default model needs beside its files: context, buffers and the server.
_LEFT_ON_DISK = 1_300_000_000  # Its per-layer embeddings at four bits, if the file is mapped.
_CHOICE_VERSION = 1
_SAMPLED_BYTES = 64 << 10


class NotFetchedError(Exception):
    """For a progress callback to raise, if nothing may be downloaded or converted."""


def refuse_to_fetch(_: Loading) -> NoReturn:
    raise NotFetchedError


def find_model(
    spec: str | Remote | None,
    *,
    cache_dir: Path,
    state_dir: Path,
    progress: ProgressCallback,
    embedding: bool = False,
    mmap: bool = True,
) -> ModelFile:
    """Download and convert as needed. With no `spec`, find the built-in default.

    `embedding` only chooses among a repository's quantizations: the file itself says what kind it is.
    `mmap` only bears on whether the default fits.
    """
    store = store_in(cache_dir)
    if spec is None:
        return _default(store, state_dir / "default-model.json", progress, mmap=mmap)
    source = parse(spec) if isinstance(spec, str) else spec
    if isinstance(source, Remote):
        return _prepared(prepare.PrepareTask(source, store, embedding), progress)
    return _local(source, store, embedding, progress)


def source_of_default(model: ModelFile) -> str:
    """The repository that the built-in model of this install came from."""
    repos = (FALLBACK, recommended.EARLIER_DEFAULT_REPO)
    return next((repo for repo in repos if repo.removesuffix("-GGUF").endswith(model.name)), DEFAULT)


def with_side_files(model: ModelFile, repo: str, cache_dir: Path, progress: ProgressCallback) -> ModelFile:
    """Fetches the projector and the head of the commit that the model came from. It asks only once.

    The model serves text whatever happens here.
    """

    def present(model: ModelFile) -> str:
        return " ".join(path.name for path in (model.projector, model.head) if path)

    store = store_in(cache_dir)
    snapshot = side_files.snapshot_of(model.path)
    if (model.projector and model.head) or not (KINDS[model.kind].generates and repo and snapshot):
        return model
    inside = model.path.relative_to(snapshot).as_posix()
    record = store / "downloads" / f"side-files-{digest(repo, snapshot.name, inside)}.json"
    if read_json(record, prepare.VERSION).get("files") == present(model):
        return model
    try:
        prepare.run(prepare.PrepareTask(Remote(repo, revision=snapshot.name), store, beside=inside), progress)
        _remember(record, prepare.VERSION, files=present(unchecked(model.path, model.name, model.kind)))
    except NotFetchedError:
        pass
    except HearthError as error:
        if error.code == "shutting_down":
            raise
        log.warning("%s If %s has a projector or a head, it is fetched next time.", error.message, model.name)
    return unchecked(model.path, model.name, model.kind)


def store_in(cache_dir: Path) -> Path:
    return cache_dir.absolute() / "models"


def require_kind(model: ModelFile, kind: str) -> ModelFile:
    if model.kind == kind:
        return model
    actual = KINDS[model.kind]
    fix = f"Pass it as {actual.flag}." if actual.flag else "Add it with `python app.py model add`."
    raise HearthError(f"{model.name} is {actual.noun}, and not {KINDS[kind].noun}. {fix}")


def check_again(model: ModelFile) -> ModelFile:
    """The file as it is now. If it has changed, its fingerprint makes it a new model to the prompt cache."""
    return require_kind(checked(model.path, model.name), model.kind)


def unchecked(path: Path, name: str, kind: str) -> ModelFile:
    """For a file that was checked when it was put in the catalog. Its size is 0 if it is missing."""
    shards = names.shard_paths(path)
    try:
        size = sum(shard.stat().st_size for shard in shards)
        fingerprint = digest(str(shards[0].resolve()), stamp(shards))
        file = ModelFile(name, shards[0], size, fingerprint, kind)
        if kind == "embedding":
            return replace(file, weights_id=_weights_id(shards[-1]))
        if not KINDS[kind].generates:
            return file
        return replace(file, projector=side_files.projector_of(file.path), head=side_files.head_of(file.path))
    except OSError:
        return ModelFile(name, path, 0, "", kind)


def _weights_id(path: Path) -> str:
    """A GGUF ends with weights, and no two trained models share those."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _SAMPLED_BYTES))
        return digest(file.read(_SAMPLED_BYTES))


def _default(store: Path, choice: Path, progress: ProgressCallback, *, mmap: bool) -> ModelFile:
    fallback = prepare.PrepareTask(Remote(FALLBACK), store)
    undo = f"Choose another with --model, or delete {choice} to try {DEFAULT} again."
    if reason := read_json(choice, _CHOICE_VERSION).get("reason"):
        log.warning("Using the small model %s, as before. The reason was: %s %s", FALLBACK, reason, undo)
        return _prepared(fallback, progress)
    if earlier := _made_earlier(prepare.PrepareTask(Remote(recommended.EARLIER_DEFAULT_REPO), store)):
        return earlier
    try:
        most_bytes = max(0, machine.available_memory() - _HEADROOM + (_LEFT_ON_DISK if mmap else 0))
        return _prepared(prepare.PrepareTask(Remote(DEFAULT), store, most_bytes=most_bytes), progress)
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
    if path.suffix == ".safetensors" or path.name in (
        "config.json",
        "model.safetensors.index.json",
        "model.bin",
    ):
        path = path.parent
    if path.name.endswith((".onnx", ".onnx.json")):
        voice = path.with_name(path.name.removesuffix(".json"))
        inputs = stamp(path.parent.glob(f"{glob.escape(voice.name)}*"))
        return _prepared(prepare.PrepareTask(Local(voice), store, inputs=inputs), progress)
    if not path.is_dir():
        if source.tag:
            raise HearthError(f"{path} is one file, so :{source.tag} cannot apply. Leave it out.")
        return checked(path, names.short_name(path.name))
    try:
        files = sorted(file for file in (*path.glob("*"), *path.glob("*/*")) if file.is_file())
    except OSError as error:
        raise HearthError(f"Cannot read {error.filename}: {error.strerror}.") from error
    listing = [file.relative_to(path).as_posix() for file in files]
    if not source.tag:
        models = names.different_models(listing)
        if len(models) > 1:
            raise HearthError(f"{path} holds several models. Name one of them: {', '.join(models[:10])}.")
    if not names.models_among(listing):
        voice_file = names.choose_voice(listing, source.tag, str(path))
        if voice_file:
            return _local(Local(path / voice_file), store, embedding, progress)
    sources = [
        file
        for file in files
        if file.suffix in (".safetensors", ".json", ".jinja") or file.name == "model.bin"
    ]
    task = prepare.PrepareTask(Local(path.resolve(), source.tag), store, embedding, stamp(sources))
    has_weights = any(file.suffix in (".safetensors", ".gguf") or file.name == "model.bin" for file in files)
    if not has_weights:
        converted = _made_earlier(task)
        if converted:
            return converted  # Deleting the weights to free the disk does not outdate their conversion.
    if not names.is_ready_whisper(listing):
        chosen = names.choose_file(listing, source.tag, embedding=embedding, location=str(path))
        if chosen:
            return checked(path / chosen, names.short_name(chosen))
    return _prepared(task, progress)


def _prepared(task: prepare.PrepareTask, progress: ProgressCallback) -> ModelFile:
    """The file that `task` made last time if it is still sound and current, or else a new one."""
    is_current = read_json(_record_of(task), prepare.VERSION).get("inputs") == task.inputs
    earlier = _made_earlier(task) if is_current else None
    if earlier:
        return earlier
    path = prepare.run(task, progress)
    model = _result_of(task, path)
    _remember(_record_of(task), prepare.VERSION, inputs=task.inputs, file=str(path))
    return model


def _made_earlier(task: prepare.PrepareTask) -> ModelFile | None:
    if file := read_json(_record_of(task), prepare.VERSION).get("file"):
        with suppress(HearthError):
            return _result_of(task, relocated(Path(str(file)), task.store))
    return None


def _record_of(task: prepare.PrepareTask) -> Path:
    return task.store / f"{task.name}-{digest(task.source, task.embedding)}.json"


def _result_of(task: prepare.PrepareTask, path: Path) -> ModelFile:
    model = checked(path, re.sub(r"(?i)[-_.]gguf$", "", task.name))
    if model.kind == "speech":  # One repository holds many voices.
        return replace(model, name=read_metadata(path)["general.name"])
    return model


def _remember(path: Path, version: int, **values: str) -> None:
    try:
        write_json(path, version, **values)
    except OSError as error:
        log.warning("Cannot write %s (%s), so the next start will look again.", path, error.strerror)


def checked(path: Path, name: str) -> ModelFile:
    shards = names.shard_paths(path)
    if len(shards) > 1:
        missing = [shard.name for shard in shards if not shard.exists()]
        if missing:
            raise HearthError(
                f"{name} is split into {len(shards)} shards, and {path.parent} lacks "
                f"{', '.join(missing[:5])}. Download every shard into that folder."
            )
    headers = [read_metadata(shard) for shard in shards]  # Reading a shard's header also checks the shard.
    metadata = headers[0]
    count = metadata.get("split.count") or 1
    if count != len(shards):
        raise HearthError(
            f"{path} is one of {count} shards, but its name does not say so. Keep the shards together "
            "under their own names (NAME-00001-of-0000N.gguf and so on)."
        )
    architecture = metadata.get("general.architecture")
    if architecture in (None, "clip") or metadata.get("general.type") in ("adapter", "imatrix", "mmproj"):
        raise HearthError(f"{path} is a side file (a projector or an adapter). Name the model itself.")
    return unchecked(path, name, kind_of(metadata))
