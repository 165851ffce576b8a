"""Which build of llama.cpp a process loads."""

import shutil
import subprocess
import sys
from pathlib import Path

import llama_cpp
import pytest

from hearthd import machine
from hearthd.runtime.llama import libraries
from scripts import image
from tests.harness import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")

PACKAGE = Path(llama_cpp.__file__).parent
LOAD = """
import pathlib, sys
sys.prefix = sys.argv[1]
sys.path.insert(0, sys.argv[1])
from hearthd.runtime.llama import devices
import llama_cpp.mtmd_cpp
print([device.name for device in devices.all_devices()], pathlib.Path("/proc/self/maps").read_text())
"""


def load(prefix):
    result = subprocess.run([sys.executable, "-c", LOAD, prefix], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def test_a_gpu_build_that_lacks_a_library_runs_on_the_cpu_and_says_so(tmp_path):
    shutil.copytree(PACKAGE / "lib", tmp_path / libraries.CPU_ONLY)
    shutil.copytree(PACKAGE, tmp_path / "llama_cpp")
    whole = load(tmp_path)
    assert libraries.CPU_ONLY not in whole.stdout and "only the CPU" not in whole.stderr
    for needed in tmp_path.glob("llama_cpp/lib/libggml-cpu.so*"):
        needed.unlink()
    lacking = load(tmp_path)
    assert "'CPU'" in lacking.stdout and f"{libraries.CPU_ONLY}/libmtmd.so" in lacking.stdout
    assert "only the CPU" in lacking.stderr and "libggml-cpu" in lacking.stderr


def test_the_chosen_back_end_takes_the_place_of_the_plain_one(tmp_path):
    feature = machine.cpu_features()[0].split()[-1]
    folder = tmp_path / libraries.CPU_BACK_ENDS / feature
    folder.mkdir(parents=True)
    shutil.copy(PACKAGE / "lib/libggml-cpu.so", folder)
    mapped = {line.split()[-1] for line in load(tmp_path).stdout.splitlines() if "libggml-cpu" in line}
    assert mapped == {str(folder / "libggml-cpu.so")}


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ("fp asimd evtstrm crc32 cpuid", None),  # Raspberry Pi 4
        ("fp asimd atomics fphp asimdhp asimdrdm asimddp", "asimddp+asimdhp"),  # Raspberry Pi 5
        ("fp asimd asimdhp asimddp sve i8mm bf16", "asimddp+asimdhp+i8mm"),
    ],
)
def test_an_arm_board_gets_the_best_back_end_that_it_can_run(tmp_path, monkeypatch, features, expected):
    for name in image.FASTER["aarch64"]:
        (tmp_path / name).mkdir()
    monkeypatch.setattr(machine, "cpu_features", lambda: [f"Features\t: {features}"])
    assert libraries.fastest_back_end(tmp_path) == (expected and tmp_path / expected)
