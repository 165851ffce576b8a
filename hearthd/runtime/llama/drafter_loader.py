"""Finds a chat model's draft model or head, plans its memory and loads it."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import llama_cpp

from hearthd.errors import HearthError
from hearthd.models.header import model_value, read_metadata
from hearthd.models.names import heads_among
from hearthd.protocol.messages import ProcessSpec
from hearthd.protocol.plans import RAM, Layout, Memory, total
from hearthd.runtime.llama import drafters, footprint
from hearthd.runtime.llama.context import Context
from hearthd.runtime.llama.model import LlamaModel
from hearthd.runtime.llama.placement import Placement

log = logging.getLogger(__name__)

_SHARING = "gemma4-assistant"  # The architecture of a head that attends to the model's own cells.
# Architectures whose head is inside the model's file. Other heads need wiring that has not been checked
# against llama.cpp's.
_INSIDE = ("qwen35", "qwen35moe")
_PADDING = 128  # Tokens by which the sizes of one family's vocabularies differ.


class DrafterLoader:
    """A bad head costs only speed. A draft model that the owner has named is an error if it cannot serve."""

    def __init__(self, spec: ProcessSpec, placement: Placement) -> None:
        self._placement = placement
        self._name = spec.file.name
        settings = spec.settings
        named = settings.draft_model
        self._is_named = bool(named)
        self._path: Path | None = None
        self._dry_loaded: dict[object, LlamaModel] = {}
        self.wanted = False
        if not settings.drafts or named == "none":
            return
        metadata = placement.metadata
        if named:
            self._path = _located(named, settings.state_dir)
        elif metadata.get("general.architecture") in _INSIDE and model_value(
            metadata, "nextn_predict_layers"
        ):
            self.wanted = True
        else:
            self._path = spec.file.head
        if self._path:
            self.wanted = True
            with self._tolerantly():
                metadata = read_metadata(self._path)
        architecture = metadata.get("general.architecture")
        self._sharing = architecture == _SHARING
        self._is_head = not named or self._sharing or bool(self._path and heads_among([self._path.name]))
        if self.wanted and self._is_head and architecture not in (*_INSIDE, _SHARING):
            with self._tolerantly():
                raise HearthError(f"hearthd cannot use the heads of {architecture} models.")

    @property
    def _has_own_logits(self) -> bool:
        """A head inside the model uses the model's shortlist, and Gemma's is too narrow to gain from one."""
        return self._path is not None and not self._sharing

    def memory(self, target: Context, params: Any, layout: Layout) -> Memory:
        """The drafter's memory. The weights of a head inside the model are counted with the model."""
        with self._tolerantly():
            model = target.model
            if self._path:
                device = self._placement.beside(layout)
                if device not in self._dry_loaded:
                    self._dry_loaded[device] = self._placement.load_beside(self._path, layout, dry=True)
                    self._check(self._dry_loaded[device], target.model)
                model = self._dry_loaded[device]
            with contextlib.closing(Context(model, self._params(target, params))) as context:
                needs = footprint.breakdown(context, with_weights=bool(self._path))[0]
            shortlist = self._placement.shortlist_bytes(model, layout) if self._has_own_logits else 0
            return total([needs, {RAM: shortlist}])
        return {}  # `_tolerantly` has swallowed a failure, and there will be no drafter.

    def load(self, target: Context, params: Any, layout: Layout) -> drafters.DraftModel | None:
        for model in self._dry_loaded.values():
            model.close()
        with self._tolerantly():
            model = self._placement.load_beside(self._path, layout) if self._path else target.model
            self._check(model, target.model)
            if self._has_own_logits:
                self._placement.give_shortlist(model, layout)
            head_class = drafters.SharingHead if self._sharing else drafters.Head
            drafter_class = head_class if self._is_head else drafters.DraftModel
            context = Context(model, self._params(target, params), adapted=False)
            drafter = drafter_class(context, target)
            drafter.measure()
            log.info("%s drafts with %s", self._name, self._path.name if self._path else "its own head")
            return drafter
        return None

    def go_without(self, reason: str) -> None:
        self.wanted = False
        what = "draft model" if self._is_named else "head"
        log.warning(
            "%s goes on without its %s, which would only make it faster. %s", self._name, what, reason
        )

    @contextlib.contextmanager
    def _tolerantly(self) -> Iterator[None]:
        try:
            yield
        except HearthError as error:
            if self._is_named:
                raise HearthError(f"--draft-model: {error.message}", code="bad_draft_model") from error
            self.go_without(error.message)

    def _params(self, target: Context, params: Any) -> Any:
        """Adapt the model's context parameters for the drafter, in place."""
        if self._is_head:
            params.ctx_type = llama_cpp.LLAMA_CONTEXT_TYPE_MTP
            params.ctx_other = target.pointer
        if self._sharing:
            params.n_batch = params.n_ubatch = params.n_seq_max
        else:
            params.n_ctx = drafters.CELLS
            params.n_seq_max = 2
            params.swa_full = True
            params.n_batch = params.n_ubatch = drafters.OPENING
            params.type_k = params.type_v = llama_cpp.GGML_TYPE_F16
        params.n_outputs_max = params.n_seq_max
        return params

    def _check(self, model: LlamaModel, target: LlamaModel) -> None:
        """Refuse a drafter that does not suit the model. llama.cpp would abort on a head of another shape."""
        if model is target:
            return
        vocab = llama_cpp.llama_model_get_vocab(model.pointer)
        target_vocab = llama_cpp.llama_model_get_vocab(target.pointer)
        size = llama_cpp.llama_vocab_n_tokens(vocab)
        target_size = llama_cpp.llama_vocab_n_tokens(target_vocab)
        common_size = min(size, target_size)
        text_of = llama_cpp.llama_vocab_get_text
        # Some conversions rename a few special tokens. That can only cost a guess.
        sample = range(0, common_size, max(1, common_size // 2000))
        unlike = [token for token in sample if text_of(vocab, token) != text_of(target_vocab, token)]
        if abs(size - target_size) > _PADDING or len(unlike) > len(sample) // 100:
            if size == target_size:
                cause = f"token {unlike[0]} differs"
            else:
                cause = f"{size:,} tokens for {target_size:,}"
            raise HearthError(
                f"{model.path.name} has another vocabulary than {self._name} ({cause}). Choose a small "
                "model of the same family."
            )
        width = llama_cpp.llama_model_n_embd_out(model.pointer)
        target_width = llama_cpp.llama_model_n_embd_out(target.pointer)
        family = (model.metadata("general.architecture") or "").removesuffix("-assistant")
        if self._is_head and (width != target_width or family != target.metadata("general.architecture")):
            raise HearthError(f"{model.path.name} is the head of another model.")


def _located(source: str, state_dir: Path) -> Path:
    from hearthd.models import catalog, find

    try:
        return find.require_kind(catalog.locate(source, state_dir, find.refuse_to_fetch)[0], "chat").path
    except find.NotFetchedError:
        raise HearthError(f"--draft-model: {source} is not here. Set it again, which fetches it.") from None
