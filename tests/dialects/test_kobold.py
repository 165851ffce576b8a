import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from hearthd.api.common.fields import read_sampling
from hearthd.protocol.requests import BAN
from tests.dialects.kit import events
from tests.harness import wait_until

# The kinds of value that the two apps send with their default presets.
LITE = json.loads("""{
    "n": 1, "max_context_length": 8192, "max_length": 3, "memory": "", "trim_stop": true, "genkey": "KCPP1",
    "temperature": 0.75, "top_p": 0.92, "top_k": 100, "min_p": 0, "top_a": 0, "typical": 1, "tfs": 1,
    "rep_pen": 1.07, "rep_pen_range": 360, "rep_pen_slope": 0.7, "sampler_order": [6, 0, 1, 3, 4, 2, 5],
    "dynatemp_range": 0, "dynatemp_exponent": 1, "smoothing_factor": 0, "nsigma": 0, "quiet": true,
    "banned_tokens": [], "logit_bias": {}, "render_special": false, "bypass_eos": false, "logprobs": false,
    "stop_sequence": ["You:"], "use_default_badwordsids": false
}""")
TAVERN = json.loads(r"""{
    "max_new_tokens": 3, "n_predict": 3, "truncation_length": 8192, "stopping_strings": [], "grammar": "",
    "temperature": 1, "top_k": 0, "rep_pen": 1.1, "rep_pen_range": 0, "skew": 0, "min_tokens": 0,
    "dry_sequence_breakers": "[\"\\n\", \":\"]", "dry_penalty_last_n": 0, "adaptive_target": -0.01,
    "custom_token_bans": "", "banned_strings": [], "guidance_scale": 1, "negative_prompt": "", "tfs": 1,
    "add_bos_token": true, "skip_special_tokens": true, "ban_eos_token": true, "logprobs": 10
}""")


def generate(server, prompt="Hi", headers=None, **fields):
    response = server.http.post("/api/v1/generate", json={"prompt": prompt, **fields}, headers=headers)
    assert response.status_code == 200, response.text
    return response.json()["results"][0]


def test_default_presets_work(server):
    assert generate(server, "Once upon a", **LITE)["completion_tokens"] > 0
    response = server.http.post("/v1/completions", json={"prompt": "Once upon a", **TAVERN})
    assert response.json()["usage"]["completion_tokens"] == 3


@pytest.mark.parametrize("route", ["/api/v1/generate", "/v1/completions"])
def test_bans_change_a_real_answer(server, route):
    def text(**fields):
        body = {"prompt": "The capital of France is", "top_k": 1, "max_length": 2, **fields}
        reply = server.http.post(route, json=body).json()
        return (reply.get("results") or reply["choices"])[0]["text"]

    [paris] = server.http.post("/api/extra/tokencount", json={"prompt": " Paris", "special": False}).json()[
        "ids"
    ]
    favoured = {"logit_bias": {paris: 5}}
    assert "Paris" in text(**favoured)
    for ban in (
        {"banned_tokens": ["aris"]},
        {"banned_strings": ["Paris"]},
        {"custom_token_bans": f"7, {paris}"},
    ):
        assert " Paris" not in text(**favoured, **ban)
    assert text(grammar="", grammar_string='root ::= "x"') == "x"


def test_memory_goes_first_and_survives_trimming(tiny_server):
    def text(**fields):
        return generate(tiny_server, max_length=12, temperature=0, ban_eos_token=True, **fields)

    assert text(memory="ab", prompt="cd") == text(prompt="abcd")
    trimmed = text(memory="m" * 150, prompt="x" * 9000, max_context_length=256)
    assert 150 < trimmed["prompt_tokens"] <= 256 - 12
    assert trimmed["completion_tokens"] == 12
    body = {"memory": "m" * 300, "prompt": "x", "max_context_length": 256}
    assert tiny_server.http.post("/api/v1/generate", json=body).status_code == 400


def test_seeds(tiny_server):
    def texts(seed):
        fields = {"max_length": 30, "temperature": 50, "min_p": 0, "use_default_badwordsids": True}
        return {generate(tiny_server, sampler_seed=seed, **fields)["text"] for _ in range(2)}

    assert [len(texts(seed)) for seed in (7, 0, -1, -5, 0xFFFFFFFF)] == [1, 2, 2, 2, 2]


