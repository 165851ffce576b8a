"""Translates tokenizer.json and its neighbours into GGUF keys.

llama.cpp splits text by rules that are built in and chosen by name. The wrong rules give a model that
works but is subtly worse, so a tokenizer is either recognised exactly or refused.
"""

import base64
import logging
import re
from pathlib import Path
from typing import Any

import gguf
from gguf import TokenType

from hearthd.models.convert.architecture import is_reranker
from hearthd.models.convert.checkpoint import read_json, unsupported

log = logging.getLogger("hearthd.models")

Json = dict[str, Any]

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp's name for a pre-tokenizer, by its splits in order and by whether known words skip the merges.
_SPLITTERS = {
    (("gpt-2",), False): "gpt-2",
    (("digits", "gpt-2"), False): "smollm",
    ((_WORDS % r"\p{N}",), False): "qwen2",
    ((_WORDS % r"\p{N}{1,3}",), True): "llama-bpe",
    ((_WORDS % r"\p{N}{1,3}",), False): "smaug-bpe",
}
_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_PREFIX = {"type": "Prepend", "prepend": "▁"}
# Some models leave their role markers unflagged. As control tokens, a message cannot forge them.
_MARKER = re.compile(r"<[|｜].+[|｜]>")


def write_tokenizer(writer: gguf.GGUFWriter, config: Json, folder: Path) -> None:
    tokenizer = read_json(folder / "tokenizer.json")
    if not tokenizer:
        raise unsupported("a model without a tokenizer.json")
    settings = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
    model = tokenizer["model"]
    kind = model.get("type") or ("BPE" if "merges" in model else "WordPiece")
    if kind not in (("WordPiece", "Unigram") if config["model_type"] == "bert" else ("BPE",)):
        raise unsupported(f"{config['model_type']} with a {kind} tokenizer")
    tokens, types = _vocabulary(tokenizer, settings, config["vocab_size"])
    ids = {token: number for number, token in enumerate(tokens)}
    if kind == "WordPiece":
        tokens = _write_word_pieces(writer, tokenizer, tokens, types, ids)
    elif kind == "Unigram":
        _write_unigrams(writer, tokenizer, types, ids)
    else:
        if model.get("byte_fallback"):
            _write_sentence_pieces(writer, tokenizer, types, ids)
        else:
            _write_byte_pairs(writer, tokenizer)
        _write_ends(writer, tokenizer, settings, config, read_json(folder / "generation_config.json"), ids)
        _write_templates(writer, settings, folder)
    if is_reranker(config):  # The importer's `_with_second_segment` says why.
        tokens = tokens + [f"[second {number}]" for number in range(len(tokens))]
        types = types + [TokenType.UNUSED] * len(types)
    if len(set(tokens)) < len(tokens):  # llama.cpp would abort.
        raise unsupported("a vocabulary that holds a token twice")
    writer.add_token_list(tokens)
    writer.add_token_types(types)


def _vocabulary(tokenizer: Json, settings: Json, size: int) -> tuple[list[str], list[TokenType]]:
    """A token for each row of the embedding table, which is often padded."""
    vocabulary = tokenizer["model"]["vocab"]
    if isinstance(vocabulary, list):  # Unigram lists each piece with its score.
        vocabulary = {piece: number for number, (piece, _) in enumerate(vocabulary)}
    known = {number: (text, TokenType.NORMAL) for text, number in vocabulary.items()}
    added = {int(number): token for number, token in settings.get("added_tokens_decoder", {}).items()}
    added |= {token["id"]: token for token in tokenizer.get("added_tokens", ())}
    for number, token in added.items():
        control = token.get("special") or _MARKER.fullmatch(token["content"])
        known[number] = (token["content"], TokenType.CONTROL if control else TokenType.USER_DEFINED)
    if any(number >= size for number in vocabulary.values()):
        raise unsupported("a tokenizer that has more tokens than its model")
    rows = [known.get(number) or (f"[PAD{number}]", TokenType.UNUSED) for number in range(size)]
    return [text for text, _ in rows], [kind for _, kind in rows]


