"""Every setting. A flag beats a HEARTHD_* variable, which beats the TOML file, which beats the default."""

import difflib
import ipaddress
import json
import os
import re
import tomllib
import zoneinfo
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_origin
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from hearthd.errors import HearthError

PREFIX = "HEARTHD_"
ANY_DEVICE = ""
TABLES = ("models",)  # Settings that only the TOML file can hold.
_NOT_SETTINGS = ("CONFIG", "KEY", "URL")  # The last two are for clients in the same shell.
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_UNIT_BYTES = {"k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}
T = TypeVar("T")


def _items(value: Any) -> Any:
    """A list may also be written as comma-separated text, or as JSON in a variable."""
    if isinstance(value, str) and value.lstrip().startswith('["'):
        value = json.loads(value)
    entries = value if isinstance(value, list | tuple) else [value]
    parts: list[Any] = []
    for entry in entries:
        if isinstance(entry, str):
            parts.extend(entry.split(","))
        else:
            parts.append(entry)
    return [part.strip() if isinstance(part, str) else part for part in parts if str(part).strip()]


def _size(value: Any) -> Any:
    if not isinstance(value, str):
        value = str(value)
    if value.strip().lower() in ("0", "off", "false"):
        return 0
    size = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt])i?b?", value.strip().lower())
    if not size:
        raise ValueError("give a size with its unit, like 512M or 4G, or 0 to turn it off")
    number, unit = size.groups()
    return int(float(number) * _UNIT_BYTES[unit])


def _size_in_words(size: int) -> str:
    return f"{size / 2**30:g}G" if size >= 2**30 else f"{size / 2**20:g}M"


def seconds_in(value: Any) -> Any:
    """A duration like 90s, 5m, 12h, 30d or 2w. Anything else is returned as it is."""
    span = re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw])", str(value).strip().lower())
    return float(span[1]) * _UNIT_SECONDS[span[2]] if span else value


def duration_in_words(seconds: float) -> str:
    """Writes a duration in the form that `seconds_in` reads."""
    unit = next((unit for unit in "dhm" if seconds and not seconds % _UNIT_SECONDS[unit]), "s")
    return f"{seconds / _UNIT_SECONDS[unit]:g}{unit}"


def _specs(value: Any) -> Any:
    """Unlike other lists, this one is not split at commas: a file's name may hold them."""
    if isinstance(value, str) and value.lstrip().startswith('["'):
        return json.loads(value)
    return value if isinstance(value, list | tuple) else [value]


def _memory_limits(value: Any) -> Any:
    """A size with no device's name is filed under ANY_DEVICE."""
    items = [f"{name}={size}" for name, size in value.items()] if isinstance(value, dict) else _items(value)
    parts = [str(item).rpartition("=") for item in items if item != "auto"]
    return {name.strip().upper(): _size(size) for name, _, size in parts}


def _origin(text: str) -> str:
    """The origin in the form that a browser sends."""
    if text in ("*", "null"):
        return text
    url = urlsplit(text.lower())
    if not url.scheme or not url.netloc or url.path.strip("/") or "*" in url.netloc.removesuffix(":*"):
        raise ValueError(f"{text!r} is not an origin like https://chat.example.org or http://localhost:*")
    usual_port = {"http": ":80", "https": ":443"}.get(url.scheme, "")
    return f"{url.scheme}://{url.netloc.removesuffix(usual_port).encode('idna').decode()}"


def _endpoint(text: str) -> str:
    if not re.fullmatch(r"[\w.-]+:\d{1,5}", text) or not 0 < int(text.rpartition(":")[2]) < 65536:
        raise ValueError(f"{text!r} is not like HOST:PORT")
    return text


def _web_address(text: str) -> str:
    url = urlsplit(text)
    if (
        url.scheme not in ("http", "https")
        or not url.hostname
        or url.username
        or not re.fullmatch("[!-~]+", text)
    ):
        raise ValueError(f"{text!r} is not an address like http://localhost:8888")
    _ = url.port  # Reading the port raises if it is not a number.
    return text.replace("q=<query>", "").rstrip("?&")  # As Open WebUI has it written.


def _secret(text: str) -> str:
    if not re.fullmatch(r"[ -~]+", text):
        raise ValueError("it must be printable ASCII, which is all that a header can carry")
    return text


