"""Whisper base and a Piper voice, through the `openai` client."""

import base64
import subprocess
import sys
from pathlib import Path

import openai
import pytest

from hearthd import extras
from hearthd.errors import HearthError
from tests.harness import ROOT, sse_data
from tests.household.kit import Device, new_id
from tests.speech.kit import COMMAND, converted, heard, noise, post, said, samples_of, silence, wav, words

SENTENCE = "The weather is warm today, and the garden needs water."


def transcribe(server, samples, **options):
    return server.openai.audio.transcriptions.create(model="whisper-1", file=wav(samples), **options)


@pytest.mark.parametrize(
    "shape",
    ["webm -c:a libopus", "m4a", "mp4 -movflags frag_keyframe+empty_moov", "mp3", "wav -ar 44100 -ac 2"],
)
def test_what_browsers_and_phones_record_is_read_whatever_its_name(voices, shape):
    assert heard(voices, converted(wav(said(COMMAND)), *shape.split())) == COMMAND


def test_a_voice_is_heard_when_one_channel_is_inverted(voices):
    assert heard(voices, converted(wav(said(COMMAND)), "flac", "-af", "pan=stereo|c0=c0|c1=-1*c0")) == COMMAND


def test_the_times_of_words_and_the_language_are_found(voices):
    options = {"response_format": "verbose_json", "timestamp_granularities": ["word", "segment"]}
    result = transcribe(voices, said(COMMAND) + silence(1), **options)
    assert (result.language, words(result.text)) == ("en", COMMAND)
    assert [words(each.word) for each in result.words] == COMMAND.split()
    assert [each.start for each in result.words] == sorted({each.start for each in result.words})
    assert 0.7 < result.words[-1].start < result.words[-1].end <= result.duration


def test_subtitles_are_written(voices):
    srt, vtt = (
        transcribe(voices, said(COMMAND), language="en-US", response_format=f) for f in ("srt", "vtt")
    )
    assert srt.startswith("1\n00:00:00,000 --> 00:00:0") and COMMAND in words(srt)
    assert vtt.startswith("WEBVTT\n\n1\n00:00:00.000 --> ")


def test_words_after_a_long_silence_are_timed_from_where_they_begin(voices):
    samples = silence(20) + said(COMMAND)
    [segment] = transcribe(voices, samples, language="en", response_format="verbose_json").segments
    assert words(segment.text) == COMMAND and 18.5 < segment.start < 20.5


@pytest.mark.slow
def test_a_long_recording_is_streamed_whole(voices):
    samples = said(COMMAND) + silence(26.5) + said("the garden needs water") + silence(70) + said(COMMAND)
    *deltas, done = transcribe(voices, samples, language="en", stream=True)
    assert words(done.text) == words(f"{COMMAND} the garden needs water {COMMAND}")
    assert len(deltas) > 1 and "".join(each.delta for each in deltas) == done.text


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_full_windows_stay_within_the_planned_memory(voices):
    transcribe(voices, (said(COMMAND) + silence(8)) * 9, language="en")
    [planned] = [
        each["size"] for each in voices.http.get("/api/ps").json()["models"] if "whisper" in each["name"]
    ]
    folders = [Path(f"/proc/{child.pid}") for child in voices.model_processes()]
    [status] = [
        (each / "status").read_text() for each in folders if "ctranslate2" in (each / "maps").read_text()
    ]
    assert 1024 * int(status.split("VmHWM:")[1].split()[0]) < planned


def test_another_language_is_translated(voices):
    file = subprocess.check_output(
        ["espeak-ng", "-s", "140", "-v", "es", "--stdout", "Buenos días. Muchas gracias."]
    )
    assert "thank you" in words(voices.openai.audio.translations.create(model="whisper-1", file=file).text)


@pytest.mark.parametrize("samples", [silence(4), noise(4), b""], ids=["silence", "noise", "nothing"])
def test_no_speech_gives_no_words(voices, samples):
    assert heard(voices, wav(samples)) == ""


def test_bad_recordings_and_options_are_refused_by_cause(voices, tmp_path):
    (secret := tmp_path / "secret.mp3").write_bytes(converted(wav(said(COMMAND)), "mp3"))
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:9,\n{secret}\n#EXT-X-ENDLIST\n".encode()
    for data in (b"not sound" * 99, converted(wav(said(COMMAND)), "m4a")[:3000], playlist):
        assert post(voices, data).json()["error"]["code"] == "invalid_audio"
    overlong = converted(wav(silence(1), rate=1), "flac")
    assert post(voices, overlong).json()["error"]["code"] == "audio_too_long"
    for fields in ({"language": "elvish"}, {"response_format": "x"}, {"include": "logprobs"}):
        assert post(voices, wav(said(COMMAND)), **fields).json()["error"]["param"] == next(iter(fields))
    assert "multipart" in voices.http.post("/v1/audio/transcriptions", json={}).text
    with pytest.raises(openai.BadRequestError, match="instructions"):
        voices.openai.audio.speech.create(model="tts-1", voice="alloy", input="Hi", instructions="Whisper.")


