"""Compares SmolVLM and the reranker, as they are served, with transformers. See docs/converting.md."""

import math
import os

import pytest

if not os.environ.get("TEST_REFERENCE"):
    pytest.skip("set TEST_REFERENCE=1 to compare with transformers", allow_module_level=True)

import torch
import transformers

from bench.pictures import word_picture
from tests.harness import Server
from tests.pictures.kit import asking, picture_part, saved

VISION, RANKER = "HuggingFaceTB/SmolVLM-256M-Instruct", "cross-encoder/ms-marco-MiniLM-L6-v2"
DOCUMENTS = [
    "Berlin is well known for its museums.",
    "Berlin had a population of 3,520,031 registered inhabitants.",
    "Über 3 Millionen Menschen leben in Berlin.",
    "Rain forms when water vapour condenses. " * 90,
    "New York City is famous for the Metropolitan Museum of Art.",
]


@pytest.mark.parametrize("tag", ["F16", "Q8_0"])
def test_smolvlm_gives_the_same_answers_with_the_same_odds(tag, tmp_path):
    processor = transformers.AutoProcessor.from_pretrained(VISION, size={"longest_edge": 1024})
    model = transformers.AutoModelForImageTextToText.from_pretrained(VISION, dtype=torch.float32)
    server = Server(tmp_path, f"{VISION}:{tag}", "--threads", 2)
    try:
        for word, question in (("GARDEN", "What word is written?"), ("42.90", "What number is this?")):
            image = word_picture(word, (1024, 1024))
            prompt = f"<|im_start|>User: <image>{question}<end_of_utterance>\nAssistant:"
            inputs = processor(text=prompt, images=[image], return_tensors="pt")
            with torch.no_grad():
                odds = model(**inputs).logits[0, -1].softmax(-1).topk(5)
            expected = {processor.decode(token): float(p) for p, token in zip(*odds, strict=True)}
            reply = server.chat(
                asking(picture_part(saved(image)), question), temperature=0, top_logprobs=20
            ).json()
            first = reply["choices"][0]["logprobs"]["content"][0]
            found = {each["token"]: math.exp(each["logprob"]) for each in first["top_logprobs"]}
            error = max(abs(found.get(token, 0) - p) for token, p in expected.items())
            print(tag, word, reply["usage"]["prompt_tokens"], inputs["input_ids"].shape[1], f"{error:.4f}")
            assert (first["token"], error < 0.1) == (next(iter(expected)), True)
    finally:
        server.stop()


def test_the_reranker_gives_the_same_scores(tmp_path):
    query = "How many people live in Berlin?"
    tokenizer = transformers.AutoTokenizer.from_pretrained(RANKER)
    pairs = tokenizer([query] * len(DOCUMENTS), DOCUMENTS, padding=True, truncation=True, return_tensors="pt")
    with torch.no_grad():
        expected = transformers.AutoModelForSequenceClassification.from_pretrained(RANKER)(**pairs).logits[
            :, 0
        ]
    (config := tmp_path / "hearthd.toml").write_text(f'[models.ranker]\nsource = "{RANKER}"')
    server = Server(tmp_path, VISION, "--config", config)
    results = server.http.post("/rerank", json={"query": query, "documents": DOCUMENTS}).json()["results"]
    server.stop()
    error = max(abs(each["relevance_score"] - float(expected[each["index"]])) for each in results)
    print(f"largest error {error:.4f}")
    assert [each["index"] for each in results] == expected.argsort(descending=True).tolist()
    assert error < 0.02
