"""Chats' titles, from a real model."""

import pytest

from hearthd.serving.chats.titles import usable_title
from tests.harness import wait_until
from tests.household.kit import Device, new_id

TITLES_ON = {"HEARTHD_TITLES": None}
QUESTION = "How long should I bake a sourdough loaf?"
ANSWER = "Bake it for about forty minutes."


@pytest.mark.parametrize(
    ("reply", "title"),
    [
        ('**Title:** "Baking Sourdough"\n\nI hope that helps.', "Baking Sourdough"),
        ("Sourdough baking time.", "Sourdough baking time"),
        ("Temps de cuisson du pain", ""),
        ("Sourdough loaf conversation", ""),
        ("Bake it for about", ""),
        ("You should bake a sourdough loaf for about forty minutes or so", ""),
        ("I should bake a loaf", ""),
        ("Bake", "Bake"),
        ("", ""),
    ],
)
def test_only_a_short_title_of_this_chat_is_used(reply, title):
    assert usable_title(reply, QUESTION, ANSWER) == title


def test_a_title_may_be_in_a_script_without_spaces():
    assert usable_title("《烤面包时间》", "酸面包要烤多长时间？", "大约四十分钟。") == "烤面包时间"


def test_a_chat_gets_a_title_unless_the_person_gave_one_or_it_is_useless(start_scripted):
    server = start_scripted("--ctx", 2048, env=TITLES_ON)
    ann = Device(server)
    server.say(ANSWER)
    long_question = "What is the capital of " + "that faraway country " * 5
    renamed = new_id()
    for chat, question in ((new_id(), long_question), (renamed, QUESTION)):
        ann.ask(chat, question)
    ann.call("PATCH", f"/chats/{renamed}", {"title": "Mine"}).raise_for_status()
    used = server.metric("prompt_tokens_total")
    server.say("Sourdough loaf")
    wait_until(lambda: server.metric("prompt_tokens_total") > used)  # The long question's was tried.
    server.say(ANSWER)
    ann.ask(new_id(), QUESTION)
    server.say("Sourdough loaf")
    first_words = "What is the capital of that faraway country that faraway country that faraway…"
    wait_until(lambda: ann.titles() == ["Sourdough loaf", "Mine", first_words])


def test_a_title_reuses_the_cache_leaves_it_for_the_follow_up_and_is_not_charged(start_server, real_model):
    server = start_server(real_model, "--ctx", 2048, env=TITLES_ON)
    ann = Device(server)
    ann.set("--tokens-per-day", 100_000)
    ann.call("PATCH", "/me/preferences", {"temperature": 0, "length": 30})
    chat = new_id()
    first = ann.ask(chat, QUESTION)
    left = ann.get("/me")["left_today"]
    wait_until(lambda: server.metric("reused_tokens_total") >= first["used"] - first["tokens"])
    assert ann.get("/me")["left_today"] == left
    reused = server.metric("reused_tokens_total")
    ann.ask(chat, "And at what heat?", parent=first["id"])
    assert server.metric("reused_tokens_total") - reused >= first["used"] - 2
