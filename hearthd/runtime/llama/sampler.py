"""Picks tokens with llama.cpp's samplers."""

import contextlib
import ctypes
import math
import secrets
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, get_args

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from hearthd.errors import HearthError
from hearthd.protocol.requests import BAN, Sampling, Stage
from hearthd.runtime.engine.backend import Logits
from hearthd.runtime.engine.drafters import WIDEST
from hearthd.runtime.llama import kobold_samplers
from hearthd.runtime.llama.model import LlamaModel
from hearthd.runtime.llama.native import keeping_gil
from hearthd.runtime.llama.vocab import Vocab

_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])  # llama_token_data
_apply = keeping_gil(llama_cpp.llama_sampler_apply)
_accept = keeping_gil(llama_cpp.llama_sampler_accept)
_FEW_CANDIDATES = 1000
_GROUP = 32
_STAGES: tuple[Stage, ...] = get_args(Stage)
_COLD = 1e-4  # Dividing by less could overflow, and would pick the likeliest token anyway.

# Where a GGUF file keeps its makers' recommendations.
_RECOMMENDED = (
    ("temperature", "temp"),
    ("top_k", "top_k"),
    ("top_p", "top_p"),
    ("min_p", "min_p"),
    ("repeat_penalty", "penalty_repeat"),
    ("repeat_last_n", "penalty_last_n"),
    *(
        (name, name)
        for name in ("xtc_probability", "xtc_threshold", "mirostat", "mirostat_tau", "mirostat_eta")
    ),
)


class Samplers:
    """Makes a sampler for each answer. They share scratch space, so they must stay on one thread."""

    def __init__(self, model: LlamaModel, vocab: Vocab, context: int) -> None:
        self.vocab = vocab
        self.context = context
        self._dry: Any = None
        self._dry_options: object = None
        self.ids = np.arange(vocab.size, dtype=np.int32)
        self.candidates = np.zeros(vocab.size, _CANDIDATE)
        self.pointer = self.candidates.ctypes.data_as(llama_cpp.llama_token_data_p)
        count = ctypes.c_int32()
        suppressed = llama_cpp.llama_vocab_get_suppress_tokens(vocab.pointer, ctypes.pointer(count))
        listed = [suppressed[index] for index in range(count.value)]
        self.suppressed = [token for token in listed if 0 <= token < vocab.size]
        recommended: dict[str, Any] = {
            name: model.metadata(f"general.sampling.{key}") for name, key in _RECOMMENDED
        }
        sequence = (model.metadata("general.sampling.sequence") or "").split(";")
        recommended["stages"] = [name for name in sequence if name in _STAGES]
        recommended["mirostat"] = {"1": 1, "2": 2}.get(recommended["mirostat"])
        self._defaults = Sampling()
        for name, value in recommended.items():
            with contextlib.suppress(ValueError):  # One odd value must not cost the others.
                checked = getattr(Sampling.model_validate({name: value}), name)
                self._defaults = self._defaults.model_copy(update={name: checked})

    def new(self, options: Sampling, prompt: Sequence[int]) -> "SamplerChain":
        chosen = {name: getattr(options, name) for name in options.model_fields_set}
        return SamplerChain(self, self._defaults.model_copy(update=chosen), prompt)

    def dry(self, shape: tuple[float, float, int, int], breakers: tuple[str, ...]) -> Any:
        """Setting DRY up scans the vocabulary once for each breaker, so the latest is kept and cloned."""
        if self._dry_options != (shape, breakers):
            self.close()
            texts = [text.encode() for text in breakers if text[0] != "\0"]
            array = (ctypes.c_char_p * len(texts))(*texts)
            self._dry = llama_cpp.llama_sampler_init_dry(self.vocab.pointer, *shape, array, len(texts))
            self._dry_options = shape, breakers
        return llama_cpp.llama_sampler_clone(self._dry)

    def close(self) -> None:
        if self._dry:
            llama_cpp.llama_sampler_free(self._dry)
        self._dry = self._dry_options = None


