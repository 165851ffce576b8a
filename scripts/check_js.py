"""Lints and type-checks the page's JavaScript: `python -m scripts.check_js`. Types are written in JSDoc."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from scripts.native import ROOT

PACKAGES = ("@biomejs/biome@2.6.12", "typescript@5.9.3")
# These are older than the checks. Every other file is checked, so this list only ever gets shorter.
UNCHECKED = """
    admin admin-models admin-people admin-usage backup capture dom files import-files libraries markdown
    microphone sanitize sources speaker words
"""
_TSC_FLAGS = ("--noEmit", "--strict", "--allowJs", "--checkJs", "--target", "es2023", "--module", "preserve")


def install_tools() -> Path:
    """Returns the folder of their programs."""
    folder = Path(sys.prefix, "js")
    record = folder / "installed.txt"
    wanted = " ".join(PACKAGES)
    if not record.exists() or record.read_text() != wanted:
        if not shutil.which("npm"):
            sys.exit("Checking the page's JavaScript needs Node.js. On Debian: sudo apt install npm")
        options = ["--prefix", str(folder), "--no-audit", "--no-fund", "--ignore-scripts", "--loglevel=error"]
        subprocess.run(["npm", "install", *options, *PACKAGES], check=True)
        record.write_text(wanted)
    return folder / "node_modules" / ".bin"


def type_errors(tsc: Path, files: list[str], unchecked: set[str]) -> list[str]:
    """tsc also reads what the files import, so its findings in unchecked files are left out."""
    result = subprocess.run([tsc, *_TSC_FLAGS, *files], cwd=ROOT, capture_output=True, text=True)
    findings = re.split(r"\n(?=\S)", (result.stdout + result.stderr).strip())
    return [finding for finding in findings if finding and finding.partition("(")[0] not in unchecked]


def main() -> None:
    tools = install_tools()
    unchecked = {f"hearthd/web/{name}.js" for name in UNCHECKED.split()}
    everything = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("hearthd/web/*.js")}
    files = sorted(everything - unchecked)
    tests = sorted(ROOT.glob("tests/web/*.js"))
    lint = subprocess.run([tools / "biome", "lint", "--error-on-warnings", *files, *tests], cwd=ROOT)
    errors = type_errors(tools / "tsc", files, unchecked)
    if errors or lint.returncode:
        sys.exit("\n".join(errors) or 1)


if __name__ == "__main__":
    main()
