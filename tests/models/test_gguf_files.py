import os
import random
import time

import gguf
import pytest

from hearthd.errors import HearthError
from hearthd.models.find import require_kind
from hearthd.models.header import BLOCKS, read_metadata
from tests.models.llama import last_logits, load
from tests.tiny_models import CHATML, write_tiny


@pytest.fixture
def tiny(tmp_path):
    return write_tiny("hybrid", tmp_path / "tiny.gguf")


def test_metadata_matches_the_library_without_the_vocabulary(tiny):
    fields = gguf.GGUFReader(tiny).fields
    skipped = ("GGUF.", "tokenizer.ggml.tokens", "tokenizer.ggml.token_type")
    metadata = read_metadata(tiny)
    assert metadata == {key: field.contents() for key, field in fields.items() if not key.startswith(skipped)}
    assert metadata["lfm2.attention.head_count_kv"] == [0, 1]
    assert metadata["tokenizer.chat_template"] == CHATML


def test_block_sizes_match_the_library():
    assert BLOCKS.items() <= gguf.GGML_QUANT_SIZES.items()


def test_a_file_cut_anywhere_is_refused(tiny):
    size = tiny.stat().st_size
    for length in (size - 1, size // 2, *range(7000, 3, -53)):
        os.truncate(tiny, length)
        with pytest.raises(HearthError, match="cut short"):
            read_metadata(tiny)


def test_a_damaged_header_raises_nothing_but_our_error(tiny, find):
    data, generator, refused = tiny.read_bytes(), random.Random(0), 0
    with tiny.open("r+b", buffering=0) as file:
        for _ in range(500):
            at = generator.choice([generator.randrange(700), generator.randrange(6000)])
            os.pwrite(file.fileno(), generator.choice([b"\xff" * 8, b"\0" * 8, generator.randbytes(1)]), at)
            try:
                find(tiny)
            except HearthError:
                refused += 1
            os.pwrite(file.fileno(), data[at : at + 8], at)
    assert refused > 100


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"PK\x03\x04", "not a GGUF"),
        (b"GGUF\x01\0\0\0" + bytes(16), "version 1"),
        (b"GGUF\x03\0\0\0" + b"\xff" * 16 + bytes(64), "damaged"),
    ],
)
def test_other_files_are_named_for_what_they_are(content, cause, tmp_path, find):
    (tmp_path / "m.gguf").write_bytes(content)
    with pytest.raises(HearthError, match=cause):
        find(tmp_path / "m.gguf")


def test_any_shard_or_its_folder_names_a_split_model(tmp_path, find):
    first = write_tiny("attention", tmp_path / "split.gguf", tensors_per_shard=8)
    _, second, third = shards = sorted(tmp_path.glob("*.gguf"))
    model = find(second)
    assert model == find(first) == find(tmp_path)
    assert (model.name, model.path, model.size) == ("split", first, sum(s.stat().st_size for s in shards))
    with load(model.path) as split, load(write_tiny("attention", tmp_path / "whole.gguf")) as whole:
        assert (last_logits(split, [1, 2, 3]) == last_logits(whole, [1, 2, 3])).all()

    os.truncate(third, third.stat().st_size - 100)
    with pytest.raises(HearthError, match=f"{third.name} is cut short"):
        find(first)
    second.unlink()
    with pytest.raises(HearthError, match=f"lacks {second.name}"):
        find(first)
    with pytest.raises(HearthError, match="one of 3 shards"):
        find(first.rename(tmp_path / "renamed.gguf"))


def test_a_folder_may_hold_several_quantizations_but_not_several_models(tmp_path, find):
    for name in ("a-Q8_0.gguf", "a-Q4_K_M.gguf", "a-UD-Q2_K_XL.gguf", "mmproj-a-F16.gguf"):
        write_tiny("attention", tmp_path / name)
    assert find(tmp_path).name == "a-Q4_K_M"
    assert find(f"{tmp_path}:q8_0").name == "a-Q8_0"
    write_tiny("attention", tmp_path / "b-Q8_0.gguf")
    with pytest.raises(HearthError, match=r"several models.*b-Q8_0"):
        find(tmp_path)


def test_the_fingerprint_notices_new_weights_of_the_same_size_and_date(tiny, find):
    before, times = find(tiny), tiny.stat()
    assert find(tiny) == before
    time.sleep(0.02)  # File times advance in ticks.
    write_tiny("hybrid", tiny, seed=1)
    os.utime(tiny, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert find(tiny).size == before.size
    assert find(tiny).fingerprint != before.fingerprint


def test_a_chat_model_is_no_embedding_model(tiny, find):
    with pytest.raises(HearthError, match="not an embedding model"):
        require_kind(find(tiny), "embedding")
