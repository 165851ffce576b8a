"""reference.json holds outputs of transformers, which test_reference.py records and checks."""

import json
import os
import shutil
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import pytest

from hearthd import machine
from hearthd.errors import HearthError
from hearthd.models.convert import importer as importer
from hearthd.models.find import find_model, require_kind
from hearthd.models.header import read_metadata
from tests.models import checkpoints
from tests.models.checkpoints import CASES, PROMPT, edit_json, write_checkpoint, write_json
from tests.models.llama import last_logits, load, tokenize

REFERENCE = json.loads(Path(__file__).with_name("reference.json").read_text())


def convert(folder, tag="F16", progress=lambda *_: None):
    """In this process, which is quicker than find_model's child."""
    return importer.convert(folder, folder.parent / "store", "m", tag, str(folder), os.urandom(8), progress)


def real(spec, tmp_path, **options):
    return find_model(
        spec, cache_dir=machine.cache_home(), state_dir=tmp_path, progress=lambda *_: None, **options
    )


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path / "source")


@pytest.mark.parametrize("case", CASES)
def test_logits_match_transformers(case, tmp_path, monkeypatch):
    monkeypatch.setattr(importer, "_BLOCK", 5000)  # Several blocks to a tensor, as in a real model.
    with load(convert(write_checkpoint(tmp_path / case, shards=3, **CASES[case]))) as model:
        assert last_logits(model, PROMPT)[:10] == pytest.approx(REFERENCE[case], abs=0.02)


@pytest.mark.parametrize(("tag", "stored", "likeness"), [("", "Q8_0", 0.999), ("q4_0", "Q4_0", 0.85)])
def test_quantizations(tag, stored, likeness, folder):
    exact, path = convert(folder), convert(folder, tag)
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    assert [types[f"{name}.weight"] for name in ("blk.0.attn_q", "output", "output_norm")] == [
        stored,
        "Q8_0",
        "F32",
    ]
    with load(path) as model, load(exact) as reference:
        assert np.corrcoef(last_logits(model, PROMPT), last_logits(reference, PROMPT))[0, 1] > likeness


def test_q4_k_m_is_made_by_llama_cpp_and_is_the_default_for_a_large_model(tmp_path, monkeypatch):
    folder = write_checkpoint(tmp_path / "wide", hidden_size=256, intermediate_size=256)
    exact = convert(folder)
    monkeypatch.setattr(importer, "_LARGE_MODEL_WEIGHTS", 1000)
    stages = set()
    path = convert(folder, "", lambda loading: stages.add(loading.stage))
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    assert (types["blk.0.attn_q.weight"], types["output.weight"]) == ("Q4_K", "Q6_K")
    assert "Q4_K_M" in path.name and "Quantizing m to Q4_K_M" in stages
    assert not list(path.parent.glob("*.partial"))
    with load(path) as model, load(exact) as reference:
        assert np.corrcoef(last_logits(model, PROMPT), last_logits(reference, PROMPT))[0, 1] > 0.9


