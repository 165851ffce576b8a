"""Measure speech. Its argument is a folder of 16 kHz mono WAV files, each named after its transcript."""

import argparse
import base64
import contextlib
import json
import os
import re
import secrets
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench import models
from bench.__main__ import hardware, say
from bench.household import Household
from bench.prompts import Prose
from hearthd.models.bundle import read_bundle
from hearthd.protocol.speech import SAMPLE_BYTES, SPEAKING_RATE
from hearthd.serving.speech.clauses import ClauseSplitter

VOICE = "rhasspy/piper-voices:en_US-ljspeech-medium"
_PAUSE, _END = 0.2, 0.7  # Seconds of silence after which the page transcribes, and ends the turn.
_NUMBERS = {"three": "3", "five": "5", "ten": "10", "thirty": "30", "fifty": "50"}
_PEER = """
import json, sys, time, wave, faster_whisper, numpy
model = faster_whisper.WhisperModel(sys.argv[1], compute_type="int8", cpu_threads=int(sys.argv[2]))
for path in sys.stdin:
    began = time.perf_counter()
    samples = numpy.frombuffer(wave.open(path.strip()).readframes(10**9), "<i2").astype("f") / 32768
    text = "".join(each.text for each in model.transcribe(samples, language="en", beam_size=1)[0])
    print(json.dumps([text, time.perf_counter() - began]), flush=True)
"""


def _words(text: str) -> list[str]:
    return [_NUMBERS.get(each, each) for each in re.findall(r"[\w']+", text.lower().replace("%", " percent"))]


def errors(said: str, heard: str) -> int:
    """The edit distance, in words."""
    row = list(range(len(_words(heard)) + 1))
    for word in _words(said):
        above, row = row, [row[0] + 1]
        for at, other in enumerate(_words(heard)):
            row.append(min(above[at] + (word != other), above[at + 1] + 1, row[at] + 1))
    return row[-1]


def transcribe(home: Household, clip: Path) -> tuple[str, float]:
    began = time.perf_counter()
    reply = home.http.post(
        "/v1/audio/transcriptions", files={"file": clip.read_bytes()}, data={"language": "en"}
    )
    return reply.raise_for_status().json()["text"], time.perf_counter() - began


