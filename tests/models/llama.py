"""The least code that gets tokens, logits and embeddings out of llama.cpp."""

from contextlib import closing

import llama_cpp
import numpy as np


def load(path, **options):
    options = {"n_ctx": 0, "flash_attn": True} | options
    return closing(llama_cpp.Llama(str(path), n_threads=1, n_threads_batch=1, verbose=False, **options))


def tokenize(model, text, *, framed=False):
    return model.tokenize(text.encode(), add_bos=framed, special=True)


def last_logits(model, tokens, *, step=512):
    llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(model.ctx), True)
    model.reset()
    for start in range(0, len(tokens), step):
        model.eval(tokens[start : start + step])
    return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), (model.n_vocab(),)).copy()
