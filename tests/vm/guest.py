"""Runs inside the guest, as root, at each boot. Standard library only.

It does every step, whatever became of the last, and writes a line of JSON for each to the second serial
port. Each command and each start of the server takes long under emulation, so the steps share them.
"""

import base64
import http.client
import json
import os
import pwd
import re
import shutil
import signal
import ssl
import struct
import subprocess
import time
import traceback
from pathlib import Path

KIT = Path(__file__).parent
NOTES = Path("/root/notes.json")  # What the second boot must know of the first.
UNITS = Path("/etc/systemd/system")
DROP_INS = UNITS / "hearthd.service.d"
SETTINGS, STATE, CACHE = Path("/etc/hearthd"), Path("/var/lib/hearthd"), Path("/var/cache/hearthd")
UVM = Path("/dev/nvidia-uvm")
PATIENCE = 300
LONG = "Good day to you. " * 5  # A sliding window keeps no checkpoint for a very short prompt.
LETTER = b"Eggs, flour and a pinch of salt."

MODPROBE = """\
#!/bin/sh
id -u > /run/nvidia-modprobe.uid
mknod -m 666 /dev/nvidia-uvm c "$(awk '$2 == "nvidia-uvm" {print $1}' /proc/devices)" 0
"""

FIRST_BOOT, SECOND_BOOT = [], []
notes = {}


def step(boot):
    return lambda function: boot.append(function) or function


def run(*command, check=True):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "timeout": 2 * PATIENCE}
    result = subprocess.run(list(map(str, command)), **options)
    assert not check or result.returncode == 0, f"{command}\n{result.stdout}{result.stderr}"
    return result


def hearthd(*arguments):
    return run("sudo", "hearthd", *arguments).stdout


def unit(name, of="hearthd.service"):
    return run("systemctl", "show", "--value", "--property", name, of).stdout.strip()


def journal():
    """Of the server that is running now."""
    return run("journalctl", "--output=cat", f"_SYSTEMD_INVOCATION_ID={unit('InvocationID')}").stdout


def wait_until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(1)
    return result


def wait_ready():
    """Returns the server's process id."""
    # This joins a start that is under way and waits for its end, which costs less than asking often.
    assert unit("ActiveState") in ("active", "activating") or unit("Job"), "nothing is starting it"
    run("systemctl", "start", "hearthd")
    assert call("GET", "/health")["status"] == "ok"
    return int(unit("MainPID"))


def request(method, path, body=None, key=None):
    connection = http.client.HTTPConnection("127.0.0.1", 8080, timeout=PATIENCE)
    data = json.dumps(body) if isinstance(body, dict) else body
    connection.request(method, path, data, {"authorization": f"Bearer {key or notes.get('phone')}"})
    reply = connection.getresponse()
    return reply.status, reply.read()


def call(method, path, body=None, key=None):
    status, data = request(method, path, body, key)
    assert status == 200, (path, status, data)
    return json.loads(data)


def question(content="Hello", **fields):
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 4, "temperature": 0, **fields}


def chat(content="Hello", key=None, **fields):
    reply = call("POST", "/v1/chat/completions", question(content, **fields), key)
    assert reply["usage"]["completion_tokens"] == 4 and reply["choices"][0]["message"]["content"], reply
    return reply


def model_processes():
    found = []
    for pid in Path(f"/sys/fs/cgroup{unit('ControlGroup')}/cgroup.procs").read_text().split():
        found += [int(pid)] if "hearthd.runtime.main" in Path(f"/proc/{pid}/cmdline").read_text() else []
    return found


def score():
    report = run("systemd-analyze", "security", "hearthd.service").stdout
    rating = float(re.search(r"exposure level for hearthd.service: ([\d.]+)", report)[1])
    assert rating <= 2.0, report
    return f"rated {rating}"


def check_stored_chat():
    asked, answer = call("GET", "/chats/dinner")["messages"]
    assert answer["content"] and not answer.get("error"), answer
    assert request("GET", f"/chats/dinner/files/{asked['files'][0]['id']}") == (200, LETTER)