def test_quantizing_that_is_cancelled_leaves_nothing(folder):
    def cancel(loading):
        if loading.stage.startswith("Quantizing"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(folder, "Q4_K_M", cancel)
    assert [path.name for path in (folder.parent / "store").iterdir()] == ["import.lock"]


def test_the_makers_sampling_is_kept(folder):
    write_json(folder / "generation_config.json", {"do_sample": True, "temperature": 0.5, "top_k": 20})
    metadata = read_metadata(convert(folder))
    assert (metadata["general.sampling.temp"], metadata["general.sampling.top_k"]) == (0.5, 20)


def test_rows_that_do_not_fill_blocks_stay_f16(tmp_path):
    with load(convert(write_checkpoint(tmp_path / "odd", intermediate_size=100), "Q8_0")) as model:
        assert np.isfinite(last_logits(model, PROMPT)).all()


@pytest.mark.parametrize("dtype", ["F16", "F32"])
def test_other_source_types(dtype, tmp_path):
    with load(convert(write_checkpoint(tmp_path / dtype, dtype=dtype))) as model:
        assert last_logits(model, PROMPT)[:10] == pytest.approx(REFERENCE["llama"], abs=0.02)


def test_control_and_end_tokens(folder):
    write_json(folder / "generation_config.json", {"eos_token_id": [261, 259]})
    with load(convert(folder)) as model:
        vocab = llama_cpp.llama_model_get_vocab(model.model)
        assert [t for t in range(model.n_vocab()) if llama_cpp.llama_vocab_is_eog(vocab, t)] == [259, 261]
        assert tokenize(model, "<|im_start|>hi12<think><｜User｜>", framed=True) == [
            258,
            256,
            49,
            50,
            260,
            262,
        ]
        assert max(model.tokenize("<|im_start|><｜User｜>".encode(), special=False)) < 256


def test_llama_3_splits_digits_its_own_way_and_starts_with_bos(folder):
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    edit_json(
        folder / "tokenizer.json",
        model=model | {"ignore_merges": True, "merges": ["h i", "1 2"]},
        pre_tokenizer=checkpoints.split_words("{1,3}"),
        post_processor={"type": "Sequence", "processors": [checkpoints.starts_with("<stop>", 261)]},
    )
    with load(convert(folder)) as model:
        assert tokenize(model, "12", framed=True) == [261, 257]


def test_sentence_pieces_merge_in_rank_order_and_fall_back_to_bytes(folder):
    tokens = [
        "<unk>",
        "<s>",
        "<|im_end|>",
        *(f"<0x{b:02X}>" for b in range(256)),
        "▁",
        "a",
        "b",
        "c",
        "ab",
        "bc",
    ]
    vocab = {token: number for number, token in enumerate(tokens)}
    tokenizer = {
        "added_tokens": [checkpoints.added_token(number, tokens[number]) for number in range(3)],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
        "post_processor": checkpoints.starts_with("<s>", 1),
        "model": {"type": "BPE", "byte_fallback": True, "vocab": vocab, "merges": ["b c", "a b"]},
    }
    write_json(folder / "tokenizer.json", tokenizer)
    with load(convert(folder)) as model:
        found = tokenize(model, "abcé", framed=True)
        assert [tokens[t] for t in found] == ["<s>", "▁", "a", "bc", "<0xC3>", "<0xA9>"]
        assert model.detokenize(found[2:]).decode() == "abcé"


def test_the_chat_template_is_found_in_each_of_its_places(folder):
    def templates():
        metadata = read_metadata(convert(folder))
        return [metadata.get(f"tokenizer.chat_template{suffix}") for suffix in ("", ".tool_use")]

    edit_json(folder / "tokenizer_config.json", chat_template=None)
    assert templates() == [None, None]
    write_json(folder / "chat_template.json", {"chat_template": "json"})
    assert templates() == ["json", None]
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "named"}]
    edit_json(folder / "tokenizer_config.json", chat_template=named)
    assert templates() == ["named", "tools"]
    (folder / "chat_template.jinja").write_text("file é", "utf-8")
    assert templates() == ["file é", "tools"]


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        ("config", {"model_type": "gemma3"}, "gemma3 architecture"),
        ("config", {"quantization_config": {"quant_method": "awq"}}, "already quantized"),
        ("config", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "its own code"),
        ("config", {"model_type": "smollm3", "no_rope_layers": [0, 1]}, "no_rope_layers"),
        ("config", {"hidden_act": "gelu"}, "hidden_act"),
        ("config", {"use_sliding_window": True}, "use_sliding_window"),
        ("config", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("config", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic rope"),
        ("config", {"rope_scaling": {"type": "yarn", "factor": 2, "beta_fast": 8}}, "beta_fast"),
        ("config", {"hidden_size": None}, "hidden_size"),
        ("config", {"num_attention_heads": "four"}, "not as expected"),
        ("config", {"num_hidden_layers": 1}, "model.layers.1"),
        ("config", {"vocab_size": 100}, "more tokens"),
        ("tokenizer", {"pre_tokenizer": None}, "pre-tokenizer"),
        ("tokenizer", {"pre_tokenizer": checkpoints.split_words("+")}, "pre-tokenizer"),
        ("tokenizer", {"normalizer": {"type": "Lowercase"}}, "pre-tokenizer"),
        ("tokenizer", {"model": {"type": "Unigram"}}, "Unigram"),
        ("tokenizer_config", {"added_tokens_decoder": {"270": {"content": "hi"}}}, "twice"),
        ("tokenizer_config", {"eos_token": None}, "no end token"),
    ],
)
def test_what_would_run_wrongly_is_refused(file, changes, cause, folder):
    edit_json(folder / f"{file}.json", **changes)
    with pytest.raises(HearthError, match=f"{cause}.*Use a GGUF"):
        convert(folder)
    assert not [path for path in folder.parent.glob("store/*") if path.stat().st_size]


