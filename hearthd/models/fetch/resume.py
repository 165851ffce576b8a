"""Downloads one file into the Hugging Face cache, going on from where an earlier attempt ended.

The library's own download throws its partial file away. So this one fetches the blob, and the library then
only links it into the snapshot.
"""

import errno
import fcntl
import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from hearthd.errors import HearthError
from hearthd.models.fetch.downloads import UNFINISHED


def bytes_kept(home: Path) -> int:
    """The bytes that a repository's interrupted downloads have left."""
    return sum(path.stat().st_size for path in home.glob(f"blobs/*{UNFINISHED}"))


def download(repo: str, name: str, snapshot: Path, report: Callable[[int], None]) -> None:
    """`report` gets the number of bytes downloaded so far."""

    class Bar(tqdm):
        """Draws nothing."""

        def __init__(self, *_: Any, initial: int = 0, **__: Any) -> None:
            super().__init__(disable=True)  # type: ignore[no-untyped-call]
            self.reached = initial

        def update(self, n: float | None = 1) -> None:
            self.reached += int(n or 0)
            report(self.reached)

    url = huggingface_hub.hf_hub_url(repo, name, revision=snapshot.name)
    metadata = huggingface_hub.get_hf_file_metadata(url, timeout=20)
    etag = metadata.etag or ""
    size = metadata.size or 0
    (snapshot / name).unlink(missing_ok=True)  # A file that exists and is wanted again is damaged.
    # Only weights have a SHA-256 for a name. The hub serves the very largest through another protocol.
    if re.fullmatch("[0-9a-f]{64}", etag) and 0 < size <= constants.MAX_HTTP_DOWNLOAD_SIZE:
        _fetch_blob(url, snapshot.parents[1] / "blobs" / etag, size, Bar)
        huggingface_hub.hf_hub_download(repo, name, revision=snapshot.name)
    else:
        huggingface_hub.hf_hub_download(
            repo, name, revision=snapshot.name, force_download=True, tqdm_class=Bar
        )


def _fetch_blob(url: str, blob: Path, size: int, bar: type[tqdm]) -> None:
    partial = blob.with_suffix(UNFINISHED)
    blob.parent.mkdir(parents=True, exist_ok=True)
    with partial.open("a+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # Another hearthd may be fetching the same file.
        if blob.is_file() and blob.stat().st_size == size:
            partial.unlink(missing_ok=True)
            return
        try:
            kept = min(size, file.seek(0, 2))
            http_get(
                url, file, resume_size=kept, headers=build_hf_headers(), expected_size=size, tqdm_class=bar
            )
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                partial.unlink()  # The server needs that disk too.
            raise
        file.seek(0)
        if hashlib.file_digest(file, "sha256").hexdigest() != blob.name:
            partial.unlink()
            raise HearthError(f"The download of {url} was damaged, and has been deleted. Try again.")
        partial.replace(blob)
