"""Time single steps of a model, on hearthd's kernels and on llama.cpp's own, in turns."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import llama_cpp

from bench import shapes
from hearthd import machine
from hearthd.runtime.engine.backend import BatchInput
from hearthd.runtime.llama import native
from hearthd.runtime.llama.kernels.plugin import Kernels

_BATCH = 512
_SECONDS_PER_CELL = 1.0


class Stepper:
    """One sequence, which grows to each depth in turn."""

    def __init__(self, path: Path, options: argparse.Namespace) -> None:
        self._model = native.Model(path, llama_cpp.llama_model_default_params())
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = max(options.depths) + _BATCH
        params.n_batch = params.n_ubatch = _BATCH
        params.n_threads = params.n_threads_batch = options.threads
        params.type_k = params.type_v = getattr(llama_cpp, f"GGML_TYPE_{options.kv_type.upper()}")
        params.n_seq_max, params.kv_unified, params.swa_full = 2, True, False
        self._context = native.Context(self._model, params)
        self._depth = 0

    def grow(self, depth: int) -> None:
        while rows := min(_BATCH, depth - self._depth):
            self._run(rows, outputs=0)
            self._depth += rows

    def seconds_for(self, rows: int) -> float:
        """Every row has an output. Otherwise llama.cpp would skip much of the last of so few layers."""
        started = time.perf_counter()
        self._run(rows, outputs=rows)
        seconds = time.perf_counter() - started
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._context.pointer), 0, self._depth, -1)
        return seconds

    def close(self) -> None:
        self._context.close()
        self._model.close()

    def _run(self, rows: int, outputs: int) -> None:
        tokens = [(self._depth + row) * 7 % 251 for row in range(rows)]
        self._context.fill([BatchInput(0, self._depth, tokens, outputs)])
        self._context.process(llama_cpp.LLAMA_PROCESS_TYPE_DECODE)


def compare(stepper: Stepper, kernels: Kernels, rows: int) -> str:
    times: dict[bool, list[float]] = {False: [], True: []}
    deadline = time.monotonic() + _SECONDS_PER_CELL
    while len(times[True]) < 3 or (time.monotonic() < deadline and len(times[True]) < 25):
        for ours, samples in times.items():
            kernels.use(ours)
            samples.append(stepper.seconds_for(rows))
    stock, own = statistics.median(times[False]), statistics.median(times[True])
    return f"{1000 * own:.1f} ({stock / own:.2f}x)"


def main(argv: list[str] | None = None) -> None:
    def numbers(text: str) -> list[int]:
        return sorted(map(int, text.split(",")))

    parser = argparse.ArgumentParser(prog="python -m bench.steps", description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", default=list(shapes.SHAPES), help=f"GGUF files, or {', '.join(shapes.SHAPES)}")
    add("--depths", type=numbers, default=[128, 4000, 16000], help="default 128,4000,16000")
    add("--rows", type=numbers, default=[1, 2, 4, 8, 16, 40, 256], help="default 1,2,4,8,16,40,256")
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
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "shape.gguf") if name in shapes.SHAPES else Path(name)
            if name in shapes.SHAPES:
                shapes.write(shapes.SHAPES[name], path)
            stepper = Stepper(path, options)
            for depth in options.depths:
                stepper.grow(depth)
                cells = [compare(stepper, kernels, rows) for rows in options.rows]
                print(f"| {Path(name).name} | {depth:,} | {' | '.join(cells)} |", flush=True)
            stepper.close()


if __name__ == "__main__":
    main()
