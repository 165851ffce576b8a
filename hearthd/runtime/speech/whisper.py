"""Transcribes with Whisper, on CTranslate2.

Whisper was trained on windows of 30 seconds, and encoding the padding is most of a command's cost. So a
short clip gets a short window first, and the full one only if the result looks wrong.
"""

import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import ctranslate2
import numpy as np
from tokenizers import Tokenizer

from hearthd.protocol.speech import (
    HEARING_RATE,
    SAMPLE_BYTES,
    WINDOW_SECONDS,
    Segment,
    Transcribe,
    Transcript,
    TranscriptionOptions,
    Word,
)
from hearthd.runtime.speech import sound

_SHORTEST_WINDOW = 14  # Seconds. In a shorter one the models mishear more, and the small ones loop.
_LEAST_PADDING = 2
# Seconds before speech. A long lead is cut short, or Whisper would time the words from the lead's start.
_LONGEST_LEAD = 3
_KEPT_LEAD = 1
_TICK = 0.02  # Seconds between timestamps.
_MOST_TOKENS = 224  # Of a prompt, and of a window's text.
_TOKENS_A_SECOND = 16  # More than anyone says, so that a loop ends soon.
# OpenAI's own thresholds for a loop, for a guess and for silence.
_REPETITIVE = 2.4
_UNSURE = -1.0
_SILENT = 0.6
_WARMER = (0.4, 0.8)  # Temperatures that may break a loop.
_USUAL_REPLIES = "Yes. No. On. Off. Stop."
_SURE = -0.3  # Below this mean log probability, a word is only being forced into those replies.


@dataclass(frozen=True)
class _Attempt:
    tokens: list[int]
    whole: Segment
    cut_short: bool

    @property
    def is_full(self) -> bool:
        return len(self.tokens) >= _MOST_TOKENS - 4  # A prompt takes a few.

    @property
    def loops(self) -> bool:
        return self.cut_short or self.whole.compression_ratio > _REPETITIVE