def time_zone_named(name: str) -> str:
    try:
        return zoneinfo.ZoneInfo(name).key
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(f"{name!r} is not a time zone like Europe/Berlin") from None


def _state_home() -> Path:
    if service_dir := os.environ.get("STATE_DIRECTORY"):
        return Path(service_dir.split(":")[0])
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "hearthd"


def unless(*words: str, then: Any = None) -> BeforeValidator:
    """Words that stand for `then`, as null does."""
    return BeforeValidator(
        lambda value: then if value is None or str(value).strip().lower() in words else value
    )


Many = Annotated[tuple[T, ...], BeforeValidator(_items)]
Keyword = Annotated[T, BeforeValidator(lambda value: str(value).strip().lower())]
Auto = Annotated[T | None, unless("auto")]
Location = Annotated[Path, AfterValidator(lambda path: Path(os.path.expanduser(path)))]  # noqa: PTH111
Port = Annotated[int, Field(ge=0, le=65535)]
Size = Annotated[int, BeforeValidator(_size)]
Duration = Annotated[float, Field(gt=0, le=1e8), BeforeValidator(seconds_in)]
Network = Annotated[
    ipaddress.IPv4Network | ipaddress.IPv6Network,
    BeforeValidator(lambda text: ipaddress.ip_network(str(text), strict=False)),
]


def _absolute_if_here(source: str) -> str:
    """A relative path would mean another file to the server than to a command."""
    return str(Path(source).absolute()) if source and os.path.exists(source) else source  # noqa: PTH110


