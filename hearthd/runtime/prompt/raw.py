"""Builds the prompt of a plain completion. Control tokens in its text are meant as such."""

from hearthd.errors import HearthError
from hearthd.protocol.requests import GenerationRequest
from hearthd.runtime.llama.vocab import Vocab
from hearthd.runtime.prompt.builder import Prompt, with_bos
from hearthd.runtime.prompt.escaping import ControlTokenEscaper, Encoded
from hearthd.runtime.prompt.pictures import PictureCells, encode_with

# More than prose ever averages. Text that cannot fit even at this rate is dropped without being tokenized.
_CHARACTERS_A_TOKEN = 12


class RawPromptBuilder:
    def __init__(self, vocab: Vocab, escaper: ControlTokenEscaper) -> None:
        self._vocab = vocab
        self._escaper = escaper

    def prompt(self, request: GenerationRequest, limit: int | None, pictures: PictureCells = ()) -> Prompt:
        if isinstance(request.prompt, tuple):
            self._vocab.check(request.prompt, "prompt")
            memory = self._encode(request.memory, limit, pictures)
            return self._framed(request, [*memory.tokens, *request.prompt], memory.whole, limit)
        encoded = self._encode(request.memory + (request.prompt or ""), limit, pictures)
        return self._framed(request, encoded.tokens, encoded.whole, limit)

    def trimmed(
        self, request: GenerationRequest, whole: Prompt, budget: int, limit: int, pictures: PictureCells = ()
    ) -> Prompt:
        """Drop the prompt's start in large steps, so that the next requests cut at the same place."""
        memory = self._encode(request.memory, limit, pictures)
        free = budget - len(self._framed(request, memory.tokens, memory.whole, limit).tokens)
        if free < 1:
            return whole
        unread = 0
        if isinstance(request.prompt, str):
            stride = _CHARACTERS_A_TOKEN * budget
            start = max(len(request.prompt) // stride - 1, 0) * stride
            tokens = self._escaper.encode_raw(request.prompt[start:]).tokens
            unread = start * len(tokens) // max(len(request.prompt) - start, 1)
        else:
            tokens = list(request.prompt or ())
        step = max(free // 4, 1)
        excess = max(len(tokens) - free, 0)
        cut = (excess + step - 1) // step * step  # Rounded up to whole steps.
        kept = self._framed(request, memory.tokens + tokens[cut:], True, limit)
        return Prompt(kept.tokens, dropped_tokens=unread + cut + kept.dropped_tokens)

    def _encode(self, text: str, limit: int | None, pictures: PictureCells) -> Encoded:
        return encode_with(
            pictures, text, lambda piece, later: self._escaper.encode_raw(piece, limit, continued=later)
        )

    def _other_files(self, files: tuple[tuple[str, str], ...], limit: int | None) -> list[int]:
        """Files as code models see a repository in training. The last are kept, in half the context."""
        vocab = self._vocab
        tokens: list[int] = []

        def heading(name: str) -> list[int]:
            if vocab.fim_file is None:
                return vocab.tokenize(f"\n\n--- {name} ---\n\n", special=False)
            return [vocab.fim_file, *vocab.tokenize(f"{name}\n", special=False)]

        for name, text in reversed(files):
            file = heading(name) + self._escaper.encode(self._escaper.mark(text), limit).tokens
            if limit and len(tokens) + len(file) > limit // 2:
                continue
            tokens = file + tokens
        if tokens and vocab.fim_repository is not None:
            tokens = [vocab.fim_repository, *vocab.tokenize("project\n", special=False), *tokens]
        return tokens + heading("current") if tokens else []

    def _suffix(self, request: GenerationRequest, limit: int | None) -> tuple[Encoded, int]:
        """The suffix's tokens, and about how many were cut. An editor sends all that follows the cursor."""
        if request.files is None or not limit:
            return self._escaper.encode_raw(request.suffix, limit), 0
        near = request.suffix[: _CHARACTERS_A_TOKEN * limit // 4]
        tokens = self._escaper.encode_raw(near).tokens
        kept = tokens[: limit // 4]
        estimated_total = len(tokens) * len(request.suffix) // max(len(near), 1)
        return Encoded(kept), estimated_total - len(kept)

    def _framed(
        self, request: GenerationRequest, tokens: list[int], whole: bool, limit: int | None
    ) -> Prompt:
        vocab = self._vocab
        cut = 0
        if request.suffix or request.files is not None:
            if vocab.fim_prefix is None or vocab.fim_suffix is None or vocab.fim_middle is None:
                raise HearthError(
                    "This model has no fill-in-the-middle tokens, so it cannot use suffix or /infill. "
                    "Leave suffix out, or serve a code model.",
                    param="suffix",
                )
            suffix, cut = self._suffix(request, limit)
            tokens = [
                *self._other_files(request.files or (), limit),
                vocab.fim_prefix,
                *tokens,
                vocab.fim_suffix,
                *suffix.tokens,
                vocab.fim_middle,
            ]
            whole = whole and suffix.whole
        if not tokens and vocab.bos is not None:
            tokens = [vocab.bos]
        return Prompt(with_bos(vocab, tokens), whole, dropped_tokens=cut)
