"""Set-up, with a stand-in for pip and the compiler, so that nothing is downloaded or compiled."""

import hashlib
import os
import shlex
import subprocess
import sys
import tarfile
import zipfile
from functools import partial
from pathlib import Path

import pytest

from hearthd.runtime.llama import libraries
from scripts import binding, compiler, gpu, native, portable, setup, zig
from scripts.native import ROOT, SetupError
from tests.harness import wait_until

CUDA = "-DGGML_CUDA=ON"
CHOOSE = gpu.choose
# Stands in for a virtual environment's Python. Its wheels hold the flags that they were built with.
FAKE_PYTHON = r"""#!/bin/sh
here=$(dirname "$0")
for last; do :; done
case "$1 $3" in
"-c "*) case "$2" in *llama*) cat "$here/version" ;; *) echo 1 ;; esac; exit ;;
"-m wheel")
    echo "build${CXX:+-with-$(basename "$(dirname "$CXX")")}" >> "$here/calls"
    case "$CMAKE_ARGS" in *BROKEN*) echo "CMake Error at x:"; echo "  no toolkit"; exit 1 ;; esac
    for step in 1/8 2/8 1/1 4/8 8/8; do echo "  [$step] c++ file.cpp"; done
    mkdir -p "$here/llama_cpp/lib" && cd "$here" && echo "$CMAKE_ARGS" > llama_cpp/lib/flags
    PYTHON -m zipfile -c "$(dirname "$last")/binding.whl" llama_cpp ;;
"-m install")
    [ -e "$here/offline" ] && exit 1
    basename "$last" >> "$here/calls"
    case "$last" in *.whl) cp "$last" "$here/installed.whl"; echo VERSION > "$here/version" ;; esac ;;
esac
"""


class Checkout:
    def __init__(self, folder):
        self.bin = folder / ".venv" / "bin"
        self.bin.mkdir(parents=True)
        (self.bin / "python").write_text(
            FAKE_PYTHON.replace("VERSION", native.version()).replace("PYTHON", sys.executable)
        )
        (self.bin / "python").chmod(0o755)
        self.requirements = folder / "requirements.txt"
        self.requirements.write_text("sanic\n")

    def update(self, *portable_file):
        """Returns what was built and installed."""
        (self.bin / "calls").write_text("")
        setup.update(self.bin.parent, [self.requirements], *portable_file)
        return (self.bin / "calls").read_text().split()

    def flags(self):
        return shlex.split(zipfile.Path(self.bin / "installed.whl", "llama_cpp/lib/flags").read_text())


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name in ("CMAKE_ARGS", "CC", "CXX", "MAKEFLAGS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(gpu, "choose", partial(CHOOSE, tmp_path / "machine"))
    # Set-up looks for a compiler, which this machine need not have.
    (tools := tmp_path / "compilers").mkdir()
    for name in ("cc", "c++"):
        (tools / name).touch(0o755)
    monkeypatch.setenv("PATH", str(tools), prepend=os.pathsep)


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path / "my checkout")


@pytest.fixture
def bare_debian(monkeypatch):
    monkeypatch.setattr(compiler.shutil, "which", lambda name: name == "apt-get")
    monkeypatch.setattr(compiler.os, "uname", lambda: os.uname_result(("Linux", "", "", "", "")))


def test_the_first_run_builds_trimmed_with_progress_and_the_second_does_nothing(checkout, capsys):
    assert checkout.update() == ["build", "binding.whl", "requirements.txt"]
    include, _vulkan, *flags = checkout.flags()
    assert "set(LLAMA_BUILD_COMMON OFF)" in Path(include.partition("_INCLUDE=")[2]).read_text()
    assert flags == ["-DMTMD_VIDEO=OFF", "-DGGML_RPC=ON"]
    said = capsys.readouterr().err
    assert said.index("minutes") < said.index("Compiling: 50%") < said.index("100%")
    assert checkout.update() == []
    assert capsys.readouterr().err == ""


def test_a_gpu_build_stays_until_the_flags_are_set_again(checkout, monkeypatch):
    checkout.update()
    monkeypatch.setenv("CMAKE_ARGS", CUDA)
    assert checkout.update() == ["build", "binding.whl"]
    monkeypatch.delenv("CMAKE_ARGS")
    assert checkout.update() == []
    assert checkout.flags()[-1] == CUDA
    monkeypatch.setenv("CMAKE_ARGS", "")
    assert checkout.update() == ["binding.whl"]
    assert CUDA not in checkout.flags()


