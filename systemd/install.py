#!/usr/bin/env python3
"""Install hearthd as a systemd service. Run it again to upgrade: settings, chats and models are kept."""

# Standard library only: this is what installs the rest.
from __future__ import annotations

import argparse
import compileall
import errno
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(SOURCE))
sys.dont_write_bytecode = True  # Root must leave no files in someone's checkout.

from scripts import gpu, setup  # noqa: E402
from scripts.native import SetupError  # noqa: E402

CODE = (
    "app.py",
    "settings.py",
    "auth.py",
    "requirements.txt",
    "requirements-voice.txt",
    "requirements-ocr.txt",
    "scripts",
    "systemd",
)
HOME = "opt/hearthd"
COMMAND = "usr/local/bin/hearthd"
SERVICE = "etc/systemd/system/hearthd.service"
SOCKET = "etc/systemd/system/hearthd.socket"
GPU = "etc/systemd/system/hearthd.service.d/gpu.conf"
SETTINGS = "etc/hearthd/hearthd.toml"
DATA = ("etc/hearthd", "var/lib/hearthd", "var/cache/hearthd")

ACCOUNT = 'u hearthd - "hearthd language model server" /var/lib/hearthd\n'
GPU_GROUPS = "m hearthd render\nm hearthd video\n"
FOLDERS = """\
d /etc/hearthd 0750 0 hearthd
d /var/lib/hearthd 0700 hearthd hearthd
d /var/cache/hearthd 0700 hearthd hearthd
"""
NEXT_STEPS = """
  sudo hearthd key add owner --admin   make your own key, with a chat link
  systemctl status hearthd             see how far the model has loaded
  sudo hearthd doctor                  check the machine and /etc/hearthd/hearthd.toml
  journalctl -u hearthd -f             follow the log"""


def run(*command: str, text: str = "") -> None:
    if subprocess.run(command, input=text, text=True).returncode:
        raise SetupError(f"`{' '.join(command)}` failed: see its message above.")


def check_machine(root: Path) -> None:
    if not os.access(root, os.W_OK):
        raise SetupError("This needs root. Run it again with sudo.")
    if not (root / "run/systemd/system").is_dir():
        raise SetupError("systemd is not running here. docs/deploy.md has other ways to run hearthd.")


def check_python() -> None:
    if sys.version_info[:2] < (3, 11):  # noqa: UP036
        raise SetupError("hearthd needs Python 3.11 or newer. Install one, and run this again with it.")
    python = Path(sys.executable).resolve()
    hidden = any(python.is_relative_to(folder) for folder in ("/home", "/root", "/run/user"))
    if hidden or not all(folder.stat().st_mode & 0o001 for folder in python.parents):
        raise SetupError(f"The service could not reach {python}. Run this again with /usr/bin/python3.")


def stage_code(staged: Path) -> None:
    """Copy the files without their modes: whatever the source's are, the service must read and not write."""
    package = importlib.util.find_spec("hearthd")  # In a wheel it is beside SOURCE, not in it.
    assert package and package.origin
    shutil.rmtree(staged, ignore_errors=True)
    for top in (*(SOURCE / name for name in CODE), Path(package.origin).parent):
        for file in (top, *top.rglob("*")):
            if file.is_file() and "__pycache__" not in file.parts:
                put(file, staged / file.relative_to(top.parent))
    compileall.compile_dir(staged, quiet=1)


