"""Other tests rely on these models to notice a wrong cache."""

import numpy as np
import pytest

from tests.models.llama import last_logits, load, tokenize
from tests.tiny_models import IM_END, IM_START, KINDS, write_tiny


@pytest.mark.parametrize("kind", KINDS)
def test_logits_follow_early_and_recent_context_far_more_than_batch_shape(kind, tmp_path):
    tokens = np.random.default_rng(1).integers(34, 127, 300).tolist()
    with load(write_tiny(kind, tmp_path / "tiny.gguf")) as model:
        logits = last_logits(model, tokens)

        def change(other, **options):
            return np.abs(last_logits(model, other, **options) - logits)[32:127].max()

        assert change([33] * 10 + tokens[10:]) > 0.2
        assert change([*tokens[:-2], 33, tokens[-1]]) > 0.2
        assert change(tokens, step=1) < 0.05
        assert 32 <= logits.argmax() < 127
        assert tokenize(model, "<|im_start|>é\n<|im_end|>") == [IM_START, 0xC3, 0xA9, 10, IM_END]