class Whisper:
    def __init__(self, files: dict[str, bytes], threads: int) -> None:
        self._tokenizer = Tokenizer.from_buffer(files.pop("tokenizer.json"))
        self._tokenizer.encode_special_tokens = True  # A prompt stays text.
        self._model = ctranslate2.models.Whisper(
            "whisper", compute_type="int8", intra_threads=threads, files=files
        )
        self._end = self._token("endoftext")
        self._no_timestamps = self._token("notimestamps")

    def run(self, operation: Transcribe, go_on: Callable[[], bool], *, shared: bool) -> Transcript | None:
        samples = np.frombuffer(operation.audio, "<i2")
        options = operation.options
        most_seconds = (
            _SHORTEST_WINDOW - _LEAST_PADDING if shared and not operation.urgent else WINDOW_SECONDS
        )
        most = most_seconds * HEARING_RATE
        if not operation.last or len(samples) > most:
            samples = sound.before_pause(samples[:most])
        nothing = Transcript(len(samples) * SAMPLE_BYTES, options.language)
        seconds = len(samples) / HEARING_RATE
        start = sound.speech_start(samples)
        if start is None:
            return nothing
        if start > _LONGEST_LEAD * HEARING_RATE:
            lead = samples[: start - _KEPT_LEAD * HEARING_RATE]  # It may still hold a quieter voice.
            return self.run(replace(operation, audio=lead.tobytes(), last=True), go_on, shared=shared)
        fitted = min(WINDOW_SECONDS, max(_SHORTEST_WINDOW, math.ceil(seconds + _LEAST_PADDING)))
        for window in sorted({fitted, WINDOW_SECONDS}):
            features = sound.spectrogram(samples, window * HEARING_RATE // sound.FRAME, self._model.n_mels)
            encoded = self._model.encode(ctranslate2.StorageView.from_array(features))
            if not go_on():
                return None
            options = replace(options, language=operation.options.language or self._language(encoded))
            attempt = self._decode(encoded, options, seconds)
            if not attempt.loops and attempt.whole.avg_logprob > _UNSURE:
                break
        for temperature in _WARMER:
            if attempt.loops and temperature > options.temperature:
                attempt = self._decode(encoded, replace(options, temperature=temperature), seconds)
        if attempt.is_full and not attempt.loops and seconds > _SHORTEST_WINDOW / 2:
            # Some scripts take more tokens than a window may have, and the end would be lost.
            half = replace(operation, audio=samples[: len(samples) // 2].tobytes(), last=False)
            return self.run(half, go_on, shared=shared)
        whole = attempt.whole
        word_count = len(whole.text.split())
        # For a noise, Whisper writes "you" or "Thank you" with confidence.
        is_doubtful = whole.avg_logprob < _UNSURE or (word_count <= 2 and whole.text.isascii())
        if not word_count or (whole.no_speech_prob > _SILENT and is_doubtful):
            return nothing
        if word_count == 1 and options.language == "en" and not options.prompt:
            attempt = self._as_reply(attempt, encoded, options)
            whole = attempt.whole
        words = self._words(encoded, options, whole, operation.start) if options.timestamps == "word" else []
        return Transcript(
            nothing.size, options.language, list(self._segments(attempt, operation.start)), words
        )

    def _as_reply(self, attempt: _Attempt, encoded: Any, options: TranscriptionOptions) -> _Attempt:
        """A lone word has no context to tell "off" from "of". So it is decoded again, after usual replies."""
        prompted = self._decode(encoded, replace(options, prompt=_USUAL_REPLIES), attempt.whole.end)
        is_one_word = len(prompted.whole.text.split()) == 1
        is_surer = prompted.whole.avg_logprob > max(_SURE, attempt.whole.avg_logprob)
        return prompted if is_one_word and is_surer else attempt

    def _token(self, name: str) -> int:
        token: int = self._tokenizer.token_to_id(f"<|{name}|>")
        return token

    def _language(self, encoded: Any) -> str:
        if not self._model.is_multilingual:
            return "en"
        likeliest_token = self._model.detect_language(encoded)[0][0][0]
        return str(likeliest_token[2:-2])  # "<|de|>" gives "de".

    def _opening(self, options: TranscriptionOptions) -> list[int]:
        names = ["startoftranscript"]
        if self._model.is_multilingual:
            names += [options.language, "translate" if options.translate else "transcribe"]
        return [self._token(name) for name in names]

    def _decode(self, encoded: Any, options: TranscriptionOptions, seconds: float) -> _Attempt:
        prompt = self._opening(options)
        if options.timestamps == "none":
            prompt.append(self._no_timestamps)
        if text := options.prompt.strip():
            earlier = self._tokenizer.encode(f" {text}", add_special_tokens=False).ids
            prompt = [self._token("startofprev"), *earlier[len(prompt) + 1 - _MOST_TOKENS :], *prompt]
        most = min(_MOST_TOKENS, _TOKENS_A_SECOND * math.ceil(seconds + 1))
        (result,) = self._model.generate(
            encoded,
            [prompt],
            beam_size=1,
            max_length=max(2 * most, len(prompt) + most),  # CTranslate2 writes at most half of this.
            sampling_topk=0 if options.temperature else 1,
            sampling_temperature=options.temperature or 1,
            return_scores=True,
            return_no_speech_prob=True,
        )
        tokens = result.sequences_ids[0]
        spoken = [token for token in tokens if token < self._end]
        text = self._tokenizer.decode(spoken)
        logprob = result.scores[0] * len(tokens) / (len(tokens) + 1)
        ratio = len(text.encode()) / len(zlib.compress(text.encode()))
        whole = Segment(0, seconds, text, spoken, options.temperature, logprob, ratio, result.no_speech_prob)
        return _Attempt(tokens, whole, cut_short=most <= len(tokens) and most < _MOST_TOKENS)

    def _segments(self, attempt: _Attempt, offset: float) -> Iterator[Segment]:
        """A timestamp after text ends a segment, and any other begins one."""
        whole = attempt.whole
        start = 0.0
        spoken: list[int] = []
        for token in [*attempt.tokens, math.inf]:
            if token < self._end:
                spoken.append(int(token))
                continue
            end = max(start, min(whole.end, (token - self._no_timestamps - 1) * _TICK))
            text = self._tokenizer.decode(spoken)
            if text.strip():
                yield replace(
                    whole,
                    start=round(offset + start, 2),
                    end=round(offset + end, 2),
                    text=text,
                    tokens=spoken,
                )
            start = end
            spoken = []

    def _words(
        self, encoded: Any, options: TranscriptionOptions, whole: Segment, offset: float
    ) -> list[Word]:
        frames = int(whole.end * HEARING_RATE / sound.FRAME)
        (aligned,) = self._model.align(encoded, self._opening(options), [whole.tokens], frames)
        starts = {index: round(offset + tick * _TICK, 2) for index, tick in reversed(aligned.alignments)}
        spaced = options.language not in ("zh", "yue", "ja", "th", "lo", "my")
        words: list[Word] = []
        first = 0
        for end in range(1, len(whole.tokens) + 1):
            text = self._tokenizer.decode(whole.tokens[first:end])
            following = self._tokenizer.decode(whole.tokens[end : end + 1])
            if not following or following[0] == " " or not (spaced or "\ufffd" in text):
                closing = round(offset + whole.end, 2)
                words.append(Word(text.strip(), starts.get(first, closing), starts.get(end, closing)))
                first = end
        return words
