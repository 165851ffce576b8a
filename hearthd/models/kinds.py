"""The kinds of model. A new kind is one entry here, and the loader that the entry names."""

from collections.abc import Callable
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from hearthd.models.header import RANK_POOLING, model_value

# The architectures of bundle.py's files.
WHISPER = "whisper-ctranslate2"
PIPER = "piper"


@dataclass(frozen=True)
class Kind:
    name: str
    noun: str
    recognises: Callable[[dict[str, Any]], bool]  # From a file's metadata.
    loader: str  # MODULE:CLASS, which runtime/main.py imports in the model's process.
    example: str  # A model to suggest when there is none.
    flag: str = ""  # The setting that names the default of this kind.
    generates: bool = False  # It has a shared context, a queue and a prompt cache, and may have a projector.
    auxiliary: bool = False  # Other models are planned so that the default of this kind fits beside them.
    calls_at_once: int = 1  # From one person, so that the others get their share.


def _embeds(metadata: dict[str, Any]) -> bool:
    return bool(model_value(metadata, "pooling_type")) or not model_value(metadata, "attention.causal", True)


# A file is of the last kind that recognises it.
_KINDS = (
    Kind(
        "chat",
        "a chat model",
        lambda _: True,
        "hearthd.runtime.chat_loader:ChatLoader",
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        "--model",
        generates=True,
        calls_at_once=2,
    ),
    Kind(
        "embedding",
        "an embedding model",
        _embeds,
        "hearthd.runtime.embedding_model:EmbeddingLoader",
        "sentence-transformers/all-MiniLM-L6-v2",
        "--embedding-model",
        auxiliary=True,
    ),
    Kind(
        "rerank",
        "a reranker",
        lambda metadata: model_value(metadata, "pooling_type") == RANK_POOLING,
        "hearthd.runtime.embedding_model:EmbeddingLoader",
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        auxiliary=True,
    ),
    Kind(
        "transcription",
        "a speech recognition model",
        lambda metadata: metadata.get("general.architecture") == WHISPER,
        "hearthd.runtime.speech.loader:SpeechLoader",
        "openai/whisper-small",
        auxiliary=True,
    ),
    Kind(
        "speech",
        "a voice",
        lambda metadata: metadata.get("general.architecture") == PIPER,
        "hearthd.runtime.speech.loader:SpeechLoader",
        "rhasspy/piper-voices:en_US-ljspeech-medium",
        auxiliary=True,
    ),
)
KINDS = MappingProxyType({kind.name: kind for kind in _KINDS})


def kind_of(metadata: dict[str, Any]) -> str:
    return [kind.name for kind in KINDS.values() if kind.recognises(metadata)][-1]
