"""Sets a chat model up: its context, its template and its prompt cache."""

import contextlib
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any

from hearthd import machine
from hearthd.errors import HearthError
from hearthd.models.files import stamp
from hearthd.models.header import model_value
from hearthd.protocol.messages import ModelInfo
from hearthd.protocol.plans import RAM, Layout, Memory, total
from hearthd.runtime.chat_model import ChatModel
from hearthd.runtime.engine.cache.disk import Disk
from hearthd.runtime.engine.cache.tiers import PromptCache
from hearthd.runtime.llama import native
from hearthd.runtime.llama.context import Context
from hearthd.runtime.llama.devices import GPU, Device, is_cuda
from hearthd.runtime.llama.drafter_loader import DrafterLoader
from hearthd.runtime.llama.model import LlamaModel
from hearthd.runtime.llama.runner import ContextConfig, Runner, context_params
from hearthd.runtime.llama.vocab import Vocab
from hearthd.runtime.loader import Link, LlamaLoader
from hearthd.runtime.preparer import RequestPreparer, Vision
from hearthd.runtime.vision_loader import VisionLoader

log = logging.getLogger(__name__)

_BYTES_A_TOKEN = 1000  # For llama.cpp's tables, the grammars' and the sampler's, as measured on Gemma 4.
_SMALL_VOCABULARY = 50_000  # What hosting/memory.py sets aside for each process covers this many.