def test_an_untied_model_needs_its_head(tmp_path):
    folder = write_checkpoint(tmp_path / "source", tie_word_embeddings=True)
    edit_json(folder / "config.json", tie_word_embeddings=False)
    with pytest.raises(HearthError, match="lacks lm_head"):
        convert(folder)


def test_damaged_checkpoints_are_explained(tmp_path):
    folder = write_checkpoint(tmp_path / "source", shards=2)
    shard = folder / "model-00002-of-00002.safetensors"
    whole = shard.read_bytes()
    pointer = b"version https://git-lfs.github.com/spec/v1\n"
    for content, cause in [
        (whole[:-1], "cut short"),
        (whole[:99], "cut short"),
        (pointer, "LFS"),
        (b"<html>", "web"),
    ]:
        shard.write_bytes(content)
        with pytest.raises(HearthError, match=f"{shard.name} is .*{cause}"):
            convert(folder)
    shard.unlink()
    with pytest.raises(HearthError, match=f"lacks {shard.name}"):
        convert(folder)
    write_json(folder / "model.safetensors.index.json", {"weight_map": {"x": "../other.safetensors"}})
    with pytest.raises(HearthError, match="outside that folder"):
        convert(folder)
    (folder / "tokenizer.json").write_bytes(pointer)
    with pytest.raises(HearthError, match=r"tokenizer\.json is a Git LFS pointer"):
        convert(folder)


def test_pooling_follows_the_sentence_transformers_files(folder):
    modules = [{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}]
    write_json(folder / "modules.json", modules)
    for pooling, expected in [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, gguf.PoolingType.CLS),
        ({"pooling_mode": "lasttoken"}, gguf.PoolingType.LAST),
    ]:
        write_json(folder / "1_Pooling/config.json", pooling)
        assert read_metadata(convert(folder))["llama.pooling_type"] == expected
    write_json(folder / "1_Pooling/config.json", {"pooling_mode_max_tokens": True})
    with pytest.raises(HearthError, match="max pooling"):
        convert(folder)
    write_json(folder / "modules.json", [{"type": "sentence_transformers.models.Dense"}])
    with pytest.raises(HearthError, match="Dense step"):
        convert(folder)


def test_an_abandoned_import_leaves_nothing(folder):
    def progress(loading):
        fraction = loading.fraction
        if fraction > 0.5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(folder, progress=progress)
    assert [path.name for path in folder.parent.glob("store/*")] == ["import.lock"]


def test_a_folder_is_converted_once_and_again_when_it_or_the_result_changes(folder, find, tmp_path):
    stages = []
    first = find(folder, stages.append)
    assert (first.name, stages[-1].stage, stages[-1].fraction) == ("source", "Converting source to Q8_0", 1)
    assert find(folder / "model.safetensors", lambda *_: pytest.fail("converted again")) == first

    edit_json(folder / "tokenizer_config.json", chat_template="new")
    second = find(folder)
    assert read_metadata(second.path)["tokenizer.chat_template"] == "new"
    assert list(tmp_path.glob("cache/models/*.gguf")) == [second.path]

    os.truncate(second.path, 9000)
    shutil.copy(second.path, second.path.with_name("import.partial"))  # As kill -9 leaves it.
    assert find(folder).size == second.size
    assert not list(tmp_path.glob("cache/models/*.partial"))


def test_smollm2_answers(tmp_path):
    file = real("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path)
    with load(file.path, n_ctx=256) as model:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        answer = model.create_chat_completion(question, temperature=0, max_tokens=8)
    assert "Paris" in answer["choices"][0]["message"]["content"]


def test_minilm_matches_transformers(tmp_path):
    file = real("sentence-transformers/all-MiniLM-L6-v2", tmp_path, embedding=True)
    with load(file.path, embedding=True) as model:
        vector = model.embed("Crème brûlée à São Paulo, naïve Übermaß, ÅNGSTRÖM, Việt Nam", normalize=True)
    assert vector[:10] == pytest.approx(REFERENCE["minilm"], abs=1e-3)
    metadata = read_metadata(file.path)
    assert (metadata["bert.context_length"], metadata["bert.max_seq_length"]) == (512, 256)
    with pytest.raises(HearthError, match="Pass it as --embedding-model"):
        require_kind(real(str(file.path), tmp_path), "chat")