def test_another_cpu_rebuilds_with_the_remembered_flags(checkout, monkeypatch):
    monkeypatch.setenv("CMAKE_ARGS", CUDA)
    checkout.update()
    monkeypatch.delenv("CMAKE_ARGS")
    monkeypatch.setattr(binding.machine, "cpu_features", lambda: ["flags: sse2"])
    assert checkout.update() == ["build", "build", "binding.whl"]
    assert checkout.flags()[-1] == CUDA


def test_a_binding_that_the_user_installed_is_kept(checkout):
    (checkout.bin / "version").write_text(native.version())
    assert checkout.update() == ["requirements.txt"]
    assert checkout.update() == []


def test_replacing_the_users_older_binding_is_announced(checkout, capsys):
    (checkout.bin / "version").write_text("0.1.0")
    assert "build" in checkout.update()
    assert "Replacing llama-cpp-python 0.1.0 with a build for this machine" in capsys.readouterr().err


def test_a_second_checkout_needs_no_compiler(checkout, tmp_path, monkeypatch):
    checkout.update()
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert Checkout(tmp_path / "second").update() == ["binding.whl", "requirements.txt"]


def test_a_failed_build_shows_its_cause_and_is_not_remembered(checkout, monkeypatch):
    checkout.update()
    monkeypatch.setenv("CMAKE_ARGS", "-DBROKEN=ON")
    with pytest.raises(SetupError, match=r"(?s)no toolkit.*log is in .*build\.log"):
        checkout.update()
    monkeypatch.delenv("CMAKE_ARGS")
    assert checkout.update() == []


def test_a_failed_gpu_build_leaves_the_cpu_build_and_is_repeated_only_when_asked(
    checkout, monkeypatch, capsys
):
    broken = f"{CUDA} -DCUDA_BROKEN=ON"
    monkeypatch.setattr(gpu, "choose", lambda: gpu.Choice(broken))
    assert checkout.update() == ["build", "build", "binding.whl", "requirements.txt"]
    assert CUDA not in checkout.flags()
    said = capsys.readouterr().err
    assert "no toolkit" in said and "only the CPU" in said and compiler.install_command("cuda") in said
    assert checkout.update() == []
    assert "only the CPU" in capsys.readouterr().err
    monkeypatch.setenv("CMAKE_ARGS", "auto")
    assert checkout.update() == ["build", "binding.whl"]


def test_a_download_that_fails_is_not_taken_for_a_failed_gpu_build(checkout, monkeypatch):
    def offline(*_):
        raise native.DownloadError("no network")

    checkout.update()
    monkeypatch.setattr(gpu, "choose", lambda: gpu.Choice(CUDA))
    with monkeypatch.context() as patch, pytest.raises(native.SetupError, match="no network"):
        patch.setattr(native, "download_archive", offline)
        checkout.update()
    checkout.update()
    assert CUDA in checkout.flags()


def test_the_cpus_build_drops_a_gpu_flag_in_either_spelling():
    assert gpu.without_gpu("-D GGML_CUDA=ON -DGPU_TARGETS=x -D GGML_NATIVE=OFF") == "-DGGML_NATIVE=OFF"


def test_copies_of_a_library_take_room_once(tmp_path):
    contents = {
        "llama_cpp/lib/libllama.so": "llama",
        "llama_cpp/lib/libllama.so.1": "llama",
        "lib/libllama.so": "llama",
        "llama_cpp/lib/libggml.so": "ggml",
        "lib/libggml.so": "GGML",
    }
    packages = tmp_path / "lib/python3.11/site-packages"
    for name, text in contents.items():
        (packages / name).parent.mkdir(parents=True, exist_ok=True)
        (packages / name).write_text(text)
    binding.link_copies(tmp_path)
    binding.link_copies(tmp_path)
    files = {str(path.relative_to(packages)): path for path in packages.rglob("*") if path.is_file()}
    assert {name: path.read_text() for name, path in files.items()} == contents
    assert len({path.stat().st_ino for path in files.values()}) == 3


