"""The kernels inside llama.cpp, on trained models. TEST_KERNEL_MODEL names another, as NAME:TYPE[:TYPE]."""

import ctypes
import os

import llama_cpp
import numpy as np
import pytest

from bench.models import find_file
from bench.prompts import Prose
from hearthd.runtime.engine.backend import BatchInput
from hearthd.runtime.llama.context import Context
from hearthd.runtime.llama.kernels.plugin import Kernels, repacking_is_needless
from hearthd.runtime.llama.model import LlamaModel
from hearthd.runtime.llama.vocab import Vocab

MODEL, *QUANTIZATIONS = os.environ.get(
    "TEST_KERNEL_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0:Q4_0"
).split(":")
# A prompt, drafts and single tokens, so that every kernel has a turn.
WIDTHS = [192, 40, 16, *[8, 4, 3, 2, 1, 1, 1] * 2]


@pytest.fixture
def kernels():
    loaded = Kernels()
    yield loaded
    loaded.use(False)


def log_probabilities(model, *, flash, kv_type):
    vocab = Vocab(model)
    tokens = vocab.tokenize(Prose("kl").notes("", 700), special=False)
    params = llama_cpp.llama_context_default_params()
    params.n_ctx, params.n_seq_max, params.kv_unified = 1024, 2, True
    params.n_threads = params.n_threads_batch = 1
    params.flash_attn_type, params.type_k = int(flash), kv_type
    params.type_v = kv_type if flash else llama_cpp.GGML_TYPE_F16  # Without it, values cannot be quantized.
    context, done, rows = Context(model, params), 0, []
    for width in WIDTHS:
        [outputs] = context.fill([BatchInput(0, done, tokens[done : done + width], width)])
        context.process(llama_cpp.LLAMA_PROCESS_TYPE_DECODE)
        for row in outputs:
            logits = ctypes.string_at(llama_cpp.llama_get_logits_ith(context.pointer, row), 4 * vocab.size)
            rows.append(np.frombuffer(logits, np.float32))
        done += width
    context.close()
    shifted = np.array(rows, np.float64) - np.max(rows, 1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def divergence(p, q):
    return float((np.exp(p) * (p - q)).sum(1).mean())


def measure(path, kernels, runs, kv_type=llama_cpp.GGML_TYPE_F16):
    """Log-probabilities for each (hearthd's kernels, flash attention) in `runs`."""
    results = []
    for ours, flash in runs:
        params = llama_cpp.llama_model_default_params()
        params.use_extra_bufts = not (ours and repacking_is_needless())
        model = LlamaModel(path, params)
        kernels.use(ours)
        results.append(log_probabilities(model, flash=flash, kv_type=kv_type))
        model.close()
    return results


@pytest.fixture(scope="module")
def unquantized():
    return find_file(f"{MODEL}:F16")


@pytest.mark.parametrize("kv_type", [llama_cpp.GGML_TYPE_F16, llama_cpp.GGML_TYPE_Q8_0])
@pytest.mark.slow
def test_attention_moves_answers_as_little_as_turning_flash_attention_off(unquantized, kernels, kv_type):
    """llama.cpp rounds activations, which magnifies any change to one size. So the best result is a tie."""
    stock, plain, ours = measure(unquantized, kernels, [(False, True), (False, False), (True, True)], kv_type)
    own, usual = divergence(stock, ours), divergence(stock, plain)
    print(f"KL from stock: {own:.2e} with the kernels, {usual:.2e} with flash attention off")
    assert 0 < own < 1.3 * usual


@pytest.fixture(scope="module")
def truth(unquantized):
    return measure(unquantized, Kernels(), [(False, True)])[0]


@pytest.mark.parametrize("quantization", QUANTIZATIONS)
def test_a_quantized_model_stays_as_close_to_the_unquantized_one(truth, kernels, quantization):
    stock, ours = measure(find_file(f"{MODEL}:{quantization}"), kernels, [(False, True), (True, True)])
    own, usual = divergence(truth, ours), divergence(truth, stock)
    print(f"KL from F16: {own:.5f} with the kernels, {usual:.5f} without")
    assert own != usual
    assert own < 1.1 * usual  # The figure moves by 5% from one text to another.
