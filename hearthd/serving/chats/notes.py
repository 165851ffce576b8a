"""What the page tells the model besides a person's own words.

A note never changes once it is in a chat, so neither the clock nor midnight spoils the prompt cache. Notes
have a turn of their own: inside a question, small models translate them, correct them or repeat them.
`python -m bench.notes` measures a change of wording.
"""

import re
from collections.abc import Sequence
from datetime import datetime

from hearthd.serving.caller import Caller
from hearthd.store.chat_parts import StoredMessage
from hearthd.store.people import FIRST_PERSON, SHARED

SPOKEN = "\n\n(Answer in one or two short sentences, with no list.)"

_NO_MEMORY = "You have no memory beyond this chat, so never promise to remember."
_HOW_TO_REMEMBER = (
    "When the user asks you to remember something, answer that you cannot, and that they can press the "
    "Remember button under their message."
)
# Told in every chat that it has no memory, a very small model refuses even to name a capital.
# So a model is told only when a question speaks of remembering, forgetting or an earlier chat.
_ABOUT_MEMORY = re.compile(
    r"remember|memori[sz]e|recall|forget|in mind|make a note|next time|"
    r"(we|i) (talk|spoke|discuss|chat|told|tell you|said)|(last|previous|earlier) (chat|conversation)|"
    r"merk|erinner|vergiss|onthoud|herinner|souvien|souvenir|retien|rappell|oubli|recuerd|acuérd|olvid|"
    r"ricord|dimentic|lembr|esque[cç]|pamięta|husk|kom ihåg|muista|hatırla|unutma|помни|пам.ят|"
    r"تذكر|זכור|זוכר|याद|记住|记得|記住|記得|覚え|기억",
    re.IGNORECASE,
)
_FAR_FUTURE = 1e11  # Seconds. An imported time may be beyond any date.
_LONG_QUESTION = 400  # Characters. The page reads no shorter text ahead.


def name_note(caller: Caller) -> str:
    person = caller.person
    if caller.by_address or person.id == SHARED or person.name == FIRST_PERSON:
        return ""
    return f"The user's name is {person.name}."


class Notes:
    """The notes for a chat's branch. A question's time is when its answer began, and a draft's is now."""

    def __init__(self, caller: Caller, path: Sequence[StoredMessage]) -> None:
        self._has_about_you = not caller.by_address and not caller.person.rules.system_prompt
        self._answers = {message.parent: message for message in path if message.role == "assistant"}
        self._last = path[-1]
        self._now = datetime.now()
        self._last_told: list[str] = []
        moments = (self._moment(message) for message in path if message.role == "user")
        self.start = next(filter(None, moments), self._now)

    def before(self, question: StoredMessage) -> str:
        """The note that precedes a question, or "" if nothing is new. Call it for each question in order."""
        return " ".join([*self._on_memory(question), *self._on_time(question)])

    def is_spoken(self, question: StoredMessage) -> bool:
        answer = self._answers.get(question.id)
        return answer is not None and answer.spoken

    def _on_memory(self, question: StoredMessage) -> list[str]:
        if len(question.content) >= _LONG_QUESTION or not _ABOUT_MEMORY.search(question.content):
            return []
        return [_NO_MEMORY, _HOW_TO_REMEMBER] if self._has_about_you else [_NO_MEMORY]

    def _on_time(self, question: StoredMessage) -> list[str]:
        moment = self._moment(question)
        if moment is None:
            return []
        # The note precedes text that is read ahead, so it gives only the hour, to keep that text cached.
        if question.files or len(question.content) >= _LONG_QUESTION:
            time = f"between {moment:%H}:00 and {moment:%H}:59"
        else:
            time = f"{moment:%H:%M}"
        now = "" if moment.date() == self.start.date() else "now "
        sentences = [f"The current time is {time}.", f"Today's date is {now}{_day(moment)}."]
        if sentences == self._last_told:
            return []
        self._last_told = sentences
        return sentences

    def _moment(self, question: StoredMessage) -> datetime | None:
        """None for an imported question that has no time."""
        answer = self._answers.get(question.id)
        if answer is None and question is self._last:
            return self._now
        seconds = (answer or question).created / 1000
        return datetime.fromtimestamp(seconds) if 0 < seconds < _FAR_FUTURE else None


def _day(moment: datetime) -> str:
    return f"{moment:%A, %B} {moment.day}, {moment.year}"
