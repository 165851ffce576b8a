"""Makes the guest's disk. Whatever can be done on the host is, and is cached: emulation is far slower."""

import contextlib
import io
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from PIL import Image

from hearthd.machine import cache_home
from scripts import portable
from scripts.native import digest
from tests.documents.kit import manual
from tests.documents.test_ocr import receipt
from tests.harness import ROOT
from tests.pictures.kit import noise, write_projector
from tests.speech.kit import VOICE, fetched
from tests.tiny_models import write_tiny

RELEASE_1_0 = "d49f827"
RELEASE_1_1 = "6845eb0"
RELEASE_1_2 = "92e7ef2"
SUITE = "bookworm"
PACKAGES = "systemd-sysv,udev,dbus,kmod,sudo,python3-venv,linux-image-cloud-amd64"  # No compiler.
VOICE_PACKAGES = ("ffmpeg", "espeak-ng", "openssl")
PLATFORMS = ["linux", "manylinux2014", *(f"manylinux_2_{minor}" for minor in range(5, 37))]
KIT = "srv/kit"
# Each would take time from the guest's one slow core.
MASKED = ("getty.target", "timers.target", "ldconfig.service", "e2scrub_reap.service")
DRIVER = f"""\
[Service]
ExecStart=/usr/bin/python3 /{KIT}/guest.py
ExecStopPost=/bin/sh -c '[ $$SERVICE_RESULT = success ] || systemctl --no-block poweroff'
StandardOutput=journal+console
"""


def missing():
    """What this machine lacks, each with its fix."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return ["It needs Linux on x86-64."]
    found = []
    if os.geteuid() != 0:
        found.append("It needs root, for debootstrap and chroot. Run: sudo make test-vm")
    if subprocess.run(["git", "cat-file", "-e", RELEASE_1_0], cwd=ROOT, capture_output=True).returncode:
        found.append(f"It needs release 1.0, commit {RELEASE_1_0}. In a clone, run: git fetch --unshallow")
    return found


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, **options)
    assert result.returncode == 0, f"{command}\n{(result.stdout + result.stderr).decode()[-4000:]}"
    return result.stdout


def home():
    (folder := cache_home() / "vm").mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def cached(name, recipe, build):
    """A folder that `build` fills once. It replaces those of older recipes."""
    folder = home() / f"{name}-{digest(recipe)}"
    if not folder.exists():
        for older in home().glob(f"{name}-*"):
            shutil.rmtree(older)
        (draft := home() / f"{name}-draft").mkdir()
        build(draft)
        draft.rename(folder)
    return folder


def mirror():
    with contextlib.suppress(OSError, AssertionError):
        for line in run("apt-get", "indextargets", "--format", "$(REPO_URI) $(LABEL)").decode().splitlines():
            address, _, label = line.partition(" ")
            if label == "Debian" and address.startswith("http"):
                return address
    return "http://deb.debian.org/debian"


def debian():
    def build(folder):
        # In a mount namespace of its own, so that no failure leaves /proc mounted in the cache.
        options = ["--variant=minbase", "--arch=amd64", f"--include={PACKAGES}"]
        run("unshare", "--mount", "debootstrap", *options, SUITE, folder, mirror())
        apt = ("chroot", folder, "env", "-i", "PATH=/usr/bin:/usr/sbin", "apt-get")
        run(*apt, "update")
        run(*apt, "install", "--yes", "--no-install-recommends", *VOICE_PACKAGES)
        shutil.rmtree(folder / "var/cache/apt/archives")

    return cached("debian", (SUITE, PACKAGES, VOICE_PACKAGES), build)


def release(commit):
    """Its source, with its one file in dist/."""

    def build(folder):
        archive = run("git", "archive", commit, cwd=ROOT)
        run("tar", "-x", "-C", folder, input=archive)
        run(sys.executable, "-m", "scripts.dist", folder / "dist", cwd=folder)

    return cached(commit, commit, build)


def wheelhouse(binding, requirements):
    def build(folder):
        options = ["--only-binary=:all:", "--python-version=3.11", "--dest", folder]
        options += [f"--platform={name}_x86_64" for name in PLATFORMS]
        for file in requirements:
            run(sys.executable, "-m", "pip", "download", *options, binding, "-r", file)

    return cached("wheels", (binding.read_bytes(), [file.read_text() for file in requirements]), build)


def link(source, target):
    """The files are the cache's own: replace them, and never write to them."""
    target.mkdir(parents=True, exist_ok=True)
    run("cp", "--archive", "--link", f"{source}/.", target)


