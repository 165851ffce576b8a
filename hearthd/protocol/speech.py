"""What the speech models are asked. Audio is always 16-bit mono."""

from dataclasses import dataclass, field
from typing import Literal

from hearthd.protocol.messages import Operation

HEARING_RATE = 16_000  # Samples a second, of what is transcribed.
SPEAKING_RATE = 24_000  # Of what is spoken, as OpenAI's `pcm` has it.
SAMPLE_BYTES = 2
WINDOW_SECONDS = 30  # The most that one call may bring.


@dataclass(frozen=True)
class TranscriptionOptions:
    language: str = ""  # Detected if it is empty.
    translate: bool = False  # Into English.
    prompt: str = ""
    temperature: float = 0.0
    timestamps: Literal["none", "segment", "word"] = "none"


@dataclass(frozen=True)
class Word:
    word: str
    start: float
    end: float


@dataclass(frozen=True)
class Segment:
    """Its fields have OpenAI's names. The text begins with a space, in languages that have them."""

    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


@dataclass(frozen=True)
class Transcript:
    size: int  # The bytes of audio that this covers. The rest must be sent again.
    language: str
    segments: list[Segment] = field(default_factory=list)
    words: list[Word] = field(default_factory=list)


@dataclass(frozen=True)
class Transcribe(Operation[Transcript]):
    """Unless it is the `last`, the audio is cut at a pause near its end."""

    runs_model = True
    audio: bytes = field(repr=False)
    start: float  # Where the audio lies in its recording, in seconds.
    last: bool
    options: TranscriptionOptions
    urgent: bool


@dataclass(frozen=True)
class Speak(Operation[bytes]):
    runs_model = True
    text: str  # A sentence at most.
    speaker: str  # Of a voice that has several. Any other name gets its default speaker.
    speed: float
    urgent: bool
