"""How this install of hearthd is run, for messages that name a command."""

import os
import shlex
import sys
from pathlib import Path

from settings import Settings


def program() -> str:
    """What this user types where a checkout's user types `python app.py`."""
    if service := os.environ.get("INVOKED_AS"):
        return service
    name = Path(sys.argv[0]).name
    if name == "hearthd":
        return name
    if not name.startswith("hearthd"):
        return "python app.py"
    return f"uv run {name}" if "UV" in os.environ else f"python {name}"


def is_container() -> bool:
    return os.environ.get("INVOKED_AS", "").startswith("docker")


def command(settings: Settings, *words: str) -> str:
    """A command for this server's state, which runs as it stands from any folder."""
    if service := os.environ.get("INVOKED_AS"):
        return f"{service} {shlex.join(words)}"
    app = Path(__file__).resolve().parents[1] / "app.py"
    # The one-file build has no app.py of its own, and is started as it was this time.
    script = app if app.is_file() and program() == "python app.py" else Path(sys.argv[0]).resolve()
    start = ["uv", "run"] if program().startswith("uv ") else [sys.executable]
    return shlex.join([*start, str(script), *words, "--state-dir", str(settings.state_dir.absolute())])
