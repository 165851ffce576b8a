"""Workloads for two models behind one port. The second is SmolLM2 135M."""

from dataclasses import replace

from bench import prompts
from bench.client import Answer, Client
from bench.servers import SECOND_NAME
from bench.workloads import Figure, Trial, Workload, finish, span


def second(trial: Trial) -> Client:
    trial.own_server()
    return replace(trial.client, model=SECOND_NAME)


async def after_swap(trial: Trial) -> Figure:
    """The wait includes unloading the other model and loading this one."""
    messages = trial.prose.paste("swap")
    reply = await trial.client.ask(messages, 16)
    await second(trial).ask(prompts.SHORT_QUESTION, 8)
    messages += [{"role": "assistant", "content": reply.text}, {"role": "user", "content": "Tell me more."}]
    answer = await trial.client.ask(messages, 2)
    return answer.wait, [answer]


async def two_models(trial: Trial, *, together: bool) -> Figure:
    """Both write the same greedy answers each time, from a prompt that they have cached."""
    clients = trial.client, second(trial)
    for client in clients:
        await client.ask(prompts.LONG_STORY, 2)

    async def story(client: Client) -> Answer:
        return await client.ask(prompts.LONG_STORY, 160)

    answers = await finish(*map(story, clients)) if together else [await story(each) for each in clients]
    return span(answers), answers


# For a server that has room for only one of the two.
SWAP = {"swap": Workload("Back to a 1,300-token chat after a swap: first token", "s", after_swap)}
PAIR = {
    "apart": Workload("Two models answer in turn", "s", lambda trial: two_models(trial, together=False)),
    "together": Workload("Two models answer at once", "s", lambda trial: two_models(trial, together=True)),
}
