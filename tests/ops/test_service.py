"""The installer and the units. No systemd runs: the installer gets a folder as its root."""

import json
import os
import pwd
import re
import shlex
import socket
import sys
import threading
from pathlib import Path

import httpx
import psutil
import pytest

import settings
from tests.harness import ROOT, run_cli, wait_until
from tests.models.stand_in_hub import Hub
from tests.ops.kit import ACTIVATE, HELLO, PACKAGES, borrowing_venv, need, run, running

SYSTEM_PYTHON = "/usr/bin/python3"
UNITS = ROOT / "systemd"
PATH = "/usr/sbin:/usr/bin:/sbin:/bin"


def values(name, unit="hearthd.service"):
    return re.findall(rf"(?m)^{name}=(.*)$", (UNITS / unit).read_text())


def nobody():
    if os.geteuid() != 0:
        pytest.skip("only root can act as another user")
    return pwd.getpwnam("nobody")


class Machine:
    """A folder that stands for /, with a systemctl that only keeps notes."""

    def __init__(self, root):
        self.root = root
        for folder in ("run/systemd/system", "etc", "bin"):
            (root / folder).mkdir(parents=True)
        (root / "bin/systemctl").write_text(f'#!/bin/sh\necho "$*" >> {root}/calls\n')
        (root / "bin/systemctl").chmod(0o755)
        borrowing_venv(SYSTEM_PYTHON, root / "opt/hearthd/venv")

    def installer(self, script, *arguments, check=True):
        """Returns systemctl's calls. -S hides installed packages, as on a new server."""
        env = {"PATH": f"{self.root}/bin:{PATH}", "HOME": str(self.root), "PIP_NO_INDEX": "1"}
        command = (SYSTEM_PYTHON, "-S", script, *arguments, "--root", self.root)
        calls = self.root / "calls"
        calls.write_text("")
        self.result = run(*command, env=env, umask=0o077, check=check)
        return calls.read_text().splitlines()

    def moved(self, text):
        return re.sub(r"/(opt|etc|var/lib|var/cache)/hearthd", rf"{self.root}\g<0>", text)


@pytest.fixture
def machine(open_folder):
    user = nobody()
    need("systemd-sysusers", "systemd-tmpfiles", "setpriv", SYSTEM_PYTHON)
    check = (
        f"import sys; sys.path.append('{PACKAGES}'); assert sys.version_info[:2] == {sys.version_info[:2]}"
    )
    identity = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": [], "cwd": "/"}
    if run(SYSTEM_PYTHON, "-c", f"{check}; import orjson", check=False, **identity).returncode:
        pytest.skip(f"an unprivileged {SYSTEM_PYTHON} cannot borrow the packages in {PACKAGES}")
    return Machine(open_folder)


@pytest.fixture
def hub(tiny_model):
    with Hub() as hub:
        hub.repos["family/tiny"] = {"tiny-Q4_K_M.gguf": tiny_model.read_bytes()}
        threading.Thread(target=hub.serve_forever, args=[0.02], daemon=True).start()
        yield hub
        hub.closing.set()
        hub.shutdown()


def allowed_system_calls():
    groups = {}
    for block in run("systemd-analyze", "syscall-filter", "--no-pager").stdout.split("\n\n"):
        words = re.sub(r"#.*", "", block).split()
        groups[words[0] if words else ""] = words[1:]

    def expand(names):
        return {call for name in names for call in (expand(groups[name]) if name[0] == "@" else [name])}

    allowed = expand(["@default"])
    for line in values("SystemCallFilter"):
        calls = expand(line.removeprefix("~").split())
        allowed = allowed - calls if line.startswith("~") else allowed | calls
    return allowed


@pytest.mark.parametrize("gpu", [False, True])
def test_the_units_verify_and_score_two_or_less(gpu, tmp_path):
    need("systemd-analyze")
    service = tmp_path / "hearthd.service"
    # verify wants the executable to exist. A drop-in reads as if it followed its unit.
    text = (UNITS / service.name).read_text().replace("/opt/hearthd/venv/bin/python", sys.executable)
    service.write_text(text + ((UNITS / "gpu.conf").read_text() if gpu else ""))
    (tmp_path / "hearthd.socket").write_text((UNITS / "hearthd.socket").read_text())
    verify = run("systemd-analyze", "verify", "--recursive-errors=no", service, tmp_path / "hearthd.socket")
    assert "hearthd" not in verify.stderr
    run("systemd-analyze", "security", "--offline=true", "--threshold=20", service)


