"""What the benchmark compiles, from the archive that hearthd's own library comes from."""

import shutil
import sys
from pathlib import Path

from scripts import compiler, native

_FLAGS = (
    "-DCMAKE_BUILD_TYPE=Release -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_BUILD_UI=OFF -DLLAMA_OPENSSL=OFF "
    "-DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF"
)
_AVX2 = "-DGGML_NATIVE=OFF -DGGML_AVX=ON -DGGML_AVX2=ON -DGGML_FMA=ON -DGGML_F16C=ON -DGGML_BMI2=ON"


def llama_server() -> str:
    return str(_built("llama-server", "llama-server", "llama-server", "", "10 minutes"))


def avx2_variables() -> dict[str, str]:
    """With these, hearthd and llama-server use nothing newer than AVX2.

    Only llama.cpp's CPU backend is compiled for the machine, so both load one that is compiled for AVX2.
    """
    library = _built("avx2", "ggml-cpu", "libggml-cpu.so", _AVX2, "2 minutes")
    return {"LD_LIBRARY_PATH": str(library.parent), "KERNEL_CXXFLAGS": "-march=haswell"}


def _built(name: str, target: str, file: str, flags: str, duration: str) -> Path:
    folder = native.build_home() / f"{name}-{native.version()}"
    result = folder / "bin" / file
    if not result.exists():
        compiler.require_compiler()
        if not shutil.which("cmake"):
            command = compiler.install_command("cmake")
            raise native.SetupError(f"building {target} needs cmake. Install that with: {command}")
        print(f"Compiling {target}, once. It takes about {duration} on two cores.", file=sys.stderr)
        source, log = native.source_tree() / "vendor" / "llama.cpp", folder / "build.log"
        folder.mkdir(exist_ok=True)
        compiler.run_build(["cmake", "-S", str(source), "-B", str(folder), *f"{_FLAGS} {flags}".split()], log)
        compiler.run_build(["cmake", "--build", str(folder), "--target", target], log)
    return result
