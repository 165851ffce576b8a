"""The OpenAI API, through the official client and a real model."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.harness import sse_data, user

FRANCE = user("What is the capital of France?")


def ask(server, messages=FRANCE, **options):
    options = {"temperature": 0, "max_tokens": 12} | options
    return server.openai.chat.completions.create(model="any-name", messages=messages, **options)


def text_of(stream):
    return "".join(choice.delta.content or "" for chunk in stream for choice in chunk.choices)


def token_of(server, text):
    (token,) = server.http.post("/tokenize", json={"content": text}).json()["tokens"]
    return token


def test_an_answer_streamed_and_not(server):
    whole = ask(server, max_tokens=7)
    chunks = list(ask(server, max_tokens=7, stream=True, stream_options={"include_usage": True}))
    assert "Paris" in whole.choices[0].message.content
    assert text_of(chunks) == whole.choices[0].message.content
    assert chunks[0].choices[0].delta.role == "assistant"
    assert (chunks[-2].choices[0].finish_reason, chunks[-1].choices) == ("length", [])
    usage = chunks[-1].usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (whole.usage.prompt_tokens, 7)
    assert usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 1
    assert whole.model == server.openai.models.list().data[0].id
    assert whole.model.startswith("SmolLM2-135M-Instruct")


def test_four_streams_at_once_each_get_their_own_answer(server):
    capitals = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Spain": "Madrid"}
    with ThreadPoolExecutor(4) as pool:
        questions = [user(f"What is the capital of {country}?") for country in capitals]
        answers = pool.map(lambda question: text_of(ask(server, question, stream=True)), questions)
    assert all(city in answer for city, answer in zip(capitals.values(), answers, strict=True))


def test_the_next_turn_reuses_the_history(server):
    history = user("My name is Ada. Say hello.")
    first = ask(server, history)
    history += [{"role": "assistant", "content": first.choices[0].message.content}, *user("What is my name?")]
    second = ask(server, history)
    assert "Ada" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 2


def test_the_minimal_hosted_page(server):
    """It sends its system text as `prompt`, and takes a chunk without `finish_reason: null` for the end."""
    body = {"messages": user("Who are you?"), "model": "gpt-3.5-turbo-16k", "stream": True, "temperature": 0}
    body |= {"prompt": "You are called Pip.", "max_tokens": 16}
    with server.http.stream("POST", "/v1/chat/completions", json=body) as response:
        reads = [read.decode() for read in response.iter_raw()]
    assert all(read.endswith("\n\n") for read in reads)
    events = [part[6:] for read in reads for part in read.split("\n\n") if part.startswith("data: {")]
    choices = [json.loads(event)["choices"][0] for event in events]
    assert [choice["finish_reason"] for choice in choices[:-1]] == [None] * (len(choices) - 1)
    assert "Pip" in "".join(choice["delta"].get("content", "") for choice in choices)


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_that_starts_inside_a_word(server, stream):
    full = ask(server).choices[0].message.content
    stop = full[full.index("capital") + 3 : full.index(" is")]
    reply = ask(server, stop=stop, stream=stream)
    assert (text_of(reply) if stream else reply.choices[0].message.content) == full[: full.index(stop)]
    assert stream or reply.choices[0].finish_reason == "stop"


@pytest.mark.parametrize("stream", [False, True])
def test_characters_split_across_tokens(server, stream):
    reply = ask(server, stream=stream, max_tokens=30, extra_body={"grammar": 'root ::= "🦔 鱻 🧪"'})
    assert (text_of(reply) if stream else reply.choices[0].message.content) == "🦔 鱻 🧪"


def test_a_trailing_assistant_message_is_continued(server):
    reply = ask(server, [*FRANCE, {"role": "assistant", "content": "The capital of France is"}])
    assert reply.choices[0].message.content.startswith(" Paris")


def test_seeds_and_choices(tiny_server):
    def texts(seed):
        reply = ask(tiny_server, user("Name an animal."), temperature=2, seed=seed, n=3, max_tokens=6)
        assert [choice.index for choice in reply.choices] == [0, 1, 2]
        assert reply.usage.prompt_tokens < 50
        return [choice.message.content for choice in reply.choices]

    assert texts(7) == texts(7) != texts(100)
    assert len(set(texts(7))) > 1


def test_logit_bias_and_logprobs(server):
    banana = token_of(server, " banana")
    choice = ask(server, logit_bias={str(banana): 100}, max_tokens=2, logprobs=True, top_logprobs=3).choices[
        0
    ]
    assert choice.message.content == " banana banana"
    first = choice.logprobs.content[0]
    assert (first.token, bytes(first.bytes), first.top_logprobs[0].token) == (" banana", b" banana", "The")
    assert first.logprob < first.top_logprobs[2].logprob <= first.top_logprobs[0].logprob
    assert 0.5 < sum(math.exp(top.logprob) for top in first.top_logprobs) <= 1


def test_text_completion(server):
    def complete(prompt, **options):
        return server.openai.completions.create(
            model="x", prompt=prompt, max_tokens=3, temperature=0, **options
        )

    prompt = "One, two, three, four,"
    choice = complete(prompt, logprobs=2).choices[0]
    assert choice.text == "".join(choice.logprobs.tokens) == " five, six"
    assert choice.logprobs.text_offset == [0, 5, 6]
    assert "".join(chunk.choices[0].text for chunk in complete([prompt], stream=True, echo=True)) == (
        prompt + choice.text
    )
    tokens = server.http.post("/tokenize", json={"content": prompt}).json()["tokens"]
    assert complete(tokens).choices[0].text == choice.text
    assert server.http.post("/detokenize", json={"tokens": tokens}).json() == {"content": prompt}


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_cannot_fit_is_refused_before_any_stream(server, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        ask(server, user("word " * 3000), stream=stream)
    error = caught.value.body
    assert (error["code"], error["context_length"]) == ("context_length_exceeded", 2048)
    assert "maximum context length is 2048 tokens" in error["message"]
    assert str(error["prompt_tokens"]) in error["message"]


def test_status_routes(server):
    assert server.http.get("/v1/models").json()["data"][0]["context_length"] == 2048
    assert server.http.get("/health").json()["load_seconds"] > 0
    index = server.http.get("/").json()
    assert index["name"] == "hearthd"
    assert "POST /chat/completions" in index["routes"]


def test_a_stream_reports_prompt_progress(tiny_server):
    body = {"messages": user("progress " * 200), "stream": True, "max_tokens": 1}
    lines = tiny_server.http.post("/v1/chat/completions", json=body).text.splitlines()
    reports = [json.loads(line[2:]) for line in lines if line.startswith(": ")]
    done = [report["prompt_done"] for report in reports]
    assert len(done) > 2
    assert done == sorted(done)
    assert done[-1] == reports[-1]["prompt_total"]


def sampled(server, **options):
    body = {"prompt": "abcabcabc", "max_tokens": 60, "seed": 1, "stream": True, "min_p": 0, "top_p": 1}
    with server.http.stream("POST", "/v1/completions", json=body | options) as response:
        assert response.status_code == 200
        return "".join(chunk["choices"][0]["text"] for chunk in sse_data(response))


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"temperature": 1e-30}])
def test_narrowing_to_one_token_is_greedy(tiny_server, narrow):
    assert sampled(tiny_server, **{"temperature": 5} | narrow) == sampled(tiny_server, temperature=0)


@pytest.mark.parametrize(
    "option",
    [
        {"repeat_penalty": 3},
        {"presence_penalty": 5},
        {"frequency_penalty": 5},
        {"dry_multiplier": 50, "dry_allowed_length": 1},
        {"typical_p": 0.2},
        {"xtc_probability": 1, "xtc_threshold": 0.02},
        {"mirostat": 1, "mirostat_tau": 0.5},
        {"mirostat": 2, "mirostat_tau": 0.5},
    ],
)
def test_each_sampler_takes_effect(tiny_server, option):
    assert sampled(tiny_server, **option) == sampled(tiny_server, **option) != sampled(tiny_server)
