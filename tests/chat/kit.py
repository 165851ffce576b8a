"""Real templates and vocabularies, and samplers that drive a Reply as the engine does."""

import json
import tempfile
from array import array
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import gguf
import llama_cpp
import numpy as np

from hearthd.protocol.requests import GenerationRequest, Message, Sampling
from hearthd.protocol.updates import CallArguments, CallStart, Reasoning, Text
from hearthd.runtime.engine.decoder import Decoder
from hearthd.runtime.engine.job import Job
from hearthd.runtime.llama.model import LlamaModel
from hearthd.runtime.llama.vocab import Vocab
from hearthd.runtime.preparer import RequestPreparer
from scripts.native import source_tree

QWEN25 = "Qwen-Qwen2.5-7B-Instruct"
QWEN3 = "Qwen-Qwen3-0.6B"
QWEN35 = "Qwen3.5-4B"
CODER = "Qwen3-Coder"
LLAMA = "meta-llama-Llama-3.1-8B-Instruct"
NEMO = "mistralai-Mistral-Nemo-Instruct-2407"
SMALL = "Mistral-Small-3.2-24B-Instruct-2506"
MINISTRAL = "mistralai-Ministral-3-14B-Reasoning-2512"
GEMMA = "google-gemma-4-31B-it"
OSS = "openai-gpt-oss-120b"
GLM = "GLM-4.7-Flash"
LFM = "LFM2.5-Instruct"
GRANITE = "ibm-granite-granite-3.3-2B-Instruct"

# The archive has no vocabulary for Qwen3, Mistral or gpt-oss. "bytes" has their markers, typed as theirs are.
_CONTROL = """<|im_start|> <|im_end|> [INST] [/INST] [TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK] <|start|>
<|channel|> <|message|> <|constrain|> <|end|> <|call|> <|return|>
<|fim_prefix|> <|fim_suffix|> <|fim_middle|>"""
_ADDED = "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response> <table>"
# "markers" has more families' as well. In "bytes" those are spelt out.
_MORE_CONTROL = """<|tool_call_start|> <|tool_call_end|> <|tool_call|> <｜tool▁calls▁begin｜>
<｜tool▁call▁begin｜> <｜tool▁sep｜> <｜tool▁call▁end｜> <｜tool▁calls▁end｜> ｜DSML｜"""
_MORE_ADDED = "<arg_key> </arg_key> <arg_value> </arg_value>"
BYTE_VOCABS = {
    "bytes": (_CONTROL, _ADDED),
    "markers": (f"{_CONTROL} {_MORE_CONTROL}", f"{_ADDED} {_MORE_ADDED}"),
}


def vocabulary_only(path):
    params = llama_cpp.llama_model_default_params()
    params.vocab_only = True
    return LlamaModel(path, params)


def llama_cpp_tree():
    return source_tree() / "vendor" / "llama.cpp"


def template(name):
    return (llama_cpp_tree() / "models" / "templates" / f"{name}.jinja").read_text()


def _write_bytes_vocab(path, control, added):
    kinds = {"<unk>": 2, "<s>": 3, "</s>": 3} | {f"<0x{byte:02X}>": 6 for byte in range(256)} | {"▁": 1}
    kinds |= dict.fromkeys(control.split(), 3) | dict.fromkeys(added.split(), 4)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(kinds))
    writer.add_token_scores([0.0] * len(kinds))
    writer.add_token_types(list(kinds.values()))
    writer.add_add_space_prefix(False)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()


@cache
def vocab(name):
    if name not in BYTE_VOCABS:
        return Vocab(vocabulary_only(llama_cpp_tree() / "models" / f"ggml-vocab-{name}.gguf"))
    with tempfile.TemporaryDirectory() as folder:
        _write_bytes_vocab(Path(folder) / "bytes.gguf", *BYTE_VOCABS[name])
        return Vocab(vocabulary_only(Path(folder) / "bytes.gguf"))


@cache
def chat(vocab_name, template_name=None, context=16384):
    return RequestPreparer(
        vocab(vocab_name), template_name and template(template_name), context=context, max_output=None
    )


@cache
def _by_piece(words):
    tokens = {}
    for token in range(words.size):
        tokens.setdefault(words.piece(token), []).append(token)
    return tokens


def user(text):
    return Message("user", text)


def assistant(text="", *calls, reasoning=""):
    return Message("assistant", text, reasoning, calls)


def system(text):
    return Message("system", text)


def ask(*messages, **options):
    return GenerationRequest(messages=messages or (user("hi"),), **options)


def prompt_text(talk, request):
    prepared = talk.prepare(request)
    return prepared.spec.vocab.detokenize(prepared.tokens)


