import numpy as np
import pytest

from hearthd.runtime.speech.sound import speech_start
from tests.speech.kit import noise, said, silence


def has_speech(audio):
    return speech_start(np.frombuffer(audio, "<i2")) is not None


@pytest.mark.parametrize("word", ["No", "Off", "Stop"])
def test_one_short_word_is_speech(word):
    assert has_speech(said(word))
    assert has_speech(silence(1) + said(word) + silence(0.3))


def test_a_short_noise_is_not_speech():
    beep = 8000 * np.sin(2 * np.pi * 440 * np.arange(4000) / 16000)
    for sound in (b"", noise(1)[:2], noise(1)[:8000], beep.astype("<i2").tobytes()):
        assert not has_speech(sound)
        assert not has_speech(silence(0.5) + sound + silence(0.5))