def race(home: Household, clips: list[Path], whisper: Path, python: str) -> None:
    (folder := home.folder / "peer").mkdir()
    for name, data in read_bundle(whisper).items():
        (folder / name).write_bytes(data)
    command = [python, "-c", _PEER, str(folder), str(len(os.sched_getaffinity(0)))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:

        def theirs(clip: Path) -> tuple[str, float]:
            assert peer.stdout
            print(clip, file=peer.stdin, flush=True)
            return tuple(json.loads(peer.stdout.readline()))

        pairs = [(transcribe(home, clip), theirs(clip)) for clip in [clips[0], *clips]][1:]
    total = sum(len(_words(clip.stem)) for clip in clips)
    for name, results in zip(("hearthd", "faster-whisper"), zip(*pairs, strict=True), strict=True):
        wrong = sum(errors(clip.stem, text) for clip, (text, _) in zip(clips, results, strict=True))
        say(str({text for clip, (text, _) in zip(clips, results, strict=True) if errors(clip.stem, text)}))
        mean = statistics.mean(seconds for _, seconds in results)
        print(f"{name}: {mean:.3f} s a command, {wrong} errors in {total} words", flush=True)


def during_a_paste(home: Household, clips: list[Path]) -> None:
    quiet, busy = [transcribe(home, clip)[1] for clip in clips[:8]], []
    with ThreadPoolExecutor(1) as thread:
        paste = thread.submit(
            home.prompt_rate, "\n".join(Prose("voice").notes(str(part), 1300) for part in range(3))
        )
        for clip in clips[:8]:
            time.sleep(0.7)
            busy.append(transcribe(home, clip)[1])
        assert not paste.done(), "the paste was too short"
    ratios = [one / other for one, other in zip(busy, quiet, strict=True)]
    print(f"In a paste: {statistics.median(ratios):.2f} times its quiet time, {max(ratios):.2f} at worst")


def first_words(home: Household, chat: str) -> tuple[float, float]:
    """When the answer's first token arrived, and when there was enough text to begin speaking."""
    splitter = ClauseSplitter("en")
    first_token = 0.0
    with home.http.stream("GET", f"{chat}/events") as response:
        for update in (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: ")):
            text = update.get("content", "")
            if stored := update.get("chat"):
                text = stored["messages"][-1].get("content", "") if not first_token else ""
                text += "" if stored["writing"] else "\n"
            if text and not first_token:
                first_token = time.perf_counter()
            if any(splitter.add(text)) or splitter.take_phrase():
                break
    return first_token, time.perf_counter()


def first_sound(home: Household, chat: str, answer: str) -> tuple[float, float]:
    """When the first sound arrived, and the seconds of silence that a listener would hear after it."""
    began = 0.0
    plays_until = 0.0
    gaps = 0.0
    with home.http.stream("GET", f"{chat}/speech/{answer}") as response:
        for line in response.iter_lines():
            if "speech.audio.delta" not in line:
                continue
            now = time.perf_counter()
            if began:
                gaps += max(0, now - plays_until)
            began = began or now
            audio = base64.b64decode(json.loads(line[6:])["audio"])
            plays_until = max(plays_until, now) + len(audio) / SAMPLE_BYTES / SPEAKING_RATE
    return began, gaps


def spoken_turn(home: Household, clip: Path) -> dict[str, float]:
    """The seconds that each part of a turn in Talk takes, with the requests that the page makes."""
    chat = f"/chats/{secrets.token_hex(8)}"
    answer = secrets.token_hex(8)
    home.post(f"{chat}/read-ahead", {"content": "", "spoken": True})
    time.sleep(1)  # The person talks.
    speech_ended = time.perf_counter()
    time.sleep(_PAUSE)
    text = home.http.post("/voice/transcript?language=en", content=clip.read_bytes()).json()["text"]
    time.sleep(max(0, speech_ended + _END - time.perf_counter()))
    asked = time.perf_counter()
    question = {"id": answer, "question": secrets.token_hex(8), "content": text, "spoken": True}
    home.post(f"{chat}/answers", question)
    with ThreadPoolExecutor(1) as thread:
        words = thread.submit(first_words, home, chat)
        sound, gaps = first_sound(home, chat, answer)
    token, clause = words.result()
    home.http.delete(chat)
    return {
        "silence and transcription": asked - speech_ended,
        "first token": token - asked,
        "first words": clause - token,
        "synthesis": sound - clause,
        "in all": sound - speech_ended,
        "later gaps": gaps,
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.voice", description=__doc__)
    parser.add_argument("commands", type=Path)
    parser.add_argument("--whisper", default="openai/whisper-small")
    parser.add_argument("--chat", default=models.REASONING)
    parser.add_argument("--paste", action="store_true", help="also transcribe during a long prompt")
    parser.add_argument("--peer", metavar="PYTHON", help="an interpreter that has faster-whisper")
    args = parser.parse_args()
    say(hardware())
    clips, whisper = sorted(args.commands.absolute().glob("*.wav")), models.find_file(args.whisper)
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Household(Path(folder), models.find_file(args.chat))) as home,
    ):
        for name in (args.whisper, VOICE):
            home.command("model", "add", name)
        home.post("/voice/load?speaking=1", {})
        if args.peer:
            race(home, clips, whisper, args.peer)
        turns = [spoken_turn(home, clip) for clip in clips[::2]]
        for part in turns[0]:
            seconds = [turn[part] for turn in turns]
            median = statistics.median(seconds)
            mean = statistics.mean(seconds)
            print(f"{part}: median {median:.2f} s, mean {mean:.2f}, worst {max(seconds):.2f}", flush=True)
        if args.paste:
            during_a_paste(home, clips)
        print("Peak MB of each process:", *home.peak_megabytes())


if __name__ == "__main__":
    main()
