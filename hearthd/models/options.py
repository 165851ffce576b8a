"""What a model may have of its own, from `model set` or from its table in the TOML file."""

import difflib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from hearthd.errors import HearthError
from hearthd.protocol.requests import Effort, GenerationRequest, Message, Sampling
from settings import Keyword, Many, Settings, first_problem

# These settings shape a model's process. The others here only fill in a request.
PROCESS = (
    *("ctx", "parallel", "kv_type", "gpu_layers", "cpu_experts", "device", "tensor_split", "rpc"),
    *("chat_template_file", "lora", "lora_scale", "projector", "picture_tokens", "idle_unload"),
    "draft_model",
)
SAMPLING = (
    *("temperature", "top_k", "top_p", "min_p", "typical_p", "repeat_penalty", "repeat_last_n"),
    *("presence_penalty", "frequency_penalty", "seed"),
)


class Own(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    system_prompt: str = Field("", description="For chats that bring none")
    stop: Annotated[
        tuple[Annotated[str, Field(min_length=1, max_length=1000)], ...],
        BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    ] = Field((), description="A string that ends an answer, for chats that bring none", max_length=256)
    answer_tokens: int = Field(0, ge=0, description="The longest answer, for requests that set no limit")
    reasoning_effort: Keyword[Effort] | None = Field(
        None, description="none, minimal, low, medium, high, xhigh or max, for requests that do not say"
    )
    libraries: Many[str] = Field((), description="A library that its answers draw on, by name")
    scores: Literal["raw", "0-1"] = Field(
        "0-1", description="A reranker's scale, 0-1 or raw, for apps that cannot ask"
    )
    pinned: bool = Field(False, description="Keep it loaded, whatever else needs the room")


NAMES = (*PROCESS, *Own.model_fields, *SAMPLING)


class ModelOptions(Own):
    """A model's checked options, as `read_options` returns them."""

    given: dict[str, Any] = {}  # All that were set, as JSON.
    settings: dict[str, Any] = {}  # Those of PROCESS that were set.
    sampling: dict[str, Any] = {}  # Those of SAMPLING that were set.

    def fill_in(self, request: GenerationRequest) -> GenerationRequest:
        """What the request itself says always wins."""
        asked = request.sampling.model_fields_set
        unset = {name: value for name, value in self.sampling.items() if name not in asked}
        if unset:
            request = replace(request, sampling=request.sampling.model_copy(update=unset))
        if self.answer_tokens and request.max_tokens is None:
            request = replace(request, max_tokens=self.answer_tokens)
        if request.prompt is not None:
            return request
        request = replace(request, default_effort=self.reasoning_effort)
        if self.system_prompt and not any(message.role == "system" for message in request.messages):
            request = replace(request, messages=(Message("system", self.system_prompt), *request.messages))
        if self.stop and not request.stop:
            request = replace(request, stop=self.stop)
        return request


def read_options(given: Mapping[str, Any], where: str) -> ModelOptions:
    """`where` says how to name an option in an error, with {} for the option."""
    given = {name.lower().replace("-", "_"): value for name, value in given.items()}
    if not given:
        return ModelOptions.model_construct()
    for name, value in given.items():
        if name not in NAMES:
            near = difflib.get_close_matches(name, NAMES, 1)
            hint = f"Did you mean {near[0]}?" if near else "`python app.py model set --help` lists them."
            raise HearthError(f"{where.replace('{}', name)} is not an option of a model. {hint}")
        if isinstance(value, bool) and name != "pinned":
            raise HearthError(f"{where.replace('{}', name)} takes a number or text, not true or false")
    try:
        settings = _validated(Settings, given, PROCESS)
        sampling = _validated(Sampling, given, SAMPLING)
        own = _validated(Own, given, tuple(Own.model_fields))
    except ValidationError as error:
        name, message = first_problem(error)
        raise HearthError(f"{where.replace('{}', name)}: {message}") from None
    # A relative path would mean another file to the server than to the command.
    settings = {
        name: value.absolute() if isinstance(value, Path) else value for name, value in settings.items()
    }
    settings_json = {name: _setting_as_json(name, value) for name, value in settings.items()}
    return ModelOptions.model_construct(
        given=settings_json | own | sampling, settings=settings, sampling=sampling, **own
    )


def _setting_as_json(name: str, value: Any) -> Any:
    if value is None:
        return "never" if name == "idle_unload" else "auto"
    return str(value) if isinstance(value, Path) else value


def _validated(schema: type[BaseModel], given: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    chosen = {name: given[name] for name in names if name in given}
    checked = schema.model_validate(chosen)
    return {name: getattr(checked, name) for name in chosen}