def system(base, wheels, requirements):
    """Debian with the wheels, and with 1.0's packages installed. Its installer keeps those that it finds."""

    def build(folder):
        link(base, folder)
        link(wheels, folder / "srv/wheels")
        shutil.copy(requirements, folder / "srv/wheels")
        inside = ("chroot", folder, "env", "-i", "PATH=/usr/bin")
        run(*inside, "python3", "-m", "venv", "/opt/hearthd/venv")
        options = ["--no-index", "--find-links=/srv/wheels", "-r", "/srv/wheels/requirements.txt"]
        run(*inside, "/opt/hearthd/venv/bin/pip", "install", *options)

    return cached("system", (base.name, wheels.name), build)


def write_kit(kit, old, dist, build):
    for folder in ("old", "middle", "last", "new", "eyes", "words", "papers"):
        (kit / folder).mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("guest.py"), kit)
    shutil.copy(old / "dist/hearthd.py", kit / "old")
    shutil.copy(release(RELEASE_1_1) / "dist/hearthd.py", kit / "middle")
    shutil.copy(release(RELEASE_1_2) / "dist/hearthd.py", kit / "last")
    shutil.copy(fetched("openai/whisper-tiny"), kit / "whisper.gguf")
    shutil.copy(fetched(VOICE), kit / "voice.gguf")
    (kit / "papers/boiler.pdf").write_bytes(manual())
    shutil.copy(dist / "hearthd.py", kit / "new")
    shutil.copy(build, kit / "new/portable.zip")
    write_tiny("sliding", kit / "eyes/eyes-Q8_0.gguf")
    write_projector("qwen2vl_merger", kit / "eyes/mmproj-model-f16.gguf")
    write_tiny("attention", kit / "words/words.gguf")
    receipt().save(kit / "receipt.jpg")
    (kit / "picture.png").write_bytes(noise(0, (112, 112)))
    Image.open(io.BytesIO(noise(1, (112, 112)))).save(kit / "scan.pdf")


def make(scratch):
    """Writes the disks `disk` and `models` into a folder under home(). Returns the kernel."""
    base, old, dist, root = debian(), release(RELEASE_1_0), scratch / "dist", scratch / "root"
    run(sys.executable, "-m", "scripts.dist", dist, "--portable", "x86-64-v3", cwd=ROOT)
    [build] = dist.glob("*.zip")
    binding, _ = portable.unpack(build, scratch / "portable")
    wheels = wheelhouse(
        binding,
        [each / "requirements.txt" for each in (old, release(RELEASE_1_1), release(RELEASE_1_2), ROOT)]
        + [ROOT / "requirements-voice.txt", ROOT / "requirements-ocr.txt"],
    )
    link(system(base, wheels, old / "requirements.txt"), root)
    write_kit(root / KIT, old, dist, build)
    for name, text in {
        "etc/hostname": "guest\n",
        "etc/hosts": "127.0.0.1 localhost guest\n",
        "etc/resolv.conf": "",
        "etc/fstab": "/dev/vda /var/cache/hearthd ext4 defaults\n",
        "etc/systemd/system/driver.service": DRIVER,
    }.items():
        (root / name).unlink(missing_ok=True)
        (root / name).write_text(text)
    (root / "etc/systemd/system/multi-user.target.wants/driver.service").symlink_to("../driver.service")
    for unit in MASKED:
        (root / "etc/systemd/system" / unit).symlink_to("/dev/null")
    run("mke2fs", "-q", "-t", "ext4", "-d", root, scratch / "disk", "5G")
    run("mke2fs", "-q", "-t", "ext4", scratch / "models", "2G")
    return next(base.glob("boot/vmlinuz-*"))
