"""Finds the speech and the pauses in audio, and makes the spectrogram that Whisper reads."""

from collections.abc import Iterator
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from pymicro_vad import MicroVad

from hearthd.protocol.speech import HEARING_RATE

Samples = NDArray[np.int16]

FRAME = HEARING_RATE // 100  # Samples, both for the spectrogram and for the detector.
_FFT = 400
_PAUSE_FRAMES = 20
_SETTLING_FRAMES = 100  # The detector says nothing of its first 0.75 s, and notices speech a little late.
_SPEECH = 0.5
_LOUDEST_GAIN = 30
_WORD_LENGTHS = (35 * FRAME, 25 * FRAME, 50 * FRAME)
_STRETCHES = 2  # The loudest sound may be a tap on the microphone.
_REPEATED_LENGTH = 175 * FRAME
_REPEATED_SPEECH = 0.8  # Stricter, since a repeated noise has the rhythm of syllables.


def speech_start(samples: Samples) -> int | None:
    """The sample at which speech is first noticed. Whisper invents words for silence and for noise."""
    start = _detect_speech(samples)
    if start is not None:
        return start
    # The detector needs about a second of speech. One short word is enough only when it is repeated.
    for length in _WORD_LENGTHS:
        for start in _loudest_stretches(samples, length):
            repeated = np.resize(samples[start : start + length], _REPEATED_LENGTH)
            if _detect_speech(repeated, _REPEATED_SPEECH) is not None:
                return start
    return None


def _detect_speech(samples: Samples, threshold: float = _SPEECH) -> int | None:
    gain = min(_LOUDEST_GAIN, 16000 / max(1, np.abs(samples, dtype=np.int32).max(initial=0)))
    padded = np.pad(samples * gain, _SETTLING_FRAMES * FRAME).astype("<i2")
    frames = padded[: len(padded) // FRAME * FRAME].reshape(-1, FRAME)
    detector = MicroVad()
    for index, frame in enumerate(frames, -_SETTLING_FRAMES):
        if detector.process_10ms(frame.tobytes()) > threshold:
            return index * FRAME
    return None


def _loudest_stretches(samples: Samples, length: int) -> Iterator[int]:
    """Where the loudest stretches of this length begin. They do not overlap."""
    padded = np.pad(samples, (1, max(0, length - len(samples))))
    running_energy = np.cumsum(np.square(padded, dtype=np.int64))
    energy = running_energy[length:] - running_energy[:-length]
    for _ in range(_STRETCHES):
        start = int(energy.argmax())
        if not energy[start]:
            return
        yield start
        energy[max(0, start - length) : start + length] = 0


def before_pause(samples: Samples) -> Samples:
    """The samples up to the quietest moment of their last third."""
    whole_frames = samples[: len(samples) // FRAME * FRAME]
    power = np.square(whole_frames, dtype=np.float32).reshape(-1, FRAME).sum(axis=1)
    first = 2 * len(power) // 3
    quietest = int(sliding_window_view(power[first:], _PAUSE_FRAMES).sum(axis=1).argmin())
    return samples[: (first + quietest + _PAUSE_FRAMES // 2) * FRAME]


def spectrogram(samples: Samples, frames: int, bands: int) -> NDArray[np.float32]:
    """Log-mel, with silence after the samples. Its shape is (1, bands, frames)."""
    signal = np.pad(samples.astype(np.float32) / 32768, (0, frames * FRAME - len(samples)))
    windows = sliding_window_view(np.pad(signal, _FFT // 2, "reflect"), _FFT)[::FRAME][:frames]
    power = np.abs(np.fft.rfft(windows * np.hanning(_FFT + 1)[:-1].astype(np.float32))) ** 2
    # Not a matrix product, which would wake BLAS's threads to spin beside the model's.
    levels = np.log10(np.einsum("bk,fk->bf", _filters(bands), power).clip(1e-10))
    return np.ascontiguousarray((levels.clip(levels.max() - 8)[None] + 4) / 4, np.float32)


@cache
def _filters(bands: int) -> NDArray[np.float32]:
    """Slaney's mel scale: linear up to 1 kHz, which is 15 mels, and logarithmic above."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(HEARING_RATE / 2000) / step, bands + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * step))[:, None]
    hertz = np.fft.rfftfreq(_FFT, 1 / HEARING_RATE)
    low = edges[:-2]
    peak = edges[1:-1]
    high = edges[2:]
    triangles = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)).clip(0)
    return np.asarray(triangles * 2 / (high - low), np.float32)
