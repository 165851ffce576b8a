"""Seeded random-weight models 64 numbers wide, one for each kind of memory in llama.cpp.

A token's id is its byte. There is no BOS. Left alone, a model writes printable ASCII and never ends its
turn, so its answer tokenizes back to the same tokens. A grammar or a logit_bias of 100 reaches the rest.
"""

from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ARCHITECTURES = {"attention": "llama", "sliding": "gemma3", "recurrent": "mamba", "hybrid": "lfm2"}
KINDS = tuple(ARCHITECTURES)
IM_START, IM_END, VOCAB_SIZE = 257, 258, 259

WIDTH = 64
INNER, RANK = 2 * WIDTH, 4
SHARPNESS = 1.4  # Of attention. Blunter averages early tokens away; sharper magnifies rounding.


@dataclass(frozen=True)
class Geometry:
    """All but the width. A toy window or a single KV head hides faults that every real model has."""

    layers: int = 2
    heads: int = 2
    kv_heads: int = 1
    head: int = 32
    window: int = 32
    period: int = 2  # One layer in this many attends to every token. The others slide or recur.
    state: int = 16
    context: int = 4096

    def is_global(self, layer):
        return layer % self.period == self.period - 1


TOY = Geometry()
REAL = {
    "attention": Geometry(16, 32, 8, 64, context=131072),  # Llama 3.2 1B
    "sliding": Geometry(26, 4, 1, 256, window=512, period=6, context=32768),  # Gemma 3 1B
    "recurrent": Geometry(24, state=16, context=1 << 20),  # Mamba 130M
    "hybrid": Geometry(16, 4, 1, 16, period=3, context=128000),  # LFM2 1.2B, whose heads must fit its width
    "gemma4": Geometry(35, 8, 1, 256, window=512, period=5, context=131072),  # Gemma 4 E2B
    "qwen35": Geometry(24, 8, 2, 256, period=4, state=128, context=262144),  # Qwen3.5 0.8B
}


def byte_tokens():
    """The 256 bytes as byte-level BPE spells them."""
    visible = {*range(33, 127), *range(161, 173), *range(174, 256)}
    stand_ins = iter(range(256, 512))
    return [chr(byte if byte in visible else next(stand_ins)) for byte in range(256)]


