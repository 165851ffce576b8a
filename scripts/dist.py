"""Build the wheel, and hearthd.py around it: `python -m scripts.dist [FOLDER]`."""

import argparse
import base64
import json
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from scripts.native import ROOT


def build_wheel(folder: Path) -> Path:
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "build", "--wheel", "--outdir", scratch, str(ROOT)]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            sys.exit(f"{result.stdout}{result.stderr}\nCould not build the wheel: see above.")
        wheel = next(Path(scratch).glob("*.whl"))
        return Path(shutil.move(wheel, folder / wheel.name))


def script_header() -> str:
    """PEP 723 metadata, from which uv and pipx learn what to install."""
    python = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["requires-python"]
    lines = [line.partition("#")[0].strip() for line in (ROOT / "requirements.txt").read_text().splitlines()]
    needs = [f"  {json.dumps(line)}," for line in lines if line]
    block = ["/// script", f'requires-python = "{python}"', "dependencies = [", *needs, "]", "///"]
    return "#!/usr/bin/env python3\n" + "".join(f"# {line}\n" for line in block)


def build_script(wheel: Path) -> Path:
    # Text, not a zip application: uv reads no metadata from those.
    payload = f'WHEEL = """\n{base64.encodebytes(wheel.read_bytes()).decode()}"""'
    script = wheel.with_name("hearthd.py")
    script.write_text(
        script_header() + (ROOT / "scripts/one_file.py").read_text().replace('WHEEL = ""', payload)
    )
    script.chmod(0o755)
    return script


def main() -> None:
    parser = argparse.ArgumentParser(description="Build the wheel and the one-file server.")
    parser.add_argument("folder", nargs="?", type=Path, default=ROOT / "dist")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    wheel = build_wheel(folder)
    for path in (build_script(wheel), wheel):
        print(f"{path} ({path.stat().st_size // 1000} kB)")


if __name__ == "__main__":
    main()