def check_library(query="warranty", file="boiler.pdf"):
    [store] = wait_until(lambda: call("GET", "/v1/vector_stores")["data"])
    path = f"/v1/vector_stores/{store['id']}/search"
    found = wait_until(lambda: call("POST", path, {"query": query})["data"], 2 * PATIENCE)
    assert found[0]["filename"] == file


def check_owners():
    paths, user = [*STATE.rglob("*"), *CACHE.rglob("*")], pwd.getpwnam("hearthd").pw_uid
    others = [path for path in paths if path.lstat().st_uid != user and path.name != "lost+found"]
    assert not others, others


@step(FIRST_BOOT)
def the_machine_is_bare():
    assert not any(map(shutil.which, ("c++", "g++", "cc", "gcc", "clang++")))
    assert [path.name for path in Path("/sys/class/net").iterdir()] == ["lo"]
    assert CACHE.is_mount()


@step(FIRST_BOOT)
def release_1_0_installs():
    run("python3", KIT / "old/hearthd.py", "install", "--no-start")
    with (SETTINGS / "hearthd.toml").open("a") as file:
        file.write(f'model = "{KIT}/eyes/eyes-Q8_0.gguf"\nctx = 1024\n')
    notes["settings"] = (SETTINGS / "hearthd.toml").read_text()
    run("systemctl", "start", "hearthd")
    assert call("GET", "/health")["status"] == "ok"


@step(FIRST_BOOT)
def release_1_0_makes_keys_and_usage():
    notes["phone"] = json.loads(hearthd("key", "add", "phone", "--json"))["key"]
    notes["kid"] = json.loads(hearthd("key", "add", "kid", "--tokens-per-day", 10, "--json"))["key"]
    wait_until(lambda: request("GET", "/v1/models", key=notes["kid"])[0] == 200, 10)
    chat()
    chat(key=notes["kid"])
    time.sleep(2)  # Usage is written a second after the answer.
    notes["usage"] = json.loads(hearthd("usage", "--json"))
    assert {row["name"]: row["completion_tokens"] for row in notes["usage"]} == {"phone": 4, "kid": 4}


@step(FIRST_BOOT)
def release_1_1_upgrades_it():
    run("python3", KIT / "middle/hearthd.py", "install", "--portable", KIT / "new/portable.zip")
    wait_ready()
    assert "Added older" in hearthd("model", "add", KIT / "words/words.gguf", "--name", "older")


@step(FIRST_BOOT)
def release_1_1_stores_a_chat_with_a_file():
    call("PATCH", "/me/preferences", {"length": 4})
    file = call("POST", "/chats/dinner/files?name=list.txt", LETTER)
    body = {"id": "a1", "question": "q1", "content": "Dinner?", "files": [file["id"]]}
    call("POST", "/chats/dinner/answers", body)
    wait_until(lambda: not call("GET", "/chats/dinner")["writing"])
    check_stored_chat()
    assert call("GET", "/chats/dinner")["messages"][1]["used"] > len(LETTER) + 30
    with (SETTINGS / "hearthd.toml").open("a") as file:
        file.write("https_port = 8443\n")
    notes["settings"] = (SETTINGS / "hearthd.toml").read_text()


@step(FIRST_BOOT)
def release_1_2_upgrades_it_and_stores_a_library():
    run("python3", KIT / "last/hearthd.py", "install", "--portable", KIT / "new/portable.zip")
    wait_ready()
    check_stored_chat()
    hearthd("library", "add", "papers", KIT / "papers")
    check_library()
    time.sleep(2)
    notes["usage"] = json.loads(hearthd("usage", "--json"))


