"""Check a model's shortlist against its whole output matrix, at each position of some texts."""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import llama_cpp
import numpy as np

from bench.heads import open_runner
from bench.models import find_file
from hearthd import machine
from hearthd.protocol.requests import Sampling
from hearthd.runtime.engine.backend import BatchInput
from hearthd.runtime.llama.context import Context, Vector
from hearthd.runtime.llama.kernels.graph import Graph
from hearthd.runtime.llama.model import LlamaModel
from hearthd.runtime.llama.shortlist import Shortlist, matrix_worth_copying

_PASSAGE = 256  # Tokens that are read together, from an empty context.
_ROWS = 8  # The most that the shortlist takes at once.
_BEST = Sampling().top_k


@dataclass
class Tally:
    positions: int = 0
    wrong: int = 0  # Positions at which one of the best logits was missing, or was not the same bits.
    scored: int = 0  # Rows of the matrix.


def states_and_logits(model: LlamaModel, tokens: list[int]) -> Iterator[tuple[Vector, Vector]]:
    """A few positions at a time: what goes into the output matrix, and what truly comes out."""
    params = llama_cpp.llama_context_default_params()
    params.n_ctx = params.n_batch = params.n_ubatch = _PASSAGE
    params.n_threads = params.n_threads_batch = machine.thread_count()
    params.embeddings = True
    context = Context(model, params)
    for start in range(0, len(tokens), _PASSAGE):
        passage = tokens[start : start + _PASSAGE]
        context.remove(0, 0)
        context.fill([BatchInput(0, 0, passage, len(passage))])
        context.process(llama_cpp.LLAMA_PROCESS_TYPE_DECODE)
        states = np.ctypeslib.as_array(
            llama_cpp.llama_get_embeddings(context.pointer), (len(passage), context.state_size)
        )
        for first in range(0, len(passage), _ROWS):
            rows = range(first, min(first + _ROWS, len(passage)))
            yield states[rows], np.array([context.logits(row) for row in rows])
    context.close()


def check(model: LlamaModel, tokens: list[int]) -> Tally:
    """For a model whose logits are the product itself, with no cap or scale."""
    shortlist = model.shortlist
    matrix = matrix_worth_copying(model)
    assert isinstance(shortlist, Shortlist) and matrix
    tally = Tally(len(tokens))
    scored_before = shortlist.view.scored
    for states, truth in states_and_logits(model, tokens):
        shortlist.view.exact = (
            _BEST  # At every step, even where a server would find the whole matrix quicker.
        )
        with Graph() as graph:
            product = graph.operation("mul_mat", matrix.pointer, graph.tensor(states))
            logits = graph.compute(product, machine.thread_count()).reshape(truth.shape)
        shortlist.view.exact = 0
        bar = np.partition(truth, -_BEST)[:, -_BEST, None]
        among_the_best = (truth >= bar) | (logits >= bar)
        tally.wrong += int((among_the_best & (logits != truth)).any(axis=1).sum())
    tally.scored = shortlist.view.scored - scored_before
    return tally


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.shortlist", description=__doc__)
    parser.add_argument("texts", nargs="+", type=Path, help="each gets an equal share of the positions")
    parser.add_argument("--model", required=True)
    parser.add_argument("--positions", type=int, default=50_000)
    options = parser.parse_args()
    runner = open_runner(find_file(options.model), ctx=_PASSAGE)
    model = runner.context.model
    if not model.shortlist:
        sys.exit("This model gets no shortlist.")
    while runner.prepare_a_piece():
        pass
    print(
        f"| Text | Positions | With a wrong token among the best {_BEST} | Rows scored |\n|---|--:|--:|--:|"
    )
    for path in options.texts:
        tokens = runner.vocab.tokenize(path.read_text(), special=False)
        tally = check(model, tokens[: options.positions // len(options.texts)])
        share = tally.scored / tally.positions / runner.vocab.size
        print(f"| {path.name} | {tally.positions:,} | {tally.wrong} | {share:.1%} |", flush=True)


if __name__ == "__main__":
    main()
