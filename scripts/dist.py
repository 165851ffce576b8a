"""Build the wheel, and hearthd.py around it: `python -m scripts.dist [FOLDER]`."""

import argparse
import base64
import json
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from hearthd.errors import HearthError
from hearthd.runtime.llama.kernels import build as kernels
from scripts import binding, portable, zig
from scripts.native import ROOT, SetupError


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


def build_portable(folder: Path, name: str) -> Path:
    level = portable.LEVELS[name]
    python = Path(sys.executable)
    wheel = binding.build_wheel(python, level.cmake_args, level.cpu)
    target = folder / f"hearthd-portable-{name}.zip"
    os.environ.update(zig.toolchain(python, level.cpu))
    with tempfile.TemporaryDirectory() as scratch:
        library = Path(scratch, portable.KERNELS) if name != "x86-64-v2" else None  # Kernels need AVX2.
        if library:
            kernels.compile_to(library, [os.environ["CXX"]])
        portable.pack(target, name, wheel, library, kernels.sources_digest())
    return target


def main() -> None:
    parser = argparse.ArgumentParser(description="Build the wheel and the one-file server.")
    parser.add_argument("folder", nargs="?", type=Path, default=ROOT / "dist")
    levels = portable.levels_here()
    parser.add_argument(
        "--portable",
        nargs="?",
        choices=levels,
        const=levels[0] if levels else None,
        help="also compile llama.cpp and the kernels for other machines with at least this CPU",
    )
    args = parser.parse_args()
    folder = args.folder
    folder.mkdir(parents=True, exist_ok=True)
    wheel = build_wheel(folder)
    made = [build_script(wheel), wheel]
    try:
        if args.portable:
            made.append(build_portable(folder, args.portable))
    except (SetupError, HearthError) as error:
        sys.exit(str(error))
    for path in made:
        print(f"{path} ({path.stat().st_size // 1000} kB)")


if __name__ == "__main__":
    main()