def _setting(default: Any, description: str, shown: str | None = None, **limits: Any) -> Any:
    """`shown` describes a default that depends on the machine."""
    return Field(default, description=description, title=shown, **limits)


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True, allow_inf_nan=False)

    model: Annotated[tuple[str, ...], BeforeValidator(_specs)] = _setting(
        (),
        "A GGUF file, a safetensors folder, a Hugging Face repository (owner/name:Q4_K_M) or a model that "
        "Ollama has (smollm2:135m). The last is the default",
        "one that `model add` added, or else Gemma 4 E2B or SmolLM2 360M",
    )
    embedding_model: str | None = _setting(None, "The default model for embeddings; named like --model")
    models: dict[str, dict[str, Any]] = _setting({}, "Each model's own source and options")
    model_memory: Annotated[dict[str, int], BeforeValidator(_memory_limits)] = _setting(
        {},
        "What loaded models may take of RAM and of each device, like 12G or RAM=12G,CUDA0=6G",
        "what the machine can spare",
    )
    strict_models: bool = _setting(False, "Answer a request for an unknown model with 404, not the default")
    chat_template_file: Location | None = _setting(
        None, "A Jinja chat template for the default model", "the model's own"
    )
    lora: Location | None = _setting(None, "A LoRA adapter (GGUF) for the default model")
    lora_scale: float = _setting(1.0, "That adapter's strength", ge=-100, le=100)
    draft_model: Annotated[str, AfterValidator(_absolute_if_here)] = _setting(
        "",
        "A small model that guesses ahead for the default model, named like --model, or none",
        "its own head",
    )
    projector: Location | None = _setting(
        None, "The default model's vision projector (mmproj GGUF)", "its repository's, or the one beside it"
    )
    picture_tokens: int = _setting(
        280, "About how many tokens a picture may take; 0 turns pictures off", ge=0, le=16384
    )

    host: str = _setting("0.0.0.0", "The address to listen on; :: adds IPv6", min_length=1)
    port: Port = _setting(8080, "The port to listen on; 0 picks a free one")
    https_port: Port | None = _setting(
        None, "A second port, like 8443, for the HTTPS that a phone's microphone needs"
    )
    wyoming_port: Port | None = _setting(
        None, "A port for Home Assistant's speech, like 10300, for --trust-network only"
    )
    public_url: Annotated[str, AfterValidator(lambda text: _web_address(text).rstrip("/"))] | None = _setting(
        None, "The server's address in links, if it is behind a proxy or in a container", "where it listens"
    )
    tls_cert: Location | None = _setting(
        None,
        "A PEM certificate chain for --https-port, or else for --port",
        "for --https-port, one that hearthd makes",
    )
    tls_key: Location | None = _setting(None, "That certificate's PEM key")
    state_dir: Location = Field(
        default_factory=_state_home,
        description="Where keys, chats, usage and the prompt cache are kept",
        title="~/.local/state/hearthd, or under $XDG_STATE_HOME; /var/lib/hearthd for the service",
    )
    backup_dir: Location | None = _setting(
        None, "An existing folder that gets a backup each day, and keeps the last seven"
    )
    time_zone: Annotated[str, AfterValidator(time_zone_named)] | None = _setting(
        None,
        "The household's, like Europe/Berlin: for hours, a day's tokens and the date in chats",
        "the machine's",
    )
    api_key: Annotated[str, AfterValidator(_secret)] | None = _setting(
        None,
        "A key that is accepted beside the stored ones. Prefer the variable: `ps` shows flags",
        repr=False,
    )
    cors_origin: Many[Annotated[str, AfterValidator(_origin)]] = _setting(
        (), "A web origin that may call the server; * is any, and http://localhost:* any port"
    )
    trust_network: Many[Network] = _setting((), "A network (CIDR) whose apps need no key")
    trust_admin: bool = _setting(False, "Let those apps add and remove models, for `ollama pull` and `rm`")
    trust_host: Many[str] = _setting((), "A public DNS name by which those apps reach the server")
    search_url: Annotated[str, AfterValidator(_web_address)] | None = _setting(
        None, "A SearXNG, like http://localhost:8888, for people who switch web search on"
    )

    ctx: Auto[Annotated[int, Field(ge=64, le=1 << 24)]] = _setting(
        None,
        "The context, in tokens, which a chat model's requests share",
        "the model's, up to 65536, within free memory",
    )
    parallel: Auto[Annotated[int, Field(ge=1, le=128)]] = _setting(
        None, "Answers written at once", "8; 4 for sliding-window, recurrent and hybrid models"
    )
    threads: Auto[Annotated[int, Field(ge=1, le=512)]] = _setting(
        None, "CPU threads", "the cores that affinity and cgroup limits allow"
    )
    batch: int = _setting(512, "The most tokens in one step", ge=16, le=16384)
    gpu_layers: Annotated[Annotated[int, Field(ge=0, le=1 << 20)] | None, unless("auto", "all", "-1")] = (
        _setting(None, "Layers to put on the GPU or on workers", "as many as fit")
    )
    cpu_experts: Auto[Annotated[int, Field(ge=0, le=1 << 20)]] = _setting(
        None, "Layers of a mixture of experts whose experts stay in RAM", "as few as must"
    )
    device: Many[str] = _setting((), "A device to use, as `doctor` names it, or none", "every GPU and worker")
    tensor_split: Many[Annotated[float, Field(ge=0, le=1e9)]] = _setting(
        (), "Each device's share of the layers, like 3,1", "by free memory", max_length=16
    )
    rpc: Many[Annotated[str, AfterValidator(_endpoint)]] = _setting(
        (), "A worker (HOST:PORT) that takes some of the default model's layers", max_length=15
    )
    mmap: bool = _setting(True, "Map the model file instead of reading it")
    mlock: bool = _setting(False, "Keep the model from being swapped out")
    kv_type: Keyword[Literal["f16", "q8_0", "q4_0", "f32"]] = _setting(
        "f16", "The context's number format: f16, q8_0, q4_0 or f32. q8_0 halves its memory"
    )
    kernels: bool = _setting(True, "Use hearthd's own CPU kernels, which are faster than llama.cpp's")

    queue: int = _setting(64, "Answers that may wait for a place; more get 503", ge=0, le=10_000)
    max_tokens: Annotated[int, Field(ge=1)] | None = _setting(
        None, "A cap on every answer's length", "what the context has room for"
    )
    overflow: Keyword[Literal["error", "trim"]] = _setting(
        "error", "What a chat that outgrows the context gets: error (a 400) or trim (old turns are dropped)"
    )
    drafts: bool = _setting(
        True, "Guess ahead: from the chat so far, with a model's head or with a draft model"
    )
    titles: bool = _setting(True, "Have the model give the page's chats their titles")
    cache_ram: Auto[Size] = _setting(
        None,
        "The prompt cache's size in RAM for all models, like 2G; 0 turns it off",
        "a quarter of what the loaded models leave, up to 8G",
    )
    cache_disk: Auto[Size] = _setting(
        None,
        "The prompt cache's size on disk for all models; 0 turns it off",
        "a tenth of free space, up to 20G",
    )
    idle_unload: Annotated[Duration | None, unless("0", "off", "never")] = _setting(
        None,
        "How long a model stays loaded with no request, like 5m or never",
        "never for chat models, and 10m for the others",
    )
    step_timeout: Duration = _setting(
        300, "How long a model's process may make no progress before it is replaced", "5m"
    )
    log_level: Keyword[Literal["debug", "info", "warning", "error"]] = _setting(
        "info", "debug, info, warning or error"
    )

    @property
    def prompt_cache_dir(self) -> Path:
        return self.state_dir / "prompt-cache"

    @property
    def tls_files(self) -> tuple[Path, Path] | None:
        return (self.tls_cert, self.tls_key) if self.tls_cert and self.tls_key else None

    @property
    def only_https(self) -> bool:
        """Whether --port itself has TLS."""
        return bool(self.tls_files) and self.https_port is None


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def is_list(name: str) -> bool:
    return get_origin(Settings.model_fields[name].annotation) is tuple


