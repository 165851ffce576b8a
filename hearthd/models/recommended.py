"""The models that hearthd suggests. The built-in default and its fallback are two of them."""

from dataclasses import dataclass

_MB = 1_000_000
_VOICES = "rhasspy/piper-voices"


@dataclass(frozen=True)
class Cost:
    """What a chat model asks of the machine. These follow from its layers and its file's formats."""

    memory: int  # With a context of about 8,000 tokens.
    bytes_a_token: int  # The weights that writing one token reads.
    weights_a_token: int  # How many a prompt's token is multiplied by. The output matrix is not among them.


@dataclass(frozen=True)
class Recommended:
    name: str  # In the catalog.
    source: str
    kind: str
    download: int  # With its projector.
    note: str
    language: str = ""  # The only one that it knows, if it is picked by language.
    cost: Cost | None = None

    @property
    def repo(self) -> str:
        return self.source.partition(":")[0]


FALLBACK = Recommended(
    "SmolLM2-360M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "chat",
    730 * _MB,
    "For the smallest machines. It knows only English, and often errs.",
    cost=Cost(800 * _MB, 385 * _MB, 315 * _MB),
)
# Google trained these weights for a 4-bit grid. This repository's file keeps them on it.
# A plain Q4_0 does not, and its KL divergence is reported as 0.054 against 0.002.
DEFAULT = Recommended(
    "gemma-4-E2B-it-qat",
    "unsloth/gemma-4-E2B-it-qat-GGUF",
    "chat",
    3_700 * _MB,
    "Quick, and sees pictures. It gets 45% of Home Assistant's tasks right.",
    cost=Cost(3_200 * _MB, 1_300 * _MB, 560 * _MB),  # A prompt skips its last 20 layers.
)
# An install that has downloaded the default from here keeps it.
EARLIER_DEFAULT_REPO = "ggml-org/gemma-4-E2B-it-GGUF"

# From the least able to the most. The scores are those of allenporter/home-assistant-datasets.
CHAT = (
    FALLBACK,
    Recommended(
        "SmolLM3-3B",
        "HuggingFaceTB/SmolLM3-3B",
        "chat",
        6_200 * _MB,
        "Thinks and calls tools, in six European languages. It does not see pictures.",
        cost=Cost(2_900 * _MB, 1_910 * _MB, 2_810 * _MB),
    ),
    DEFAULT,
    Recommended(
        "Qwen3.5-4B",
        "unsloth/Qwen3.5-4B-GGUF",
        "chat",
        3_400 * _MB,
        "Sees pictures, and gets 81% of Home Assistant's tasks right.",
        cost=Cost(4_400 * _MB, 2_730 * _MB, 3_570 * _MB),
    ),
    Recommended(
        "Qwen3.5-9B",
        "unsloth/Qwen3.5-9B-GGUF",
        "chat",
        6_600 * _MB,
        "The same family at twice the size.",
        cost=Cost(7_600 * _MB, 5_100 * _MB, 6_920 * _MB),
    ),
    Recommended(
        "gemma-4-26B-A4B-it-qat",
        "unsloth/gemma-4-26B-A4B-it-qat-GGUF",
        "chat",
        15_500 * _MB,
        "Large, and sees pictures. Each token uses only a part of it, so it is quick for its size.",
        cost=Cost(17_000 * _MB, 2_200 * _MB, 3_100 * _MB),
    ),
)
# These three run nearly twice as fast at Q8_0 as at F16, and rank passages as well.
ENGLISH_EMBEDDER = Recommended(
    "all-MiniLM-L6-v2",
    "sentence-transformers/all-MiniLM-L6-v2:Q8_0",
    "embedding",
    92 * _MB,
    "Searches libraries by meaning, in English.",
    language="en",
)
MULTILINGUAL_EMBEDDER = Recommended(
    "paraphrase-multilingual-MiniLM-L12-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2:Q8_0",
    "embedding",
    480 * _MB,
    "Searches libraries by meaning, in 50 languages.",
)
RERANKER = Recommended(
    "ms-marco-MiniLM-L6-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2:Q8_0",
    "rerank",
    92 * _MB,
    "Ranks what a search finds more exactly, in English.",
    language="en",
)
WHISPER = Recommended(
    "whisper-small", "openai/whisper-small", "transcription", 970 * _MB, "Hears about 100 languages."
)


def _voice(name: str, language: str) -> Recommended:
    return Recommended(name, f"{_VOICES}:{name}", "speech", 64 * _MB, f"Speaks {language}.", name[:2])


VOICES = (
    _voice("en_US-ljspeech-medium", "English"),
    _voice("de_DE-thorsten-medium", "German"),
    _voice("es_ES-davefx-medium", "Spanish"),
    _voice("fr_FR-siwis-medium", "French"),
    _voice("hi_IN-priyamvada-medium", "Hindi"),
    _voice("it_IT-paola-medium", "Italian"),
    _voice("nl_BE-nathalie-medium", "Dutch"),
    _voice("pl_PL-gosia-medium", "Polish"),
    _voice("pt_BR-faber-medium", "Portuguese"),
    _voice("ru_RU-irina-medium", "Russian"),
    _voice("sv_SE-nst-medium", "Swedish"),
    _voice("tr_TR-dfki-medium", "Turkish"),
)
EVERY = (*CHAT, ENGLISH_EMBEDDER, MULTILINGUAL_EMBEDDER, RERANKER, WHISPER, *VOICES)