@step(FIRST_BOOT)
def the_upgrade_needs_no_compiler():
    began = time.monotonic()
    flags = ("--voice", "--ocr", "--portable", KIT / "new/portable.zip")
    result = run("python3", KIT / "new/hearthd.py", "install", *flags)
    seconds = time.monotonic() - began
    wait_ready()
    assert "compil" not in result.stderr.lower(), result.stderr
    assert (SETTINGS / "hearthd.toml").read_text() == notes["settings"]
    return f"the installer took {seconds:.0f} s"


@step(FIRST_BOOT)
def all_that_was_stored_is_whole():
    check_stored_chat()
    assert "older" in [model["id"] for model in call("GET", "/v1/models")["data"]]
    rows = json.loads(hearthd("usage", "--json"))
    assert len(rows) == 2, rows
    assert all(any(old.items() <= row.items() for row in rows) for old in notes["usage"]), (notes, rows)
    chat()
    # The kid's limit and what counted against it have both come along.
    assert request("POST", "/v1/chat/completions", question(), notes["kid"])[0] == 429
    assert request("GET", "/v1/models", key="hd-wrong")[0] == 401


@step(FIRST_BOOT)
def the_fast_kernels_are_in_use():
    assert "with hearthd's AVX2 CPU kernels" in journal()


@step(FIRST_BOOT)
def the_sandbox_is_in_force():
    [model] = model_processes()
    for pid in (unit("MainPID"), model):
        status = dict(re.findall(r"(\w+):\t(\S+)", Path(f"/proc/{pid}/status").read_text()))
        assert int(status["Uid"]) == pwd.getpwnam("hearthd").pw_uid
        assert (status["NoNewPrivs"], status["Seccomp"], int(status["CapBnd"], 16)) == ("1", "2", 0)
        assert os.statvfs(f"/proc/{pid}/root/opt/hearthd").f_flag & os.ST_RDONLY
        assert not any(Path(f"/proc/{pid}/root/root").iterdir()) and any(Path("/root").iterdir())
    return score()


def data_url(name, kind):
    return f"data:{kind};base64,{base64.b64encode((KIT / name).read_bytes()).decode()}"


def encoded_tiles():
    return float(re.search(rb"(?m)^hearthd_encoded_tiles_total\S* (\S+)", request("GET", "/metrics")[1])[1])


@step(FIRST_BOOT)
def a_picture_is_read():
    picture = {"type": "image_url", "image_url": {"url": data_url("picture.png", "image/png")}}
    chat([picture, {"type": "text", "text": "What is it?"}])
    assert encoded_tiles() > 0


@step(FIRST_BOOT)
def a_scan_is_read():
    before, scan = encoded_tiles(), data_url("scan.pdf", "application/pdf")
    chat([{"type": "file", "file": {"filename": "scan.pdf", "file_data": scan}}])
    assert encoded_tiles() > before


@step(FIRST_BOOT)
def a_killed_model_is_replaced():
    server, [model] = wait_ready(), model_processes()
    os.kill(model, signal.SIGKILL)
    wait_until(lambda: "SIGKILL" in journal(), 30)
    chat()
    assert model not in model_processes() and wait_ready() == server


@step(FIRST_BOOT)
def a_model_is_added():
    assert "Added words" in hearthd("model", "add", KIT / "words/words.gguf", "--name", "words")
    assert chat(model="words")["model"] == "words"


@step(FIRST_BOOT)
def the_library_is_searched():
    check_library()


@step(FIRST_BOOT)
def a_photo_of_paper_is_read():
    shutil.copy(KIT / "receipt.jpg", KIT / "papers")
    check_library("total", "receipt.jpg")


@step(FIRST_BOOT)
def it_speaks_and_hears():
    for name in ("voice", "whisper"):
        hearthd("model", "add", KIT / f"{name}.gguf")
    status, sound = request("POST", "/v1/audio/speech", {"input": "Good morning."})
    assert status == 200, sound
    assert "morning" in call("POST", "/voice/transcript?language=en", sound)["text"].lower()