@pytest.mark.parametrize(
    ("shape", "opening"), [(openai.omit, b"ID3"), ("opus", b"OggS"), ("wav", b"RIFF"), ("flac", b"fLaC")]
)
def test_speech_is_understood(voices, shape, opening):
    create = voices.openai.audio.speech.create
    audio = create(model="tts-1", voice="alloy", input=SENTENCE, response_format=shape).content
    assert audio.startswith(opening)
    assert "garden needs water" in heard(voices, audio)


def test_amounts_and_markup_sound_like_the_plain_words(voices):
    def spoken(text):
        return voices.http.post("/v1/audio/speech", json={"input": text, "response_format": "pcm"}).content

    assert spoken("**Only** $2.50 🎉") == spoken("Only 2 dollars and 50 cents")


def test_speech_comes_as_events_and_at_the_speed_asked(voices):
    body = {"input": SENTENCE, "response_format": "pcm"}
    with voices.http.stream("POST", "/v1/audio/speech", json=body | {"stream_format": "sse"}) as response:
        *deltas, done = sse_data(response)
    assert len(deltas) == 2 and done["type"] == "speech.audio.done"
    audio = b"".join(base64.b64decode(each["audio"]) for each in deltas)
    assert "garden needs water" in heard(voices, wav(audio, 24000))
    assert len(voices.http.post("/v1/audio/speech", json=body | {"speed": 2}).content) < 0.8 * len(audio)


def test_keys_rules_and_limits_apply(voices, tiny_server):
    audio = wav(said(COMMAND))
    assert post(tiny_server, audio, {"authorization": "Bearer wrong"}).status_code == 401
    thrifty = voices.add_key("thrifty", "--tokens-per-day", 10)
    assert [post(voices, audio, thrifty, language="en").status_code for _ in range(2)] == [200, 429]
    assert voices.http.post("/v1/audio/speech", json={"input": "Hi"}, headers=thrifty).status_code == 429
    (child := Device(voices)).set("--models", voices.openai.models.list().data[0].id)
    assert post(voices, audio, child.headers).status_code == 200  # A list of chat models leaves speech alone.
    child.set("--models", "none")
    assert post(voices, audio, child.headers).status_code == 403


def test_a_voice_note_becomes_its_text(voices):
    note, device, chat = converted(wav(said(COMMAND)), "m4a"), Device(voices), new_id()
    file = device.attach(chat, "note.m4a", note).raise_for_status().json()
    voices.say("Yes.")
    assert device.ask(chat, "What is said?", files=[file["id"]])["content"] == "Yes."
    part = {"type": "input_audio", "input_audio": {"data": base64.b64encode(note).decode(), "format": "wav"}}
    assert voices.chat([{"role": "user", "content": [part]}]).json()["usage"]["prompt_tokens"] > len(COMMAND)
    assert b"weather" in b"".join(each.read_bytes() for each in voices.state_dir.glob("hearthd.db*"))


def test_an_answer_is_read_without_its_markup_and_only_to_its_owner(voices):
    device, chat = Device(voices), new_id()
    voices.say("## The garden\n```python\nprint(kitchen)\n```\nIt needs **water**.")
    path = f"/chats/{chat}/speech/{device.ask(chat, 'Well?')['id']}"
    audio = b"".join(base64.b64decode(each.get("audio", "")) for each in sse_data(device.call("GET", path)))
    assert heard(voices, wav(samples_of(wav(audio, 24000)))) == "the garden it needs water"
    assert [list(each) for each in sse_data(Device(voices).call("GET", path))] == [["error"]]


def test_a_server_without_the_models_names_the_command(tiny_server):
    assert "model add openai/whisper" in post(tiny_server, wav(silence(1))).text
    assert "model add rhasspy/" in tiny_server.http.post("/v1/audio/speech", json={"input": "Hi"}).text


def test_what_is_missing_is_named(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(extras, "find_spec", lambda _: None)
    monkeypatch.setenv("INVOKED_AS", "sudo hearthd")
    with pytest.raises(HearthError, match=r"hearthd install --voice.*apt install ffmpeg espeak-ng"):
        extras.require_for("speech")


def test_an_idle_server_imports_none_of_it(tmp_path):
    script = f"""
import sys, app, settings
app.create_app(settings.Settings(state_dir={str(tmp_path)!r}))
print([name for name in sys.modules if "serving.speech" in name or "multipart" in name.split(".")[0]])
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "[]\n"
