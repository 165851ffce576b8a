"""Compares converted models with transformers. Opt-in, as it needs torch: see docs/converting.md.

TEST_REFERENCE=record also rewrites reference.json, against which the ordinary tests check.
"""

import json
import os
import unicodedata
from pathlib import Path

import numpy as np
import pytest

from hearthd import machine
from hearthd.models.find import find_model
from tests.models import checkpoints
from tests.models.checkpoints import CASES, PROMPT, edit_json, write_checkpoint, write_json
from tests.models.llama import last_logits, load, tokenize

MODE = os.environ.get("TEST_REFERENCE")
if not MODE:
    pytest.skip("set TEST_REFERENCE=1 to compare with transformers", allow_module_level=True)

import huggingface_hub  # noqa: E402
import tokenizers  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402

torch.set_num_threads(1)

SMOL, MINILM = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
RECORD = Path(__file__).with_name("reference.json")
PROSE = (Path(__file__).parents[2] / "LICENSE").read_text()
TEXTS = [
    "The quick brown fox jumps over the lazy dog.",
    "Crème brûlée à São Paulo, naïve Übermaß, ÅNGSTRÖM, Việt Nam",
    "Cre\u0300me bru\u0302le\u0301e, typed with combining marks",
    "今天天气很好，我们去公园吧。",
    "東京タワーは高いです。ありがとうございます",
    "Привет, мир! Ελληνικά; مرحبا بالعالم",
    "Wait... what?! (It's \"fine\" — isn't it?) I'LL pay $1,234.56 + 7% @ 10:30, e-mail: a_b@c.org",
    "def f(x):\n\treturn {x: [1, 22, 333, 4444]}  # ok\r\n\n\n    y   = 2025",
    "Fire 🔥 and ♥, ½ of €5 ™",
    PROSE,
]
KOREAN, HINDI = "안녕하세요, 오늘 날씨가 좋네요", "नमस्ते दुनिया, आज मौसम अच्छा है"


def convert(spec, tmp_path, **options):
    cache = machine.cache_home() if spec in (SMOL, MINILM) else tmp_path
    return find_model(spec, cache_dir=cache, state_dir=tmp_path, progress=lambda *_: None, **options).path


def reference_logits(source, tokens):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def record(key, values):
    known = json.loads(RECORD.read_text()) if RECORD.exists() else {}
    if MODE == "record":
        known[key] = [round(float(value), 4) for value in values]
        lines = (f"  {json.dumps(name)}: {json.dumps(row)}" for name, row in sorted(known.items()))
        RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    assert known[key] == pytest.approx(values, abs=1e-3)


@pytest.mark.parametrize("case", CASES)
def test_tiny_checkpoint_logits(case, tmp_path):
    folder = write_checkpoint(tmp_path / case, shards=2, **CASES[case])
    expected = reference_logits(folder, PROMPT)[-1]
    record(case, expected[:10])
    with load(convert(f"{folder}:F16", tmp_path)) as model:
        error = np.abs(last_logits(model, PROMPT) - expected).max()
    print(f"{case}: largest logit error {error:.4f}, spread {expected.std():.2f}")
    assert error < 0.02


@pytest.mark.parametrize(("tag", "limit"), [("F16", 1e-4), ("Q8_0", 0.01), ("Q4_0", 1.0)])
def test_smollm2_logits(tag, limit, tmp_path):
    text = f"<|im_start|>user\nSummarise this.\n{PROSE}<|im_end|>\n<|im_start|>assistant\n"
    tokens = tokenizers.Tokenizer.from_pretrained(SMOL).encode(text).ids
    expected = torch.tensor(reference_logits(SMOL, tokens)).log_softmax(-1)
    with load(convert(f"{SMOL}:{tag}", tmp_path), logits_all=True, n_ctx=512) as model:
        assert tokenize(model, text, framed=True) == tokens
        model.eval(tokens)
        got = torch.tensor(model.scores[: len(tokens)]).log_softmax(-1)
    divergence = (expected.exp() * (expected - got)).sum(-1).mean()
    same = (expected.argmax(-1) == got.argmax(-1)).float().mean()
    print(f"SmolLM2 {tag}: {len(tokens)} positions, mean KL {divergence:.6f}, same top token {same:.1%}")
    assert divergence < limit