def test_a_gpu_build_keeps_the_cpus_libraries_beside_it(checkout, monkeypatch):
    spare = checkout.bin.parent / libraries.CPU_ONLY / "flags"
    monkeypatch.setenv("CMAKE_ARGS", f"-DGGML_NATIVE=OFF {CUDA}")
    checkout.update()
    assert "-DGGML_NATIVE=OFF" in spare.read_text() and CUDA not in spare.read_text()
    monkeypatch.setenv("CMAKE_ARGS", "")
    checkout.update()
    assert not spare.exists()


def test_changed_requirements_are_installed_even_after_a_failure(checkout):
    checkout.update()
    checkout.requirements.write_text("sanic\norjson\n")
    (checkout.bin / "offline").touch()
    with pytest.raises(SetupError, match="pip could not install"):
        checkout.update()
    (checkout.bin / "offline").unlink()
    assert checkout.update() == ["requirements.txt"]


def test_without_a_compiler_one_comes_from_pypi_but_a_gpu_build_needs_the_systems(
    checkout, bare_debian, monkeypatch, capsys
):
    assert checkout.update()[:3] == [f"ziglang=={zig.VERSION}", "build-with-native", "binding.whl"]
    assert "-DGGML_OPENMP=OFF" in checkout.flags()
    assert not {"binding.whl", "requirements.txt"} & set(checkout.update())
    monkeypatch.setenv("CMAKE_ARGS", CUDA)
    assert "build" not in checkout.update()
    assert "sudo apt-get install build-essential" in capsys.readouterr().err


def plug_in(root, vendor, *tools, address="0000:01:00.0", memory=None):
    (device := root / "sys/bus/pci/devices" / address).mkdir(parents=True)
    for name, value in {"vendor": vendor, "class": "0x030000", "mem_info_vram_total": memory}.items():
        if value:
            (device / name).write_text(f"{value}\n")
    for tool in tools:
        name, _, version = tool.partition("=")
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"#!/bin/sh\necho '{version}'\n")
        (root / name).chmod(0o755)


NVCC, OLD_NVCC = "usr/local/cuda/bin/nvcc=Cuda tools, release 12.4, V12.4.1", "bin/nvcc=tools, release 11.5,"
VULKAN = ["bin/glslc", "usr/include/vulkan/vulkan.h", "usr/share/cmake/SPIRV-Headers/x"]


@pytest.mark.parametrize(
    ("vendor", "details", "tools", "flag", "advice"),
    [
        ("0x10de", {}, [OLD_NVCC, NVCC], CUDA, ""),
        ("0x10de", {}, [OLD_NVCC, *VULKAN], "-DGGML_VULKAN=ON", "older than CUDA"),
        ("0x1002", {}, ["bin/hipconfig=5.7.31921", *VULKAN], "-DGGML_VULKAN=ON", "older than 6.3"),
        ("0x8086", {}, VULKAN[:2], "", "lacks SPIRV-Headers"),
        ("0x10de", {}, [], "", "sudo apt-get install nvidia-cuda-toolkit"),
        ("0x1002", {"memory": 8 << 30}, ["opt/rocm/bin/hipconfig=6.4.43482"], "-DGGML_HIP=ON", ""),
        ("0x1002", {}, [], "", "glslc libvulkan-dev"),
        ("0x8086", {}, VULKAN, "-DGGML_VULKAN=ON", ""),
        ("0x8086", {"address": "0000:00:02.0"}, [], "", ""),
        ("0x1002", {"memory": 512 << 20}, [], "", ""),
        ("0x1a03", {}, [], "", ""),  # A server's management chip.
    ],
)
def test_a_gpu_is_built_for_or_its_toolkit_is_named(
    tmp_path, monkeypatch, vendor, details, tools, flag, advice
):
    plug_in(tmp_path, vendor, "bin/apt-get", *tools, **details)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    choice = CHOOSE(tmp_path)
    assert choice.cmake_args.partition(" ")[0] == flag and f"{tmp_path}/bin/nvcc" not in choice.cmake_args
    assert advice in choice.note and bool(advice) == bool(choice.note)