def write_tiny(
    kind, path, *, geometry=TOY, context=None, template=CHATML, seed=0, tensors_per_shard=0, fills_in=False
) -> Path:
    """`template=None` leaves the template out. Returns the first shard's path if the file is split."""
    path = Path(path)
    writer = gguf.GGUFWriter(path, ARCHITECTURES[kind], split_max_tensors=tensors_per_shard)
    writer.add_name(f"tiny-{kind}")
    writer.add_context_length(context or geometry.context)
    _describe(writer, kind, geometry)
    _vocabulary(writer, template)
    for token, part in enumerate(("pre", "suf", "mid") if fills_in else (), 2):
        writer.add_uint32(f"tokenizer.ggml.fim_{part}_token_id", token)
    for name, values in _Weights(seed, geometry).model(kind).items():
        writer.add_tensor(name, values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def _describe(writer, kind, geometry):
    writer.add_block_count(geometry.layers)
    writer.add_embedding_length(WIDTH)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_feed_forward_length(0 if kind == "recurrent" else WIDTH)
    writer.add_head_count(0 if kind == "recurrent" else geometry.heads)
    if kind == "recurrent":
        writer.add_ssm_conv_kernel(4)
        writer.add_ssm_inner_size(INNER)
        writer.add_ssm_state_size(geometry.state)
        writer.add_ssm_time_step_rank(RANK)
        return
    by_layer = [geometry.kv_heads * geometry.is_global(layer) for layer in range(geometry.layers)]
    writer.add_head_count_kv(by_layer if kind == "hybrid" else geometry.kv_heads)
    writer.add_key_length(geometry.head)
    writer.add_value_length(geometry.head)
    if kind == "hybrid":
        writer.add_shortconv_l_cache(4)
    if kind == "sliding":
        writer.add_sliding_window(geometry.window)
        writer.add_sliding_window_pattern(geometry.period)


def _vocabulary(writer, template, bos=IM_START, add_bos=False):
    tokens = byte_tokens()
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    # llama.cpp insists on a merge. This one joins the bytes 0 and 1.
    writer.add_token_merges([f"{tokens[0]} {tokens[1]}"])
    writer.add_token_list([*tokens, tokens[0] + tokens[1], "<|im_start|>", "<|im_end|>"])
    writer.add_token_types([gguf.TokenType.NORMAL] * IM_START + [gguf.TokenType.CONTROL] * 2)
    writer.add_bos_token_id(bos)
    writer.add_eos_token_id(IM_END)
    writer.add_add_bos_token(add_bos)
    if template:
        writer.add_chat_template(template)


class _Weights:
    """No layer writes to the first dimension. It stays positive, and so holds unwanted tokens down."""

    def __init__(self, seed, geometry):
        self.geometry = geometry
        self.random = np.random.default_rng(seed)

    def matrix(self, rows, columns, scale=1.0):
        return self.random.normal(0, scale / np.sqrt(columns), (rows, columns))

    def reader(self, rows, scale=1.0):
        return self.matrix(rows, WIDTH, scale) * (np.arange(WIDTH) > 0)

    def adder(self, columns, scale=1.0):
        scale *= np.sqrt(2 / self.geometry.layers)  # So that depth does not magnify rounding.
        return self.matrix(WIDTH, columns, scale) * (np.arange(WIDTH) > 0)[:, None]

    def model(self, kind):
        embeddings = self.random.normal(0, 1, (VOCAB_SIZE, WIDTH))
        embeddings[:, 0] = 3
        output = self.reader(VOCAB_SIZE, 3)
        output[:32, 0] = output[127:, 0] = -20
        tensors = {
            "token_embd.weight": embeddings / (np.sqrt(WIDTH) if kind == "sliding" else 1),
            "token_embd_norm.weight" if kind == "hybrid" else "output_norm.weight": np.ones(WIDTH),
            "output.weight": output,
        }
        for layer in range(self.geometry.layers):
            if kind == "recurrent":
                parts = self.mamba()
            else:
                convolves = kind == "hybrid" and not self.geometry.is_global(layer)
                mixer = self.convolution() if convolves else self.attention(kind)
                parts = mixer | self.feed_forward()
            parts["attn_norm.weight"] = np.ones(WIDTH)
            tensors |= {f"blk.{layer}.{name}": values for name, values in parts.items()}
        return tensors

    def attention(self, kind, head=None):
        heads, kv_heads, head = self.geometry.heads, self.geometry.kv_heads, head or self.geometry.head
        parts = {
            "attn_q.weight": self.reader(heads * head, SHARPNESS),
            "attn_k.weight": self.reader(kv_heads * head),
            "attn_v.weight": self.reader(kv_heads * head),
            "attn_output.weight": self.adder(heads * head, 2.5),
        }
        if kind == "attention":
            # Queries and keys that agree until they are rotated apart make the first head look nearby.
            parts["attn_q.weight"][:head] *= 0.2
            parts["attn_k.weight"][:20] *= 0.2
            parts["attn_q.weight"][:20, 0], parts["attn_k.weight"][:20, 0] = 1.5, 0.7
            parts["attn_q.weight"][head : head + 20] = 0
            parts["attn_q.weight"][head + 20 :] *= 1.6
        else:
            parts |= {"attn_q_norm.weight": np.full(head, SHARPNESS), "attn_k_norm.weight": np.ones(head)}
        if kind == "sliding":
            parts |= {"post_attention_norm.weight": np.ones(WIDTH), "post_ffw_norm.weight": np.ones(WIDTH)}
        return parts

    def feed_forward(self):
        return {
            "ffn_norm.weight": np.ones(WIDTH),
            "ffn_gate.weight": self.reader(WIDTH),
            "ffn_up.weight": self.reader(WIDTH),
            "ffn_down.weight": self.adder(WIDTH),
        }

    def convolution(self):
        return {
            "shortconv.conv.weight": self.matrix(WIDTH, 4),
            "shortconv.in_proj.weight": self.reader(3 * WIDTH),
            "shortconv.out_proj.weight": self.adder(WIDTH),
        }

    def mamba(self):
        state = self.geometry.state
        return {
            "ssm_in.weight": self.reader(2 * INNER),
            "ssm_conv1d.weight": self.matrix(INNER, 4),
            "ssm_conv1d.bias": np.zeros(INNER),
            "ssm_x.weight": self.matrix(RANK + 2 * state, INNER),
            "ssm_dt.weight": self.matrix(INNER, RANK),
            "ssm_dt.bias": np.full(INNER, -3.0),
            # States fade over anything from a few tokens to thousands.
            "ssm_a": -np.tile(np.geomspace(0.003, 3, state), (INNER, 1)),
            "ssm_d": np.ones(INNER),
            "ssm_out.weight": self.adder(INNER, 0.6),
        }
