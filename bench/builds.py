"""What the benchmark compiles, from the archive that hearthd's own library comes from."""

import json
import shlex
import shutil
import sys
from pathlib import Path

from scripts import compiler, gpu, native

_FLAGS = (
    "-DCMAKE_BUILD_TYPE=Release -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_BUILD_UI=OFF -DLLAMA_OPENSSL=OFF "
    "-DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DGGML_RPC=ON"
)
_AVX2 = "-DGGML_NATIVE=OFF -DGGML_AVX=ON -DGGML_AVX2=ON -DGGML_FMA=ON -DGGML_F16C=ON -DGGML_BMI2=ON"


def cmake_args() -> str:
    """What set-up built llama.cpp with, such as a GPU's flags."""
    record = Path(sys.prefix, "hearthd-setup.json")
    return str(json.loads(record.read_text()).get("cmake_args", "")) if record.exists() else ""


def llama_server() -> str:
    name = f"llama-server-{native.digest(flags)}" if (flags := cmake_args()) else "llama-server"
    _built(name, "llama-server", "libggml-rpc.so", flags, "10 minutes")  # Older builds lack it.
    return str(_built(name, "llama-server", "llama-server", flags, "10 minutes"))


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
        options = [gpu.OLD_VULKAN_HEADERS, *shlex.split(f"{_FLAGS} {flags}")]
        compiler.run_build(["cmake", "-S", str(source), "-B", str(folder), *options], log)
        compiler.run_build(["cmake", "--build", str(folder), "--target", target], log)
    return result
