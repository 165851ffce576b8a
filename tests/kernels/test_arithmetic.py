"""The kernels against float64, on each instruction set that this machine can run or emulate."""

import os
import platform
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from hearthd import machine
from hearthd.runtime.llama import native
from hearthd.runtime.llama.kernels import build
from scripts.native import source_tree
from tests.kernels import cases
from tests.ops.kit import need

CASES = int(os.environ.get("TEST_KERNEL_CASES", "60"))
# With its checks inlined in the unrolled loops, each build would take a minute.
SANITIZE = (
    *("-O1", "-fsanitize=address", "-fno-sanitize-address-use-after-scope"),
    "--param=asan-instrumentation-with-call-threshold=0",
)
AVX2 = ("-mavx2", "-mfma", "-mf16c")
# For each: the CPU feature that it needs, its compiler and flags, and what runs it.
TARGETS = {
    "native": ("", ("c++", "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"), ()),
    "avx512-asan": ("avx512_vnni", ("c++", *AVX2, "-mavx512bw", "-mavx512vl", "-mavx512vnni", *SANITIZE), ()),
    "avx2-asan": ("avx2", ("c++", *AVX2, *SANITIZE), ()),
    "vnni-256": ("avx_vnni", ("c++", *AVX2, "-mavxvnni"), ()),
    "neon": ("", ("aarch64-linux-gnu-g++", "-static"), ("qemu-aarch64",)),
}


@pytest.fixture(scope="module", params=TARGETS)
def target(request):
    return request.param


@pytest.fixture(scope="module")
def driver(target, tmp_path_factory):
    feature, (compiler, *flags), emulator = TARGETS[target]
    if feature not in " ".join(machine.cpu_features()):
        pytest.skip(f"this CPU lacks {feature}")
    need(compiler, *emulator)
    program, source = tmp_path_factory.mktemp(target) / "driver", Path(__file__).with_name("driver.cpp")
    options = [*build.FLAGS, "-Werror", "-std=c++20", "-pthread", *flags, f"-I{build.SOURCES}"]
    subprocess.run([compiler, *options, source, "-o", program], check=True)
    native.start()
    return [*emulator, program]


@pytest.fixture
def x86(target):
    if target == "neon" or platform.machine() != "x86_64":
        pytest.skip("on Arm, llama.cpp's own kernel is used")


def assert_exact(driver, chosen):
    output = subprocess.run(
        driver, input=b"".join(case.request for case in chosen), stdout=subprocess.PIPE, check=True
    )
    results = np.frombuffer(output.stdout, np.float32)
    assert len(results) == sum(case.expected.size for case in chosen)
    for case in chosen:
        result, results = np.split(results, [case.expected.size])
        error = np.abs(result - case.expected.ravel()).max()
        assert error <= 3e-5 * max(1, np.abs(case.expected).max()), case.about


def test_attention(target, driver):
    largest = 2_000_000 if target == "neon" else 40_000_000  # Emulation is slow.
    assert_exact(driver, [cases.attention_case(seed, largest) for seed in range(CASES)])


@pytest.mark.parametrize("name", cases.FORMATS)
def test_matrix_products(x86, driver, name):
    assert_exact(driver, [cases.product_case(name, seed) for seed in range(max(10, CASES // 4))])


@pytest.mark.parametrize("name", cases.FLOAT_TYPES)
def test_float_products(x86, driver, name):
    assert_exact(driver, [cases.float_product_case(name, seed) for seed in range(max(8, CASES // 4))])


def test_products_of_experts(x86, driver):
    assert_exact(driver, [cases.experts_case(seed) for seed in range(CASES)])


def test_norms_and_activations(driver):
    assert_exact(driver, [case for seed in range(CASES // 3) for case in cases.rowwise_cases(seed)])


def test_the_gated_delta_net(driver):
    assert_exact(driver, [cases.delta_net_case(seed) for seed in range(CASES // 3)])


def test_the_convolution_before_it(x86, driver):
    assert_exact(driver, [case for seed in range(CASES // 3) for case in cases.convolution_cases(seed)])


def test_the_plugin_compiles_without_a_warning():
    compiler, *flags = TARGETS["native"][1]
    need(compiler)
    command = [compiler, *build.FLAGS, "-Werror", *flags, "-fsyntax-only", build.SOURCES / "plugin.cpp"]
    assert subprocess.run(command, capture_output=True, text=True).stderr == ""


def test_the_mirrored_structures_match_llama_cpps_own(tmp_path):
    need("c++")

    def same(ours, theirs, fields):
        return [f"offsetof(ours::{ours}, {a}) == offsetof({theirs}, {b})" for a, b in fields]

    plugin = (build.SOURCES / "plugin.cpp").read_text()
    mirrors = plugin[plugin.index("struct ggml_backend_buffer_type") : plugin.index("struct Kernel")]
    members = ["type", "buffer", "ne", "nb", "op", "op_params", "src", "data", "extra"]
    claims = [
        *same("Tensor", "ggml_tensor", zip(members, members, strict=True)),
        *same("Tensor", "ggml_tensor", [("view_src", "view_src"), ("attachment", "padding")]),
        *same(
            "ComputeParams",
            "ggml_compute_params",
            [("threads", "nth"), ("work", "wdata"), ("pool", "threadpool")],
        ),
        *same("ggml_backend_buffer_type", "ggml_backend_buffer_type", [("context", "context")]),
        *(f"{number} == GGML_TYPE_{name}" for name, number in cases.TYPES.items()),
        *(f"{number} == GGML_OP_{name}" for name, number in cases.OPERATIONS.items()),
        *(f"{number} == GGML_UNARY_OP_{name}" for name, number in cases.UNARY.items()),
        *(f"{number} == GGML_GLU_OP_{name}" for name, number in cases.GATED.items()),
    ]
    lines = ['#include "traits.h"', *re.findall("#include <.*", (build.SOURCES / "tensor.h").read_text())]
    lines += ["namespace ours {", '#include "tensor.h"', mirrors, "}"]
    lines += [f"static_assert({claim});" for claim in claims]
    (tmp_path / "layout.cpp").write_text("\n".join(lines))
    ggml = source_tree() / "vendor/llama.cpp/ggml"
    includes = [
        f"-I{folder}" for folder in (build.SOURCES, ggml / "include", ggml / "src", ggml / "src/ggml-cpu")
    ]
    result = subprocess.run(
        ["c++", "-fsyntax-only", *includes, tmp_path / "layout.cpp"], capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (0, "")
