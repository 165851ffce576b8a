"""Drafts from what the model has predicted before."""

import pytest

from hearthd.protocol.scopes import prefix_of, scope_of
from hearthd.runtime.engine.predictions import Predictions, PredictionTables
from tests.engine.fake import FakeBackend, continuation
from tests.engine.rig import Rig


def guessed(predictions, tokens):
    return [guess.token for guess in predictions.guesses(tokens)]


def test_guesses_follow_on_from_each_other_and_the_longer_run_wins():
    predictions = Predictions()
    for tokens, likeliest in (([1, 2, 3], 4), ([2, 3, 4], 5), ([7, 7, 3], 9)):
        predictions.learn(tokens, likeliest)
    assert guessed(predictions, [1, 2, 3]) == [4, 5]
    assert guessed(predictions, [8, 8, 3]) == [9]
    assert guessed(predictions, [8, 8, 8]) == []


def test_one_surprise_does_not_replace_a_usual_prediction():
    predictions = Predictions()
    for likeliest in (4, 4, 9):
        predictions.learn([1, 2, 3], likeliest)
    assert guessed(predictions, [1, 2, 3]) == [4]


ANNS = {
    "app": scope_of("ann"),
    "chat": scope_of("ann", "1"),
    "temporary": scope_of("ann", "2", temporary=True),
}


def test_only_one_persons_stored_chats_share_a_table():
    tables = PredictionTables()
    scopes = [*ANNS.values(), scope_of("bob"), scope_of("bob", "1"), scope_of("ann", "3", temporary=True)]
    assert len({id(tables.of(scope)) for scope in scopes}) == len(scopes)
    assert tables.of(scope_of("ann", "9")) is tables.of(ANNS["chat"])


@pytest.mark.parametrize(
    ("forgotten", "left"), [("app", set()), ("chat", {"app", "temporary"}), ("temporary", {"app", "chat"})]
)
def test_a_table_goes_with_any_words_that_it_holds(forgotten, left):
    tables = PredictionTables()
    in_use = {name: tables.of(scope) for name, scope in ANNS.items()}
    for table in (*in_use.values(), tables.of("bob")):
        table.learn([1], 2)
    tables.forget(prefix_of(ANNS[forgotten]))
    assert {name for name, table in in_use.items() if guessed(table, [1])} == left
    assert guessed(tables.of("bob"), [1]) == [2]


def test_an_earlier_answer_speeds_up_only_its_owners_next_one_until_it_is_forgotten():
    rig, prompt = Rig(FakeBackend()), [1, 2, 3]

    def steps(owner):
        before = len(rig.backend.batches)
        assert rig.ask(prompt, 30, owner).tokens == continuation(prompt, 30)
        return len(rig.backend.batches) - before

    first = steps("ann")
    assert steps("ann") < 0.7 * first
    assert steps("bob") == first
    rig.scheduler.forget(prefix_of("ann")).result()
    assert steps("ann") == first