@step(FIRST_BOOT)
def https_has_a_certificate_of_its_own():
    trust = ssl.create_default_context(cafile=next(STATE.glob("tls/*.pem")))
    connection = http.client.HTTPSConnection("localhost", 8443, timeout=PATIENCE, context=trust)
    connection.request("GET", "/health")
    assert connection.getresponse().status == 200


@step(FIRST_BOOT)
def a_backup_brings_a_deleted_chat_back():
    hearthd("backup", "/root/x.db")
    status = Path("/root/x.db").stat()
    assert (status.st_uid, status.st_mode & 0o777) == (0, 0o600)
    call("DELETE", "/chats/dinner")
    assert request("GET", "/chats/dinner")[0] == 404
    hearthd("restore", "/root/x.db")
    check_stored_chat()
    check_owners()


@step(FIRST_BOOT)
def the_doctor_finds_nothing():
    report = hearthd("doctor")
    assert all(words in report for words in ("hearthd is running", "hearthd's AVX2", "1 chat")), report


def comes_back_after(signal_number):
    server, models, restarts = wait_ready(), model_processes(), int(unit("NRestarts"))
    assert models
    os.kill(server, signal_number)
    wait_until(lambda: unit("SubState") == "auto-restart", 90)
    result = unit("Result")
    assert not any(Path(f"/proc/{pid}").exists() for pid in (server, *models))
    wait_until(lambda: int(unit("NRestarts")) > restarts, 30)
    assert wait_ready() != server
    chat()
    return result


@step(FIRST_BOOT)
def a_killed_server_comes_back():
    # For the next step, which then needs no start of its own.
    DROP_INS.mkdir(exist_ok=True)
    (DROP_INS / "watchdog.conf").write_text("[Service]\nWatchdogSec=15s\n")
    run("systemctl", "daemon-reload")
    assert comes_back_after(signal.SIGKILL) == "signal"


@step(FIRST_BOOT)
def the_watchdog_ends_only_a_frozen_server():
    server = wait_ready()
    time.sleep(16)
    (DROP_INS / "watchdog.conf").unlink()
    try:
        assert wait_ready() == server
        assert comes_back_after(signal.SIGSTOP) == "watchdog"
    finally:
        run("systemctl", "daemon-reload")


def stand_in_driver():
    """Puts nvidia-uvm into /proc/devices, as NVIDIA's driver does, so that the drop-in is tested as it is.

    CUSE lets a program register a kind of device. It lasts as long as the descriptor.
    """
    run("modprobe", "cuse")
    descriptor = os.open("/dev/cuse", os.O_RDWR)
    (unique,) = struct.unpack_from("<Q", os.read(descriptor, 1 << 18), 8)
    # linux/fuse.h: a cuse_init_out for protocol 7.31, after a fuse_out_header.
    reply = struct.pack("<8I40x", 7, 31, 0, 0, 4096, 4096, 0, 0) + b"DEVNAME=nvidia-uvm\0"
    os.write(descriptor, struct.pack("<IiQ", 16 + len(reply), 0, unique) + reply)
    wait_until(UVM.exists, 10)
    run("udevadm", "settle")
    UVM.unlink()  # The real driver makes no file.


@step(FIRST_BOOT)
def the_socket_unit_holds_the_port():
    hearthd("install", "--socket", "--gpu", "--no-start")
    Path("/usr/bin/nvidia-modprobe").write_text(MODPROBE)
    Path("/usr/bin/nvidia-modprobe").chmod(0o4755)
    # For the next step. These run in the sandbox, whose rules for devices apply to `test` too.
    (DROP_INS / "probe.conf").write_text(
        f"[Service]\nExecStartPost=-/bin/sh -c 'for d in {UVM} /dev/fuse; do "
        "[ -w $$d ] && echo may use $$d || echo may not use $$d; done'\n"
    )
    run("systemctl", "daemon-reload")
    try:
        stand_in_driver()
    finally:
        run("systemctl", "start", "hearthd.socket")
    assert unit("ActiveState") == "inactive"
    # The connection starts the server, and waits for it instead of being refused.
    assert request("GET", "/health")[0] in (200, 503)
    wait_ready()
    chat(LONG)


