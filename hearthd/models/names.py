"""What the names of GGUF files say: shards, quantizations and side files."""

import difflib
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from hearthd.errors import HearthError

IMPORT_TYPES = ("Q4_K_M", "Q8_0", "Q4_0", "F16")
# All of a Whisper model that is ready for CTranslate2.
WHISPER_FILES = re.compile(r"model\.bin|(config|tokenizer|vocabulary)\.json|vocabulary\.txt")

_SHARD = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_QUANTIZATION = re.compile(
    r"(?<![A-Z0-9])([IT]?Q\d(?:_(?:K|\d|NL|XXS|XS|S|M|L|XL))*|BF16|FP?16|FP?32|MXFP4|NVFP4)(?![A-Z0-9])"
)
# A whole model may have MTP in the middle of its name.
_HEAD = re.compile(r"(^|/)mtp[-_./]|[-_.]mtp\.gguf$", re.IGNORECASE)
# Projectors and heads, with the kinds of head that hearthd cannot use.
_SIDE_FILE = re.compile(rf"mmproj|{_HEAD.pattern}|(^|/)(eagle3|dflash|dspark)[-_./]", re.IGNORECASE)

# Types are listed one by one, because repositories also hold some that only forks of llama.cpp can read.
_CHAT_ORDER = (
    *("Q4_K_M", "Q4_K_XL", "Q4_K_S", "Q4_K", "Q4_0", "IQ4_XS", "IQ4_NL", "MXFP4", "Q4_K_L", "Q4_1", "NVFP4"),
    *("Q5_K_M", "Q5_K_S", "Q5_K", "Q5_K_XL", "Q5_K_L", "Q5_0", "Q5_1"),
    *("Q6_K", "Q6_K_L", "Q6_K_XL", "Q8_0", "Q8_K_XL"),
    *("Q3_K_XL", "Q3_K_L", "Q3_K_M", "Q3_K", "IQ3_M", "Q3_K_S", "IQ3_S", "IQ3_XS", "IQ3_XXS"),
    *("TQ2_0", "Q2_0", "TQ1_0", "Q1_0"),  # These are for models that were trained with so few bits.
    *("F16", "BF16", "F32"),
    *("Q2_K_XL", "Q2_K_L", "Q2_K", "IQ2_M", "Q2_K_S", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S"),
)
# Embedding models are small, and their vectors are compared with ones made elsewhere.
_EMBEDDING_ORDER = ("F16", "Q8_0", "BF16", "F32", "Q6_K", "Q5_K_M", "Q4_K_M", *_CHAT_ORDER)


def shards(name: str) -> list[str]:
    """Every file of the model that `name` is a part of, in order."""
    match = _SHARD.search(name)
    if not match:
        return [name]
    count = int(match[1])
    return [_SHARD.sub(f"-{n:05}-of-{count:05}", name) for n in range(1, count + 1)] or [name]


def shard_paths(path: Path) -> list[Path]:
    return [path.with_name(shard) for shard in shards(path.name)]


def short_name(name: str) -> str:
    return re.sub(r"(?i)\.gguf$", "", _SHARD.sub("", PurePosixPath(name).name))


def quantization(name: str) -> str:
    tags = _QUANTIZATION.findall(name.upper())
    return re.sub("^FP", "F", tags[-1]) if tags else ""


def models_among(names: Iterable[str]) -> list[str]:
    """The first shard of each whole model, plainest name first."""
    models = {
        shards(name)[0]
        for name in names
        if name.lower().endswith(".gguf")
        and not _SIDE_FILE.search(name)
        and ("imatrix" not in name.lower() or quantization(name))
    }
    return sorted(models, key=lambda name: (len(name), name))


def different_models(listing: list[str]) -> list[str]:
    """One file for each model, however many quantizations of it there are."""
    files = models_among(listing)
    families = (_QUANTIZATION.sub("", short_name(name).upper()).removesuffix("UD-") for name in files)
    return sorted(dict(zip(families, files, strict=True)).values())


def choose_file(listing: list[str], tag: str, *, embedding: bool, location: str) -> str | None:
    """The GGUF that `tag` names, or else the best for a home server. None: convert the safetensors."""
    models = models_among(listing)
    convertible = "config.json" in listing and any(name.endswith(".safetensors") for name in listing)
    if not models and not convertible:
        raise HearthError(
            f"{location} holds neither a GGUF model nor safetensors with a config.json. Use a GGUF of the "
            "model: on huggingface.co, its page lists them under Quantizations.",
            code="model_not_found",
        )
    if models and not tag:
        order = _EMBEDDING_ORDER if embedding else _CHAT_ORDER
        return next((name for wanted in order for name in models if quantization(name) == wanted), models[0])
    matches = [name for name in models if short_name(name).upper() == short_name(tag).upper()]
    if wanted := quantization(tag):
        alike = [name for name in models if quantization(name) == wanted]
        # The tag may say more than the quantization, as UD-Q4_K_XL does.
        matches += [name for name in alike if tag.upper() in name.upper()]
        if tag.upper().replace("FP", "F") == wanted.replace("FP", "F"):
            matches += alike
    if matches:
        return matches[0]
    if convertible and (not tag or tag.upper() in IMPORT_TYPES):
        return None
    offered = {quantization(name) or short_name(name) for name in models}
    hint = ""
    if convertible:
        offered.update(IMPORT_TYPES)
        hint = " For another, use a GGUF of the model."
    raise HearthError(f"{location} has no {tag}. It offers {', '.join(sorted(offered))}.{hint}")


def is_ready_whisper(listing: list[str]) -> bool:
    return "model.bin" in listing and "tokenizer.json" in listing


def choose_voice(listing: list[str], wanted: str, location: str) -> str | None:
    """The file of the Piper voice that `wanted` names, or of the only one. None if there are no voices."""
    voices = {
        PurePosixPath(name).name.removesuffix(".onnx.json"): name.removesuffix(".json")
        for name in listing
        if name.endswith(".onnx.json")
    }
    if not voices:
        return None
    wanted = wanted.removesuffix(".json").removesuffix(".onnx").lower()
    exact = [name for name in voices if wanted in (name.lower(), voices[name].lower().removesuffix(".onnx"))]
    near = exact or sorted(name for name in voices if wanted in voices[name].lower())
    if len(near) == 1:
        return voices[near[0]]
    examples = near or difflib.get_close_matches(wanted, voices, 5, 0)
    problem = f"holds {len(near)} such voices" if near else f"has no voice {wanted}"
    raise HearthError(f"{location} {problem}. Name one after a colon, like {', '.join(examples[:8])}.")


def projectors_among(names: Iterable[str]) -> list[str]:
    """The best for a CPU first."""
    order = {"Q8_0": 0, "F16": 1, "BF16": 2}
    projectors = [name for name in names if "mmproj" in name.lower() and name.lower().endswith(".gguf")]
    return sorted(projectors, key=lambda name: (order.get(quantization(name), len(order)), name))


def heads_among(names: Iterable[str]) -> list[str]:
    """The smallest usual format first, since a head is only as useful as it is quick."""
    order = {"Q4_0": 0, "Q4_K_M": 1, "Q8_0": 2}
    heads = [name for name in names if _HEAD.search(name) and name.lower().endswith(".gguf")]
    return sorted(heads, key=lambda name: (order.get(quantization(name), len(order)), name))


def side_files_for(model: str, listing: list[str]) -> list[str]:
    """The model's projector and its drafting head, if the repository has them."""
    projectors = own(model, listing, projectors_among(listing))
    heads = own(model, listing, heads_among(listing))
    return projectors[:1] + heads[:1]


def own(model: str, listing: list[str], side_files: list[str]) -> list[str]:
    """Of a repository's side files, those that are not another model's, the likeliest first."""
    others = [name for name in models_among(listing) if _identity(name) != _identity(model)]
    above = PurePosixPath(model).parents

    def is_anothers(side_file: str) -> bool:
        folders_apart = set(PurePosixPath(side_file).parents).difference(above)
        return any(
            folders_apart.intersection(PurePosixPath(other).parents)
            or (named_for(side_file, other) and not named_for(side_file, model))
            for other in others
        )

    def likelihood(side_file: str) -> tuple[int, int]:
        shared_folders = set(PurePosixPath(side_file).parents).intersection(above)
        shared_name = len(family(side_file)) if named_for(side_file, model) else 0
        return shared_name, len(shared_folders)

    return sorted((name for name in side_files if not is_anothers(name)), key=likelihood, reverse=True)


def named_for(side_file: str, model: str) -> bool:
    return bool(family(side_file)) and family(model).startswith(family(side_file))


def _identity(model: str) -> str:
    """The same for every quantization of a model, even if each has a folder."""
    return family(re.sub(r"(?i)\bUD-", "", model).replace("/", "-"))


def family(name: str) -> str:
    """What a model's file and its side files have in common. It is empty for mmproj-model-f16.gguf."""
    return re.sub(
        r"^MTP|MTP$|MMPROJ|MODEL|VISION|[^A-Z0-9]", "", _QUANTIZATION.sub("", short_name(name).upper())
    )