def assert_same_tokens(folder, tmp_path, texts):
    reference = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    with load(convert(str(folder), tmp_path)) as model:
        for text in texts:
            assert tokenize(model, text, framed=True) == reference.encode(text).ids, text


@pytest.mark.parametrize("style", ["smollm", "gpt-2", "qwen2", "llama3", "llama3-merges"])
def test_byte_level_tokens(style, tmp_path):
    """SmolLM2's vocabulary under each family's splitting rules."""
    folder = write_checkpoint(tmp_path / style, vocab_size=49152)
    tokenizer = json.loads(Path(huggingface_hub.hf_hub_download(SMOL, "tokenizer.json")).read_text())
    if style == "gpt-2":
        tokenizer["pre_tokenizer"] = checkpoints.byte_level(True)
    elif style == "qwen2":
        tokenizer |= {"pre_tokenizer": checkpoints.split_words(""), "normalizer": {"type": "NFC"}}
    elif style != "smollm":
        tokenizer["pre_tokenizer"] = checkpoints.split_words("{1,3}")
        tokenizer["post_processor"] = checkpoints.starts_with("<|endoftext|>", 0)
        tokenizer["model"]["ignore_merges"] = style == "llama3"
    write_json(folder / "tokenizer.json", tokenizer)
    texts = [*TEXTS, KOREAN, HINDI, " <|im_start|>user\n hi <|im_end|>\n"]
    if style == "qwen2":  # llama.cpp does not compose accents.
        texts = [unicodedata.normalize("NFC", text) for text in texts]
    assert_same_tokens(folder, tmp_path, texts)


@pytest.mark.parametrize("style", ["legacy", "metaspace", "no-prefix"])
def test_sentence_piece_tokens(style, tmp_path):
    trained = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>", byte_fallback=True))
    trained.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=800, special_tokens=special, show_progress=False)
    trained.train_from_iterator([*PROSE.splitlines(), *TEXTS[:2]], trainer)
    tokenizer = json.loads(trained.to_str())
    tokenizer |= {
        "added_tokens": tokenizer["added_tokens"][:3],
        "post_processor": checkpoints.starts_with("<s>", 1),
    }
    steps = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    if style == "metaspace":
        tokenizer["pre_tokenizer"] |= {"prepend_scheme": "first", "split": False}
    else:
        normalizer = {"type": "Sequence", "normalizers": steps if style == "legacy" else steps[1:]}
        tokenizer |= {"pre_tokenizer": None, "normalizer": normalizer}
    folder = write_checkpoint(tmp_path / style, vocab_size=800)
    write_json(folder / "tokenizer.json", tokenizer)
    edit_json(folder / "tokenizer_config.json", eos_token="</s>")
    # llama.cpp puts a space after every control token, where the newer layout does not.
    turns = [] if style == "metaspace" else ["the Software</s>the Software", " leading space"]
    assert_same_tokens(folder, tmp_path, TEXTS + turns)


def test_minilm_embeddings(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    reference = transformers.AutoModel.from_pretrained(MINILM)
    with load(convert(MINILM, tmp_path, embedding=True), embedding=True, n_ctx=512) as model:
        for text in [*TEXTS, unicodedata.normalize("NFD", KOREAN), KOREAN, HINDI]:
            inputs = tokenizer(text, return_tensors="pt")
            with torch.no_grad():
                expected = reference(**inputs).last_hidden_state[0].mean(0).numpy()
            expected /= np.linalg.norm(expected)
            cosine = expected @ model.embed(text, normalize=True)
            same = tokenize(model, text, framed=True) == inputs["input_ids"][0].tolist()
            print(f"MiniLM cosine {cosine:.6f}, same tokens {same}: {text[:30]!r}")
            if text == TEXTS[1]:
                record("minilm", expected[:10])
            # llama.cpp keeps only the first letter of a composed Hangul syllable, and drops vowel signs.
            assert cosine >= 0.999 or text in (KOREAN, HINDI)
