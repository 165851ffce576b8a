"""Thinking through the real server: the switch, Answer now, a model's option, and the follow-up's cache."""

import json

import pytest

from tests.dialects.kit import claude, llama
from tests.harness import SCRIPTED_APP, Server, user, wait_until
from tests.household.kit import Device

# As most reasoning models' do, it leaves earlier thoughts out.
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: "
    "{% if enable_thinking is not defined or enable_thinking %}<think>{% endif %}"
)
ANSWER = "It is the answer. " * 20


@pytest.fixture(scope="module")
def thinker(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("thinker")
    (template := folder / "template.jinja").write_text(TEMPLATE)
    tables = {"plain": "", "quick": 'reasoning_effort = "none"', "slow": 'reasoning_effort = "High"'}
    (folder / "hearthd.toml").write_text(
        "".join(
            f'[models.{name}]\nsource = "{tiny_model}"\nchat_template_file = "{template}"\n{option}\n'
            for name, option in tables.items()
        )
    )
    running = Server(folder, None, "--config", folder / "hearthd.toml", "--ctx", 4096, command=SCRIPTED_APP)
    yield running
    assert running.stop() == 0
    assert "Traceback" not in running.log


def thinks(answer):
    """The script is reasoning only if the prompt has opened a thought."""
    return answer.get("reasoning") == "Hm."


def test_the_page_thinks_only_when_it_is_told_to_and_never_in_talk(thinker):
    thinker.say("Hm.</think>Yes.")
    device = Device(thinker)
    listed = {
        each["id"]: (each["thinking_switch"], each["thinks_first"])
        for each in device.get("/v1/models")["data"]
    }
    assert listed == {"plain": (True, False), "quick": (True, False), "slow": (True, True)}
    assert not thinks(device.ask("a", "Hi", model="plain"))
    assert thinks(device.ask("b", "Hi", model="plain", think=True))
    assert thinks(device.ask("c", "Hi", model="quick", think=True))
    assert thinks(device.ask("d", "Hi", model="slow"))
    assert not thinks(device.ask("e", "Hi", model="slow", think=False))
    assert not thinks(device.ask("f", "Hi", model="slow", think=True, spoken=True))


def test_a_models_effort_serves_apps_that_do_not_ask(thinker):
    thinker.say("Hm.</think>Yes.")

    def reasoning(model, **fields):
        message = thinker.chat("Hi", model=model, max_tokens=None, **fields).json()["choices"][0]["message"]
        return message.get("reasoning_content")

    assert [reasoning("plain"), reasoning("quick")] == ["Hm.", None]
    assert reasoning("quick", reasoning_effort="low") == "Hm."
    assert not llama(thinker).chat("quick", user("Hi")).message.thinking
    assert llama(thinker).chat("quick", user("Hi"), think=True).message.thinking == "Hm."
    reply = claude(thinker).messages.create(model="slow", messages=user("Hi"), max_tokens=2000)
    assert [block.type for block in reply.content] == ["text"]


def test_an_assistant_has_an_effort(thinker):
    admin = Device(thinker, "--admin")

    def save(**fields):
        admin.call(
            "POST", "/admin/assistants", {"name": "Tutor", "prompt": "Teach.", **fields}
        ).raise_for_status()
        return admin.get("/v1/models/Tutor")["thinks_first"]

    assert save(model="plain", reasoning_effort="low")
    assert save()
    assert not save(reasoning_effort="")
    admin.call("DELETE", "/api/delete", {"model": "Tutor"}).raise_for_status()
    refusal = thinker.cli("model", "set", "plain", "--reasoning-effort", "hard")
    assert refusal.returncode and "'none', 'minimal', 'low'" in refusal.stderr


def test_a_small_limit_is_spent_on_the_json(thinker):
    thinker.say('{"a": 1}')
    for fields in ({}, {"reasoning_effort": "minimal"}):
        reply = thinker.chat(
            "Hi", model="plain", max_tokens=100, response_format={"type": "json_object"}, **fields
        )
        assert json.loads(reply.json()["choices"][0]["message"]["content"]) == {"a": 1}


def test_answer_now_closes_the_thought(thinker):
    thinker.say("x" * 3000, delay=0.005)
    device, other = Device(thinker), Device(thinker)
    answer_id = device.send("c", "Hi", model="plain", think=True).json()["id"]
    events = device.events("c")
    next(news for news in events if news.get("reasoning"))
    assert other.call("POST", "/chats/c/answer-now").status_code == 404
    device.call("POST", "/chats/c/answer-now", {"id": answer_id}).raise_for_status()
    next(news for news in events if news.get("content"))
    device.call("POST", "/chats/c/stop").raise_for_status()
    answer = device.settled("c")["messages"][-1]
    assert set(answer["reasoning"]) == set(answer["content"]) == {"x"}


def test_a_follow_up_to_a_thought_computes_only_its_new_tokens(thinker):
    thinker.say(f"Hm.</think>{ANSWER}")
    headers = Device(thinker).headers
    thinker.wait_idle()
    before = thinker.metric("prompt_tokens_total")
    first = thinker.chat("Hi", headers, model="plain", max_tokens=None).json()
    assert first["choices"][0]["message"]["content"] == ANSWER
    wait_until(lambda: thinker.metric("prompt_tokens_total") - before > len(ANSWER))
    history = [*user("Hi"), {"role": "assistant", "content": ANSWER}]
    usage = thinker.chat([*history, *user("Why?")], headers, model="plain", max_tokens=2000).json()["usage"]
    assert usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"] == len(
        "Why?\nassistant: <think>"
    )
