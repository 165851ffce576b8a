"""Request fields that several dialects have in common, under all the names that clients give them."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from hearthd import limits
from hearthd.api.common.sampler_order import read_order
from hearthd.errors import HearthError
from hearthd.http.body import Body, parse_json, validate
from hearthd.protocol.requests import BAN, GenerationRequest, Sampling

Json = dict[str, Any]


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
    ("rep_pen", "repeat_penalty"),
    ("rep_pen_range", "repeat_last_n"),
    ("repetition_penalty_range", "repeat_last_n"),
    ("typical", "typical_p"),
    ("tfs_z", "tfs"),
    ("nsigma", "top_n_sigma"),
    ("mirostat_mode", "mirostat"),
    ("sampler_seed", "seed"),
    ("ban_eos_token", "ignore_eos"),
    ("use_default_badwordsids", "ignore_eos"),
)

# Options that hearthd lacks, with the value that turns each off. Role-play apps send them all every time.
_LACKING = (
    ("add_bos_token", True),
    ("bypass_eos", False),
    ("encoder_repetition_penalty", 1),
    ("epsilon_cutoff", 0),
    ("eta_cutoff", 0),
    ("guidance_scale", 1),
    ("min_length", 0),
    ("min_tokens", 0),
    ("no_repeat_ngram_size", 0),
    ("num_beams", 1),
    ("penalty_alpha", 0),
    ("render_special", False),
    ("skew", 0),
    ("skip_special_tokens", True),
)

# What Ollama and KoboldCpp take to mean "off", as (name, the test, the value that is meant).
_OUT_OF_RANGE: tuple[tuple[str, Callable[[float], bool], float], ...] = (
    *((name, lambda value: value > 1, 1) for name in ("top_p", "typical_p", "tfs")),
    *((name, lambda value: value < 0, 0) for name in ("temperature", "top_k", "min_p")),
    ("repeat_penalty", lambda value: value == 0, 1),
)
# The same for samplers that no API standardises, whose fields apps send in every dialect.
_EXTRAS_OUT_OF_RANGE: tuple[tuple[str, Callable[[float], bool], float], ...] = (
    *(
        (name, lambda value: value < 0, 0)
        for name in ("top_a", "adaptive_decay", "dynatemp_exponent", "smoothing_curve")
    ),
    ("adaptive_decay", lambda value: value > 0.99, 0.99),
)


class _NamedSchema(Body):
    definition: Json | None = Field(None, alias="schema")


class Format(_NamedSchema):
    """`response_format`, and the flatter `text.format` of the Responses API."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None

    def to_schema(self) -> Json | None:
        schema = (self.json_schema or self).definition
        if self.type == "json_schema" and schema is None:
            raise HearthError("A json_schema format needs its `schema`.", param="response_format")
        if self.type == "text":
            return None
        return {"type": "object"} if schema is None else schema


class Controls(Body):
    """What bounds an answer in OpenAI's dialect and in Kobold's, whose clients mix the two."""

    max_tokens: OutputLimit = Field(
        None,
        validation_alias=AliasChoices(
            "max_completion_tokens", "max_tokens", "max_length", "max_new_tokens", "n_predict"
        ),
    )
    stop: Stops = Field((), validation_alias=AliasChoices("stop", "stop_sequence", "stopping_strings"))
    banned_strings: Banned = ()
    banned_tokens: Banned = ()  # Strings too, despite the name.
    grammar: str = Field("", validation_alias=AliasChoices("grammar", "grammar_string"))
    grammar_retain_state: bool = False
    only_reads: bool = False  # From `n_predict: 0`, llama-server's way to put a prompt in the cache.

    @model_validator(mode="before")
    @classmethod
    def _drop_blanks(cls, data: Json) -> Json:
        """A blank field would hide the value that a client sent under another of the field's names."""
        names = ("stop", "stop_sequence", "grammar")
        return {name: value for name, value in data.items() if name not in names or value not in ("", [])}

    @model_validator(mode="before")
    @classmethod
    def _read_zero_length(cls, data: Json) -> Json:
        if data.get("n_predict") == 0:
            return data | {"n_predict": -1, "only_reads": True}
        return data | {"only_reads": False}

    def to_base_request(self, data: Json, *, clamp: bool = False) -> GenerationRequest:
        if self.grammar and self.grammar_retain_state:
            raise HearthError(
                "A grammar cannot go on from an earlier answer. Generate it anew, or leave the grammar out.",
                param="grammar_retain_state",
            )
        return GenerationRequest(
            sampling=read_sampling(data, clamp=clamp),
            max_tokens=self.max_tokens or (0 if self.only_reads else None),
            stop=self.stop,
            banned=self.banned_strings + self.banned_tokens,
            grammar=self.grammar or None,
        )


