"""Request fields that several dialects have in common."""

from collections.abc import Mapping
from typing import Annotated, Any, NoReturn

from pydantic import BeforeValidator, Field

from hearthd.api import limits
from hearthd.api.body import parse_json, validate
from hearthd.engine.sampling import BAN, Sampling
from hearthd.errors import HearthError


def _listed(value: Any) -> Any:
    value = [value] if isinstance(value, str) else value
    return [item for item in value if item not in ("", None)] if isinstance(value, list) else value


_Phrase = Annotated[str, Field(max_length=limits.STOP_LENGTH)]
Stops = Annotated[tuple[_Phrase, ...], Field(max_length=limits.STOP_STRINGS), BeforeValidator(_listed)]
Banned = Annotated[tuple[_Phrase, ...], Field(max_length=limits.BANNED_STRINGS), BeforeValidator(_listed)]
# -1 is the usual way to say "no limit".
OutputLimit = Annotated[
    Annotated[int, Field(ge=1)] | None, BeforeValidator(lambda n: None if n in (-1, -2) else n)
]

# Other names for sampling options. The option's own name wins, then these in order.
_SYNONYMS = (
    ("repetition_penalty", "repeat_penalty"),
    ("typical", "typical_p"),
    ("mirostat_mode", "mirostat"),
)


def read_sampling(data: Mapping[str, Any]) -> Sampling:
    values = {name: data[name] for name in Sampling.model_fields if data.get(name) is not None}
    names = {}
    for synonym, name in _SYNONYMS:
        if name not in values and data.get(synonym) is not None:
            values[name], names[name] = data[synonym], synonym
    if "logit_bias" in values:
        values["logit_bias"] = _bias(values["logit_bias"])
    return validate(Sampling, values, names)


def _bias(value: Any) -> Any:
    """An object, or llama.cpp's list of pairs, in which false bans."""
    if isinstance(value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in value):
        value = {str(token): bias for token, bias in value}
    if isinstance(value, dict):
        return {token: BAN if bias is False else bias for token, bias in value.items()}
    return value


def read_arguments(arguments: str | dict[str, Any]) -> dict[str, Any]:
    """An earlier call's arguments. One that was cut short is kept as text, or the chat could never go on."""
    if isinstance(arguments, dict):
        return arguments
    try:
        value = parse_json(arguments.encode() or b"{}", "A tool call's arguments")
    except HearthError:
        value = None
    return value if isinstance(value, dict) else {"arguments": arguments}


def refuse_media(kind: str) -> NoReturn:
    raise HearthError(
        f"hearthd reads only text for now, and this request holds {kind[:40]!r} content. "
        "Remove images, audio and files.",
        code="unsupported_content",
    )
