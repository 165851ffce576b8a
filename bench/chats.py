"""Workloads for the page's stored chats. Only hearthd has them, so it is compared with itself."""

import asyncio
import json
import random
import secrets
import statistics
import time

import httpx

from bench.client import Answer, Unmeasured
from bench.servers import Hearthd
from bench.workloads import Figure, Trial, Workload

_CHATS = 1000
_TURNS = 10


def _root(trial: Trial) -> str:
    if not isinstance(server := trial.own_server(), Hearthd):
        raise Unmeasured("it has no stored chats")
    return server.url


async def attachment(trial: Trial, *, read_ahead: bool) -> Figure:
    """From Send to the first text, as the page sees it. Each attachment is new to the server."""
    http, chat = trial.client.http, f"{_root(trial)}/chats/{secrets.token_hex(8)}"
    await http.patch(f"{_root(trial)}/me/preferences", json={"temperature": 0, "length": 4})
    notes = trial.prose.notes(f"attachment {read_ahead}", 1300).encode()
    draft = {"files": [(await http.post(f"{chat}/files?name=notes.txt", content=notes)).json()["id"]]}
    if read_ahead:
        (await http.post(f"{chat}/read-ahead", json=draft)).raise_for_status()
    answer = Answer()
    async with http.stream("GET", f"{chat}/events") as events:
        answer.sent = time.perf_counter()
        question = {"id": "a", "question": "q", "content": "What are these notes about?"}
        (await http.post(f"{chat}/answers", json=draft | question)).raise_for_status()
        async for line in events.aiter_lines():
            news = json.loads(line.removeprefix("data: ") or "{}")
            latest = news["chat"]["messages"][-1] if news.get("chat") else news
            if latest.get("content"):
                answer.arrivals.append(time.perf_counter())
            if news.get("chat") and not news["chat"]["writing"]:
                answer.text, answer.ended = latest.get("content", ""), time.perf_counter()
                break
    if not answer.arrivals:
        raise Unmeasured("the answer was empty")
    return answer.wait, [answer]


async def among_many(trial: Trial, query: str) -> Figure:
    """Every chat is made of the same few paragraphs, so a common word is in nearly every message."""
    http, chats = trial.client.http, f"{_root(trial)}/chats"
    generator = random.Random(0)
    for number in range(len((await http.get(chats)).json()["chats"]), _CHATS):
        messages = [
            {
                "id": str(at),
                "parent": str(at - 1) if at else None,
                "role": ("user", "assistant")[at % 2],
                "content": generator.choice(trial.prose.paragraphs),
            }
            for at in range(2 * _TURNS)
        ]
        await http.post(chats, json={"id": f"chat{number}", "title": f"Chat {number}", "messages": messages})
    await asyncio.sleep(0.5)
    replies: list[httpx.Response] = [await http.get(chats, params={"q": query}) for _ in range(5)]
    if len(replies[0].json()["chats"]) < _CHATS // 2:
        raise Unmeasured("few chats were found")
    return statistics.median(reply.elapsed.total_seconds() for reply in replies), []


CHATS = {
    "attachment": Workload(
        "A 1,300-token attachment: first token", "s", lambda trial: attachment(trial, read_ahead=False)
    ),
    "read-ahead": Workload(
        "The same, after time to read it: first token", "s", lambda trial: attachment(trial, read_ahead=True)
    ),
    "list": Workload("Listing 1,000 chats of 20 messages", "s", lambda trial: among_many(trial, "")),
    "search": Workload(
        "Searching them for three common words", "s", lambda trial: among_many(trial, "the and to")
    ),
}
