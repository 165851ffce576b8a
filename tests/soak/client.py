"""One member of the household: mostly chatting, sometimes leaving, stalling or sending nonsense."""

import asyncio
import contextlib
import json
import random
import re
from collections import Counter
from dataclasses import dataclass, field

import httpx

from tests.soak.dialects import DIALECTS, Anthropic, OpenAI

CODE_WORD = re.compile(r"ZX\d{6}")
FOLLOW_UPS = ("Say it again.", "Repeat the code word.", "Once more, please.")
LIMITS = (
    "requests a minute",
    "at once",
    "used today's",
    "queue is full",
    "process ended during this request",
    "cannot be run now",
)


@dataclass
class Tally:
    outcomes: Counter = field(default_factory=Counter)
    faults: list = field(default_factory=list)
    words: set = field(default_factory=set)
    own_word_answers: int = 0
    kills: int = 0


class Client:
    def __init__(self, number, http, key, tally):
        self.rng = random.Random(number)
        self.http = http
        self.headers = {"authorization": f"Bearer {key}"}
        self.tally = tally
        self.new_chat()

    def new_chat(self):
        # Far apart in a large space, so that a garbled copy of one is not another by chance.
        self.word = f"ZX{self.rng.randrange(10**6):06}"
        self.tally.words.add(self.word)
        self.dialect = self.rng.choice(DIALECTS)
        self.history = [
            {"role": "system", "content": "You remember code words and repeat them when asked."},
            {"role": "user", "content": f"The code word is {self.word}. What is the code word?"},
        ]

    async def act(self):
        actions = [self.chat, self.cancel, self.stall, self.overflow, self.nonsense, self.schema, self.embed]
        (action,) = self.rng.choices(
            [*actions, self.stored_chat, self.large_body], [50, 14, 4, 6, 10, 4, 4, 8, 1]
        )
        try:
            outcome = await action()
        except (AssertionError, KeyError, IndexError, ValueError, httpx.HTTPError) as error:
            outcome = "fault"
            self.tally.faults.append(f"{action.__name__} in {self.dialect.__name__}: {error!r}")
        self.tally.outcomes[outcome] += 1
        if outcome.startswith("refused"):
            await asyncio.sleep(2)

    async def send(self, path, body, wait=0):
        async with self.http.stream("POST", path, json=body, headers=self.headers) as response:
            await asyncio.sleep(wait)
            await response.aread()
        return response

    def refused(self, response, dialect):
        """The outcome, if the server was busy, its model down or the key at its limit, as the docs allow."""
        if response.status_code not in (429, 503):
            return None
        assert int(response.headers["retry-after"]) > 0
        assert any(words in dialect.refusal(response.json()) for words in LIMITS), response.text
        return f"refused {response.status_code}"

    async def chat(self, wait=0):
        stream = bool(wait) or self.rng.random() < 0.6
        limit = 200 if self.rng.random() < 0.02 else 14
        response = await self.send(*self.dialect.request(self.history, limit, stream), wait)
        if outcome := self.refused(response, self.dialect):
            return outcome
        assert response.status_code == 200, response.text
        if stream and any(words in response.text.strip().splitlines()[-1] for words in LIMITS):
            return "ended with an error event"
        answer = self.dialect.answer(response.text, stream)
        foreign = (set(CODE_WORD.findall(answer)) & self.tally.words) - {self.word}
        assert not foreign, f"{foreign} in the chat of {self.word}"
        self.tally.own_word_answers += self.word in answer
        self.history.append({"role": "assistant", "content": answer or "?"})
        self.history.append({"role": "user", "content": self.rng.choice(FOLLOW_UPS)})
        if len(self.history) > 6 or limit > 14:
            self.new_chat()
        return "answered after stalling" if wait else "answered"

    async def stall(self):
        return await self.chat(wait=20)

    async def cancel(self):
        request = self.dialect.request(self.history, 300, self.rng.random() < 0.5)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.rng.choice([0.01, 0.3, 3, 8])):
                response = await self.send(*request)
                assert self.refused(response, self.dialect) or response.status_code == 200
        return "cancelled"

    async def overflow(self):
        dialect = self.rng.choice([OpenAI, Anthropic])
        long = [self.history[0], {"role": "user", "content": "word " * self.rng.choice([2000, 200_000])}]
        response = await self.send(*dialect.request(long, 5, True))
        if outcome := self.refused(response, dialect):
            return outcome
        if response.status_code == 200:  # A stream opens while its model loads, and the error comes in it.
            last = response.text.strip().splitlines()[-1]
            assert any(words in last for words in ("maximum context length", *LIMITS)), last
            return "ended with an error event"
        assert response.status_code == 400, response.text
        assert "maximum context length" in dialect.refusal(response.json())
        return "overflow 400"

    async def nonsense(self):
        path, body = self.dialect.request(self.history, "many", False)
        content = self.rng.choice([json.dumps(body), json.dumps(body)[:-9], "[" * 500, ""])
        response = await self.http.post(path, content=content, headers=self.headers)
        if outcome := self.refused(response, self.dialect):
            return outcome
        assert response.status_code == 400, response.text
        assert self.dialect.refusal(response.json())
        return "bad request 400"

    async def schema(self):
        path, body = OpenAI.request(self.history, 30, False)
        choices = [f"pick {self.rng.randrange(1000)}" for _ in range(2)]
        body["response_format"] = {"type": "json_schema", "json_schema": {"schema": {"enum": choices}}}
        response = await self.send(path, body)
        if outcome := self.refused(response, OpenAI):
            return outcome
        assert json.loads(OpenAI.answer(response.text, False)) in choices
        return "answered to a schema"

    async def embed(self):
        response = await self.send("/v1/embeddings", {"input": [turn["content"] for turn in self.history]})
        if outcome := self.refused(response, OpenAI):
            return outcome
        assert [len(row["embedding"]) for row in response.json()["data"]] == [384] * len(self.history)
        return "embedded"

    async def stored_chat(self):
        """As the page does: attach, read ahead, ask, leave, come back, search and delete."""
        chat = f"{self.rng.choice(['', 'temp-'])}{self.rng.randrange(10**12)}"
        path, options = f"/chats/{chat}", {"headers": self.headers}
        text = f"The code word is {self.word}.".encode()
        file = (
            (await self.http.post(f"{path}/files?name=a.txt", content=text, **options))
            .raise_for_status()
            .json()
        )
        draft = {"content": "What is the code word?", "files": [file["id"]]}
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                await self.send(f"{path}/read-ahead", draft)
        response = await self.send(f"{path}/answers", draft | {"id": "a", "question": "q"})
        if not (outcome := self.refused(response, OpenAI)):
            assert response.status_code == 200, response.text
            await asyncio.sleep(self.rng.choice([0, 2]))
            async with self.http.stream("GET", f"{path}/events", **options) as events:
                async for line in events.aiter_lines():
                    news = json.loads(line[6:] or "{}")
                    if news.get("status", {}).get("tokens", 0) > 14:
                        await self.http.post(f"{path}/stop", **options)
                    if "chat" in news and not news["chat"]["writing"]:
                        break
            answer = news["chat"]["messages"][1].get("content", "")
            assert not (set(CODE_WORD.findall(answer)) & self.tally.words) - {self.word}
            found = (await self.http.get("/chats?q=code", **options)).json()["chats"]
            assert (chat in [each["id"] for each in found]) != chat.startswith("temp-")
        assert (await self.http.delete(path, **options)).status_code == 200
        return outcome or "stored chat"

    async def large_body(self):
        path, body = OpenAI.request(self.history, 1, False)
        response = await self.send(path, body | {"padding": "x" * (7 << 20)})
        return self.refused(response, OpenAI) or f"large body {response.raise_for_status().status_code}"
