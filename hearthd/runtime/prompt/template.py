"""Runs a model's Jinja chat template in a sandbox, with the extras that such templates expect."""

import json
import threading
import time
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment
from jinja2.utils import Namespace

from hearthd.errors import HearthError
from hearthd.runtime import limits
from hearthd.runtime.prompt.escaping import ControlTokenEscaper, unmarked

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class _Generation(Extension):
    """`{% generation %}` marks text for training. Here it only passes its body on."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Clock(threading.local):
    deadline = float("inf")
    next_check = float("inf")


class _Sandbox(SandboxedEnvironment):
    """Not the immutable sandbox: some templates append to lists, and they only ever get copies."""

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation]
        )
        self._clock = _Clock()

    def start_clock(self) -> None:
        self._clock.deadline = time.thread_time() + limits.RENDER_SECONDS
        self._clock.next_check = 0.0

    def _check_time(self) -> None:
        """The limit is on processor time, so that a busy server refuses no more than an idle one."""
        left = self._clock.deadline - time.thread_time()
        if left < 0:
            raise HearthError(
                f"The model's chat template took over {limits.RENDER_SECONDS:.0f} seconds on this "
                "conversation. Send fewer messages.",
                param="messages",
            )
        self._clock.next_check = time.monotonic() + left

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Every template's loops read attributes, which makes this the place to notice the time.
        if time.monotonic() > self._clock.next_check:
            self._check_time()
        if type(obj) is Namespace and not attribute.startswith("_") and hasattr(obj, attribute):
            return getattr(obj, attribute)  # Skips checks that are most of a long chat's rendering time.
        return super().getattr(obj, attribute)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    if isinstance(value, jinja2.Undefined):
        value = None
    if isinstance(value, Iterator):  # As the `map` filter gives.
        value = list(value)
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class Refusal(HearthError):
    """The template would not render this conversation, but may accept a plainer form of it."""


class Template:
    def __init__(self, source: str, escaper: ControlTokenEscaper, bos: str, eos: str) -> None:
        self.source = source
        self._sandbox = _Sandbox()
        self._sandbox.filters["tojson"] = _to_json
        self._sandbox.filters["safe"] = str  # Jinja's filter would HTML-escape any text added to its result.
        self._sandbox.filters["from_json"] = lambda text: escaper.mark(json.loads(unmarked(text)))
        self._sandbox.globals.update(
            raise_exception=_raise,
            strftime_now=lambda layout: datetime.now().strftime(layout),
            bos_token=bos,
            eos_token=eos,
        )
        try:
            self._template = self._sandbox.from_string(source)
        except (jinja2.TemplateSyntaxError, RecursionError, SyntaxError) as error:
            raise HearthError(
                f"The chat template is not valid Jinja: {error} (line {getattr(error, 'lineno', 1)}). "
                "Give a working one with --chat-template-file."
            ) from None

    def render(self, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        self._sandbox.start_clock()
        try:
            return self._template.render({"add_generation_prompt": True, **variables, "messages": messages})
        except HearthError:
            raise
        except Exception as error:  # A template is a foreign program, and can fail in any way.
            reason = unmarked(str(error))[:300]
            raise Refusal(
                f"The model's chat template refused this conversation: {reason}", param="messages"
            ) from None