def read_sampling(data: Mapping[str, Any], *, clamp: bool = False) -> Sampling:
    """`clamp` is for the APIs whose own servers take numbers that are out of range."""
    _refuse_lacking(data)
    values = {name: data[name] for name in Sampling.model_fields if data.get(name) is not None}
    sent_as = {}  # The synonym that the client used for an option.
    if values.get("seed") == -1 and data.get("sampler_seed") is not None:
        del values["seed"]
    for synonym, name in _SYNONYMS:
        if name not in values and data.get(synonym) is not None:
            values[name] = data[synonym]
            sent_as[name] = synonym
    if "logit_bias" in values or data.get("custom_token_bans"):
        values["logit_bias"] = _bias(values.get("logit_bias", {}), data.get("custom_token_bans") or [])
    if "dry_sequence_breakers" in values:
        values["dry_sequence_breakers"] = _breakers(values["dry_sequence_breakers"])
    corrections = _EXTRAS_OUT_OF_RANGE + _OUT_OF_RANGE if clamp else _EXTRAS_OUT_OF_RANGE
    for name, is_outside, meant in corrections:
        if isinstance(values.get(name), int | float) and is_outside(values[name]):
            values[name] = meant
    for internal in ("stages", "skipped_stages"):  # Only `read_order` may set these.
        values.pop(internal, None)
    sampling = validate(Sampling, values | _dynamic_temperature(data) | read_order(data), sent_as)

    changes: Json = {}
    if "seed" in sent_as and ((sampling.seed or 0) <= 0 or sampling.seed == 0xFFFFFFFF):
        changes["seed"] = None  # Kobold's ways to say "random".
    if sampling.dry_penalty_last_n == 0:
        changes["dry_penalty_last_n"] = -1  # SillyTavern's default. It must not undo dry_multiplier.
    if data.get("do_sample") is False:
        changes["temperature"] = 0.0
    return sampling.model_copy(update=changes)


def _refuse_lacking(data: Mapping[str, Any]) -> None:
    for name, off in _LACKING:
        value = data.get(name)
        below_zero = off == 0 and isinstance(value, int | float) and value < 0
        if value not in (None, off) and not below_zero:
            raise HearthError(f"hearthd does not have {name}. Set it to {str(off).lower()}.", param=name)


def _dynamic_temperature(data: Mapping[str, Any]) -> Json:
    """text-generation-webui gives the range by its ends, and sends them even when it is switched off."""
    low = data.get("dynatemp_low")
    high = data.get("dynatemp_high")
    if data.get("dynamic_temperature") and isinstance(low, int | float) and isinstance(high, int | float):
        return {"temperature": (low + high) / 2, "dynatemp_range": abs(high - low) / 2}
    return {}


def _bias(value: Any, bans: Any) -> Any:
    """Merges `logit_bias` with `custom_token_bans`.

    `value` is an object, or llama.cpp's list of pairs. A bias of false bans its token. `bans` lists token
    ids, perhaps in a string with commas.
    """
    if isinstance(value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in value):
        value = {str(token): bias for token, bias in value}
    if not isinstance(value, dict):
        return value
    listed = bans if isinstance(bans, list) else str(bans).split(",", limits.JSON_VALUES)
    stripped = [str(token).strip() for token in listed]
    banned = [token for token in stripped if token]
    if not all(token.isdecimal() for token in banned):
        raise HearthError("custom_token_bans must list token ids, with commas.", param="custom_token_bans")
    value = value | dict.fromkeys(banned, False)
    return {token: BAN if bias is False else bias for token, bias in value.items()}


def _breakers(value: Any) -> Any:
    """SillyTavern sends the list as JSON in a string."""
    if isinstance(value, str):
        value = parse_json(value.encode() or b"[]", "dry_sequence_breakers")
    return _listed(value)
