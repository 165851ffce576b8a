"""Check on twins that a head drafts what it drafts in llama-server, and measure what it costs."""

import os
import re
import sys
import tempfile
import timeit
from array import array
from itertools import islice
from pathlib import Path
from typing import Any

import httpx

from bench import builds, prompts, twins
from bench.servers import LlamaServer
from hearthd.models.find import checked
from hearthd.protocol.messages import Inspect, ProcessSpec
from hearthd.protocol.plans import RAM, MemoryLimits
from hearthd.runtime.chat_loader import ChatLoader
from hearthd.runtime.engine.backend import BatchInput
from hearthd.runtime.engine.drafters import Chat
from hearthd.runtime.engine.drafts import Step
from hearthd.runtime.engine.tokens import common_prefix
from hearthd.runtime.llama.runner import Runner
from settings import Settings

_WIDTH, _STEPS = 3, 40


def open_runner(path: Path, **settings: Any) -> Runner:
    """As the server plans and loads it, but in this process."""
    spec = ProcessSpec(checked(path, path.name), Settings(**settings))
    loader = ChatLoader(Inspect(spec, MemoryLimits({RAM: sys.maxsize}, 0)))
    loader.get_ready()
    return loader.runner(loader.placement.load(loader.plan.layout, lambda _: None))


def their_drafts(model: Path, head: Path | None, prompt: list[int]) -> tuple[list[int], list[list[int]]]:
    """The answer, and the draft of each step, from its log."""
    flags = ["--spec-type", "draft-mtp", "--spec-draft-n-max", _WIDTH, "--no-repack", "--verbose"]
    flags += ["--spec-draft-model", head] if head else []
    with tempfile.TemporaryDirectory() as folder:
        server = LlamaServer(builds.llama_server(), model, 2, Path(folder), 2048, flags=tuple(flags))
        server.start()
        try:
            body = {
                "prompt": prompt,
                "n_predict": _STEPS + _WIDTH + 2,
                "temperature": 0,
                "return_tokens": True,
            }
            answer = httpx.post(f"{server.url}/completion", json=body, timeout=600, trust_env=False).json()
        finally:
            server.stop()
        guesses = [
            int(each) for each in re.findall(r"candidate +0, pos +\d+: +(\d+)", server.log_tail(10**9))
        ]
    return answer["tokens"], [guesses[at : at + _WIDTH] for at in range(0, _WIDTH * _STEPS, _WIDTH)]


def compare(model: Path, head: Path | None) -> None:
    """With llama.cpp's own kernels on both sides, and the steps that llama-server took."""
    runner = open_runner(model, ctx=2048, kernels=False, draft_model=str(head or ""))
    prompt = runner.vocab.tokenize(prompts.OPEN_QUESTION[-1]["content"], special=False, framed=True)
    answer, theirs = their_drafts(model, head, prompt)
    tokens, fed, ours = array("i", prompt), 0, []
    for draft in theirs:
        answered = len(tokens) - len(prompt)
        if answered + _WIDTH >= len(answer):
            break
        runner.run([BatchInput(0, fed, tokens[fed:], 1)], 0.0)
        fed = len(tokens)
        tokens.append(answer[answered])
        proposal = runner.drafter and runner.drafter.propose(Chat(0, tokens, fed))
        assert proposal
        ours.append([guess for guess, _ in islice(proposal.guesses, _WIDTH)])
        tokens.extend(draft[: common_prefix(array("i", draft), array("i", answer[answered + 1 :]))])
    same = sum(a == b for a, b in zip(ours, theirs, strict=False))
    first = sum(a[:1] == b[:1] for a, b in zip(ours, theirs, strict=False))
    print(f"{model.name}: {same} of {len(ours)} drafts are llama-server's, and {first} begin alike")
    runner.close()


def cost(model: Path, head: Path | None) -> None:
    runners = [open_runner(model, ctx=2048, draft_model=each) for each in ("none", str(head or ""))]
    runner, reading = runners[1], list[float]()

    def read(runner: Runner) -> float:
        runner.cut(0, 0)
        return timeit.timeit(lambda: runner.run([BatchInput(0, 0, range(1000, 1256), 1)], 0.0), number=1)

    reading = [
        min(times) for times in zip(*([read(each) for each in runners] for _ in range(4)), strict=True)
    ]
    assert runner.drafter
    costs, seconds = runner.costs, runner.drafter.seconds
    step = Step(8, 1, 1, costs.seconds, 0.0 if runner.can_rewind else costs.per_row)
    gaining = (
        rate for rate in range(100) if step.promised_speed(rate / 100, seconds) > 1.05 * step.speed(())
    )
    even = next(gaining, 100)
    print(f"{model.name}: a guess takes {1000 * seconds:.1f} ms and a step {1000 * costs.seconds(1):.1f} ms")
    print(f"  It gains 5% from {even}% accepted. A prompt takes {reading[1] / reading[0]:.3f} times as long")
    for each in runners:
        each.close()


def main() -> None:
    os.environ["GGML_CPU_DISABLE_FUSION"] = "1"  # It is read once, and the kernels need it later.
    gemma, head, qwen = "gemma-4-e2b", twins.find_twin("gemma-4-e2b-head"), "qwen3.5-2b-with-head"
    # The two take steps of other widths. Quantized, random weights would magnify that into other guesses.
    compare(twins.find_twin(f"{gemma}:F16"), twins.find_twin("gemma-4-e2b-head:F16"))
    compare(twins.find_twin(f"{qwen}:F16"), None)
    cost(twins.find_twin(gemma), head)  # Last, since the kernels cannot be taken out again.
    cost(twins.find_twin(qwen), None)


if __name__ == "__main__":
    main()
