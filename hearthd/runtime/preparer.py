"""Prepares a request: builds its prompt, and compiles what is needed to constrain and parse its answer."""

import json
import logging
import re
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import groupby, takewhile

from hearthd.errors import HearthError, context_overflow
from hearthd.protocol.requests import GenerationRequest, Message, Tool
from hearthd.runtime import limits
from hearthd.runtime.engine.tiles import Tile
from hearthd.runtime.grammar.marker_characters import MarkerCharacters
from hearthd.runtime.llama.vocab import Vocab
from hearthd.runtime.output import syntaxes
from hearthd.runtime.output.bans import BannedStrings, SortedVocab
from hearthd.runtime.output.constraints import Constraints
from hearthd.runtime.output.guide import OutputGuide
from hearthd.runtime.output.spec import OutputSpec, Start
from hearthd.runtime.output.text_buffer import StringMatcher
from hearthd.runtime.picture_reader import Picture, PictureReader
from hearthd.runtime.prompt import thinking, trim
from hearthd.runtime.prompt.builder import Prompt, PromptBuilder
from hearthd.runtime.prompt.escaping import ControlTokenEscaper
from hearthd.runtime.prompt.pictures import PictureCells
from hearthd.runtime.prompt.raw import RawPromptBuilder
from hearthd.runtime.prompt.template import CHATML

log = logging.getLogger("hearthd.chat")

_TOOL_NAME = re.compile(r'[^\x00-\x1f"\\<>{}\[\]]{1,128}')  # What every call syntax can hold.


@dataclass(frozen=True)
class PreparedRequest:
    tokens: list[int]
    max_tokens: int
    dropped_messages: int
    dropped_tokens: int
    spec: OutputSpec = field(repr=False)
    tiles: dict[int, Tile] = field(default_factory=dict, repr=False)

    def guide(self) -> OutputGuide:
        return OutputGuide(self.spec)


@dataclass(frozen=True)
class Vision:
    """How a vision model takes pictures."""

    most_pixels: int
    segments: Callable[[Picture], list[list[int] | Tile]]


