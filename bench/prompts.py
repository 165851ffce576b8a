"""What the benchmark asks. Every prompt has a system message, so that no server adds one of its own."""

import random
from pathlib import Path
from typing import Any

Messages = list[dict[str, Any]]

# Prompts are sized by length, so that all servers get the same text. The report gives the true token count.
CHARACTERS_PER_TOKEN = 4.65
OVERHEAD_TOKENS = 35  # The template, the reference number and the question.


def chat(system: str, user: str) -> Messages:
    return [{"role": "system", "content": system}, {"role": "user", "content": user}]


# Each starts with its own word: a shared prefix would mix the cache into a measure of decoding.
WARM_UP = chat("Be friendly.", "Describe a morning in a small town by the sea, from dawn until noon.")
OPEN_QUESTION = chat("Teach patiently.", "Explain in detail how rain forms and where the water goes.")
FOUR_QUESTIONS = (
    chat("Write vividly.", "Tell a long story about a lighthouse keeper."),
    chat("Advise gardeners.", "Explain in detail why compost helps a garden."),
    chat("Discuss history.", "Describe how the printing press changed Europe."),
    chat("Explain science.", "Describe in detail how the heart works."),
)
LONG_STORY = chat("Entertain children.", "Tell a very long story about a fox who sails around the world.")
SHORT_QUESTION = chat("Answer briefly.", "What is the capital of France?")
QUESTIONS_ON_NOTES = (
    "Which of these notes matters most, and why?",
    "Suggest a job for the weekend.",
    "What might cost money soon?",
    "Where does the writer live?",
)
# About 40 tokens each, with the template's.
FOLLOW_UPS = (
    "Thank you. Before we go on, could you remind me which of the jobs in my notes have to be done before "
    "the winter, and which can safely wait?",
    "That helps. Now suppose that I have only one free afternoon this month, and very little money to spare. "
    "Where would you begin, and why there?",
    "One more thing, please. My sister is coming to stay next week with her two children. Is there anything "
    "in the house that I should see to first?",
)
FORM = chat("Reply in JSON.", "Maria Okafor, 34, is a married nurse who lives in Leeds, England.")
FORM_FIELDS = {
    "name": "string",
    "age": "integer",
    "occupation": "string",
    "city": "string",
    "country": "string",
    "married": "boolean",
}
FORM_SCHEMA = {
    "type": "object",
    "properties": {name: {"type": kind} for name, kind in FORM_FIELDS.items()},
    "required": list(FORM_FIELDS),
    "additionalProperties": False,
}


class Prose:
    """Household notes. The same seed and label give the same text; any other gives text that is unseen."""

    def __init__(self, seed: str) -> None:
        self.seed = seed
        self.paragraphs = Path(__file__).with_name("prose.txt").read_text().strip().split("\n\n")

    def notes(self, label: str, tokens: int) -> str:
        """Text that makes a prompt of about `tokens` tokens, with no paragraph in it twice."""
        generator = random.Random(f"{self.seed} {label}")
        text = "\n\n".join(generator.sample(self.paragraphs, len(self.paragraphs)))
        end = text.index(".", max(0, round((tokens - OVERHEAD_TOKENS - 10) * CHARACTERS_PER_TOKEN)))
        # The number comes first, so that no prefix cache holds more than a token or two of this.
        return f"{generator.randrange(10**5, 10**6)}: notes\n\n{text[: end + 1]}"

    def paste(self, label: str) -> Messages:
        heading, _, text = self.notes(label, 1300).partition("\n\n")
        return chat(f"{heading} for you to summarize.", text)

    def long_chat(self, label: str, tokens: int, question: str) -> Messages:
        """Turns in which notes are pasted and acknowledged, and then a question on another subject."""
        turns = 8
        heading, _, _ = self.notes(label, 0).partition("\n\n")
        messages = [{"role": "system", "content": f"{heading} will follow. Keep them in mind."}]
        for turn in range(turns):
            messages.append({"role": "user", "content": self.notes(f"{label} {turn}", tokens // turns)})
            messages.append(
                {"role": "assistant", "content": "I have read those notes. What would you like next?"}
            )
        return [*messages, {"role": "user", "content": f"Now forget the notes. {question}"}]

    def passage(self) -> str:
        return "\n\n".join(self.paragraphs[:2])


def phrases(text: str) -> list[tuple[str, ...]]:
    """Runs of three words, which is about what a draft from earlier text needs in order to match."""
    words = text.lower().split()
    return list(zip(words, words[1:], words[2:], strict=False))


def share_repeated(answer: str) -> float:
    found = phrases(answer)
    return 1 - len(set(found)) / len(found) if found else 0.0


def share_copied(answer: str, source: str) -> float:
    """A phrase counts once, so that a loop over one copied sentence does not pass for a copy."""
    found = phrases(answer)
    return len(set(found) & set(phrases(source))) / len(found) if found else 0.0
