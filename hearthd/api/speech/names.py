"""Chooses the speech model that a request names."""

import re

from hearthd.hosting.model import Model
from hearthd.serving.work import Work

_OPENAIS = re.compile(r"whisper-1|tts-1.*|gpt-.*")


def chosen(work: Work, name: object, kind: str) -> Model:
    """OpenAI's own names get the default even with --strict-models, since many apps can send no other."""
    is_openais = isinstance(name, str) and _OPENAIS.fullmatch(name) and not work.allowed_models.find(name)
    return work.allowed_models.choose("" if is_openais else name, kind)


def chosen_voice(work: Work, voice: str, model: object = "") -> Model:
    """A voice is a model here, so either field may name it."""
    named = work.allowed_models.find(voice)
    return named if named and named.kind == "speech" else chosen(work, model, "speech")