@dataclass
class Answer:
    reply: object
    ended: bool = False
    pieces: list = field(default_factory=list)

    def take(self, token):
        assert not self.ended
        self.ended = self.reply.take(token)
        self.pieces += self.reply.drain()

    def possible(self):
        """Every token that a model could write next. None is all."""
        allowed, invited = self.reply.allowed(), self.reply.invited()
        return allowed if invited is None else allowed | invited

    def close(self):
        self.reply.close()
        self.pieces += self.reply.drain()
        assert all(isinstance(piece, CallStart) or piece.text for piece in self.pieces)
        return self

    def _joined(self, kind, index=None):
        return "".join(p.text for p in self.pieces if type(p) is kind and getattr(p, "index", None) == index)

    @property
    def text(self):
        return self._joined(Text)

    @property
    def reasoning(self):
        return self._joined(Reasoning)

    @property
    def calls(self):
        starts = [piece for piece in self.pieces if isinstance(piece, CallStart)]
        assert [start.index for start in starts] == list(range(len(starts)))
        assert len({start.id for start in starts}) == len(starts)
        return [(start.name, json.loads(self._joined(CallArguments, start.index))) for start in starts]


class OffScript(Exception):
    """The masks did not let the script be written."""


def say(prepared, script, *, end=True):
    """Write the script with the longest allowed tokens, then an end token."""
    answer, left = Answer(prepared.guide()), script.encode()
    by_piece = _by_piece(prepared.spec.vocab)
    while not answer.ended and (left or end):
        mask = answer.possible()
        sizes = range(min(len(left), 40), 0, -1)
        options = [t for size in sizes for t in by_piece.get(left[:size], ())] if left else prepared.spec.ends
        token = next((token for token in options if mask is None or mask[token]), None)
        if token is None:
            raise OffScript(left)
        answer.take(token)
        left = left[len(prepared.spec.vocab.piece(token)) :]
    answer.unsaid = left.decode(errors="replace")
    return answer.close()


class Wishful:
    """A sampler for a model that wants to write a script.

    Where the mask forbids that, it does its worst: it takes the first token of `fallback` that is allowed.
    """

    def __init__(self, prepared, script, fallback):
        self._marker_characters = prepared.spec.marker_characters
        self._wanted = [
            *self._marker_characters.tokens(self._marker_characters.spell(script)),
            min(prepared.spec.ends),
        ]
        self._fallback = self._marker_characters.tokens(self._marker_characters.spell(fallback))

    def sample(self, _, allowed):
        options = [*self._wanted[:1], *self._fallback]
        return (
            next((token for token in options if allowed is None or allowed[token]), None) or allowed.argmax()
        )

    def accept(self, token):
        self._wanted = self._wanted[1:] if self._wanted[:1] == [token] else []


def decode(prepared, script, *, fallback):
    """Through the engine's own decoder."""
    answer = Answer(prepared.guide())
    job = Job("a", prepared.tokens, 2000, Sampling(), answer.reply, lambda _: None, logprobs=0)
    decoder = Decoder(job, Wishful(prepared, script, fallback))
    logits = np.zeros(prepared.spec.vocab.size, np.float32)
    while not decoder.ended:
        decoder.advance([logits], array("i"))
    answer.ended = decoder.ended == "stop"
    return answer.close()


def accepts(prepared, script):
    try:
        return not say(prepared, script).unsaid
    except OffScript:
        return False


@cache
def _closers(words):
    """Tokens that tend to finish things, so that random answers end."""
    marks = (b'"', b"}", b"]", b",", b"\n", b"<", b">", b")")
    found = np.array([words.piece(token)[:1] in marks for token in range(words.size)])
    found[list(words.end_tokens | words.control_tokens)] = True
    return found


def babble(prepared, rng, *, steps=400, begin=()):
    """Pick allowed tokens at random, taking forced ones half of the time as the engine may."""
    words = prepared.spec.vocab
    answer = Answer(prepared.guide())
    for token in begin:
        answer.take(token)
    wanted = []
    for _ in range(steps):
        if answer.ended:
            break
        if rng.random() < 0.5 and (forced := list(answer.reply.forced())):
            assert answer.reply.allowed()[forced[0]]
            for token in forced:
                answer.take(token)
            continue
        mask = answer.possible()
        mask = np.ones(words.size, dtype=bool) if mask is None else mask
        if not wanted and rng.random() < 0.2:  # Chance alone would never spell the end of a bare string.
            ending = rng.choice(
                ["\n</parameter>\n", '<|"|>', "</think>", "</arg_value>", "</｜DSML｜parameter>", "'"]
            )
            wanted = [t for chunk in words.chunks(ending, special=True, continued=True) for t in chunk]
        if wanted and mask[wanted[0]]:
            answer.take(wanted.pop(0))
            continue
        wanted = []
        closing = mask & _closers(words)
        options = np.flatnonzero(closing if closing.any() and rng.random() < 0.4 else mask)
        answer.take(int(rng.choice(options)))
    return answer.close()
