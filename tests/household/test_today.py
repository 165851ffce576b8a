"""The date and the person's name, which chats on the page know."""

from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

from tests.harness import run_cli, user
from tests.household.kit import Device

ZONE = "Pacific/Kiritimati"  # Fourteen hours ahead of UTC.


def test_yesterdays_chat_keeps_its_prefix_and_learns_the_new_date(start_scripted):
    server = start_scripted("--ctx", 2048, "--time-zone", ZONE)
    server.say("Yes.")
    device, now = Device(server), datetime.now(ZoneInfo(ZONE))
    assert device.get("/me")["utc_offset"] == 14 * 3600
    yesterday, first = now - timedelta(1), "note " * 100

    def date(day):
        return f"{day:%A, %B} {day.day}, {day.year}"

    system = f"The user's name is {device.person}. Today's date is {date(yesterday)}."

    def tokens(messages):
        return server.chat(messages, device.headers).json()["usage"]["prompt_tokens"]

    stored = [
        {"id": "q", "role": "user", "content": first},
        {"id": "a", "parent": "q", "role": "assistant", "content": "Yes."},
    ]
    messages = [each | {"created": yesterday.timestamp() * 1000} for each in stored]
    device.call("POST", "/chats", {"id": "c", "messages": messages}).raise_for_status()
    device.call("POST", "/chats/c/read-ahead", {"parent": "a"}).raise_for_status()
    before = server.metric("reused_tokens_total")
    second = device.ask("c", "Next", parent="a")
    assert server.metric("reused_tokens_total") - before > len(system + first)
    answer = {"role": "assistant", "content": "Yes."}
    sent = [{"role": "system", "content": system}, *user(first), answer]
    sent += user(f"Today's date is now {date(now)}.\n\nNext")
    assert second["used"] - second["tokens"] == tokens(sent)
    third = device.ask("c", "Again", parent=second["id"])
    assert third["used"] - third["tokens"] == tokens([*sent, answer, *user("Again")])


def test_a_trained_model_tells_the_date_and_is_not_put_off_by_it(server):
    device = Device(server)
    device.call("PATCH", "/me/preferences", {"temperature": 0, "length": 40})
    assert str(datetime.now().year) in device.ask("c", "What is today's date?")["content"]
    assert "Paris" in device.ask("d", "What is the capital of France?")["content"]


def test_an_unknown_time_zone_is_refused():
    assert "not a time zone like Europe/Berlin" in run_cli("--time-zone", "Berlin").stderr
