import gguf
import pytest

from hearthd.runtime.llama.vocab import CHUNK, Vocab
from tests.chat import kit
from tests.tiny_models import IM_END, _vocabulary


@pytest.mark.parametrize("name", ["qwen2", "llama-spm", "phi-3", "gemma-4"])
def test_chunks_change_no_token(name):
    words = kit.vocab(name)
    prose = (kit.llama_cpp_tree() / "README.md").read_text()[: 3 * CHUNK]
    dense = ('{"a1":[12345,"bc"],"今日は":"晴れ。"}', "<|end|>  x<|im_end|>\n<turn|>y ")
    for text in (prose, *(unit * (3 * CHUNK // len(unit)) for unit in dense)):
        assert words.tokenize(text, special=True, framed=True) == words._native(text, True, framed=True)


# In one call, runs like these end the process on the first three vocabularies and take seconds on the last.
@pytest.mark.parametrize("name", ["deepseek-coder", "falcon", "gpt-neox", "llama-spm"])
def test_long_runs_are_tokenized_and_come_back_whole(name):
    model = kit.vocabulary_only(kit.llama_cpp_tree() / "models" / f"ggml-vocab-{name}.gguf")
    words = Vocab(model)
    for unit in ("a", " ", "1", "!", "\0", "🦔", words.detokenize([words.eos])):
        text = unit * (40_000 // len(unit))
        expected = " " * words.adds_space + text if len(unit) == 1 else text
        assert words.detokenize(words.tokenize(text, special=True)).strip(" ") == expected.strip(" ")
    model.close()


def test_an_embedding_models_frame_is_kept():
    words = kit.vocab("bert-bge")
    assert words.tokenize("a cat", special=False, framed=True) == words._native("a cat", False, framed=True)


@pytest.mark.parametrize(("bos", "eos"), [(False, True), (True, False), (True, True), (False, False)])
def test_the_frame_is_llama_cpps_even_when_bos_equals_eos(tmp_path, bos, eos):
    """Qwen3-Embedding adds only EOS, and pools the last token."""
    writer = gguf.GGUFWriter(tmp_path / "v.gguf", "llama")
    _vocabulary(writer, None, bos=IM_END, add_bos=bos)
    writer.add_add_eos_token(eos)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    model = kit.vocabulary_only(tmp_path / "v.gguf")
    assert (
        Vocab(model).tokenize("hi", special=False, framed=True)
        == [IM_END] * bos + [104, 105] + [IM_END] * eos
    )
    model.close()


def test_wordpiece_keeps_every_letter_of_a_hangul_syllable(embedding_model):
    model = kit.vocabulary_only(embedding_model)
    words = Vocab(model)
    tokens = words.tokenize("한국 café", special=False)
    assert words.detokenize(tokens).split() == ["\u1112\u1161\u11ab\u1100\u116e\u11a8", "cafe"]
    assert words.tokenize("한국 café " * CHUNK, special=False) == tokens * CHUNK
    model.close()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, "\u1100\u1161"),
        ({"lowercase": False}, "\uac00"),
        ({"strip_accents": False}, "\uac00"),
        ({"lowercase": False, "strip_accents": True}, "\u1100\u1161"),
    ],
)
def test_only_a_vocabulary_that_strips_accents_is_decomposed(tmp_path, flags, expected):
    writer = gguf.GGUFWriter(tmp_path / "v.gguf", "bert")
    writer.add_tokenizer_model("bert")
    writer.add_token_list([*(f"[{n}]" for n in range(104)), "\n", "▁\uac00", "▁\u1100", "\u1161"])
    for name, value in flags.items():
        writer.add_bool(f"tokenizer.ggml.normalizer.{name}", value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    model = kit.vocabulary_only(tmp_path / "v.gguf")
    words = Vocab(model)
    assert words.detokenize(words.tokenize("\uac00", special=False)).strip() == expected
    model.close()
    assert kit.vocab("qwen2").detokenize(kit.vocab("qwen2").tokenize("\uac00", special=False)) == "\uac00"
