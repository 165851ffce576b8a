"""On a base from debootstrap, so that it needs no registry. The images have a store of their own."""

import json
import os
import shutil
import ssl
import subprocess
from pathlib import Path

import httpx
import pytest

from hearthd.runtime.llama.kernels.plugin import Kernels
from tests.documents.test_ocr import receipt
from tests.harness import ROOT, user, wait_until
from tests.ops.kit import free_port, need
from tests.pictures.kit import asking, picture_part, saved
from tests.speech.kit import VOICE, fetched
from tests.vm.image import SUITE, cached, home, mirror, run

STORE = ("--root", home() / "containers", "--runroot", "/run/hearthd-test", "--storage-driver", "vfs")
# These let it run inside another container too.
APART = ("--network", "host", "--ulimit", "nofile=4096", "--ulimit", "nproc=4096")


def podman(*arguments):
    return run(
        "podman",
        *STORE,
        "--runtime",
        "runc",
        "--cgroup-manager",
        "cgroupfs",
        "--events-backend",
        "none",
        *arguments,
    ).decode()


def base():
    def build(folder):
        run(
            "unshare",
            "--mount",
            "debootstrap",
            "--variant=minbase",
            "--include=ca-certificates",
            SUITE,
            folder,
            mirror(),
        )
        shutil.rmtree(folder / "var/cache/apt/archives")
        # So that the build reaches the package indexes as this machine does.
        shutil.copy("/etc/ssl/certs/ca-certificates.crt", folder / "etc/host.crt")
        index = subprocess.run(["pip", "config", "get", "global.index-url"], capture_output=True, text=True)
        url = os.environ.get("PIP_INDEX_URL") or index.stdout.strip() or "https://pypi.org/simple"
        (folder / "etc/pip.conf").write_text(f"[global]\nindex-url = {url}\ncert = /etc/host.crt\n")

    return cached("base", SUITE, build)


@pytest.fixture(scope="module")
def image():
    for tool in ("debootstrap", "buildah", "podman", "runc"):
        need(tool)
    empty = run("buildah", *STORE, "from", "scratch").decode().strip()
    run("buildah", *STORE, "add", empty, base(), "/")
    run("buildah", *STORE, "commit", "--rm", "--timestamp", 0, empty, "localhost/base")
    options = ["--format", "docker", "--isolation", "chroot"]
    options += [f"--build-arg={argument}" for argument in ("BASE=localhost/base", "VOICE=1", "OCR=1")]
    run("buildah", *STORE, "build", *options, "--tag", "localhost/hearthd", ROOT)
    return "localhost/hearthd"


def test_it_serves_keeps_its_state_and_stops_cleanly(image, real_model):
    port = free_port()
    https_port = free_port()
    volume = f"data{os.getpid()}"
    options = ["--name", "hearthd", "--volume", f"{volume}:/data", "--volume", f"{real_model}:/model.gguf:ro"]
    options += ["--env", f"HEARTHD_PORT={port}", "--cap-drop", "ALL", "--security-opt", "no-new-privileges"]
    options += ["--volume", f"{fetched(VOICE)}:/voice.gguf:ro"]
    flags = ("--host", "127.0.0.1", "--model", "/model.gguf", "--https-port", https_port)
    command = ("run", "--detach", "--replace", *APART, *options, image, *flags)

    def is_healthy():
        try:
            return podman("healthcheck", "run", "hearthd") == ""
        except AssertionError:
            return False

    def post(path, **body):
        headers = {"authorization": f"Bearer {key}"}
        return httpx.post(f"http://127.0.0.1:{port}{path}", json=body, headers=headers, timeout=120)

    def chat():
        messages = user("What is the capital of France?")
        return post("/v1/chat/completions", messages=messages, temperature=0, max_tokens=12).json()

    try:
        podman(*command)
        wait_until(is_healthy)
        assert podman("exec", "hearthd", "id", "-u") == "1000\n"
        key = json.loads(podman("exec", "hearthd", "hearthd", "key", "add", "owner", "--json"))["key"]
        assert "Paris" in wait_until(lambda: chat().get("choices"), 5)[0]["message"]["content"]
        log = subprocess.run(["podman", *map(str, STORE), "logs", "hearthd"], capture_output=True, text=True)
        assert "docker exec hearthd hearthd key add" in log.stderr and "#invitation=" not in log.stdout
        assert f"hearthd's {Kernels().instruction_set} CPU kernels" in log.stderr
        podman("exec", "hearthd", "hearthd", "model", "add", "/voice.gguf")
        assert post("/v1/audio/speech", input="Good morning.", response_format="wav").content[:4] == b"RIFF"
        scan = asking(picture_part(saved(receipt(), "JPEG")), "What is the total?")
        assert "44.49" in post("/apply-template", messages=scan).text
        certificate = ssl.get_server_certificate(("127.0.0.1", https_port))
        podman("stop", "--time", 60, "hearthd")
        assert podman("inspect", "--format", "{{.State.ExitCode}}", "hearthd") == "0\n"
        podman(*command)
        wait_until(is_healthy)
        assert chat()["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
        assert ssl.get_server_certificate(("127.0.0.1", https_port)) == certificate
    finally:
        podman("rm", "--force", "--ignore", "hearthd")
        podman("volume", "rm", "--force", volume)


@pytest.mark.parametrize(
    ("cpu", "best", "lacking"), [("Nehalem", "SSSE3", "AVX"), ("Haswell", "AVX2", "AVX512")]
)
def test_llama_cpp_runs_on_an_older_cpu_with_the_best_that_it_has(image, tiny_model, cpu, best, lacking):
    need("qemu-x86_64")
    root = Path(podman("image", "mount", image).strip())
    code = (
        f"import sys; sys.path.append({str(next(root.glob('opt/hearthd/.venv/lib/*/site-packages')))!r})\n"
        f"import llama_cpp; llama_cpp.Llama({str(tiny_model)!r}, verbose=False)('Hi', max_tokens=2)\n"
        "print(llama_cpp.llama_print_system_info().decode())"
    )
    said = run(
        "qemu-x86_64",
        "-cpu",
        cpu,
        "-L",
        root,
        root / "usr/bin/python3",
        "-I",
        "-c",
        code,
        env={"PATH": os.defpath},
    ).decode()
    assert f"{best} = 1" in said and f"{lacking} = 1" not in said
