"""Counts how often a model's tool calls are right: `python -m bench.answers CASES.jsonl`.

Each line has an `id`, `messages`, `functions` and the right `calls`, as in the Berkeley Function Calling
Leaderboard. A right call lists the values that each argument may have, with "" if it may be left out.
"""

import argparse
import itertools
import json
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from bench import servers
from bench.client import Unmeasured
from bench.models import REASONING, find_file
from hearthd import machine

Json = dict[str, Any]
Call = tuple[str, Json]

_JSON_TYPES = {"dict": "object", "float": "number", "tuple": "array"}
_MOST_TOKENS = 4096


@dataclass(frozen=True)
class Outcome:
    case: str
    needs_a_call: bool
    right: bool
    seconds: float
    reply: str


def wire_name(name: str) -> str:
    """OpenAI's API allows no dots."""
    return name.replace(".", "_")


def as_json_schema(schema: Any) -> Any:
    """The cases name their types as Python does."""
    if isinstance(schema, list):
        return [as_json_schema(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    converted = {key: as_json_schema(value) for key, value in schema.items()}
    kind = converted.get("type")
    if kind == "any":
        del converted["type"]
    elif isinstance(kind, str):
        converted["type"] = _JSON_TYPES.get(kind, kind)
    return converted


def is_same_value(given: Any, right: Any) -> bool:
    """Strings are compared without case, spaces or common punctuation, as the leaderboard does."""
    if isinstance(right, dict):
        return isinstance(given, dict) and are_right_arguments(given, right)
    if isinstance(right, list):
        return isinstance(given, list) and len(given) == len(right) and all(map(is_same_value, given, right))
    if isinstance(right, str):
        return isinstance(given, str) and _plain(given) == _plain(right)
    return isinstance(given, bool) == isinstance(right, bool) and bool(given == right)


def _plain(text: str) -> str:
    return re.sub(r"[ ,./_*^-]", "", text).lower().replace("'", '"')


def are_right_arguments(given: Json, right: Json) -> bool:
    if not given.keys() <= right.keys():
        return False
    return all(
        any(is_same_value(given[name], value) for value in values) if name in given else "" in values
        for name, values in right.items()
    )


def are_right_calls(given: list[Call], right: list[Json]) -> bool:
    """In any order, with none missing and none added."""
    wanted = [(wire_name(name), arguments) for call in right for name, arguments in call.items()]
    if len(given) != len(wanted):
        return False

    def matches(call: Call, right_call: Call) -> bool:
        return call[0] == right_call[0] and are_right_arguments(call[1], right_call[1])

    return any(all(map(matches, order, wanted)) for order in itertools.permutations(given))


def run_case(http: httpx.Client, case: Json, fields: Json) -> Outcome:
    functions = [
        {**each, "name": wire_name(each["name"]), "parameters": as_json_schema(each["parameters"])}
        for each in case["functions"]
    ]
    tools = [{"type": "function", "function": function} for function in functions]
    body = {"messages": case["messages"], "tools": tools, "temperature": 0, "max_tokens": _MOST_TOKENS}
    started = time.perf_counter()
    response = http.post("chat/completions", json=body | fields)
    seconds = time.perf_counter() - started
    if response.status_code in (401, 403, 404):
        raise Unmeasured(f"HTTP {response.status_code}: {response.text[:200]}")
    try:
        message = response.raise_for_status().json()["choices"][0]["message"]
        invocations = [call["function"] for call in message.get("tool_calls") or ()]
        calls = [(each["name"], json.loads(each["arguments"])) for each in invocations]
    except (httpx.HTTPStatusError, json.JSONDecodeError):
        return Outcome(case["id"], bool(case["calls"]), False, seconds, response.text)
    reply = json.dumps(calls, ensure_ascii=False) if calls else message.get("content") or ""
    return Outcome(case["id"], bool(case["calls"]), are_right_calls(calls, case["calls"]), seconds, reply)


def summary(name: str, outcomes: list[Outcome]) -> str:
    def share(some: list[Outcome]) -> str:
        right = sum(outcome.right for outcome in some)
        return f"{right} of {len(some)} ({right / len(some):.0%})" if some else "none"

    with_calls = [outcome for outcome in outcomes if outcome.needs_a_call]
    without = [outcome for outcome in outcomes if not outcome.needs_a_call]
    seconds = sum(outcome.seconds for outcome in outcomes) / len(outcomes)
    return f"| {name} | {share(outcomes)} | {share(with_calls)} | {share(without)} | {seconds:.1f} |"


@contextmanager
def running(kind: str, model: Path) -> Iterator[tuple[str, str]]:
    """A new server's address and key."""
    with tempfile.TemporaryDirectory() as home:
        program = servers.find_program(kind, None)
        server = servers.KINDS[kind](program, model, machine.thread_count(), Path(home))
        try:
            server.start()
            yield f"{server.url}/v1", server.key
        finally:
            server.stop()


def measure(url: str, key: str, cases: list[Json], fields: Json) -> list[Outcome]:
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    is_local = httpx.URL(url).host in ("127.0.0.1", "localhost", "::1")
    outcomes = []
    with httpx.Client(base_url=url, headers=headers, timeout=900, trust_env=not is_local) as http:
        for case in cases:
            outcome = run_case(http, case, fields)
            if not outcome.right:
                print(f"Wrong: {outcome.case}: {outcome.reply[:300]!r}", file=sys.stderr)
            outcomes.append(outcome)
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path, help="a file with a case on each line")
    parser.add_argument("--model", default=REASONING, help="to start the servers with, or to ask --url for")
    parser.add_argument("--servers", nargs="+", default=["hearthd", "llama-server"], choices=servers.KINDS)
    parser.add_argument("--url", help="any OpenAI-compatible server instead, like http://localhost:8080/v1")
    parser.add_argument("--key", default="", help="its API key")
    parser.add_argument("--think", action="store_true", help="leave thinking to the server, not off")
    args = parser.parse_args()
    cases = [json.loads(line) for line in args.cases.read_text("utf-8-sig").splitlines() if line.strip()]
    # Servers differ in which of the two they read.
    no_thinking = {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": False}}
    fields: Json = {} if args.think else no_thinking

    rows = []
    try:
        if args.url:
            rows.append(summary(args.url, measure(args.url, args.key, cases, fields | {"model": args.model})))
        for kind in () if args.url else args.servers:
            with running(kind, find_file(args.model)) as (url, key):
                rows.append(summary(kind, measure(url, key, cases, fields | {"model": servers.MODEL_NAME})))
    except (Unmeasured, httpx.TransportError) as error:
        sys.exit(f"The server could not be measured: {error}")
    print("| Server | Right | Of those that need a call | Of those that need none | Seconds a case |")
    print("|---|--:|--:|--:|--:|")
    print("\n".join(rows))


if __name__ == "__main__":
    main()
