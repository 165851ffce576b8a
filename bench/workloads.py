"""The workloads. Each gives one figure, with the answers behind it, or says why it could not."""

import asyncio
import contextlib
import json
import statistics
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from itertools import pairwise

from bench import prompts
from bench.client import Answer, Client, Unmeasured
from bench.prompts import Messages, Prose, chat
from bench.servers import Server

MOST_REPEATED = 0.2
LEAST_COPIED = 0.8

Figure = tuple[float, list[Answer]]


@dataclass
class Trial:
    """One server in one round. `server` is None when the benchmark did not start it."""

    client: Client
    prose: Prose
    server: Server | None = None
    cold_prompt_sent: bool = False
    long_chats: dict[int, tuple[Messages, Answer]] = field(default_factory=dict)

    def own_server(self) -> Server:
        if self.server is None:
            raise Unmeasured("it needs a server that the benchmark started")
        return self.server

    async def warm_up(self) -> None:
        await self.client.ask(prompts.WARM_UP, 8)

    async def together(self, chats: list[Messages], limit: int) -> list[Answer]:
        return await finish(*(self.client.ask(messages, limit) for messages in chats))


async def finish(*requests: Awaitable[Answer]) -> list[Answer]:
    """Wait for all of them even if one fails, so that none runs on into the next workload."""
    answers = []
    for result in await asyncio.gather(*requests, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        answers.append(result)
    return answers


def span(answers: list[Answer]) -> float:
    return max(answer.ended for answer in answers) - min(answer.sent for answer in answers)


def require_fresh_text(answers: list[Answer], limit: int) -> None:
    """A loop would flatter a server that drafts from earlier text."""
    if any(prompts.share_repeated(answer.text) > MOST_REPEATED for answer in answers):
        raise Unmeasured("an answer repeated itself")
    if any(answer.tokens < limit / 2 for answer in answers):
        raise Unmeasured("an answer was too short to time")


async def peak_memory(trial: Trial) -> Figure:
    return trial.own_server().peak_megabytes(), []


async def one_stream(trial: Trial) -> Figure:
    answer = await trial.client.ask(prompts.OPEN_QUESTION, 96)
    require_fresh_text([answer], 96)
    return answer.rate, [answer]


async def four_streams(trial: Trial) -> Figure:
    answers = await trial.together(list(prompts.FOUR_QUESTIONS), 64)
    require_fresh_text(answers, 64)
    return sum(answer.tokens for answer in answers) / span(answers), answers


async def copied_text(trial: Trial) -> Figure:
    passage = trial.prose.passage()
    answer = await trial.client.ask(chat("Correct spelling.", f"Repeat this text exactly:\n\n{passage}"), 112)
    share = prompts.share_copied(answer.text, passage)
    if share < LEAST_COPIED or answer.tokens < 56:
        raise Unmeasured(f"the answer was not a copy ({share:.0%} of {answer.tokens} tokens)")
    return answer.rate, [answer]


async def schema_answer(trial: Trial) -> Figure:
    wanted = trial.client.response_format(prompts.FORM_SCHEMA)
    answer = await trial.client.ask(prompts.FORM, 200, response_format=wanted)
    with contextlib.suppress(json.JSONDecodeError):
        form = json.loads(answer.text)
        if isinstance(form, dict) and form.keys() == prompts.FORM_FIELDS.keys():
            return span([answer]), [answer]
    raise Unmeasured("the answer did not have the schema's six fields")


async def six_chats(trial: Trial) -> Figure:
    """The mean wait, because a median would hide two chats in six being forgotten."""
    chats = [chat(trial.prose.notes(f"chat {number}", 130), "What is this about?") for number in range(6)]
    for messages in chats:
        reply = await trial.client.ask(messages, 8)
        messages.append({"role": "assistant", "content": reply.text})
        messages.append({"role": "user", "content": "Tell me more."})
    answers = [await trial.client.ask(messages, 2) for messages in chats]
    return statistics.mean(answer.wait for answer in answers), answers


async def shared_prefix(trial: Trial) -> Figure:
    system = trial.prose.notes("shared", 715)
    answers = await trial.together([chat(system, question) for question in prompts.QUESTIONS_ON_NOTES], 32)
    return span(answers), answers


async def short_question(trial: Trial) -> Figure:
    async def ask_later() -> Answer:
        await asyncio.sleep(0.3)
        return await trial.client.ask(prompts.SHORT_QUESTION, 2)

    paste, short = await finish(trial.client.ask(trial.prose.paste("question"), 2), ask_later())
    return short.wait, [paste, short]


async def longest_pause(trial: Trial) -> Figure:
    return await pause_during(trial, trial.prose.paste("pause"), 320)


async def pause_during(trial: Trial, messages: Messages, story_tokens: int) -> Figure:
    story = Answer()
    running = asyncio.create_task(
        trial.client.ask(prompts.LONG_STORY, story_tokens, into=story, ignore_eos=True)
    )

    async def until(condition: Callable[[], bool]) -> None:
        while not running.done() and not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    try:
        await until(lambda: len(story.arrivals) >= 4)
        paste = await trial.client.ask(messages, 2)
        await until(lambda: story.arrivals[-1] > paste.arrivals[0])
    finally:
        running.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await running
    await asyncio.sleep(0.3)  # Let the server notice that the story's reader has left.
    if story.arrivals[-1] < paste.arrivals[0]:
        # A server that answers one request at a time never pauses. It makes the paste wait instead.
        raise Unmeasured("the stream ended before the paste was read")
    return max(later - earlier for earlier, later in pairwise(story.arrivals) if later > paste.sent), [paste]


async def cold_prompt(trial: Trial) -> Figure:
    answer = await trial.client.ask(trial.prose.paste("cold"), 2)
    trial.cold_prompt_sent = True
    return answer.wait, [answer]


async def after_restart(trial: Trial) -> Figure:
    server = trial.own_server()
    if not trial.cold_prompt_sent:
        await cold_prompt(trial)
    server.restart()
    await trial.warm_up()  # Some servers load the model on the first request. That is not the prompt's cost.
    return await cold_prompt(trial)


@dataclass(frozen=True)
class Workload:
    title: str
    unit: str
    run: Callable[[Trial], Awaitable[Figure]]


# In the order in which they run. The restart is late, so that the rest meet a server that has been in use.
WORKLOADS = {
    "loaded": Workload("Memory after one short answer", "MB", peak_memory),
    "one": Workload("One stream", "tokens/s", one_stream),
    "four": Workload("Four streams, in total", "tokens/s", four_streams),
    "copy": Workload("An answer that repeats its prompt", "tokens/s", copied_text),
    "schema": Workload("A six-field schema answer: time to finish", "s", schema_answer),
    "chats": Workload("Returning to six chats: first token", "s", six_chats),
    "shared": Workload("Four requests sharing 700 tokens: time to finish", "s", shared_prefix),
    "question": Workload("A short question behind a paste: first token", "s", short_question),
    "pause": Workload("A running stream during a paste: longest pause", "s", longest_pause),
    "cold": Workload("A cold 1,300-token prompt: first token", "s", cold_prompt),
    "restart": Workload("That prompt after a restart: first token", "s", after_restart),
    "memory": Workload("Peak memory", "MB", peak_memory),
}