def put(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    shutil.copyfile(source, target)


def units(root: Path) -> list[str]:
    return [Path(unit).name for unit in (SOCKET, SERVICE) if (root / unit).exists()]


def install(root: Path, args: argparse.Namespace) -> None:
    check_python()
    code = root / HOME / "code"
    staged = root / HOME / "code.new"
    # All that is slow or likely to fail comes first, while the old version still serves.
    stage_code(staged)
    flags = setup.update(
        root / HOME / "venv", [staged / "requirements.txt"], args.portable, extras=args.extras
    )
    if args.gpu is None and gpu.back_end(flags):
        args.gpu = True  # Or the sandbox would hide the GPU that it was built for.
    run("systemd-sysusers", f"--root={root}", "-", text=ACCOUNT + (GPU_GROUPS if args.gpu else ""))
    run("systemd-tmpfiles", f"--root={root}", "--create", "-", text=FOLDERS)

    if present := units(root):
        run("systemctl", "stop", *present)
    if args.socket is False and (root / SOCKET).exists():
        run("systemctl", "disable", "hearthd.socket")
    shutil.rmtree(code, ignore_errors=True)
    staged.rename(code)
    put(code / "systemd/hearthd.sh", root / COMMAND)
    (root / COMMAND).chmod(0o755)
    keep_settings = (root / SETTINGS).exists()
    for target, wanted in ((SERVICE, True), (SOCKET, args.socket), (GPU, args.gpu)):
        if wanted or (wanted is None and (root / target).exists()):
            put(code / "systemd" / Path(target).name, root / target)
        else:
            (root / target).unlink(missing_ok=True)
    if not keep_settings:
        put(code / "systemd/hearthd.toml", root / SETTINGS)

    run("systemctl", "daemon-reload")
    run("systemctl", "enable", *units(root))
    if args.start:
        # The first start downloads a model, which is no reason to hold the terminal.
        run("systemctl", "start", "--no-block", *units(root))
        print(f"hearthd is installed and starting.\n{NEXT_STEPS}")
    else:
        print(f"hearthd is installed.\n\n  sudo systemctl start {' '.join(units(root))}{NEXT_STEPS}")


def remove(path: Path) -> None:
    """Models are often kept on a disk of their own, whose mount point can only be emptied."""
    if path.is_symlink() or not path.is_dir():
        path.unlink()
        return
    for inner in path.iterdir():
        remove(inner)
    remove_if_empty(path)


def remove_if_empty(folder: Path) -> None:
    try:
        folder.rmdir()
    except OSError as error:
        # EBUSY is a mount point. is_mount() would miss a bind mount from the same disk.
        if error.errno not in (errno.EBUSY, errno.ENOTEMPTY, errno.ENOENT):
            raise


def uninstall(root: Path, *, purge: bool) -> None:
    if present := units(root):
        run("systemctl", "disable", "--now", *present)
    for file in (SERVICE, SOCKET, GPU, COMMAND):
        (root / file).unlink(missing_ok=True)
    remove_if_empty((root / GPU).parent)  # The owner's own drop-ins stay.
    folders = [HOME, *DATA] if purge else [HOME]
    for folder in folders:
        if (root / folder).is_symlink():
            print(f"/{folder} is a link, so it was left. Delete what it points to yourself.")
        elif (root / folder).exists():
            remove(root / folder)
    run("systemctl", "daemon-reload")
    print("hearthd is uninstalled. `sudo userdel hearthd` removes its user.")
    if not purge:
        print(f"Settings, keys, chats and models are kept in: {' '.join(f'/{folder}' for folder in DATA)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    switch = argparse.BooleanOptionalAction
    parser.add_argument("action", nargs="?", choices=["install", "uninstall"], default="install")
    parser.add_argument("--socket", action=switch, help="let systemd hold the port (default: as before)")
    parser.add_argument("--gpu", action=switch, help="let the service reach GPUs (default: if built for one)")
    setup.add_extra_flags(parser)
    parser.add_argument("--portable", type=Path, metavar="FILE", help="a portable build, to compile nothing")
    parser.add_argument("--no-start", dest="start", action="store_false", help="to edit the settings first")
    parser.add_argument(
        "--purge", action="store_true", help="uninstall the settings, keys, chats and models too"
    )
    # For tests, which also put a stand-in for systemctl on PATH.
    parser.add_argument("--root", type=Path, default=Path("/"), help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.purge and args.action == "install":
        parser.error("--purge goes with uninstall")
    root = args.root.absolute()
    if args.portable:
        args.portable = args.portable.absolute()
    os.chdir("/")  # `python -m pip` would import from the current folder, which others may write in.
    os.umask(0o022)
    try:
        check_machine(root)
        if args.action == "install":
            install(root, args)
        else:
            uninstall(root, purge=args.purge)
    except (SetupError, OSError) as error:
        sys.exit(f"hearthd: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