def test_every_line_of_the_sample_settings_is_a_valid_setting(tmp_path):
    text, count = re.subn(r"(?m)^#(?=\w)", "", (UNITS / "hearthd.toml").read_text())
    (tmp_path / "all.toml").write_text(text)
    assert len(settings.load({"config": tmp_path / "all.toml"}, {}).model_fields_set) == count > 5


@pytest.mark.slow
def test_install_upgrade_and_uninstall_keep_the_data(machine):
    root, script = machine.root, UNITS / "install.py"
    both = "hearthd.socket hearthd.service"
    calls = machine.installer(script, "--socket", "--gpu")
    assert calls == ["daemon-reload", f"enable {both}", f"start --no-block {both}"]
    [kernels] = root.glob("opt/hearthd/venv/lib/hearthd/kernels-*.so")
    assert kernels.stat().st_mode & 0o026 == 0o004
    uid = int(re.search(r"hearthd:x:(\d+)", (root / "etc/passwd").read_text())[1])
    assert (root / "var/lib/hearthd").stat().st_uid == uid != 0
    assert re.search(r"(?m)^render:.*hearthd", (root / "etc/group").read_text())

    data = [root / "etc/hearthd/hearthd.toml", root / "var/lib/hearthd/db", root / "var/cache/hearthd/model"]
    stale = root / "opt/hearthd/code/hearthd/old.py"
    for file in (*data, stale):
        file.write_text("mine")
    assert machine.installer(script)[0] == f"stop {both}"
    assert not stale.exists()
    assert (root / "etc/systemd/system/hearthd.service.d/gpu.conf").exists()

    # The installed copy can reinstall itself.
    installed = root / "opt/hearthd/code/systemd/install.py"
    calls = machine.installer(installed, "--no-socket", "--no-gpu", "--no-start")
    assert calls[1:] == ["disable hearthd.socket", "daemon-reload", "enable hearthd.service"]
    assert [path.name for path in (root / "etc/systemd").rglob("*") if path.is_file()] == ["hearthd.service"]

    assert machine.installer(installed, "uninstall") == ["disable --now hearthd.service", "daemon-reload"]
    assert not (root / "opt/hearthd").exists()
    assert not (root / "usr/local/bin/hearthd").exists()
    assert [file.read_text() for file in data] == ["mine"] * 3
    machine.installer(script, "uninstall", "--purge")
    assert not any(file.parent.exists() for file in data)


@pytest.mark.slow
def test_a_failed_upgrade_leaves_the_service_alone(machine):
    machine.installer(UNITS / "install.py")
    (machine.root / "bin/systemd-sysusers").symlink_to("/bin/false")
    assert machine.installer(UNITS / "install.py", check=False) == []
    assert "`systemd-sysusers" in machine.result.stderr
    assert (machine.root / "opt/hearthd/code/app.py").exists()