def _steps(stage: Json | None) -> list[Json]:
    """A normalizer, pre-tokenizer or post-processor as a flat list."""
    if not stage:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    inner = stage.get("normalizers") or stage.get("pretokenizers") or stage.get("processors") or []
    return [step for part in inner for step in _steps(part)]


def _merges(tokenizer: Json) -> list[list[str]]:
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in tokenizer["model"]["merges"]]


def _write_byte_pairs(writer: gguf.GGUFWriter, tokenizer: Json) -> None:
    steps = _steps(tokenizer.get("pre_tokenizer"))
    splits = []
    for step in steps:
        match step:
            case {"type": "ByteLevel", "add_prefix_space": False}:
                if step.get("use_regex", True):
                    splits.append("gpt-2")
            case {"type": "Digits", "individual_digits": True}:
                splits.append("digits")
            case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}:
                splits.append(pattern)
            case _:
                splits.append("unknown")
    name = _SPLITTERS.get((tuple(splits), bool(tokenizer["model"].get("ignore_merges"))))
    normalizers = {step["type"] for step in _steps(tokenizer.get("normalizer"))}
    # llama.cpp skips NFC, which changes nothing in text as keyboards produce it.
    if not name or steps[-1]["type"] != "ByteLevel" or normalizers - {"NFC"}:
        raise unsupported("this tokenizer, as it does not know its pre-tokenizer")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_merges([" ".join(pair) for pair in _merges(tokenizer)])


def _write_sentence_pieces(
    writer: gguf.GGUFWriter, tokenizer: Json, types: list[TokenType], ids: dict[str, int]
) -> None:
    steps = _steps(tokenizer.get("normalizer")) + _steps(tokenizer.get("pre_tokenizer"))
    match steps:
        case [{"type": "Metaspace", "replacement": "▁", "split": False, "prepend_scheme": scheme}]:
            prefix = scheme != "never"
        case _ if steps in ([_PREFIX, _SPACES], [_SPACES]):
            prefix = _PREFIX in steps
        case _:
            raise unsupported("this tokenizer, as it does not know its pre-tokenizer")
    for byte in range(256):
        number = ids.get(f"<0x{byte:02X}>")
        if number is not None:
            types[number] = TokenType.BYTE
        elif byte > 127 or chr(byte) not in ids:  # llama.cpp would abort on meeting that byte.
            raise unsupported("a tokenizer that lacks some bytes")
    # llama.cpp joins the pair whose result scores highest, so a token scores by its earliest merge.
    scores = [-1e9] * len(types)
    for rank, pair in reversed(list(enumerate(_merges(tokenizer)))):
        scores[ids["".join(pair)]] = -float(rank)
    writer.add_tokenizer_model("llama")
    writer.add_token_scores(scores)
    writer.add_add_space_prefix(prefix)
    unknown = ids.get(tokenizer["model"].get("unk_token"))
    if unknown is not None:
        writer.add_unk_token_id(unknown)


