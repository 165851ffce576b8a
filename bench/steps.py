"""Time single steps of a model, on hearthd's kernels and on llama.cpp's own, in turns."""

import argparse
import statistics
import time
from pathlib import Path

import llama_cpp

from bench import twins
from bench.models import find_file
from hearthd import machine
from hearthd.runtime.engine.backend import BatchInput
from hearthd.runtime.engine.drafters import WIDEST
from hearthd.runtime.llama.context import Context
from hearthd.runtime.llama.kernels.plugin import Kernels, repacking_is_needless
from hearthd.runtime.llama.model import LlamaModel

_BATCH = 512
_SECONDS_PER_CELL = 1.0
_MOST_TRIES = 25


class Stepper:
    """One sequence, which grows to each depth in turn."""

    def __init__(self, path: Path, options: argparse.Namespace, *, repacked: bool) -> None:
        loading = llama_cpp.llama_model_default_params()
        loading.use_extra_bufts = repacked
        self._model = LlamaModel(path, loading)
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = max(options.depths) + _BATCH + _MOST_TRIES * sum(options.rows) * len(options.depths)
        params.n_batch = params.n_ubatch = _BATCH
        params.n_threads = params.n_threads_batch = options.threads
        params.type_k = params.type_v = getattr(llama_cpp, f"GGML_TYPE_{options.kv_type.upper()}")
        params.n_seq_max, params.kv_unified, params.swa_full = 2, True, False
        self._context = Context(self._model, params)
        self._depth = 0

    def grow(self, depth: int) -> None:
        while (rows := min(_BATCH, depth - self._depth)) > 0:
            self._run(rows, outputs=0)
            self._depth += rows

    def seconds_for(self, rows: int) -> float:
        """A few rows are answers or drafts, which all need logits. More are a prompt, of which one does."""
        started = time.perf_counter()
        self._run(rows, outputs=rows if rows <= WIDEST + 1 else 1)
        seconds = time.perf_counter() - started
        memory = llama_cpp.llama_get_memory(self._context.pointer)
        if not llama_cpp.llama_memory_seq_rm(memory, 0, self._depth, -1):
            self._depth += rows  # A recurrent model cannot go back.
        return seconds

    def close(self) -> None:
        self._context.close()
        self._model.close()

    def _run(self, rows: int, outputs: int) -> None:
        tokens = [(self._depth + row) * 7 % 251 for row in range(rows)]
        self._context.fill([BatchInput(0, self._depth, tokens, outputs)])
        self._context.process(llama_cpp.LLAMA_PROCESS_TYPE_DECODE)


def compare(steppers: dict[bool, Stepper], kernels: Kernels, rows: int) -> str:
    times: dict[bool, list[float]] = {False: [], True: []}
    deadline = time.monotonic() + _SECONDS_PER_CELL
    while len(times[True]) < 3 or (time.monotonic() < deadline and len(times[True]) < _MOST_TRIES):
        for ours, samples in times.items():
            kernels.use(ours)
            samples.append(steppers[ours].seconds_for(rows))
    stock, own = statistics.median(times[False]), statistics.median(times[True])
    return f"{1000 * own:.1f} ({stock / own:.2f}x)"


def main(argv: list[str] | None = None) -> None:
    def numbers(text: str) -> list[int]:
        return sorted(map(int, text.split(",")))

    parser = argparse.ArgumentParser(prog="python -m bench.steps", description=__doc__)
    add = parser.add_argument
    every_twin = [twins.PREFIX + name for name in twins.TWINS]
    add("models", nargs="*", default=every_twin, help="as for the benchmark's --model (default: every twin)")
    add("--depths", type=numbers, default=[128], help="default 128")
    add("--rows", type=numbers, default=[1, 4, 16, 256], help="default 1,4,16,256")
    add("--threads", type=int, default=machine.thread_count())
    add("--kv-type", choices=["f16", "q8_0"], default="f16")
    options = parser.parse_args(argv)
    if not 1 <= options.rows[0] <= options.rows[-1] <= _BATCH:
        parser.error(f"--rows must be from 1 to {_BATCH}")

    kernels = Kernels()
    kernels.check()
    print(
        f"Milliseconds a step with the {kernels.instruction_set} kernels, and their gain over llama.cpp's.\n"
    )
    print(f"| Model | Depth | {' | '.join(f'{rows} rows' for rows in options.rows)} |")
    print("|---|" + "--:|" * (1 + len(options.rows)))
    for name in options.models:
        path = find_file(name)
        steppers = {
            ours: Stepper(path, options, repacked=not (ours and repacking_is_needless()))
            for ours in (False, True)
        }
        for depth in options.depths:
            for stepper in steppers.values():
                stepper.grow(depth)
            cells = [compare(steppers, kernels, rows) for rows in options.rows]
            print(f"| {path.stem} | {depth:,} | {' | '.join(cells)} |", flush=True)
        for stepper in steppers.values():
            stepper.close()


if __name__ == "__main__":
    main()
