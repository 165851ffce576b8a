"""A streaming OpenAI client that notes when each piece of text arrives."""

import json
import time
from dataclasses import dataclass, field
from typing import Any

import httpx

from bench.prompts import Messages


class Unmeasured(Exception):
    """A server failed, or its answer was not the kind that the workload is about. The message says which."""


@dataclass
class Answer:
    """Times are readings of `time.perf_counter`."""

    sent: float = 0.0
    ended: float = 0.0
    arrivals: list[float] = field(default_factory=list)
    text: str = ""
    usage: dict[str, Any] = field(default_factory=dict)

    @property
    def wait(self) -> float:
        return self.arrivals[0] - self.sent

    @property
    def tokens(self) -> int:
        # Without usage, pieces are the best count there is. The report says when that happened.
        return int(self.usage.get("completion_tokens") or len(self.arrivals))

    @property
    def rate(self) -> float:
        """Tokens a second after the first, so that reading the prompt is left out."""
        if len(self.arrivals) < 2:
            raise Unmeasured("the answer came in one piece")
        return (self.tokens - 1) / (self.arrivals[-1] - self.arrivals[0])


@dataclass
class Client:
    http: httpx.AsyncClient
    model: str
    options: dict[str, Any] = field(default_factory=dict)
    old_schema_format: bool = False

    def response_format(self, schema: dict[str, Any]) -> dict[str, Any]:
        if self.old_schema_format:
            return {"type": "json_object", "schema": schema}
        return {"type": "json_schema", "json_schema": {"name": "form", "strict": True, "schema": schema}}

    async def ask(self, messages: Messages, limit: int, into: Answer | None = None, **options: Any) -> Answer:
        """Sample greedily. Pass `into` to watch the answer while it grows."""
        body = {
            "model": self.model,
            "messages": messages,
            "max_tokens": limit,
            "temperature": 0,
            # One server would otherwise time a thought, and another an answer.
            "chat_template_kwargs": {"enable_thinking": False},
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        answer = into or Answer()
        answer.sent = time.perf_counter()
        try:
            await self.stream(body | self.options | options, answer)
        except (httpx.HTTPError, json.JSONDecodeError) as error:
            raise Unmeasured(f"{type(error).__name__}: {error}") from error
        if not answer.arrivals:
            raise Unmeasured("the answer was empty")
        answer.ended = time.perf_counter()
        return answer

    async def stream(self, body: dict[str, Any], answer: Answer) -> None:
        finished = False
        async with self.http.stream("POST", "chat/completions", json=body) as response:
            if response.status_code != 200:
                await response.aread()
                raise Unmeasured(f"HTTP {response.status_code}: {response.text[:200]}")
            async for line in response.aiter_lines():
                data = line.removeprefix("data:").strip()
                if not line.startswith("data:") or data == "[DONE]":
                    continue
                event = json.loads(data)
                if event.get("error"):
                    raise Unmeasured(f"error in the stream: {str(event['error'])[:200]}")
                answer.usage = event.get("usage") or answer.usage
                for choice in event.get("choices") or []:
                    finished = finished or bool(choice.get("finish_reason"))
                    # Servers send the role and heartbeats before any token exists. Only text counts.
                    delta = choice.get("delta") or {}
                    if (
                        text := delta.get("content")
                        or delta.get("reasoning_content")
                        or delta.get("reasoning")
                    ):
                        answer.arrivals.append(time.perf_counter())
                        answer.text += text
        if not finished:
            raise Unmeasured("the stream was cut short")


def connect(url: str, key: str) -> httpx.AsyncClient:
    """Every request gets a new connection, so none is left over from before a restart."""
    base = httpx.URL(url)
    return httpx.AsyncClient(
        base_url=base.join("/v1") if base.path == "/" else base,
        headers={"Authorization": f"Bearer {key}"} if key else {},
        timeout=httpx.Timeout(900, connect=10),
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        trust_env=base.host not in ("127.0.0.1", "localhost", "::1"),
    )