@pytest.mark.slow
def test_the_units_command_line_works_unprivileged_within_its_filter(machine, dist, hub, notifications):
    need("strace", "systemd-analyze")
    root, user = machine.root, nobody()
    (root / "etc/passwd").write_text(f"hearthd:x:{user.pw_uid}:{user.pw_gid}::/:/bin/false\n")
    (root / "etc/group").write_text(f"hearthd:x:{user.pw_gid}:\n")
    machine.installer(dist / "hearthd.py", "install")
    code = [root / "opt/hearthd/code", *(root / "opt/hearthd/code").rglob("*")]
    assert all(path.stat().st_uid == 0 and path.stat().st_mode & 0o026 == 0o004 for path in code)

    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    with (root / "etc/hearthd/hearthd.toml").open("a") as file:
        file.write(f'model = "family/tiny"\nthreads = 1\nhost = "127.0.0.1"\nport = {port}\n')
    command = root / "usr/local/bin/hearthd"
    command.write_text(machine.moved(command.read_text()).replace("user=hearthd", "user=nobody"))
    state, journal, trace = root / "var/lib/hearthd", root / "journal", root / "trace"
    journal.touch()
    env = dict(shlex.split(machine.moved(line))[0].split("=", 1) for line in values("Environment")) | {
        "PATH": PATH,
        "HOME": str(state),
        "STATE_DIRECTORY": f"{root}/var/lib/{values('StateDirectory')[0]}",
        "CACHE_DIRECTORY": f"{root}/var/cache/{values('CacheDirectory')[0]}",
        "NOTIFY_SOCKET": notifications.address,
        "WATCHDOG_USEC": "300000000",
        "JOURNAL_STREAM": f"{journal.stat().st_dev}:{journal.stat().st_ino}",
        "HF_ENDPOINT": hub.url,
        "HF_HUB_DISABLE_XET": "1",
    }
    start = shlex.split(machine.moved(values("ExecStart")[0]))
    strace = ("strace", "-f", "-qq", "-I", "waiting", "-u", "nobody", "-o", trace)
    cwd = machine.moved(values("WorkingDirectory")[0])
    options = {"stdin": listener, "log": journal, "env": env, "cwd": cwd, "umask": 0o077}

    with listener, running(*strace, *ACTIVATE, *start, **options) as tracer:
        wait_until(lambda: notifications.starting("READY=1") or tracer.poll() is not None)
        assert tracer.poll() is None, journal.read_text()
        (server,) = psutil.Process(tracer.pid).children()
        try:
            assert server.uids().effective == user.pw_uid
            assert "sudo hearthd key add NAME" in journal.read_text()
            key = json.loads(run(command, "key", "add", "kid", "--json", env={"PATH": PATH}).stdout)["key"]
            url, headers = f"http://127.0.0.1:{port}/v1/chat/completions", {"x-api-key": key}
            wait_until(lambda: httpx.post(url, json=HELLO, headers=headers, trust_env=False).is_success)
            assert "hearthd is running" in run(command, "doctor", env={"PATH": PATH}).stdout
        finally:
            server.terminate()
        assert tracer.wait(30) == 0

    for news in (
        "STATUS=Downloading",
        "EXTEND_TIMEOUT_USEC=",
        "STATUS=serving tiny",
        "WATCHDOG=1",
        "STOPPING=1",
    ):
        assert notifications.starting(news), news
    assert "hd-" not in journal.read_text().replace(str(root), "")
    assert all(re.match(r"<[46]>", line) for line in journal.read_text().splitlines())
    assert "kid" in run(command, "usage", env={"PATH": PATH}).stdout
    run(command, "cache", "clear", env={"PATH": PATH})
    assert {path.lstat().st_uid for path in root.glob("var/*/hearthd/**/*")} == {user.pw_uid}

    os.chown(state / "hearthd.db", 0, 0)
    assert "sudo chown -R" in run(command, "doctor", env={"PATH": PATH}, check=False).stdout

    calls = trace.read_text()
    made = set(re.findall(r"(?m)^\d+ +(\w+)\(", calls))
    assert "sendto" in made
    assert made - allowed_system_calls() == set()
    families = set(re.findall(r"socket(?:pair)?\((AF_\w+)", calls))
    assert families <= set(values("RestrictAddressFamilies")[0].split())
    written = re.findall(r'openat\(AT_FDCWD, "([^"]+)", O_(?:WRONLY|RDWR).* = \d+$', calls, re.MULTILINE)
    assert written
    assert all(Path(path).is_relative_to(root / "var") or path == "/dev/null" for path in written), written


def test_root_leaves_another_users_state_as_theirs(open_folder):
    user = nobody()
    os.chown(open_folder, user.pw_uid, user.pw_gid)
    for words in ("key add kid --expires 2999-01-01 --host 127.0.0.1", "usage"):
        result = run_cli(*words.split(), "--state-dir", open_folder)
        assert result.returncode == 0, result.stderr
    assert {path.stat().st_uid for path in open_folder.iterdir()} == {user.pw_uid}
