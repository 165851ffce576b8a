"""Ollama's routes that list and describe models."""

import hashlib
import json
import time
from datetime import UTC, datetime

from sanic import HTTPResponse

from hearthd.api.common.answering import name_in
from hearthd.api.common.fields import Json
from hearthd.api.context import Request
from hearthd.hosting.model import Model
from hearthd.http.body import read_object
from hearthd.http.stream import json_reply
from hearthd.protocol.messages import ModelInfo
from hearthd.protocol.plans import RAM

_VERSION = "0.12.11"  # Clients pick features by it. This one had thinking levels and logprobs.
_NEVER = datetime(2318, 1, 1, tzinfo=UTC)


def tagged(name: str) -> str:
    """Open WebUI adds the tag to a name that has none, and then looks for that name."""
    return name if ":" in name else f"{name}:latest"


def _details(info: ModelInfo) -> Json:
    family = info.metadata.get("general.architecture", "")
    return {
        "parent_model": "",
        "format": "gguf",
        "family": family,
        "families": [family],
        "parameter_size": info.metadata.get("general.size_label", ""),
        "quantization_level": info.quantization,
    }


def _modified_at(request: Request, model: Model) -> datetime:
    return datetime.fromtimestamp(int(model.entry.added or request.all_models.loaded_at), UTC)


def _entry(request: Request, model: Model) -> Json:
    return {
        "name": tagged(model.name),
        "model": tagged(model.name),
        "modified_at": _modified_at(request, model),
        "size": model.info.file.size,
        "digest": hashlib.sha256(model.info.file.fingerprint.encode()).hexdigest(),
        "details": _details(model.info),
        "capabilities": model.capabilities,
    }


def _loaded_entry(request: Request, model: Model) -> Json:
    supervisor = model.supervisor
    left = supervisor.used_at + supervisor.spec.idle_seconds - time.monotonic()
    plan = model.info.plan
    on_devices = sum(size for device, size in plan.memory.items() if device != RAM)
    # Ollama leaves out the buffers that stay in RAM, so that its command can say "100% GPU".
    size = on_devices if on_devices and not plan.uses_cpu else sum(plan.memory.values())
    return _entry(request, model) | {
        "size": size,
        "size_vram": on_devices if plan.uses_cpu else size,
        "expires_at": datetime.fromtimestamp(int(min(time.time() + left, _NEVER.timestamp())), UTC),
        "context_length": model.context,
    }


async def version(request: Request) -> HTTPResponse:
    return json_reply({"version": _VERSION})


async def tags(request: Request) -> HTTPResponse:
    return json_reply(
        {"models": [_entry(request, model) for model in await request.allowed_models.listing()]}
    )


async def running(request: Request) -> HTTPResponse:
    loaded = [model for model in await request.allowed_models.listing() if model.state == "ready"]
    return json_reply({"models": [_loaded_entry(request, model) for model in loaded]})


async def show(request: Request) -> HTTPResponse:
    """Any other name gets the default, as it does in a chat."""
    name = name_in(read_object(request))
    await request.allowed_models.listing()
    model = request.allowed_models.find(name) or request.allowed_models.choose(name, "chat")
    info = model.info
    options = model.entry.options
    template = ""
    if model.supervisor.kind.generates:
        # LiteLLM and Continue look for these words in the template.
        template = info.template + ("{# tools .Suffix #}" if info.fills_in else "{# tools #}")
    context = {f"{info.metadata.get('general.architecture')}.context_length": model.context}
    parameters: list[tuple[str, object]] = [("num_ctx", model.context)]
    if options.answer_tokens:
        parameters.append(("num_predict", options.answer_tokens))
    parameters.extend(options.sampling.items())
    parameters.extend(("stop", stop) for stop in options.stop)
    lines = [f"{key} {json.dumps(value, ensure_ascii=False)}" for key, value in parameters]
    modelfile = [f"FROM {tagged(model.name)}"]
    if options.system_prompt:
        modelfile.append(f'SYSTEM """{options.system_prompt}"""')
    modelfile.extend(f"PARAMETER {line}" for line in lines)
    return json_reply(
        {
            "modified_at": _modified_at(request, model),
            "modelfile": "\n".join(modelfile) + "\n",
            "template": template,
            "system": options.system_prompt,
            "parameters": "\n".join(lines),
            "details": _details(info),
            "model_info": info.metadata | context,
            "capabilities": model.capabilities,
        }
    )