def test_a_toolkit_that_comes_later_is_used_unless_the_cpu_was_chosen(checkout, monkeypatch, capsys):
    monkeypatch.setattr(gpu, "choose", lambda: gpu.Choice(note="Install the toolkit."))
    checkout.update()
    assert checkout.update() == [] and capsys.readouterr().err.count("Install the toolkit.") == 2
    monkeypatch.setattr(gpu, "choose", lambda: gpu.Choice(CUDA))
    assert checkout.update() == ["build", "binding.whl"] and checkout.flags()[-1] == CUDA
    monkeypatch.setenv("CMAKE_ARGS", "")
    checkout.update()
    monkeypatch.delenv("CMAKE_ARGS")
    assert checkout.update() == [] and CUDA not in checkout.flags()


def test_a_portable_build_is_installed_and_kept_on_a_cpu_that_can_run_it(checkout, tmp_path, monkeypatch):
    (wheel := tmp_path / "portable.whl").write_text("flags")
    level = portable.levels_here()[-1]
    portable.pack(file := tmp_path / "build.zip", level, wheel, None, "")
    assert checkout.update(file) == ["portable.whl", "requirements.txt"]
    assert checkout.update() == []
    with pytest.raises(SetupError, match="not a portable build"):
        checkout.update(wheel)
    monkeypatch.setattr(binding.machine, "cpu_features", lambda: ["flags: sse2"])
    with pytest.raises(SetupError, match=f"is for {level} CPUs"):
        checkout.update(file)


def test_a_missing_venv_module_is_named_with_its_fix(tmp_path, bare_debian, monkeypatch):
    monkeypatch.setitem(sys.modules, "ensurepip", None)
    with pytest.raises(SetupError, match="sudo apt-get install python3-venv"):
        setup.update(tmp_path / ".venv", [])


def test_an_old_python_is_named_with_its_fix(bare_debian, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["setup"])
    monkeypatch.setattr(setup, "update", lambda *_: pytest.fail("set-up went on"))
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(sys, "version_info", (3, 9, 2))
        setup.main()
    assert "needs Python 3.11" in stop.value.code
    assert "sudo apt-get install python3.11" in stop.value.code


def test_set_up_needs_only_the_standard_library():
    result = subprocess.run(
        [sys.executable, "-S", "-m", "scripts.setup", "--help"], cwd=ROOT, capture_output=True
    )
    assert result.returncode == 0, result.stderr


def test_make_passes_its_arguments_on():
    plan = subprocess.check_output(["make", "--dry-run", "run", "ARGS=--port 9000"], cwd=ROOT, text=True)
    assert plan.index("-m scripts.setup") < plan.index(".venv/bin/python app.py --port 9000")


@pytest.fixture
def archive(tmp_path):
    (tmp_path / "llama.h").write_text("the contract")
    path = tmp_path / "index" / f"llama_cpp_python-{native.version()}.tar.gz"
    path.parent.mkdir()
    with tarfile.open(path, "w:gz") as tar:
        tar.add(tmp_path / "llama.h", f"llama_cpp_python-{native.version()}/llama.h")
    return path


def test_the_source_tree_is_unpacked_once(archive, monkeypatch):
    monkeypatch.setattr(native, "download_archive", lambda *_: archive)
    tree = native.source_tree()
    archive.unlink()
    assert (native.source_tree() / "llama.h").read_text() == "the contract"
    assert list(native.build_home().iterdir()) == [tree]


def test_an_archive_with_another_hash_is_refused_and_leaves_nothing(archive, monkeypatch):
    pytest.importorskip("pip")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(archive.parent))
    with pytest.raises(SetupError, match=hashlib.sha256(archive.read_bytes()).hexdigest()):
        native.source_tree()
    assert list(native.build_home().iterdir()) == []


def test_make_run_fetches_the_model_during_the_build_and_shows_both(tmp_path, hub, capsys):
    (python := tmp_path / "python").write_text(
        f'#!/bin/sh\n[ "$1" = -m ] && echo "$@" > {tmp_path}/installed || exec {sys.executable} "$@"\n'
    )
    python.chmod(0o755)
    arguments, said = ["--model", "o/m-GGUF", "--state-dir", str(tmp_path / "state")], []
    with setup.fetching(python, [ROOT / "requirements.txt"], arguments, compiler.Status()):
        wait_until(lambda: said.append(capsys.readouterr().err) or "Models ready" in "".join(said))
    assert list(tmp_path.glob("hf/hub/*/snapshots/*/m-Q4_K_M.gguf"))
    assert "sanic" in (installed := (tmp_path / "installed").read_text()) and "llama-cpp" not in installed
