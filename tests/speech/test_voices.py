"""What a Piper voice is given, by its language and its JSON file."""

import json
import subprocess
from unittest.mock import Mock

import numpy as np
import pytest

from hearthd.errors import HearthError
from hearthd.models.convert.speech import convert
from hearthd.protocol.speech import Speak
from hearthd.runtime.speech import piper
from hearthd.runtime.speech.phonemes import phonemes_of
from tests.speech.kit import steady_voice


def config_for(language, **fields):
    return json.loads(steady_voice()["voice.json"]) | {"espeak": {"voice": language}} | fields


def add_voice(folder, language):
    (folder / "voice.onnx").write_bytes(steady_voice()["voice.onnx"][:1024])
    (folder / "voice.onnx.json").write_text(json.dumps(config_for(language)))
    convert(folder / "voice.onnx", folder, "voice", "voice", 1, lambda _: None)


def test_mandarin_has_its_own_sounds_and_pauses():
    assert "".join(phonemes_of("今天，天气。", config_for("cmn"))) == "tɕˈi5n thˈiɛ5n, thˈiɛ5n tɕhˈi5."


def test_a_vowel_cluster_is_one_phoneme():
    config = config_for("en-us", vowel_clusters=[["a", "ɪ"]])
    config["phoneme_id_map"]["aɪ"] = [200]
    assert phonemes_of("my", config) == ["m", "ˈ", "aɪ"]


@pytest.mark.parametrize(("language", "reason"), [("ar", "vowels"), ("elvish", "does not know elvish")])
def test_a_voice_that_would_speak_nonsense_is_refused(tmp_path, language, reason):
    with pytest.raises(HearthError, match=reason):
        add_voice(tmp_path, language)


def test_ukrainian_is_refused_with_an_espeak_that_has_other_phonemes(tmp_path):
    if " 1.51" not in subprocess.check_output(["espeak-ng", "--version"], text=True):
        pytest.skip("It needs espeak-ng 1.51.")
    with pytest.raises(HearthError, match="older Ukrainian"):
        add_voice(tmp_path, "uk")


@pytest.mark.parametrize(("speaker", "number"), [("", 2), ("alloy", 2), ("ann", 0)])
def test_an_unknown_speaker_is_the_default_one(monkeypatch, speaker, number):
    session = Mock()
    session.run.return_value = [np.zeros(100)]
    monkeypatch.setattr(piper.onnxruntime, "InferenceSession", lambda *_: session)
    config = config_for("en-us", num_speakers=3, speaker_id_map={"ann": 0}, default_speaker_id=2)
    voice = piper.Piper({"voice.json": json.dumps(config), "voice.onnx": b""}, 1)
    voice.run(Speak("Hi.", speaker, 1, True), lambda: True, shared=False)
    assert session.run.call_args.args[1]["sid"] == [number]
