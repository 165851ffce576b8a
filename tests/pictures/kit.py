"""Pictures, documents and tiny random projectors, made on the spot."""

import base64
import io

import gguf
import numpy as np
import pypdf
from PIL import Image
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

from bench.pictures import word_picture
from tests.tiny_models import WIDTH

VISION_WIDTH = 32


def saved(image, kind="PNG", **options):
    image.save(out := io.BytesIO(), kind, **options)
    return out.getvalue()


def word(text, kind="JPEG", size=(500, 300)):
    return saved(word_picture(text, size), kind)


def noise(seed, size=(400, 300)):
    return saved(
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (12, 16, 3), np.uint8)).resize(size)
    )


def b64(data):
    return base64.b64encode(data).decode()


def picture_part(data):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{b64(data)}"}}


def file_part(data, name):
    return {
        "type": "file",
        "file": {"filename": name, "file_data": f"data:application/octet-stream;base64,{b64(data)}"},
    }


def asking(*parts):
    return [
        {"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}
    ]


def pdf(*texts, **encryption):
    writer = pypdf.PdfWriter()
    names = {"/Type": "/Font", "/Subtype": "/Type1", "/BaseFont": "/Helvetica"}
    font = DictionaryObject({NameObject(key): NameObject(value) for key, value in names.items()})
    for text in texts:
        page, stream = writer.add_blank_page(600, 800), DecodedStreamObject()
        page[NameObject("/Resources")][NameObject("/Font")] = DictionaryObject({NameObject("/F"): font})
        stream.set_data(b"BT /F 12 Tf 50 700 Td (%b) Tj ET" % text.encode())
        page.replace_contents(stream)
    if encryption:
        writer.encrypt(algorithm="AES-256", **encryption)
    writer.write(out := io.BytesIO())
    return out.getvalue()


def write_projector(kind, path, text_width=WIDTH):
    """gemma3 is read non-causally, in 256 cells. qwen2vl_merger has M-RoPE, and follows the budget.

    gemma4v follows it too, but asks for 70 tokens or more.
    """
    writer, random, width = gguf.GGUFWriter(path, "clip"), np.random.default_rng(1), VISION_WIDTH
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(kind)
    writer.add_vision_projection_dim(text_width)
    writer.add_vision_block_count(2)
    writer.add_vision_embedding_length(width)
    writer.add_vision_feed_forward_length(2 * width)
    writer.add_vision_head_count(2)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_patch_size(14)
    writer.add_vision_image_size(896)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    shapes = {"v.patch_embd.weight": (width, 3, 14, 14), "v.post_ln.weight": (width,)}
    for layer in range(2):
        parts = {f"attn_{name}": (width, width) for name in ("q", "k", "v", "out")}
        parts |= {
            "ln1": (width,),
            "ln2": (width,),
            "ffn_up": (2 * width, width),
            "ffn_down": (width, 2 * width),
        }
        shapes |= {f"v.blk.{layer}.{name}.weight": shape for name, shape in parts.items()}
        shapes |= {f"v.blk.{layer}.attn_{name}.bias": (width,) for name in "qkv"}
    if kind == "gemma3":
        shapes |= {"v.position_embd.weight": (4096, width), "mm.soft_emb_norm.weight": (width,)}
        shapes["mm.input_projection.weight"] = (width, text_width)
    elif kind == "gemma4v":
        shapes |= {
            "v.position_embd.weight": (2, 1024, width),
            "mm.input_projection.weight": (text_width, width),
        }
    else:
        shapes |= {"v.patch_embd.weight.1": (width, 3, 14, 14), "mm.0.weight": (WIDTH, 4 * width)}
        shapes |= {"mm.0.bias": (WIDTH,), "mm.2.weight": (text_width, WIDTH), "mm.2.bias": (text_width,)}
    for name, shape in shapes.items():
        values = np.ones(shape) if len(shape) == 1 else random.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        writer.add_tensor(name, values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
