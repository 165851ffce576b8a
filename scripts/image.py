"""Sets .venv up for the Containerfile, so that it runs on any CPU of this kind. Standard library only."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from hearthd.runtime.llama.libraries import CPU_BACK_ENDS
from scripts import compiler, native, portable, setup
from scripts.gpu import back_end
from scripts.native import ROOT, SetupError

_GPU_FLAGS = {
    "": "",
    "cuda": "-DGGML_CUDA=ON -DCMAKE_SHARED_LINKER_FLAGS=-L/usr/local/cuda/lib64/stubs",
    "vulkan": "-DGGML_VULKAN=ON",
}
# llama.cpp's CPU back end is built for the plainest CPU, and again for each of these.
# On x86, glibc itself loads the best that the CPU can run. It has no such levels for Arm, so hearthd chooses.
_V3 = portable.LEVELS["x86-64-v3"].cmake_args
_ARM = "-DGGML_NATIVE=OFF -DGGML_CPU_ARM_ARCH="
FASTER = {
    "x86_64": {"x86-64-v3": _V3, "x86-64-v4": f"{_V3} -DGGML_AVX512=ON"},
    "aarch64": {
        "asimddp+asimdhp": f"{_ARM}armv8.2-a+dotprod+fp16",
        "asimddp+asimdhp+i8mm": f"{_ARM}armv8.2-a+dotprod+fp16+i8mm",
    },
}


def main() -> None:
    gpu = os.environ.get("GPU", "")
    if gpu not in _GPU_FLAGS:
        raise SetupError("GPU must be cuda, vulkan or empty.")
    venv = ROOT / ".venv"
    plainest = portable.LEVELS[portable.levels_here()[-1]]
    os.environ["CMAKE_ARGS"] = f"{plainest.cmake_args} {_GPU_FLAGS[gpu]}"
    extras = [extra for extra in setup.EXTRAS if os.environ.get(extra.upper(), "0") not in ("", "0")]
    flags = setup.update(venv, [ROOT / "requirements.txt"], extras=extras)
    if back_end(flags) != gpu:
        raise SetupError(f"An image with GPU={gpu} needs that toolkit in its BUILD_BASE.")
    python = str(venv / "bin/python")
    code = "from hearthd.runtime.llama.kernels import build; build.build_for_any_cpu()"
    subprocess.run([python, "-c", code], check=True)
    for level, flags in FASTER.get(platform.machine(), {}).items():
        add_back_end(venv, platform.machine(), level, flags)


def add_back_end(venv: Path, machine: str, level: str, flags: str) -> None:
    folder = native.build_home() / f"{level}-{native.version()}"
    log = native.build_home() / f"{level}.log"
    source = native.source_tree(str(venv / "bin/python")) / "vendor/llama.cpp"
    options = f"-DCMAKE_BUILD_TYPE=Release -DLLAMA_BUILD_COMMON=OFF -DCMAKE_SKIP_RPATH=ON {flags}".split()
    compiler.run_build(["cmake", "-S", str(source), "-B", str(folder), *options], log)
    compiler.run_build(["cmake", "--build", str(folder), "--target", "ggml-cpu"], log)
    built = next(folder.glob("bin/libggml-cpu.so.?"))
    if machine == "x86_64":
        libraries = next(venv.glob("lib/*/site-packages/llama_cpp/lib"))
        target = libraries / "glibc-hwcaps" / level / built.name
    else:
        target = venv / CPU_BACK_ENDS / level / "libggml-cpu.so"
    target.parent.mkdir(parents=True)
    shutil.copy(built, target)


if __name__ == "__main__":
    try:
        main()
    except SetupError as error:
        sys.exit(str(error))
