"""Downloads from the Hugging Face hub into its standard cache."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from hearthd import extras
from hearthd.errors import HearthError
from hearthd.models import names
from hearthd.models.convert import checkpoint, importer, speech
from hearthd.models.fetch import downloads, resume
from hearthd.models.files import ProgressCallback, in_words, need_disk
from hearthd.models.source import Remote
from hearthd.protocol.messages import Loading

log = logging.getLogger("hearthd.models")

_REPLY_SECONDS = 20.0
_HEADER_BYTES = 1 << 20  # Enough for about 8,000 tensors.


def fetch(
    source: Remote, store: Path, progress: ProgressCallback, *, embedding: bool, most_bytes: int | None
) -> Path:
    """Returns a GGUF's first shard, or a folder or a voice to convert."""
    # The library's warnings are advice for programmers, printed by its own handler. Failures are exceptions.
    logging.getLogger("huggingface_hub").setLevel(logging.CRITICAL)
    repository = _Repository(source, store, progress)
    if repository.outage and repository.sizes:
        log.warning("%s Trying the copy in the cache.", repository.outage.message)
    try:
        if speech_model := _fetch_speech_model(source, repository):
            return speech_model
        chosen = _choose(source, list(repository.sizes), embedding)
    except HearthError as error:
        raise repository.outage or error from None
    if chosen:
        shards = names.shards(chosen)
        projector = names.own(chosen, list(repository.sizes), names.projectors_among(repository.sizes))[:1]
        size = sum(repository.sizes.get(name, 0) for name in (*shards, *projector))
        if most_bytes is not None and size > most_bytes:
            raise HearthError(
                f"Memory is short for {source.repo}: its files take {in_words(size)}, and at most "
                f"{in_words(most_bytes)} would fit.",
                code="model_too_big",
            )
        repository.download(shards)
        return repository.folder / shards[0]
    try:
        _check_convertible(repository)
    except HearthError as error:
        raise repository.outage or error from None
    repository.download(checkpoint.weight_files(repository.folder))
    return repository.folder


def _fetch_speech_model(source: Remote, repository: "_Repository") -> Path | None:
    listing = list(repository.sizes)
    folder = repository.folder
    if voice := names.choose_voice(listing, source.tag or source.inside, source.repo):
        extras.require_for("speech")
        repository.download([voice, f"{voice}.json"])
        return folder / voice
    if "config.json" not in listing or names.models_among(listing):
        return None
    repository.download(["config.json"])
    if not speech.kind_at(folder):
        return None
    extras.require_for("transcription")
    if names.is_ready_whisper(listing):
        repository.download(list(filter(names.WHISPER_FILES.fullmatch, listing)))
    else:
        repository.download(list(filter(checkpoint.DESCRIPTIONS.fullmatch, listing)))
        repository.download(checkpoint.weight_files(folder))
    return folder


def _check_convertible(repository: "_Repository") -> None:
    """Refuses what cannot be converted before gigabytes are fetched, from the smallest files first."""
    folder = repository.folder
    repository.download(["config.json"])
    importer.check_config(folder)
    repository.download([name for name in repository.sizes if checkpoint.DESCRIPTIONS.fullmatch(name)])
    _, config = importer.describe(folder)
    headers = {folder / name: repository.header(name) for name in checkpoint.weight_files(folder)}
    if all(headers.values()):  # Otherwise the download, or the conversion, will say what is wrong.
        importer.check_tensors(folder, config, headers)


def fetch_side_files(source: Remote, model: str, store: Path, progress: ProgressCallback) -> Path:
    logging.getLogger("huggingface_hub").setLevel(logging.CRITICAL)
    repository = _Repository(source, store, progress)
    if repository.outage:
        raise repository.outage
    repository.download(names.side_files_for(model, list(repository.sizes)))
    return repository.folder


def _choose(source: Remote, listing: list[str], embedding: bool) -> str | None:
    inside = source.inside
    if inside.lower().endswith(".gguf"):
        if inside not in listing:
            raise HearthError(f"{source.repo} has no file {inside}. Check the name, or leave it out.")
        return inside
    if inside and inside not in listing:  # The page of any other file stands for its repository.
        listing = [name for name in listing if name.startswith(inside + "/")]
    location = f"{source.repo}/{inside}".rstrip("/")
    return names.choose_file(listing, source.tag, embedding=embedding, location=location)


def _bound_wait(request: Any) -> None:
    """The hub's client sends a listing with no timeout, and has no setting for one."""
    limits = request.extensions.get("timeout", {})
    request.extensions["timeout"] = {
        name: limits.get(name) or _REPLY_SECONDS for name in ("connect", "read", "write", "pool")
    }