class SamplerChain:
    def __init__(self, shared: Samplers, options: Sampling, prompt: Sequence[int]) -> None:
        self._shared = shared
        bias = dict.fromkeys(shared.suppressed, BAN) | options.logit_bias
        if options.ignore_eos:
            bias |= dict.fromkeys(shared.vocab.end_tokens, BAN)
        shared.vocab.check(bias, "logit_bias")
        self._biased = np.fromiter(bias.keys(), np.intp)
        self._bias = np.fromiter(bias.values(), np.float32)
        self._penalized: set[int] = set()  # Every token that a penalty may lower.
        self._penalty_windows = 0  # The most tokens that the penalties can lower at once.
        penalties = list(self._penalties(options, prompt))
        order = list(dict.fromkeys([*options.stages, *_STAGES]))
        order = [stage for stage in order if stage not in options.skipped_stages]
        # How many of the best tokens the stages keep. 0 means that any token may be kept.
        if _is_greedy(options):
            kept = 1
        elif _top_k_leads(options, order) and not options.mirostat:
            kept = max(0, options.top_k)
        else:
            kept = 0
        rewards = options.repeat_penalty < 1 or min(options.presence_penalty, options.frequency_penalty) < 0
        self._kept = 0 if penalties and rewards else kept
        # Sorting the whole vocabulary takes long enough to let other threads run meanwhile.
        self._apply = _apply if 0 < kept < _FEW_CANDIDATES else llama_cpp.llama_sampler_apply
        self._chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
        stages = [*penalties, *self._choosers(options, order)]
        # Stages in Python are callables, and cannot join llama.cpp's chain.
        for stage in stages:
            if not callable(stage):
                llama_cpp.llama_sampler_chain_add(self._chain, stage)
        self._stages = stages if any(map(callable, stages)) else [self._chain]

    @property
    def needed(self) -> int:
        """A bias that raises a token can bring it from anywhere. A draft's tokens may be penalized too."""
        if not self._kept or (self._bias > 0).any():
            return 0
        return self._contenders(coming=WIDEST) + len(self._biased)

    def _contenders(self, coming: int = 0) -> int:
        """How many of the best tokens can be kept. Each token that a penalty lowers may let another in."""
        lowered = min(len(self._penalized) + coming, self._penalty_windows)
        return self._kept + lowered if self._kept else 0

    def sample(self, logits: Logits, allowed: NDArray[np.bool_] | None) -> int:
        if len(self._biased):
            logits = logits.copy()
            logits[self._biased] += self._bias
        best = int(logits.argmax())  # The first NaN, if there is one.
        if not math.isfinite(logits[best]):
            raise HearthError(
                "The model computed numbers that are not finite. Its file may be damaged, or --kv-type too "
                "coarse for it.",
                status=500,
                code="model_error",
            )
        if self._contenders() == 1 and (allowed is None or allowed[best]):
            return best
        ids = self._candidates(logits, allowed)
        if not len(ids):
            raise HearthError("The constraints allow no token here. Loosen them.", code="invalid_constraint")
        candidates = self._shared.candidates[: len(ids)]
        candidates["id"] = ids
        candidates["logit"] = logits if len(ids) == len(logits) else logits[ids]
        choice = llama_cpp.llama_token_data_array(self._shared.pointer, len(ids), -1, False)
        for stage in self._stages:
            if callable(stage):
                choice.size = _filtered(stage, candidates[: choice.size])
                choice.sorted = False
            else:
                self._apply(stage, ctypes.byref(choice))
        return int(choice.data[choice.selected].id)

    def _candidates(self, logits: Logits, allowed: NDArray[np.bool_] | None) -> NDArray[Any]:
        """Forbidden tokens are left out, not given low scores, so that no later stage can bring them back.

        So are tokens that top_k is sure to cut, since handing over a whole vocabulary is most of the cost.
        """
        groups = len(logits) // _GROUP
        contenders = self._contenders()
        if not 0 < contenders <= groups:
            return self._shared.ids if allowed is None else np.flatnonzero(allowed)
        if allowed is not None:
            logits = np.where(allowed, logits, -np.inf)
        # At least k tokens reach the k-th highest of the groups' maxima, and hardly more.
        maxima = logits[: groups * _GROUP].reshape(_GROUP, groups).max(axis=0)
        maxima.partition(-contenders)
        near: NDArray[np.bool_] = logits >= maxima[-contenders]
        return (near if allowed is None else near & allowed).nonzero()[0]

    def accept(self, token: int) -> None:
        _accept(self._chain, token)
        self._penalized.add(token)

    def close(self) -> None:
        llama_cpp.llama_sampler_free(self._chain)

    def _penalties(self, options: Sampling, prompt: Sequence[int]) -> Iterator[Any]:
        vocab = self._shared.vocab
        context = self._shared.context

        def window(size: int) -> int:
            return context if size < 0 else min(size, context)

        def primed(stage: Any, size: int) -> Any:
            for token in prompt[-size:]:
                _accept(stage, token)
            self._penalized.update(prompt[-size:])
            self._penalty_windows += size
            return stage

        penalizes = "penalties" not in options.skipped_stages
        repeat_window = window(options.repeat_last_n)
        if penalizes and options.repeat_penalty != 1 and repeat_window:
            stage = llama_cpp.llama_sampler_init_penalties(
                vocab.size, repeat_window, options.repeat_penalty, 0, 0
            )
            yield primed(stage, repeat_window)
        if penalizes and (options.frequency_penalty or options.presence_penalty):
            # As in OpenAI's API, these count the whole answer and none of the prompt.
            self._penalty_windows += context
            yield llama_cpp.llama_sampler_init_penalties(
                vocab.size, context, 1.0, options.frequency_penalty, options.presence_penalty
            )
        uses_dry = options.dry_multiplier and "dry" not in options.skipped_stages
        dry_window = window(options.dry_penalty_last_n)
        if uses_dry and dry_window:
            allowed_length = min(options.dry_allowed_length, context)
            shape = options.dry_multiplier, options.dry_base, allowed_length, dry_window
            yield primed(self._shared.dry(shape, options.dry_sequence_breakers), dry_window)

    def _choosers(self, options: Sampling, order: list[Stage]) -> Iterator[Any]:
        """llama.cpp's samplers, and functions for those that it lacks."""
        if _is_greedy(options):
            yield llama_cpp.llama_sampler_init_greedy()
            return
        # 2**32 - 1 would mean "random" to llama.cpp.
        seed = secrets.randbits(31) if options.seed in (None, -1) else (options.seed or 0) % (2**32 - 1)
        if options.mirostat:
            tau = options.mirostat_tau
            eta = options.mirostat_eta
            yield llama_cpp.llama_sampler_init_temp(options.temperature)
            if options.mirostat == 1:
                yield llama_cpp.llama_sampler_init_mirostat(self._shared.vocab.size, seed, tau, eta, 100)
            else:
                yield llama_cpp.llama_sampler_init_mirostat_v2(seed, tau, eta)
            return
        for stage in order:
            yield from _stage(stage, options, seed)
        if options.adaptive_target > 0:
            yield llama_cpp.llama_sampler_init_adaptive_p(
                options.adaptive_target, options.adaptive_decay, seed
            )
        else:
            yield llama_cpp.llama_sampler_init_dist(seed)


