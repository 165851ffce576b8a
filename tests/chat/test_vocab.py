import pytest

from hearthd.engine.native import Model
from hearthd.engine.vocab import CHUNK, Vocab
from tests.chat import kit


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
    model = Model.vocabulary_only(kit.llama_cpp_tree() / "models" / f"ggml-vocab-{name}.gguf")
    words = Vocab(model)
    for unit in ("a", " ", "1", "!", "\0", "🦔", words.detokenize([words.eos])):
        text = unit * (40_000 // len(unit))
        expected = " " * words.adds_space + text if len(unit) == 1 else text
        assert words.detokenize(words.tokenize(text, special=True)).strip(" ") == expected.strip(" ")
    model.close()


def test_an_embedding_models_frame_is_kept():
    words = kit.vocab("bert-bge")
    assert words.tokenize("a cat", special=False, framed=True) == words._native("a cat", False, framed=True)