class _Repository:
    """One commit of a repository. While the hub is out of reach, only what the cache holds of it."""

    def __init__(self, source: Remote, store: Path, progress: ProgressCallback) -> None:
        self.repo = source.repo
        self.store = store
        self.progress = progress
        self.outage: HearthError | None = None
        self.home = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=self.repo, repo_type="model"))
        hooks = huggingface_hub.get_session().event_hooks["request"]
        if _bound_wait not in hooks:
            hooks.append(_bound_wait)
        try:
            commit = str(
                huggingface_hub.model_info(self.repo, revision=source.revision, timeout=_REPLY_SECONDS).sha
            )
            self.folder = self.home / "snapshots" / commit
            # Mirrors leave the sizes out of model_info.
            tree = huggingface_hub.list_repo_tree(self.repo, revision=commit, recursive=True)
            self.sizes = {file.path: file.size for file in tree if isinstance(file, huggingface_hub.RepoFile)}
        except Exception as error:  # The HTTP library's errors share no base with the hub's.
            self.outage = _explain(self.repo, error)
            self.folder = self._cached(source.revision)
            files = (file for file in self.folder.rglob("*") if file.is_file())
            self.sizes = {file.relative_to(self.folder).as_posix(): file.stat().st_size for file in files}

    def _cached(self, revision: str) -> Path:
        """A download by commit leaves no reference, so the newest snapshot stands in for main."""
        snapshots = self.home / "snapshots"
        with suppress(OSError):
            return snapshots / (self.home / "refs" / revision).read_text().strip()
        if revision == "main":
            commits = list(snapshots.glob("*"))
            if commits:
                return max(commits, key=lambda folder: folder.stat().st_mtime)
        return snapshots / revision

    def download(self, files: list[str]) -> None:
        if absent := [name for name in files if name not in self.sizes]:
            raise self.outage or HearthError(f"{self.repo} lacks {absent[0]}. Use another repository.")
        wanted = [name for name in files if not self._have(name)]
        if not wanted:
            return
        total = sum(self.sizes[name] for name in wanted)
        before = 0  # The bytes of the files that are already done.
        need_disk(self.home, total - resume.bytes_kept(self.home), f"Downloading {self.repo}")
        stage = f"Downloading {self.repo}" + (f" ({in_words(total)})" if total > 1e7 else "")

        def report(done: int) -> None:
            self.progress(Loading(stage, min(1.0, (before + done) / max(1, total)), total))

        report(0)
        for name in wanted:
            try:
                resume.download(self.repo, name, self.folder, report)
            except HearthError:
                raise
            except Exception as error:
                if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
                    raise  # The disk's fault, not the hub's.
                raise _explain(self.repo, error) from error
            downloads.record(self.store, self.repo, self.folder / name)
            before += self.sizes[name]

    def header(self, name: str) -> bytes:
        """The JSON that lists a safetensors file's tensors. Empty if it needs no download, or cannot be had.

        The hub's own reader would hold the whole file in memory if a mirror ignored the range.
        """
        if self.outage or name not in self.sizes or self._have(name):
            return b""
        url = huggingface_hub.hf_hub_url(self.repo, name, revision=self.folder.name)
        fields = build_hf_headers() | {"Range": f"bytes=0-{_HEADER_BYTES - 1}"}
        start = b""
        with suppress(Exception), huggingface_hub.get_session().stream("GET", url, headers=fields) as reply:
            reply.raise_for_status()
            for chunk in reply.iter_bytes(1 << 16):
                start += chunk
                end = 8 + int.from_bytes(start[:8], "little")
                if end > _HEADER_BYTES:
                    break
                if len(start) >= end:
                    return start[8:end]
        return b""

    def _have(self, name: str) -> bool:
        path = self.folder / name
        return path.is_file() and path.stat().st_size == self.sizes[name]


def _explain(repo: str, error: BaseException) -> HearthError:
    """Tells a refusal, which will be repeated, from an outage."""
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.HFValidationError):
        return HearthError(f"{repo} is neither a folder nor a repository's name. Check its spelling.")
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if isinstance(error, errors.GatedRepoError):
        message = f"{repo} is gated. Accept its terms at https://huggingface.co/{repo} and set HF_TOKEN."
    elif isinstance(error, errors.RevisionNotFoundError):
        message = f"{repo} has no such branch or commit. Check the address."
    elif status in (401, 403, 404, 410, 451):
        message = (
            f"The hub refused {repo} (HTTP {status}). Check its spelling; a private repository needs "
            "HF_TOKEN."
        )
    else:
        cause = f"HTTP {status}" if status else str(error).partition("\n")[0].rstrip(".") or repr(error)
        return HearthError(
            f"Cannot reach the hub for {repo} ({cause}). Check the network, or name a GGUF file on disk.",
            code="hub_unreachable",
        )
    return HearthError(message, code="model_not_found")
