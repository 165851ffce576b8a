"""Whisper, in this process."""

from hearthd.models.bundle import read_bundle
from hearthd.protocol.speech import Transcribe, TranscriptionOptions
from hearthd.runtime.speech import whisper
from tests.speech.kit import WHISPER, fetched, said, silence, words

SENTENCES = (
    "the weather is warm today",
    "please open the kitchen window",
    "my brother is reading a book",
    "we will eat dinner in the garden",
)


def test_speech_with_more_tokens_than_a_window_may_have_loses_none(monkeypatch):
    monkeypatch.setattr(whisper, "_MOST_TOKENS", 24)  # English would not reach the real limit, as Thai does.
    model, audio = whisper.Whisper(read_bundle(fetched(WHISPER)), 1), silence(0.8).join(map(said, SENTENCES))
    texts = []
    while audio:
        heard = model.run(
            Transcribe(audio, 0, True, TranscriptionOptions(language="en"), True), lambda: True, shared=False
        )
        texts += [segment.text for segment in heard.segments]
        audio = audio[heard.size :]
    assert words("".join(texts)) == " ".join(SENTENCES)