def _filtered(stage: Any, candidates: NDArray[Any]) -> int:
    """Run a Python stage, move the surviving candidates to the array's start, and return their number.

    The others are dropped because llama.cpp's stages handle minus infinity badly.
    """
    stage(candidates["logit"])
    left = candidates[np.isfinite(candidates["logit"])]
    candidates[: len(left)] = left
    return len(left)


def _top_k_leads(options: Sampling, order: list[Stage]) -> bool:
    """Whether the same tokens would be kept if top_k came first."""
    if "top_k" not in order or options.top_n_sigma > 0:
        return False
    harmless = {"top_n_sigma", "min_p"}
    if options.dynatemp_range <= 0 and options.smoothing_factor <= 0:
        harmless.add("temperature")
    return set(order[: order.index("top_k")]) <= harmless


def _is_greedy(options: Sampling) -> bool:
    if "temperature" in options.skipped_stages:
        return False
    return options.temperature < _COLD and (options.dynatemp_range <= 0 or bool(options.mirostat))


def _stage(stage: Stage, options: Sampling, seed: int) -> Iterator[Any]:
    match stage:
        case "top_n_sigma" if options.top_n_sigma > 0:
            yield llama_cpp.llama_sampler_init_top_n_sigma(options.top_n_sigma)
        case "top_k":
            yield llama_cpp.llama_sampler_init_top_k(options.top_k)
        case "top_a" if options.top_a:
            yield partial(kobold_samplers.top_a, options.top_a)
        case "tfs" if 0 < options.tfs < 1:
            yield partial(kobold_samplers.tail_free, options.tfs)
        case "typ_p":
            yield llama_cpp.llama_sampler_init_typical(options.typical_p, options.min_keep)
        case "top_p":
            yield llama_cpp.llama_sampler_init_top_p(options.top_p, options.min_keep)
        case "min_p":
            yield llama_cpp.llama_sampler_init_min_p(options.min_p, options.min_keep)
        case "xtc":
            yield llama_cpp.llama_sampler_init_xtc(
                options.xtc_probability, options.xtc_threshold, options.min_keep, seed
            )
        case "temperature":
            spread = max(0.0, options.dynatemp_range)
            yield llama_cpp.llama_sampler_init_temp_ext(
                options.temperature, spread, options.dynatemp_exponent
            )
            if options.smoothing_factor > 0:
                yield partial(kobold_samplers.smooth, options.smoothing_factor, options.smoothing_curve)