class ChatLoader(LlamaLoader[ChatModel]):
    longest_default = 65536
    can_stretch = True

    def parallel(self, model: LlamaModel) -> int:
        return self.settings.parallel or (4 if model.has_state_per_sequence else 8)

    def context_params(self, model: LlamaModel, context: int) -> Any:
        return context_params(self._config(model, context))

    def extras(self) -> list[Layout]:
        drafters = (True, False) if self._drafter_loader.wanted else (False,)
        places = (False, True) if self._vision_loader.size and self.placement.devices else (False,)
        # A GPU holds the output matrix before any layer.
        shortlists = (False,) if self.placement.devices else (True, False)
        return [
            Layout(0, drafter=drafter, projector_in_ram=place, shortlist=shortlist)
            for drafter, place, shortlist in product(drafters, places, shortlists)
        ]

    def other_memory(self, context: Context, layout: Layout) -> Memory:
        device = self._projector_device(layout)
        loader = self._drafter_loader
        projector = {device.name if device and device.kind == GPU else RAM: self._vision_loader.size}
        vocabulary = {RAM: _BYTES_A_TOKEN * max(0, context.vocab_size - _SMALL_VOCABULARY)}
        parts = [projector, vocabulary, {RAM: self.placement.shortlist_bytes(context.model, layout)}]
        if layout.drafter and loader.wanted:
            parts.append(loader.memory(context, self.context_params(context.model, layout.context), layout))
        return total(parts)

    def describe(self, model: LlamaModel) -> ModelInfo:
        vocab = Vocab(model)
        return self._info(vocab, self._preparer(model, vocab, self._load_vision(model)))

    def start(self, model: LlamaModel, link: Link) -> ChatModel:
        trained = self._value("context_length")
        if trained and self.plan.context > trained:
            log.warning("The model was trained for %d tokens: longer chats will get poor answers", trained)
        # Indexing the vocabulary and clearing the context's memory each take a while, on one core.
        with ThreadPoolExecutor(1) as thread, contextlib.ExitStack() as held:
            preparing = thread.submit(self._preparer, model, Vocab(model), self._load_vision(model))

            def before_timing_steps() -> None:
                preparing.result()
                held.enter_context(link.cpu)

            runner = self.runner(model, before_timing_steps)
        preparer = preparing.result()
        machine.trim_heap()  # The trial loads have freed whole vocabularies.
        info = self._info(runner.vocab, preparer)
        return ChatModel(runner, preparer, self._cache(link), link, info, drafts=self.settings.drafts)

    def runner(self, model: LlamaModel, allocated: Callable[[], object] = lambda: None) -> Runner:
        config = self._config(model, self.plan.context)
        layout = self.plan.layout
        loader = self._drafter_loader
        self.placement.give_shortlist(model, layout)
        runner = Runner(model, config, on_cpu=not layout.shares, allocated=allocated)
        if kernels := self.placement.own_kernels:
            kernels.order_keys(runner.context)
        runner.copies_weights = bool(layout.shares) and self.plan.uses_cpu
        on_cuda = any(map(is_cuda, layout.shares))
        runner.idle_cells_cost = on_cuda and not runner.context.attends_by_sequence
        if loader.wanted and layout.drafter and runner.can_draft:
            runner.drafter = loader.load(runner.context, context_params(config), layout)
        elif loader.wanted:
            loader.go_without("Memory is short." if runner.can_draft else "Its kind cannot undo a guess.")
        return runner

    def _value(self, key: str, default: Any = 0) -> Any:
        return model_value(self.placement.metadata, key, default)

    def _config(self, model: LlamaModel, context: int) -> ContextConfig:
        settings = self.settings
        parallel = self.parallel(model)
        # Every running answer needs a row of each batch, and a batch cannot exceed the context.
        if 2 * parallel > context:
            raise HearthError(f"--parallel {parallel} needs a --ctx of at least {2 * parallel}.")
        batch = max(settings.batch, 2 * parallel)
        threads = self.placement.threads
        return ContextConfig(context, parallel, batch, threads, settings.kv_type, self._has_own_attention())

    def _preparer(self, model: LlamaModel, vocab: Vocab, vision: Vision | None) -> RequestPreparer:
        path = self.settings.chat_template_file
        try:
            template = path.read_text("utf-8-sig") if path else None
        except (OSError, UnicodeError) as error:
            raise HearthError(f"--chat-template-file: cannot read {path}: {error}") from error
        return RequestPreparer(
            vocab,
            template or model.metadata("tokenizer.chat_template"),
            context=self.plan.context,
            max_output=self.settings.max_tokens,
            vision=vision,
            tool_template=None if template else model.metadata("tokenizer.chat_template.tool_use"),
        )

    def _projector_device(self, layout: Layout) -> Device | None:
        return None if layout.projector_in_ram else self.placement.beside(layout)

    @cached_property
    def _drafter_loader(self) -> DrafterLoader:
        return DrafterLoader(self.spec, self.placement)

    @cached_property
    def _vision_loader(self) -> VisionLoader:
        return VisionLoader(self.spec, self.placement.threads)

    def _load_vision(self, model: LlamaModel) -> Vision | None:
        batch = min(self._config(model, self.plan.context).batch, self.plan.context)
        return self._vision_loader.load(model, self._projector_device(self.plan.layout), batch)

    def _info(self, vocab: Vocab, preparer: RequestPreparer) -> ModelInfo:
        return replace(
            self.common_info(),
            template=preparer.template_source,
            thinks=preparer.thinks,
            has_thinking_switch=preparer.has_thinking_switch,
            always_thinks=preparer.always_thinks,
            sees=preparer.sees,
            projector_problem=self._vision_loader.problem,
            fills_in=vocab.fim_middle is not None,
        )

    def _cache(self, link: Link) -> PromptCache:
        settings = self.settings
        budget = link.cache_budget
        disk = None
        try:
            disk = Disk(link.cache_folder) if budget.disk else None
        except OSError as error:
            log.warning("No prompt cache on disk: cannot use %s: %s", link.cache_folder, error.strerror)
        # Some models switch their position encoding with the context's size.
        original = self._value("rope.scaling.original_context_length")
        stretched = bool(original and self.plan.context > original)
        adapter = settings.lora and (stamp([settings.lora]), settings.lora_scale)
        identity = (self.file.fingerprint, adapter, settings.kv_type, stretched, native.library_version())
        return PromptCache(repr(identity), budget.ram, disk, budget.disk)

    def _has_own_attention(self) -> bool:
        """Mirrors Op::supported in kernels/attention.h. F32 is converted to F16 before that check."""
        heads = self._value("attention.head_count")
        most_heads = max(heads, default=0) if isinstance(heads, list) else heads
        usual = self._value("embedding_length") // most_heads if most_heads else 0
        odd_heads = any(self._value(f"attention.{part}_length", usual) % 16 for part in ("key", "value"))
        return (
            self.placement.own_kernels is not None
            and self.settings.kv_type != "q4_0"
            and not (self._value("attention.max_alibi_bias") or odd_heads)
        )
