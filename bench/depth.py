"""Workloads 4,000 tokens into a chat, where a CPU's time goes to attention."""

import statistics

from bench import prompts
from bench.client import Answer, Unmeasured
from bench.prompts import Messages
from bench.workloads import MOST_REPEATED, Figure, Trial, Workload, require_fresh_text, span

TOKENS = 4000
CONTEXT = 20480  # Room for four such chats.


async def read_chat(trial: Trial, number: int) -> tuple[Messages, Answer]:
    """The chat, and the request that first had the server read it."""
    if number not in trial.long_chats:
        messages = trial.prose.long_chat(
            f"deep {number}", TOKENS, prompts.FOUR_QUESTIONS[number][1]["content"]
        )
        trial.long_chats[number] = messages, await trial.client.ask(messages, 2)
    return trial.long_chats[number]


def require_own_words(answers: list[Answer], chats: list[Messages], limit: int) -> None:
    """Quoting the chat would flatter a server that drafts from it."""
    require_fresh_text(answers, limit)
    for answer, messages in zip(answers, chats, strict=True):
        if prompts.share_copied(answer.text, " ".join(turn["content"] for turn in messages)) > MOST_REPEATED:
            raise Unmeasured("an answer quoted its chat")


async def cold(trial: Trial) -> Figure:
    _, answer = await read_chat(trial, 0)
    return answer.wait, [answer]


async def writing(trial: Trial) -> Figure:
    messages, _ = await read_chat(trial, 0)
    answer = await trial.client.ask(messages, 64)
    require_own_words([answer], [messages], 64)
    return answer.rate, [answer]


async def new_turn(trial: Trial) -> Figure:
    messages, reply = await read_chat(trial, 0)
    answers = []
    for question in prompts.FOLLOW_UPS:
        messages = [
            *messages,
            {"role": "assistant", "content": reply.text},
            {"role": "user", "content": question},
        ]
        answers.append(reply := await trial.client.ask(messages, 2))
    return statistics.median(answer.wait for answer in answers), answers


async def four_streams(trial: Trial) -> Figure:
    chats = [(await read_chat(trial, number))[0] for number in range(4)]
    answers = await trial.together(chats, 48)
    require_own_words(answers, chats, 48)
    return sum(answer.tokens for answer in answers) / span(answers), answers


DEPTH = {
    "deep-cold": Workload("4,000 tokens in: reading the chat cold", "s", cold),
    "deep-one": Workload("4,000 tokens in: writing", "tokens/s", writing),
    "deep-turn": Workload("4,000 tokens in: a new turn's first token", "s", new_turn),
    "deep-four": Workload("4,000 tokens in: four chats writing, in total", "tokens/s", four_streams),
}
