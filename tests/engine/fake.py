"""A backend with no model. It keeps real books of cells, and its output depends on every earlier token."""

import functools
import pickle
import zlib

import numpy as np

from hearthd.errors import HearthError
from hearthd.runtime.engine.costs import StepCosts
from hearthd.runtime.engine.drafters import Acceptance, Guess, Proposal

VOCAB = 6
END = 0
USUAL_COSTS = StepCosts((0.010, 0.012, 0.016, 0.028))
SLOW_WHEN_NARROW = StepCosts((0.010, 0.025, 0.030, 0.036))  # As llama.cpp's Q8_0 kernels are on Zen 5.


def absorb(state, token):
    return zlib.crc32(bytes([token]), state)


def next_token(state):
    return state % VOCAB


def continuation(prompt, count):
    state, tokens = 1, []
    for token in prompt:
        state = absorb(state, token)
    for _ in range(count):
        tokens.append(next_token(state))
        state = absorb(state, tokens[-1])
    return tokens


class Cell:
    def __init__(self, position, state):
        self.position, self.state = position, state


class Greedy:
    needed = 1

    def __init__(self, backend):
        self.backend = backend
        backend.open_samplers += 1

    def sample(self, logits, allowed):
        return int(logits.argmax())

    def accept(self, token):
        pass

    def close(self):
        self.backend.open_samplers -= 1


class Guessing:
    """A draft model that is right three times in four."""

    def __init__(self, backend):
        self.backend = backend
        self.acceptance = Acceptance(0.7, 100)

    def propose(self, chat):
        cells = self.backend.held[chat.sequence]
        assert chat.position == len(chat.tokens) - 1 >= len(cells) > 0

        def guesses():
            state = functools.reduce(absorb, chat.tokens[len(cells) :], cells[-1].state)
            while True:
                token = next_token(state + (state % 101 < 25))
                yield Guess(token, self.acceptance)
                state = absorb(state, token)

        return Proposal(guesses(), self.acceptance, 0.0005)


class FakeBackend:
    can_draft, drafter, before_draft = True, None, None
    copies_weights = idle_cells_cost = False
    end_tokens = frozenset([END])

    def __init__(self, *, cells=768, sequences=3, recurrent=False, window=0, batch=128, costs=USUAL_COSTS):
        self.cells, self.sequences, self.batch, self.outputs = cells, sequences, batch, sequences + 15
        self.costs, self.narrowest_slice, self.on_cpu = costs, 1, True
        self.window = window
        self.checkpoint_bytes, self.mrope = 0, False
        self.needs_checkpoints = recurrent or window > 0
        self.can_rewind = self.can_interrupt = not recurrent
        self.held = [[] for _ in range(sequences)]
        self.ends = [(0, 1)] * sequences  # (length, state): all that a recurrent layer remembers
        self.open_samplers = self.computed = 0
        self.interrupted = self.fail_next = False
        self.batches = []

    @property
    def used(self):
        return len({id(cell) for cells in self.held for cell in cells})

    def check_room(self, new_rows=0):
        """The sliding layers have a pool of the same size, in which no cell is shared."""
        assert self.used <= self.cells
        assert sum(min(length, self.window) for length, _ in self.ends) + new_rows <= self.cells

    def run(self, inputs, interruptible_for):
        if self.fail_next:
            self.fail_next = False
            raise HearthError("the step failed", status=500)
        if interruptible_for and self.interrupted:
            return None
        assert 0 < sum(len(batch_input.tokens) for batch_input in inputs) <= self.batch
        assert sum(batch_input.outputs for batch_input in inputs) <= self.outputs
        assert not self.before_draft
        if not self.can_rewind and any(each.drafted for each in inputs):
            (only,) = inputs
            self.before_draft = self.ends[only.sequence]
        self.batches.append([len(batch_input.tokens) for batch_input in inputs])
        self.check_room(sum(self.batches[-1]))
        results = [self._feed(batch_input) for batch_input in inputs]
        self.check_room()
        return results

    def _feed(self, batch_input):
        cells = self.held[batch_input.sequence]
        assert batch_input.position == len(cells)
        state = cells[-1].state if cells else 1
        if self.needs_checkpoints:
            assert self.ends[batch_input.sequence] == (len(cells), state)
        rows = []
        for token in batch_input.tokens:
            state = absorb(state, token)
            cells.append(Cell(len(cells), state))
            rows.append(next_token(state))
        self.ends[batch_input.sequence] = len(cells), state
        self.computed += len(rows)
        return [np.eye(VOCAB, dtype=np.float32)[token] for token in rows[len(rows) - batch_input.outputs :]]

    def prepare_a_piece(self):
        return False

    def interrupt(self):
        self.interrupted = True

    def forget_interrupt(self):
        self.interrupted = False

    def sampler(self, options, prompt):
        return Greedy(self)

    def copy(self, source, target, length):
        end = self.ends[source]
        if self.window and length < end[0]:
            end = length, None  # What is left of the window is no use without a checkpoint.
        self.held[target], self.ends[target] = self.held[source][:length], end
        self.check_room()

    def cut(self, sequence, length):
        if self.before_draft and self.before_draft[0] == length:
            self.ends[sequence] = self.before_draft
        self.before_draft = None
        if not length:
            self.ends[sequence] = 0, 1
        assert self.can_rewind or self.ends[sequence][0] <= length
        del self.held[sequence][length:]
        if self.window and self.ends[sequence][0] > length:
            assert self.ends[sequence][0] - length <= 15  # Only a draft can be taken back.
            self.ends[sequence] = length, self.held[sequence][-1].state

    def save_span(self, sequence, start, end):
        assert end <= len(self.held[sequence])
        return bytearray(pickle.dumps(self.held[sequence][start:end]))

    def load_span(self, sequence, data):
        cells = pickle.loads(data)
        assert cells[0].position == len(self.held[sequence])
        self.held[sequence] += cells
        self.check_room()
        return True

    def save_checkpoint(self, sequence):
        return bytearray(pickle.dumps(self.ends[sequence]))

    def load_checkpoint(self, sequence, data):
        self.ends[sequence] = pickle.loads(data)
        self.check_room()
        return True

    def close(self):
        pass
