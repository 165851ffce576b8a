"""Sets .venv up for the Containerfile, so that it runs on any CPU of this kind. Standard library only."""

import os
import platform
import shutil
import subprocess
import sys

from scripts import compiler, native, portable, setup
from scripts.native import ROOT, SetupError

_GPU_FLAGS = {
    "": "",
    "cuda": "-DGGML_CUDA=ON -DCMAKE_SHARED_LINKER_FLAGS=-L/usr/local/cuda/lib64/stubs",
    "vulkan": "-DGGML_VULKAN=ON",
}
# glibc itself loads the best of these that the CPU can run, in place of the plain library.
_V3 = portable.LEVELS["x86-64-v3"].cmake_args
_FASTER = {"x86-64-v3": _V3, "x86-64-v4": f"{_V3} -DGGML_AVX512=ON"} if platform.machine() == "x86_64" else {}


def main() -> None:
    gpu = os.environ.get("GPU", "")
    if gpu not in _GPU_FLAGS:
        raise SetupError("GPU must be cuda, vulkan or empty.")
    venv = ROOT / ".venv"
    plainest = portable.LEVELS[portable.levels_here()[-1]]
    os.environ["CMAKE_ARGS"] = f"{plainest.cmake_args} {_GPU_FLAGS[gpu]}"
    extras = [extra for extra in setup.EXTRAS if os.environ.get(extra.upper(), "0") not in ("", "0")]
    setup.update(venv, [ROOT / "requirements.txt"], extras=extras)
    python = str(venv / "bin/python")
    code = "from hearthd.runtime.llama.kernels import build; build.build_for_any_cpu()"
    subprocess.run([python, "-c", code], check=True)
    libraries = next(venv.glob("lib/*/site-packages/llama_cpp/lib"))
    for level, flags in _FASTER.items():
        folder = native.build_home() / f"{level}-{native.version()}"
        log = native.build_home() / f"{level}.log"
        source = native.source_tree(python) / "vendor/llama.cpp"
        options = f"-DCMAKE_BUILD_TYPE=Release -DLLAMA_BUILD_COMMON=OFF -DCMAKE_SKIP_RPATH=ON {flags}".split()
        compiler.run_build(["cmake", "-S", str(source), "-B", str(folder), *options], log)
        compiler.run_build(["cmake", "--build", str(folder), "--target", "ggml-cpu"], log)
        target = libraries / "glibc-hwcaps" / level
        target.mkdir(parents=True)
        shutil.copy(next(folder.glob("bin/libggml-cpu.so.?")), target)


if __name__ == "__main__":
    try:
        main()
    except SetupError as error:
        sys.exit(str(error))
