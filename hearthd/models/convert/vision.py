"""Describes the projector of an Idefics3 checkpoint, which is what SmolVLM is."""

from pathlib import Path
from typing import Any

import gguf

from hearthd.models.convert.checkpoint import read_json, unsupported

PREFIXES = ("model.vision_model.", "model.connector.")


def describe_projector(config: dict[str, Any], folder: Path) -> tuple[gguf.GGUFWriter, int]:
    """A writer that holds everything but the weights, and the number of layers."""
    # What a configuration leaves out is transformers' default.
    usual = {
        "hidden_size": 1152,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 16,
    }
    vision = usual | config["vision_config"]
    pixels = read_json(folder / "preprocessor_config.json")
    if vision.get("hidden_act", "gelu_pytorch_tanh") != "gelu_pytorch_tanh":
        raise unsupported(f"a vision encoder with {vision['hidden_act']}")
    writer = gguf.GGUFWriter(None, "clip")
    writer.add_type("mmproj")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(gguf.VisionProjectorType.IDEFICS3)
    writer.add_vision_projection_dim(config["hidden_size"])
    writer.add_vision_projector_scale_factor(config["scale_factor"])
    writer.add_vision_block_count(vision["num_hidden_layers"])
    writer.add_vision_embedding_length(vision["hidden_size"])
    writer.add_vision_feed_forward_length(vision["intermediate_size"])
    writer.add_vision_head_count(vision["num_attention_heads"])
    writer.add_vision_attention_layernorm_eps(vision.get("layer_norm_eps", 1e-6))
    writer.add_vision_use_gelu(True)
    writer.add_vision_patch_size(vision["patch_size"])
    writer.add_vision_image_size(vision["image_size"])
    writer.add_vision_preproc_image_size(pixels["size"]["longest_edge"])
    writer.add_vision_image_mean(pixels["image_mean"])
    writer.add_vision_image_std(pixels["image_std"])
    return writer, vision["num_hidden_layers"]