@step(FIRST_BOOT)
def the_gpu_drop_in_makes_the_device():
    (DROP_INS / "probe.conf").unlink()
    Path("/usr/bin/nvidia-modprobe").unlink()
    assert Path("/run/nvidia-modprobe.uid").read_text() == "0\n"
    assert UVM.is_char_device() and Path(f"/proc/{unit('MainPID')}/root{UVM}").is_char_device()
    assert Path("/dev/fuse").stat().st_mode & 0o002
    log = run("journalctl", "--output=cat", "--identifier=hearthd", "--grep=^may ").stdout
    assert f"may use {UVM}" in log and "may not use /dev/fuse" in log, log
    return score()


@step(SECOND_BOOT)
def everything_is_whole_after_a_reboot():
    # nvidia-modprobe is gone, as with any other maker's GPU. That must not keep the service from starting.
    wait_ready()
    assert unit("ActiveState", "hearthd.socket") == "active" and not UVM.exists()
    assert "with hearthd's AVX2 CPU kernels" in journal()
    assert "words" in [model["id"] for model in call("GET", "/v1/models")["data"]]
    assert chat(LONG)["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    assert request("POST", "/v1/chat/completions", question(), notes["kid"])[0] == 429
    check_stored_chat()
    check_owners()
    last_boot = run("journalctl", "--boot=-1", "--unit=hearthd.service", "--output=cat").stdout
    assert "Deactivated successfully" in last_boot.rpartition("Stopping ")[2], last_boot


@step(SECOND_BOOT)
def the_journal_holds_no_key_and_no_traceback():
    log = run("journalctl", "--unit=hearthd.service", "--output=cat").stdout
    assert "key='phone'" in log
    assert not any(text in log for text in (notes["phone"], notes["kid"], "Traceback", "not permitted")), log


@step(SECOND_BOOT)
def uninstalling_keeps_the_data():
    server = int(unit("MainPID"))
    hearthd("uninstall")
    assert not Path(f"/proc/{server}").exists()
    assert not Path("/opt/hearthd").exists() and not shutil.which("hearthd")
    assert list(UNITS.rglob("hearthd*")) == []
    assert run("systemctl", "list-units", "--all", "--no-legend", "hearthd*").stdout == ""
    assert (STATE / "hearthd.db").exists() and (SETTINGS / "hearthd.toml").read_text() == notes["settings"]


@step(SECOND_BOOT)
def purging_empties_mount_points():
    run("mount", "--bind", STATE, STATE)  # Unlike a disk, this has its parent's device number.
    (CACHE / "model.gguf").write_text("weights")
    run("python3", KIT / "new/hearthd.py", "uninstall", "--purge")
    assert CACHE.is_mount() and [*CACHE.iterdir(), *STATE.iterdir()] == []
    assert not SETTINGS.exists()


def main():
    os.environ.update(HOME="/root", PIP_NO_INDEX="1", PIP_FIND_LINKS="/srv/wheels")
    rebooted = NOTES.exists()
    notes.update(json.loads(NOTES.read_text()) if rebooted else {})
    for function in SECOND_BOOT if rebooted else FIRST_BOOT:
        since, began = int(time.time()), time.monotonic()
        result = {"step": function.__name__, "remark": "", "error": ""}
        try:
            result["remark"] = function() or ""
        except Exception:
            error = traceback.format_exc()
            log = run("journalctl", f"--since=@{since}", "--lines=100", check=False).stdout
            result["error"] = f"{error}\nThe journal:\n{log}"
        result["seconds"] = time.monotonic() - began
        with Path("/dev/ttyS1").open("w") as port:
            print(json.dumps(result), file=port)
    NOTES.write_text(json.dumps(notes))
    run("systemctl", "--no-block", "poweroff" if rebooted else "reboot")


if __name__ == "__main__":
    main()