@pytest.mark.parametrize(
    ("sent", "read"),
    [
        ({"rep_pen": 1.2, "rep_pen_range": 9}, {"repeat_penalty": 1.2, "repeat_last_n": 9}),
        ({"rep_pen": 1.2, "repeat_penalty": 1.3}, {"repeat_penalty": 1.3}),
        ({"typical": 0.5, "mirostat_mode": 2}, {"typical_p": 0.5, "mirostat": 2}),
        ({"ban_eos_token": False, "use_default_badwordsids": True}, {"ignore_eos": False}),
        ({"dry_sequence_breakers": '["a", ""]'}, {"dry_sequence_breakers": ("a",)}),
        ({"dry_penalty_last_n": 0}, {"dry_penalty_last_n": -1}),
        ({"seed": 0}, {"seed": 0}),
        ({"sampler_seed": 2**40}, {"seed": 2**40}),
        ({"logit_bias": [[1, 2]], "custom_token_bans": [3]}, {"logit_bias": {1: 2, 3: BAN}}),
        ({"sampler_order": [5, 6, 2]}, {"stages": ("top_n_sigma", "temperature", "top_p", "min_p")}),
        (
            {"sampler_order": [5, 2], "temperature_last": True},
            {"stages": ("top_n_sigma", "temperature", "top_p", "min_p")},
        ),
        ({"temperature_last": False}, {"stages": ("temperature",)}),
        (
            {"sampler_priority": "temperature\ndry\ntypical_p\ntop_k"},
            {"stages": ("temperature", "typ_p", "top_k")},
        ),
        ({"sampler_priority": ["temperature", "min_p"], "temperature_last": True}, {"stages": ("min_p",)}),
        (
            {"samplers": ["Temp", "min-p", "penalties", "infill", "typ_p", "xtc", "top_k"]},
            {
                "stages": ("temperature", "min_p", "typ_p", "xtc", "top_k"),
                "skipped_stages": ("dry", "top_n_sigma", "top_p"),
            },
        ),
        (
            {"samplers": "edsypmxt"},
            {
                "stages": ("top_n_sigma", "typ_p", "top_p", "min_p", "xtc", "temperature"),
                "skipped_stages": ("top_k",),
            },
        ),
        ({"samplers": [], "skipped_stages": ["top_k"]}, {}),
        ({"seed": -1, "sampler_seed": 5}, {"seed": 5}),
        ({"nsigma": 1, "tfs_z": 0.5}, {"top_n_sigma": 1, "tfs": 0.5}),
        ({"dynatemp_low": 1, "dynatemp_high": 2}, {}),
        (
            {"dynatemp_low": 1, "dynatemp_high": 2, "dynamic_temperature": True},
            {"temperature": 1.5, "dynatemp_range": 0.5},
        ),
        ({"do_sample": False}, {"temperature": 0}),
    ],
)
def test_synonyms(sent, read):
    assert read_sampling(sent).model_dump(exclude_unset=True) == read


@pytest.mark.parametrize("field", [{"bypass_eos": True}, {"rep_pen": -1}, {"custom_token_bans": "a"}])
def test_what_cannot_be_done_is_refused_by_its_name(scripted, field):
    response = scripted.http.post("/api/v1/generate", json={"prompt": "Hi", **field})
    assert response.status_code == 400
    assert next(iter(field)) in response.json()["detail"]["msg"]


@pytest.mark.parametrize(
    ("fields", "text", "finish", "code"),
    [
        ({}, "one\ntwo 🦔", "stop", 1),
        ({"max_length": 2}, "on", "length", 0),
        ({"stop": [], "stop_sequence": ["tw"]}, "one\n", "stop", 2),
        ({"stop_sequence": ["tw"], "trim_stop": False}, "one\ntw", "stop", 2),
        ({"singleline": True}, "one", "stop", 2),
    ],
)
def test_endings_streamed_and_not(scripted, fields, text, finish, code):
    scripted.say("one\ntwo 🦔")
    whole = generate(scripted, **fields)
    assert (whole["text"], whole["finish_reason"]) == (text, finish)
    perf = scripted.http.get("/api/extra/perf").json()
    assert (perf["stop_reason"], perf["last_token_count"], perf["idle"]) == (
        code,
        whole["completion_tokens"],
        1,
    )

    found = events(scripted.http.post("/api/extra/generate/stream", json={"prompt": "Hi", **fields}))
    assert {name for name, _ in found} == {"message"}
    assert "".join(data["token"] for _, data in found) == text
    assert [data["finish_reason"] for _, data in found] == [None] * (len(found) - 1) + [finish]


def checked(server, headers=None, **body):
    return server.http.post("/api/extra/generate/check", json=body, headers=headers).json()["results"][0][
        "text"
    ]


def aborted(server, headers=None, **body):
    return (
        server.http.post("/api/extra/abort", json=body or None, headers=headers).json()["success"] == "true"
    )


@pytest.mark.parametrize("genkey", [{"genkey": "mine"}, {}])
def test_only_the_caller_can_check_and_abort(scripted, other_key, genkey):
    scripted.say("y" * 500, delay=0.02)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(generate, scripted, **genkey)
        so_far = wait_until(lambda: checked(scripted, **genkey))
        assert checked(scripted, other_key, **genkey) == checked(scripted, genkey="another") == ""
        assert not aborted(scripted, other_key, **genkey) and not aborted(scripted, genkey="another")
        assert scripted.http.get("/api/extra/perf", headers=other_key).json()["total_gens"] == 0
        wait_until(lambda: len(checked(scripted, **genkey)) > len(so_far) + 2)
        assert aborted(scripted, **genkey)
        assert len(so_far) < len(answer.result()["text"]) < 500
    assert not aborted(scripted, **genkey)


def test_an_abort_without_a_genkey_does_not_guess(scripted):
    scripted.say("y" * 500, delay=0.02)
    body = {"prompt": "Hi", "stream": True}
    with (
        scripted.http.stream("POST", "/api/extra/generate/stream", json=body),
        scripted.http.stream("POST", "/v1/completions", json=body),
    ):
        assert not aborted(scripted)


def test_the_server_describes_itself(scripted):
    def get(path):
        return scripted.http.get(f"/api/{path}").json()

    assert get("v1/model") == {"result": "tiny"}
    assert get("v1/config/max_context_length") == get("extra/true_max_context_length") == {"value": 2048}
    scripted.say("y" * 600)
    assert get("v1/config/max_length")["value"] == generate(scripted)["completion_tokens"]
    assert get("v1/info/version") == {"result": "1.2.5"}
    assert get("extra/version")["result"] == "KoboldCpp"
    assert float(get("extra/version")["version"]) < 1.88  # From there Kobold Lite leaves its placeholders in.
    assert get("extra/preloadstory") == {}
    count = scripted.http.post("/api/extra/tokencount", json={"prompt": "Hi"}).json()
    assert count["value"] == len(count["ids"]) == generate(scripted, max_length=1)["prompt_tokens"]