def default_of(name: str) -> str:
    field = Settings.model_fields[name]
    if isinstance(field.default, bool):
        return as_written(name, field.default)
    return field.title or ("none" if field.default in (None, (), {}) else str(field.default))


def as_written(name: str, value: Any) -> str:
    """A setting's value, or a model's option's, as a user would give it."""
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, list | tuple):
        return ", ".join(map(str, value))
    if name == "model_memory":
        return ",".join(f"{device}={_size_in_words(size)}".lstrip("=") for device, size in value.items())
    if name in ("cache_ram", "cache_disk"):
        return _size_in_words(value)
    if name in ("idle_unload", "step_timeout") and not isinstance(value, str):
        return duration_in_words(value)
    return str(value)


def load(flags: Mapping[str, Any], environ: Mapping[str, str]) -> Settings:
    """`flags` may hold other commands' arguments too."""
    config = flags.get("config") or environ.get(f"{PREFIX}CONFIG")
    # Each setting's value, and the words to name it by as the user wrote it.
    given: dict[str, tuple[Any, str]] = {}
    if config:
        for key, value in _read_toml(Path(config).expanduser()).items():
            name = key.lower().replace("-", "_")
            if name in given:
                raise HearthError(f"{config} sets {name} twice. Keep one.")
            given[name] = value, f"{key} in {config}"
    for variable, value in environ.items():
        if (
            variable.startswith(PREFIX)
            and variable.removeprefix(PREFIX) not in _NOT_SETTINGS
            and value.strip()
        ):
            given[variable.removeprefix(PREFIX).lower()] = value, variable
    given |= {name: (value, flag_of(name)) for name, value in flags.items() if name in Settings.model_fields}

    for name, (value, source) in given.items():
        if name not in Settings.model_fields:
            near = difflib.get_close_matches(name, Settings.model_fields, 1)
            hint = f"Did you mean {near[0]}?" if near else "`python app.py --help` lists them."
            raise HearthError(f"{source} is not a setting. {hint}")
        # pydantic would take true or false for the number 1 or 0.
        if isinstance(value, bool) and Settings.model_fields[name].annotation is not bool:
            raise HearthError(f"{source} takes a number or text, not true or false")
    try:
        settings = Settings.model_validate({name: value for name, (value, _) in given.items()})
    except ValidationError as error:
        name, message = first_problem(error)
        raise HearthError(f"{given[name][1]}: {message}") from None
    if bool(settings.tls_cert) != bool(settings.tls_key):
        raise HearthError("--tls-cert and --tls-key go together. Give both.")
    if settings.wyoming_port is not None and not settings.trust_network:
        raise HearthError(
            "--wyoming-port needs --trust-network with Home Assistant's address, because Wyoming has no keys."
        )
    return settings


def first_problem(error: ValidationError) -> tuple[str, str]:
    """The field's name, and what is wrong with it."""
    problem = error.errors()[0]
    return str(problem["loc"][0]), problem["msg"].removeprefix("Value error, ")


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        return tomllib.loads(data.decode(json.detect_encoding(data)))
    except OSError as error:
        raise HearthError(f"--config: cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise HearthError(f"--config: {path} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise HearthError(f"--config: {path} is not valid TOML: {error}") from error