def _write_unigrams(
    writer: gguf.GGUFWriter, tokenizer: Json, types: list[TokenType], ids: dict[str, int]
) -> None:
    """XLM-RoBERTa's tokenizer, which most multilingual embedders use."""
    match _steps(tokenizer.get("normalizer")) + _steps(tokenizer.get("pre_tokenizer")):
        case [
            {"type": "Precompiled", "precompiled_charsmap": charsmap},
            {"type": "WhitespaceSplit"} | {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "},
            {"type": "Metaspace", "replacement": "▁"} as spaces,
        ] if "<s>" in ids and "</s>" in ids:
            prefix = spaces.get("add_prefix_space", spaces.get("prepend_scheme") != "never")
        case _:
            raise unsupported("this tokenizer, as it does not know its pre-tokenizer")
    scores = [score for _, score in tokenizer["model"]["vocab"]]
    padding = [0.0] * (len(types) - len(scores))
    unknown = tokenizer["model"]["unk_id"]
    types[unknown] = TokenType.UNKNOWN
    writer.add_tokenizer_model("t5")
    writer.add_token_scores(scores + padding)
    writer.add_precompiled_charsmap(base64.b64decode(charsmap))
    writer.add_add_space_prefix(prefix)
    writer.add_remove_extra_whitespaces(True)
    writer.add_unk_token_id(unknown)
    writer.add_bos_token_id(ids["<s>"])
    writer.add_eos_token_id(ids["</s>"])
    writer.add_sep_token_id(ids["</s>"])
    writer.add_add_bos_token(True)
    writer.add_add_eos_token(True)


def _write_word_pieces(
    writer: gguf.GGUFWriter, tokenizer: Json, tokens: list[str], types: list[TokenType], ids: dict[str, int]
) -> list[str]:
    """Returns the tokens in llama.cpp's spelling, which marks a word's start and not its continuation."""
    match _steps(tokenizer.get("normalizer")) + _steps(tokenizer.get("pre_tokenizer")):
        case [
            {"type": "BertNormalizer", "handle_chinese_chars": True} as rules,
            {"type": "BertPreTokenizer"},
        ]:
            lower = rules["lowercase"]
            strip = rules.get("strip_accents")
        case _:
            raise unsupported("this tokenizer, as it does not know its pre-tokenizer")
    writer.add_tokenizer_model("bert")
    writer.add_bool("tokenizer.ggml.normalizer.lowercase", lower)
    writer.add_bool("tokenizer.ggml.normalizer.strip_accents", lower if strip is None else strip)
    writer.add_bos_token_id(ids["[CLS]"])
    writer.add_sep_token_id(ids["[SEP]"])
    writer.add_unk_token_id(ids[tokenizer["model"]["unk_token"]])
    return [
        _respell_word_piece(token) if kind == TokenType.NORMAL else token
        for token, kind in zip(tokens, types, strict=True)
    ]


def _respell_word_piece(token: str) -> str:
    continues_word = re.match("##.", token)
    return token.removeprefix("##") if continues_word else "▁" + token


def _write_ends(
    writer: gguf.GGUFWriter, tokenizer: Json, settings: Json, config: Json, generation: Json, ids: Json
) -> None:
    def candidates(role: str) -> list[int]:
        """The role's ids in the tokenizer's settings, the generation config and the model's config."""
        token = settings.get(f"{role}_token")
        text = token["content"] if isinstance(token, dict) else token or ""
        numbers = [ids.get(text)]
        for listed in (generation.get(f"{role}_token_id"), config.get(f"{role}_token_id")):
            numbers += listed if isinstance(listed, list) else [listed]
        return [number for number in dict.fromkeys(numbers) if number is not None and 0 <= number < len(ids)]

    ends = candidates("eos")
    if not ends:
        raise unsupported("a model that names no end token")
    add_bos = bool(settings.get("add_bos_token"))
    add_eos = bool(settings.get("add_eos_token"))
    bos = (candidates("bos") or ends)[0]
    for step in _steps(tokenizer.get("post_processor")):
        if step["type"] == "TemplateProcessing":
            first = step["single"][0].get("SpecialToken")
            last = step["single"][-1].get("SpecialToken")
            add_bos = bool(first)
            add_eos = bool(last)
            if first:
                bos = ids[first["id"]]
            if last:
                ends = list(dict.fromkeys([ids[last["id"]], *ends]))
    writer.add_bos_token_id(bos)
    writer.add_add_bos_token(add_bos)
    writer.add_add_eos_token(add_eos)
    # GGUF has three places for tokens that end an answer. llama.cpp knows the usual others by name.
    locations = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for add, number in zip(locations, ends, strict=False):
        add(number)
    if len(ends) > len(locations):
        log.warning("The model lists %d end tokens and GGUF holds three. Answers may run on.", len(ends))


def _write_templates(writer: gguf.GGUFWriter, settings: Json, folder: Path) -> None:
    given = settings.get("chat_template") or read_json(folder / "chat_template.json").get("chat_template")
    if isinstance(given, list):
        templates = {entry["name"]: entry["template"] for entry in given}
    else:
        templates = {"default": given}
    files = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
    for name, file in files.items():
        text = (folder / file).read_text("utf-8-sig") if (folder / file).exists() else templates.get(name)
        if text:
            writer.add_string("tokenizer.chat_template" + ("" if name == "default" else f".{name}"), text)
