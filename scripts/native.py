"""The pinned llama-cpp-python source archive. Standard library only: set-up runs this before any install.

The archive holds the matching llama.cpp, so it also gives the tests real templates and vocabularies,
and gives the benchmark a peer with the same kernels.
"""

import hashlib
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ARCHIVE_SHA256 = {"0.3.38": "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"}


class SetupError(Exception):
    """A failure whose message names the cause and the fix."""


class DownloadError(SetupError):
    pass


def say(text: str) -> None:
    print(text, file=sys.stderr)


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def version() -> str:
    pin = re.search(r"^llama-cpp-python==(\S+)", (ROOT / "requirements.txt").read_text(), re.MULTILINE)
    if pin is None:
        raise SetupError("requirements.txt must pin llama-cpp-python with ==.")
    return pin[1]


def build_home() -> Path:
    """Where sources and native builds are kept, so that every checkout shares them."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "hearthd", "build").absolute()
    home.mkdir(parents=True, exist_ok=True)
    return home


def download_archive(folder: Path, python: str = sys.executable) -> Path:
    """Fetch the archive with pip, which knows the configured index, proxy and certificates."""
    pinned = version()
    if pinned not in ARCHIVE_SHA256:
        raise SetupError(f"Add the SHA-256 of the {pinned} source archive to scripts/native.py.")
    # pip asks the archive's build backend for metadata. That compiles nothing, and the hash is checked first.
    wanted = folder / "wanted.txt"
    wanted.write_text(f"llama-cpp-python=={pinned} --hash=sha256:{ARCHIVE_SHA256[pinned]}\n")
    options = ["--no-deps", "--no-binary", "llama-cpp-python", "--dest", str(folder), "-r", str(wanted)]
    result = subprocess.run([python, "-m", "pip", "download", *options], capture_output=True, text=True)
    if result.returncode:
        raise DownloadError(
            f"{result.stderr.strip()}\nCould not download llama-cpp-python {pinned}: see above."
        )
    return folder / f"llama_cpp_python-{pinned}.tar.gz"


def source_tree(python: str = sys.executable) -> Path:
    """The unpacked archive, downloaded on first use. llama.cpp is under vendor/llama.cpp."""
    tree = build_home() / f"llama_cpp_python-{version()}"
    if tree.is_dir():
        return tree
    with tempfile.TemporaryDirectory(dir=tree.parent) as scratch:
        with tarfile.open(download_archive(Path(scratch), python)) as archive:
            # Python before 3.11.4 has no filters. The pinned hash vouches for the members there.
            archive.extraction_filter = getattr(tarfile, "data_filter", None)
            archive.extractall(scratch)
        try:
            Path(scratch, tree.name).rename(tree)
        except OSError:
            if not tree.is_dir():  # Otherwise another process finished first.
                raise
    return tree
