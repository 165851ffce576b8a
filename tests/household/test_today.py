"""What chats on the page tell the model: the person's name, the date, the time, and that it forgets."""

import re
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from tests.harness import SCRIPTED_APP, Server, run_cli
from tests.household.kit import Device

ZONE = "Pacific/Kiritimati"  # Fourteen hours ahead of UTC.


@pytest.fixture(scope="module")
def dated(tmp_path_factory, tiny_model):
    """As SmolLM3's does, its template holds the date and has no late system turn."""
    folder = tmp_path_factory.mktemp("dated")
    (template := folder / "template.jinja").write_text(
        "{{ strftime_now('%d %B') }}{% for m in messages if m.role != 'system' or m is sameas messages[0] %}"
        "<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"
    )
    flags = ("--ctx", 2048, "--time-zone", ZONE, "--chat-template-file", template)
    running = Server(folder, tiny_model, *flags, command=SCRIPTED_APP)
    running.say("Yes.")
    yield running
    assert running.stop() == 0


def day(moment):
    return f"{moment:%A, %B} {moment.day}, {moment.year}"


def time_of(answer):
    return datetime.fromtimestamp(answer["created"] / 1000, ZoneInfo(ZONE))


def test_yesterdays_chat_keeps_its_whole_prefix_and_learns_the_new_date_and_time(dated):
    device, yesterday = Device(dated), datetime.now(ZoneInfo(ZONE)) - timedelta(1)
    assert device.get("/me")["utc_offset"] == 14 * 3600
    stored = [
        {"id": "q", "role": "user", "content": "First"},
        {"id": "a", "parent": "q", "role": "assistant", "content": "Yes."},
    ]
    messages = [each | {"created": yesterday.timestamp() * 1000} for each in stored]
    device.call("POST", "/chats", {"id": "c", "messages": messages}).raise_for_status()
    second = device.ask("c", "Next", parent="a")
    prompt, now = dated.last_prompt, time_of(second)
    assert f"{yesterday:%d %B}<system>The user's name is {device.person}." in prompt
    assert prompt.endswith(
        f"The current time is {yesterday:%H:%M}. Today's date is {day(yesterday)}."
        "<user>First<assistant>Yes."
        f"<user>System note: The current time is {now:%H:%M}. Today's date is now {day(now)}."
        "<user>Next<assistant>"
    )
    device.ask("c", "Again", parent=second["id"])
    assert dated.last_prompt.startswith(prompt + "Yes.<user>")


def test_carrying_an_answer_on_keeps_its_time(dated):
    device, earlier = Device(dated), datetime.now(ZoneInfo(ZONE)) - timedelta(minutes=5)
    stored = [
        {"id": "q", "role": "user", "content": "First"},
        {"id": "a", "parent": "q", "role": "assistant", "content": "Well, ", "state": "stopped"},
    ]
    messages = [each | {"created": earlier.timestamp() * 1000} for each in stored]
    device.call("POST", "/chats", {"id": "c", "messages": messages}).raise_for_status()
    device.call("POST", "/chats/c/answers", {"id": "a", "resume": True}).raise_for_status()
    device.settled("c")
    assert f"time is {earlier:%H:%M}." in dated.last_prompt and dated.last_prompt.endswith("Well, ")


def test_what_is_read_ahead_has_a_time_that_does_not_change_by_the_minute(dated):
    answer = Device(dated).ask("c", "word " * 100)
    assert "The current time is between {0:%H}:00 and {0:%H}:59.".format(time_of(answer)) in dated.last_prompt


def test_talk_asks_for_a_short_answer_to_that_question_alone(dated):
    device = Device(dated)
    spoken = device.ask("c", "Spoken", spoken=True)
    device.ask("c", "Typed", parent=spoken["id"])
    assert re.search(r"Spoken\n\n\(Answer in one or two [^<]*<assistant>Yes.*<user>Typed<", dated.last_prompt)


def test_the_first_person_has_no_made_up_name(dated):
    Device(dated, person="owner").ask("c", "Hi")
    assert "name is" not in dated.last_prompt


def test_the_model_is_told_that_it_forgets_when_that_matters_and_of_no_button_that_is_missing(dated):
    device, child = Device(dated), Device(dated)
    first = device.ask("c", "Hi")
    assert "memory" not in dated.last_prompt
    for question in ("Remember that I like tea", "Merk dir das", "Запомни это", "What did we talk about?"):
        device.ask("c", question, parent=first["id"])
        assert "<user>System note: You have no memory" in dated.last_prompt
        assert "Remember button" in dated.last_prompt
    child.set("--system-prompt", "Be kind.")
    child.ask("c", "Remember that")
    assert "no memory" in dated.last_prompt and "Remember button" not in dated.last_prompt


def test_notes_are_not_counted_among_the_messages_that_were_left_out(dated):
    device, now = Device(dated), datetime.now().timestamp()
    messages = [
        {
            "id": f"m{at}",
            "parent": f"m{at - 1}" if at else None,
            "role": ("user", "assistant")[at % 2],
            "content": f"[{at}]" + "." * 200,
            "created": (now - 120 * (20 - at)) * 1000,
        }
        for at in range(20)
    ]
    device.call("POST", "/chats", {"id": "c", "messages": messages}).raise_for_status()
    answer = device.ask("c", "Next", parent="m19")
    assert answer["dropped"] == int(re.search(r"\[(\d+)\]", dated.last_prompt)[1]) > 0


def test_a_trained_model_tells_the_date_and_is_not_put_off_by_it(server):
    device = Device(server)
    device.call("PATCH", "/me/preferences", {"temperature": 0, "length": 40})
    assert str(datetime.now().year) in device.ask("c", "What is today's date?")["content"]
    assert "Paris" in device.ask("d", "What is the capital of France?")["content"]


def test_an_unknown_time_zone_is_refused():
    assert "not a time zone like Europe/Berlin" in run_cli("--time-zone", "Berlin").stderr
