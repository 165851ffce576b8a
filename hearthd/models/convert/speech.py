"""Bundles a Whisper model or a Piper voice."""

import shutil
import subprocess
from pathlib import Path
from typing import Any

from hearthd import extras
from hearthd.errors import HearthError
from hearthd.models import names
from hearthd.models.bundle import write_bundle
from hearthd.models.convert.checkpoint import read_json
from hearthd.models.convert.importer import blaming
from hearthd.models.files import ProgressCallback, need_disk
from hearthd.models.header import explain_bad_download
from hearthd.models.kinds import PIPER, WHISPER
from hearthd.models.writing import convert_once
from hearthd.protocol.messages import Loading

_GPT2_END_OF_TEXT = 50256
# Piper's espeak-ng gives this word this vowel. Version 1.51 has other rules for Ukrainian, and does not.
_UKRAINIAN_WORD = "ми"
_UKRAINIAN_VOWEL = "ɪ"


def kind_at(path: Path) -> str | None:
    """`path` is a voice's file, or a folder that has at least its config.json. None for any other model."""
    if not path.is_dir():
        return "speech" if path.suffix == ".onnx" else None
    config = read_json(path / "config.json")
    is_whisper = isinstance(config, dict) and (config.get("model_type") == "whisper" or "lang_ids" in config)
    return "transcription" if is_whisper else None


def convert(
    path: Path, store: Path, name: str, origin: str, inputs_version: object, progress: ProgressCallback
) -> Path:
    kind = kind_at(path) or ""
    extras.require_for(kind)
    if kind == "speech":
        name = path.stem
    scratch = store / "import.parts"
    make_bundle = _voice if kind == "speech" else _whisper

    def write(target: Path) -> None:
        stage = f"Converting {name}"
        progress(Loading(stage))
        need_disk(store, sum(file.stat().st_size for file in (path, *path.glob("model*"))), stage)
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        try:
            make_bundle(path, scratch, name).replace(target)
        finally:
            shutil.rmtree(scratch)

    with blaming(path):
        return convert_once(store, name, origin, inputs_version, write)


def _voice(path: Path, scratch: Path, name: str) -> Path:
    with path.open("rb") as file:
        if error := explain_bad_download(path, file.read(512)):
            raise error
    description = path.with_suffix(".onnx.json")
    config = read_json(description)
    if "phoneme_id_map" not in config:
        raise HearthError(f"{path} is no Piper voice without {description.name} beside it. Download both.")
    _check_phonemes(config, name)
    metadata = {
        "general.name": name,
        "general.languages": [config.get("language", {}).get("code") or config["espeak"]["voice"]],
    }
    files = [scratch / "voice.onnx", scratch / "voice.json"]
    for link, source in zip(files, (path, description), strict=True):
        link.symlink_to(source)
    write_bundle(scratch / "bundle", PIPER, metadata, files)
    return scratch / "bundle"


def _check_phonemes(config: dict[str, Any], name: str) -> None:
    """A voice that gets other phonemes than it was trained on speaks nonsense, and reports no error."""
    if config.get("phoneme_type", "espeak") not in ("espeak", "PhonemeType.ESPEAK"):
        raise HearthError(
            f"{name} does not use espeak-ng's phonemes, which hearthd needs. Choose another voice."
        )
    language = config["espeak"]["voice"]
    if language == "ar":
        raise HearthError(
            f"{name} needs the vowels that written Arabic leaves out, and hearthd cannot add them. "
            "Choose another voice."
        )
    command = ["espeak-ng", "-q", "--ipa", "-b", "1", "-v", language, "--stdin"]
    probe = subprocess.run(command, input=f"{_UKRAINIAN_WORD}\n".encode(), capture_output=True, check=False)
    if probe.returncode:
        problem = f"This machine's espeak-ng does not know {language}, the language of {name}."
    elif language == "uk" and _UKRAINIAN_VOWEL not in probe.stdout.decode(errors="replace"):
        problem = f"This machine's espeak-ng has older Ukrainian phonemes than {name} needs."
    else:
        return
    raise HearthError(f"{problem} Install a newer espeak-ng, or choose another voice.")


def _whisper(folder: Path, scratch: Path, name: str) -> Path:
    if not (folder / "tokenizer.json").exists():
        raise HearthError(f"{folder} lacks tokenizer.json. Use a repository like openai/whisper-small.")
    if not (folder / "model.bin").exists():
        from hearthd.models.convert import whisper

        whisper.convert(folder, scratch)
        folder = scratch
    tokens = {token["id"]: token["content"] for token in read_json(folder / "tokenizer.json")["added_tokens"]}
    # A language's token is spelt like <|en|>.
    languages = [tokens[number][2:-2] for number in read_json(folder / "config.json")["lang_ids"]]
    english_only = min(tokens) == _GPT2_END_OF_TEXT  # English-only models have GPT-2's vocabulary.
    metadata = {"general.name": name, "general.languages": ["en"] if english_only else languages}
    files = sorted(file for file in folder.iterdir() if names.WHISPER_FILES.fullmatch(file.name))
    write_bundle(scratch / "bundle", WHISPER, metadata, files)
    return scratch / "bundle"
