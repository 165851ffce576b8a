"""hearthd, a private language model server, in one file.

    sudo python3 hearthd.py install    install it as a systemd service
    uv run hearthd.py                  run it, fetching its dependencies
    python hearthd.py                  run it where they are installed

`make dist` makes this file. WHEEL, below, is hearthd's wheel, which the first run unpacks into the cache.
"""

import base64
import hashlib
import importlib
import importlib.util
import io
import os
import sys
import tempfile
import zipfile
from pathlib import Path

NEEDED = ("llama_cpp", "sanic", "sanic_ext", "llguidance", "segno")  # Enough to tell a prepared Python.


def unpack(home: Path) -> Path:
    """Real files keep their compiled form between runs, and a child process can import them."""
    folder = home / hashlib.sha256(WHEEL.encode()).hexdigest()[:16]
    if not folder.is_dir():
        home.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=home) as scratch:
            zipfile.ZipFile(io.BytesIO(base64.b64decode(WHEEL))).extractall(Path(scratch, "code"))
            try:
                Path(scratch, "code").rename(folder)
            except OSError:
                if not folder.is_dir():  # Otherwise another process finished first.
                    raise
    return folder


def launch(code: Path) -> None:
    # This file's own folder must go: there, the name hearthd means this file and not the package.
    here = Path(__file__).resolve().parent
    sys.path[:] = [str(code), *(entry for entry in sys.path if Path(entry).resolve() != here)]
    importlib.import_module("hearthd_app").main()


def main() -> None:
    if sys.version_info[:2] < (3, 11):  # noqa: UP036
        sys.exit("hearthd needs Python 3.11 or newer.")
    installing = sys.argv[1:2] in (["install"], ["uninstall"])
    missing = [name for name in NEEDED if importlib.util.find_spec(name) is None]
    if missing and not installing:
        sys.exit(
            f"hearthd: this Python lacks {', '.join(missing)}. Either of these fetches them:\n"
            f"  sudo python3 {sys.argv[0]} install\n  uv run {sys.argv[0]}"
        )
    try:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "hearthd", "code")
        code = None if installing else unpack(cache.absolute())
    except (OSError, RuntimeError):  # There is no home to write in.
        code = None
    if code:
        launch(code)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            launch(unpack(Path(scratch)))


WHEEL = ""

if __name__ == "__main__":
    main()
