"""Three samplers of KoboldCpp's presets that llama.cpp lacks.

Each changes the candidates' logits in place.
"""

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]


def _probabilities(logits: Logits) -> Logits:
    weights: Logits = np.exp(logits - logits.max())
    weights /= weights.sum()
    return weights


def top_a(a: float, logits: Logits) -> None:
    """Keeps the tokens whose probability reaches `a` times the square of the highest."""
    probabilities = _probabilities(logits)
    highest = probabilities.max()
    logits[probabilities < min(highest, a * highest**2)] = -np.inf


def tail_free(z: float, logits: Logits) -> None:
    """Cuts where the sorted probabilities have done the share `z` of their bending."""
    order = np.argsort(-logits, kind="stable")
    bends = np.abs(np.diff(_probabilities(logits)[order], 2))
    if bends.sum() > 1e-6:
        kept = int(np.searchsorted(np.cumsum(bends / bends.sum()), z, side="right"))
        logits[order[max(1, kept) :]] = -np.inf


def smooth(factor: float, curve: float, logits: Logits) -> None:
    """Brings the best tokens closer together and pushes the rest away, along a parabola or a cubic."""
    live = np.isfinite(logits)
    best = logits.max()
    gap = (logits[live] - best).clip(min=-1e4)
    logits[live] = best - factor * gap**2 * ((3 - curve) / 2 - (curve - 1) / 2 * gap)
