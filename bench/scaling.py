"""Does a request cost hearthd more at ten times the cache entries, or ten times the clients?"""

import asyncio
from functools import partial

from bench.client import Answer
from bench.prompts import chat
from bench.workloads import Figure, Trial, Workload, span

REQUESTS = 40


async def with_entries(start: int, count: int, trial: Trial) -> Figure:
    """Grow the cache from `start` chats to `count`, then put a new question to each of the eight oldest."""
    systems = [trial.prose.notes(f"entry {number}", 130) for number in range(count)]
    for system in systems[start:]:
        await trial.client.ask(chat(system, "What is this about?"), 2)
    question = "Who wrote it?" if start else "When was it?"
    answers = [await trial.client.ask(chat(system, question), 2) for system in systems[:8]]
    return span(answers) / len(answers), answers


async def with_clients(count: int, trial: Trial) -> Figure:
    """The same number of unseen requests of the same size, however many clients share them."""

    async def client(first: int) -> list[Answer]:
        notes = [trial.prose.notes(f"{count} clients {n}", 0) for n in range(first, REQUESTS, count)]
        return [await trial.client.ask(chat(text, "Say more."), 8, ignore_eos=True) for text in notes]

    groups = await asyncio.gather(*(client(number) for number in range(count)))
    answers = [answer for group in groups for answer in group]
    return span(answers) / len(answers), answers


SCALING = {
    "entries-8": Workload("Time per request with 8 cached chats", "s", partial(with_entries, 0, 8)),
    "entries-80": Workload("Time per request with 80 cached chats", "s", partial(with_entries, 8, 80)),
    "clients-4": Workload("Time per request with 4 clients", "s", partial(with_clients, 4)),
    "clients-40": Workload("Time per request with 40 clients", "s", partial(with_clients, 40)),
}
