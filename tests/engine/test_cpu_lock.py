"""A model that ends its turn leaves the cores to the next one."""

import tempfile

import llama_cpp
import psutil
import pytest

from hearthd.protocol.stats import Stats
from hearthd.runtime.engine.cpu_lock import CpuLock
from hearthd.runtime.llama import native
from hearthd.runtime.llama.model import LlamaModel
from hearthd.runtime.llama.runner import ContextConfig, Runner
from tests.engine.rig import Rig
from tests.harness import wait_until


def threads():
    return {thread.id for thread in psutil.Process().threads()}


@pytest.mark.parametrize("share", [0.0, 0.5])
def test_idle_threads_end_with_a_turn_only_while_another_model_is_busy(tiny_model, share):
    model = LlamaModel(tiny_model, llama_cpp.llama_model_default_params())
    rig = Rig(Runner(model, ContextConfig(512, 1, 64, 2), on_cpu=True))
    native.end_idle_threads()
    before = threads()
    with tempfile.TemporaryFile() as locks:
        with CpuLock(locks.fileno(), Stats(cpu_share=share), native.end_idle_threads):
            first = rig.ask([5, 6, 7])
            workers = threads() - before
        if b"OPENMP = 1" not in llama_cpp.llama_print_system_info():
            pytest.skip("this build has no OpenMP, so it keeps no threads between steps")
    assert workers
    if share:
        wait_until(lambda: not workers & threads())
    assert rig.ask([5, 6, 7]).tokens == first.tokens
    assert workers & threads() == (set() if share else workers)
    rig.close()
    model.close()
