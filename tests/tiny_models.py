"""Seeded random-weight models of a few hundred kilobytes, one for each kind of memory in llama.cpp.

A token's id is its byte. There is no BOS. Left alone, a model writes printable ASCII and never ends its
turn, so its answer tokenizes back to the same tokens. A grammar or a logit_bias of 100 reaches the rest.
"""

from pathlib import Path

import gguf
import numpy as np

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ARCHITECTURES = {"attention": "llama", "sliding": "gemma3", "recurrent": "mamba", "hybrid": "lfm2"}
KINDS = tuple(ARCHITECTURES)
WINDOW = 32
IM_START, IM_END, VOCAB_SIZE = 257, 258, 259

WIDTH, HEADS, HEAD, LAYERS = 64, 2, 32, 2
INNER, STATE, RANK = 2 * WIDTH, 16, 4
SHARPNESS = 1.4  # Of attention. Blunter averages early tokens away; sharper magnifies rounding.


def byte_tokens():
    """The 256 bytes as byte-level BPE spells them."""
    visible = {*range(33, 127), *range(161, 173), *range(174, 256)}
    stand_ins = iter(range(256, 512))
    return [chr(byte if byte in visible else next(stand_ins)) for byte in range(256)]


def write_tiny(kind, path, *, context=4096, template=CHATML, seed=0, tensors_per_shard=0) -> Path:
    """`template=None` leaves the template out. Returns the first shard's path if the file is split."""
    path = Path(path)
    writer = gguf.GGUFWriter(path, ARCHITECTURES[kind], split_max_tensors=tensors_per_shard)
    writer.add_name(f"tiny-{kind}")
    writer.add_context_length(context)
    _describe(writer, kind)
    _vocabulary(writer, template)
    for name, values in _Weights(seed).model(kind).items():
        writer.add_tensor(name, values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def _describe(writer, kind):
    writer.add_block_count(LAYERS)
    writer.add_embedding_length(WIDTH)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_feed_forward_length(0 if kind == "recurrent" else WIDTH)
    writer.add_head_count(0 if kind == "recurrent" else HEADS)
    if kind == "recurrent":
        writer.add_ssm_conv_kernel(4)
        writer.add_ssm_inner_size(INNER)
        writer.add_ssm_state_size(STATE)
        writer.add_ssm_time_step_rank(RANK)
        return
    writer.add_head_count_kv([0, 1] if kind == "hybrid" else 1)
    if kind == "hybrid":
        writer.add_shortconv_l_cache(4)
    if kind == "sliding":
        writer.add_sliding_window(WINDOW)
        writer.add_sliding_window_pattern(2)  # The first layer slides and the second sees everything.


def _vocabulary(writer, template):
    tokens = byte_tokens()
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    # llama.cpp insists on a merge. This one joins the bytes 0 and 1.
    writer.add_token_merges([f"{tokens[0]} {tokens[1]}"])
    writer.add_token_list([*tokens, tokens[0] + tokens[1], "<|im_start|>", "<|im_end|>"])
    writer.add_token_types([gguf.TokenType.NORMAL] * IM_START + [gguf.TokenType.CONTROL] * 2)
    writer.add_bos_token_id(IM_START)
    writer.add_eos_token_id(IM_END)
    writer.add_add_bos_token(False)
    if template:
        writer.add_chat_template(template)


class _Weights:
    """No layer writes to the first dimension. It stays positive, and so holds unwanted tokens down."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def matrix(self, rows, columns, scale=1.0):
        return self.random.normal(0, scale / np.sqrt(columns), (rows, columns))

    def reader(self, rows, scale=1.0):
        return self.matrix(rows, WIDTH, scale) * (np.arange(WIDTH) > 0)

    def adder(self, columns, scale=1.0):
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
        for layer in range(LAYERS):
            if kind == "recurrent":
                parts = self.mamba()
            else:
                mixer = self.convolution() if (kind, layer) == ("hybrid", 0) else self.attention(kind)
                parts = mixer | self.feed_forward()
            parts["attn_norm.weight"] = np.ones(WIDTH)
            tensors |= {f"blk.{layer}.{name}": values for name, values in parts.items()}
        return tensors

    def attention(self, kind):
        parts = {
            "attn_q.weight": self.reader(HEADS * HEAD, SHARPNESS),
            "attn_k.weight": self.reader(HEAD),
            "attn_v.weight": self.reader(HEAD),
            "attn_output.weight": self.adder(HEADS * HEAD, 2.5),
        }
        if kind == "attention":
            # Queries and keys that agree until they are rotated apart make the first head look nearby.
            parts["attn_q.weight"][:HEAD] *= 0.2
            parts["attn_k.weight"][:20] *= 0.2
            parts["attn_q.weight"][:20, 0], parts["attn_k.weight"][:20, 0] = 1.5, 0.7
            parts["attn_q.weight"][HEAD : HEAD + 20] = 0
            parts["attn_q.weight"][HEAD + 20 :] *= 1.6
        else:
            parts |= {"attn_q_norm.weight": np.full(HEAD, SHARPNESS), "attn_k_norm.weight": np.ones(HEAD)}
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
        return {
            "ssm_in.weight": self.reader(2 * INNER),
            "ssm_conv1d.weight": self.matrix(INNER, 4),
            "ssm_conv1d.bias": np.zeros(INNER),
            "ssm_x.weight": self.matrix(RANK + 2 * STATE, INNER),
            "ssm_dt.weight": self.matrix(INNER, RANK),
            "ssm_dt.bias": np.full(INNER, -3.0),
            # States fade over anything from a few tokens to thousands.
            "ssm_a": -np.tile(np.geomspace(0.003, 3, STATE), (INNER, 1)),
            "ssm_d": np.ones(INNER),
            "ssm_out.weight": self.adder(INNER, 0.6),
        }