class RequestPreparer:
    """Safe to use from several threads. Its calls can be slow, so keep them off the engine's thread."""

    def __init__(
        self,
        vocab: Vocab,
        template: str | None,
        *,
        context: int,
        max_output: int | None,
        vision: Vision | None = None,
        tool_template: str | None = None,
    ) -> None:
        if not template:
            log.warning(
                "The model has no chat template, so ChatML is used. Set one with --chat-template-file."
            )
        self.template_source = (template or CHATML).removeprefix("\ufeff")
        self._vocab = vocab
        self._context = context
        self._max_output = max_output
        self._vision = vision
        self.sees = vision is not None
        self.reader = PictureReader(vision.most_pixels if vision else 0)
        generic = " ".join(syntaxes.GENERIC.markers) + " <tool_response> </tool_response>"
        escaper = ControlTokenEscaper(vocab, self.template_source + (tool_template or "") + generic)
        self._builder = PromptBuilder(vocab, self.template_source, escaper)
        # Some models have a second template, for conversations with tools.
        self._tool_builder = PromptBuilder(vocab, tool_template, escaper) if tool_template else self._builder
        self._raw = RawPromptBuilder(vocab, escaper)
        self._syntax = self._tool_builder.capabilities.tools.syntax
        self._tags = self._builder.tags
        self.thinks = self._tags is not None
        self.has_thinking_switch = self._builder.has_thinking_switch
        self.always_thinks = self._builder.always_thinks

        # Without tools a call's markers are nothing special, and a client may be parsing them itself.
        markers = (self._tags.opener, self._tags.closer) if self._tags else ()
        self._raw_markers = MarkerCharacters(vocab, escaper.markers, ())
        self._tool_markers = MarkerCharacters(vocab, escaper.markers, markers + self._syntax.markers)
        self._chat_markers = MarkerCharacters(vocab, escaper.markers, markers + self._syntax.turn_markers)
        self._constraints = Constraints(vocab, escaper.markers, self._syntax, self._tool_markers)
        self._sorted: SortedVocab | None = None
        self._lock = threading.Lock()

    def count(self, request: GenerationRequest, scope: str = "") -> int:
        request, pictures, _ = self._read(request, scope)
        return len(self._prompt(request, None, pictures).tokens)

    def render(self, request: GenerationRequest, scope: str) -> str:
        request, pictures, _ = self._read(request, scope)
        runs = groupby(self._prompt(request, None, pictures).tokens, lambda token: token < 0)
        return "".join(
            "<__media__>" if is_tile else self._vocab.detokenize(list(run)) for is_tile, run in runs
        )

    def prepare(self, request: GenerationRequest, scope: str = "") -> PreparedRequest:
        if request.read_ahead:
            return self._beginning(request, scope)
        request, pictures, tiles = self._read(request, scope)
        context = min(self._context, request.max_context or self._context)
        max_tokens = min(request.max_tokens or context, self._max_output or context)
        prompt = self._prompt(request, context, pictures)
        if request.trim:
            prompt = self._trimmed(request, prompt, context, max_tokens, pictures)
        if len(prompt.tokens) >= context:
            raise context_overflow(
                len(prompt.tokens), context, at_least=not prompt.whole, trimmed=request.trim
            )
        if not prompt.tokens:
            raise HearthError("The prompt is empty. Send some text.", param="prompt")
        max_tokens = 0 if request.max_tokens == 0 else max(min(max_tokens, context - len(prompt.tokens)), 1)
        spec = self._spec(request, prompt.start, scope, max_tokens)
        return PreparedRequest(
            prompt.tokens,
            max_tokens,
            prompt.dropped_messages,
            prompt.dropped_tokens,
            spec,
            _placed(tiles, prompt.tokens),
        )

    def history(self, request: GenerationRequest, answer: Message, scope: str) -> PreparedRequest:
        """How the next request will begin, once the client has added this answer to its conversation."""
        earlier = list(request.messages)
        if earlier[-1].role == "assistant" and not earlier[-1].tool_calls:
            answer = replace(answer, content=earlier.pop().content + answer.content)
        following = Message("tool" if answer.tool_calls else "user")
        return self._beginning(replace(request, messages=(*earlier, answer, following)), scope)

    def _beginning(self, request: GenerationRequest, scope: str) -> PreparedRequest:
        """The prefix of the prompt that more typing cannot change.

        A model that cannot rewind its state needs exactly these tokens.
        """
        *earlier, last = request.messages

        def continued_with(text: str) -> PreparedRequest:
            longer = replace(last, content=last.content + text)
            return self.prepare(replace(request, read_ahead=False, messages=(*earlier, longer)), scope)

        with_letter = continued_with("a")
        with_digit = continued_with("1")
        pairs = zip(with_letter.tokens, with_digit.tokens, strict=False)
        shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        length = max(1, shared)
        while with_letter.tokens[length - 1] < 0:  # A prompt cannot end in a picture.
            length += 1
        tiles = {start: tile for start, tile in with_letter.tiles.items() if start < length}
        return replace(with_letter, tokens=with_letter.tokens[:length], tiles=tiles, max_tokens=0)

    def _read(
        self, request: GenerationRequest, scope: str
    ) -> tuple[GenerationRequest, PictureCells, list[Tile]]:
        # Some agents list a tool twice.
        tools = {json.dumps([t.name, t.description, t.parameters], sort_keys=True): t for t in request.tools}
        request = replace(request, tools=tuple(tools.values()))
        _check(request)
        if self.thinks:
            output_limits = [limit for limit in (request.max_tokens, self._max_output) if limit is not None]
            request = thinking.skipped_if_short_of_room(request, min(output_limits, default=None))
        if not request.attachments and not any(message.attachments for message in request.messages):
            return request, (), []
        request, pictures = self.reader.read(request, scope)
        segmented = [self._vision.segments(picture) for picture in pictures if self._vision]
        cells = []
        tiles = []
        for segments in segmented:
            picture_cells: list[int] = []
            for segment in segments:
                if isinstance(segment, Tile):
                    tiles.append(segment)
                    picture_cells += segment.ids
                else:
                    picture_cells += segment
            cells.append(picture_cells)
        return request, cells, tiles

    def _prompt(self, request: GenerationRequest, limit: int | None, pictures: PictureCells) -> Prompt:
        if request.prompt is not None:
            return self._raw.prompt(request, limit, pictures)
        has_tools = request.tools or any(message.tool_calls for message in request.messages)
        return (self._tool_builder if has_tools else self._builder).prompt(request, limit, pictures)

    def _trimmed(
        self, request: GenerationRequest, whole: Prompt, context: int, most: int, pictures: PictureCells
    ) -> Prompt:
        budget = context - max(min(most, context // 4), 1)  # The rest is kept for the answer.
        if len(whole.tokens) <= budget:
            return whole
        if request.prompt is not None:
            return self._raw.trimmed(request, whole, budget, context, pictures)
        return trim.trimmed(
            request.messages,
            whole,
            budget,
            lambda kept: self._prompt(replace(request, messages=tuple(kept)), context, pictures),
        )

    def _spec(self, request: GenerationRequest, start: Start, scope: str, room: int) -> OutputSpec:
        tools = _callable(request)
        parallel = request.parallel_tool_calls and request.tool_name is None
        calls = self._constraints.calls(tools, parallel, scope) if tools else None
        answer = self._constraints.answer(request, scope)
        is_chat = request.prompt is None
        if calls:
            marker_characters = self._tool_markers
        elif is_chat:
            marker_characters = self._chat_markers
        else:
            marker_characters = self._raw_markers
        ends = self._vocab.end_tokens - marker_characters.stand_ins.keys()
        banned = request.banned
        if request.tools and not tools and not self._syntax.bare:
            banned += self._syntax.triggers  # The model might imitate calls in the history.
        bans = None
        if any(banned):
            bans = BannedStrings(self._sorted_vocab(), banned, [*ends, *marker_characters.stand_ins])
        return OutputSpec(
            vocab=self._vocab,
            marker_characters=marker_characters,
            ends=ends,
            start=start,
            stops=StringMatcher(request.stop),
            bans=bans,
            tags=self._tags if is_chat else None,
            budget=thinking.budget(request, room, template_reads_effort=self._builder.reads_effort),
            syntax=self._syntax,
            tools=calls.tools if calls else {},
            calls=calls.grammar if calls else None,
            parallel_calls=parallel,
            must_call=bool(calls) and (request.tool_choice == "required" or request.tool_name is not None),
            answer=answer.grammar if answer else None,
            validators=(calls.validators if calls else {}) | (answer.validators if answer else {}),
        )

    def _sorted_vocab(self) -> SortedVocab:
        with self._lock:
            self._sorted = self._sorted or SortedVocab(self._vocab)
            return self._sorted


def _placed(tiles: list[Tile], tokens: list[int]) -> dict[int, Tile]:
    """The tiles that trimming has left, by the position at which each starts."""
    if not tiles:
        return {}
    placed = {}
    position = 0
    while position < len(tokens):
        if tokens[position] < 0:
            placed[position] = next(
                tile for tile in tiles if tokens[position : position + len(tile.ids)] == tile.ids
            )
            position += len(placed[position].ids)
        else:
            position += 1
    if placed and tokens[-1] < 0:
        raise HearthError("The prompt ends in a picture. Add some text after it.")
    return placed


def _callable(request: GenerationRequest) -> tuple[Tool, ...]:
    if request.tool_choice == "none":
        return ()
    return tuple(tool for tool in request.tools if request.tool_name in (None, tool.name))


def _check(request: GenerationRequest) -> None:
    names = Counter(tool.name for tool in request.tools)
    for name, count in names.items():
        if not _TOOL_NAME.fullmatch(name):
            message = f"{name[:130]!r} is no name for a tool. Use 1 to 128 characters, no quotes or brackets."
            raise HearthError(message, param="tools")
        if count > 1:
            raise HearthError(f"Two different tools are named {name}. Give each its own name.", param="tools")
    if request.tool_name is not None and request.tool_name not in names:
        raise HearthError(
            f"tool_choice names {request.tool_name[:130]!r}, which is not in tools.", param="tool_choice"
        )
    if request.tool_choice == "required" and not names:
        raise HearthError(
            "tool_choice requires a call, but there are no tools. Send some.", param="tool_choice"
        )
    if names and request.prompt is not None:
        raise HearthError("Tools need messages, not a raw prompt.", param="tools")
    tools_size = sum(len(json.dumps(tool.parameters)) + len(tool.description) for tool in request.tools)
    if tools_size > limits.TOOLS_BYTES:
        raise HearthError(f"The tools are larger than {limits.TOOLS_BYTES} bytes. Send fewer.", param="tools")
    if any(len(string) > limits.BANNED_CHARACTERS for string in request.banned):
        raise HearthError(
            f"A banned string is longer than {limits.BANNED_CHARACTERS} characters. Shorten it."
        )
