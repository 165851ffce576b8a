"""Sets a chat model up: its context, its template and its prompt cache."""

import contextlib
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hearthd.errors import HearthError
from hearthd.models.files import stamp
from hearthd.models.header import model_value, read_metadata
from hearthd.protocol.messages import ModelInfo
from hearthd.protocol.plans import RAM, Layout, Memory
from hearthd.runtime.chat_model import ChatModel
from hearthd.runtime.engine.cache.disk import Disk
from hearthd.runtime.engine.cache.tiers import PromptCache
from hearthd.runtime.llama import native
from hearthd.runtime.llama.devices import Device
from hearthd.runtime.llama.kernels import plugin
from hearthd.runtime.llama.runner import ContextConfig, Runner, context_params
from hearthd.runtime.llama.vocab import Vocab
from hearthd.runtime.loader import Link, Loader
from hearthd.runtime.preparer import RequestPreparer, Sight

if TYPE_CHECKING:  # Only a vision model loads mtmd.
    from hearthd.runtime.llama.projector import ProjectorConfig

log = logging.getLogger(__name__)

# Pictures are scaled down to this before the projector scales them further.
_PIXELS_A_TOKEN = 64 * 64  # SmolVLM's, which is the most.
_LEAST_PIXELS = 896 * 896  # Gemma 3 takes this size whatever the budget.


class ChatLoader(Loader[ChatModel]):
    longest_default = 65536
    can_stretch = True

    def parallel(self, model: native.Model) -> int:
        return self.settings.parallel or (4 if model.has_state_per_sequence else 8)

    def context_params(self, model: native.Model, context: int) -> Any:
        return context_params(self._config(model, context))

    def other_memory(self, layout: Layout) -> Memory:
        device = self._projector_device(layout)
        return {device.name if device else RAM: self._projector_bytes}

    def describe(self, model: native.Model) -> ModelInfo:
        vocab = Vocab(model)
        return self._info(vocab, self._preparer(model, vocab))

    def start(self, model: native.Model, link: Link) -> ChatModel:
        trained = self._value("context_length")
        if trained and self.plan.context > trained:
            log.warning("The model was trained for %d tokens: longer chats will get poor answers", trained)
        config, on_cpu = self._config(model, self.plan.context), not self.plan.layout.shares
        # Indexing the vocabulary and clearing the context's memory each take a while, on one core.
        with ThreadPoolExecutor(1) as thread, contextlib.ExitStack() as turn:
            preparing = thread.submit(self._preparer, model, Vocab(model))

            def before_timing_steps() -> None:
                preparing.result()
                turn.enter_context(link.turns)

            runner = Runner(model, config, on_cpu=on_cpu, allocated=before_timing_steps)
        preparer = preparing.result()
        info = self._info(runner.vocab, preparer)
        return ChatModel(runner, preparer, self._cache(link), link, info, drafts=self.settings.drafts)

    def _value(self, key: str, default: Any = 0) -> Any:
        return model_value(self.placement.metadata, key, default)

    def _config(self, model: native.Model, context: int) -> ContextConfig:
        settings, parallel = self.settings, self.parallel(model)
        # Every running answer needs a row of each batch, and a batch cannot exceed the context.
        if 2 * parallel > context:
            raise HearthError(f"--parallel {parallel} needs a --ctx of at least {2 * parallel}.")
        batch, threads = max(settings.batch, 2 * parallel), self.placement.threads
        return ContextConfig(context, parallel, batch, threads, settings.kv_type, self._has_own_attention())

    def _preparer(self, model: native.Model, vocab: Vocab) -> RequestPreparer:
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
            sight=self._sight(model),
            tool_template=None if template else model.metadata("tokenizer.chat_template.tool_use"),
        )

    def _projector_device(self, layout: Layout) -> Device | None:
        """A GPU of this machine that holds the whole model. Otherwise its room is better spent on layers."""
        local = [
            each for each in self.placement.devices if each.name in layout.shares and each.name[:3] != "RPC"
        ]
        whole = layout.gpu_layers >= self.placement.layers and not layout.cpu_experts
        return local[-1] if local and whole else None

    def _projector_config(self, path: Path, device: Device | None = None) -> "ProjectorConfig":
        from hearthd.runtime.llama.projector import ProjectorConfig

        tokens = min(self.settings.picture_tokens, self.settings.batch)
        return ProjectorConfig(
            path,
            f"{stamp([path])} {tokens}",
            tokens,
            self.placement.threads,
            device.pointer if device else None,
        )

    @cached_property
    def _projector_bytes(self) -> int:
        """0 if the model cannot see. A bad projector costs it only its sight, unless it was named."""
        if not (path := self.spec.projector):
            return 0
        try:
            metadata = read_metadata(path)
            if not metadata.get("clip.has_vision_encoder"):
                raise HearthError(f"{path} is not a vision projector. Its name usually has mmproj in it.")
            from hearthd.runtime.llama import projector
        except (HearthError, OSError, RuntimeError) as error:
            if isinstance(error, HearthError) and self.settings.projector:
                raise
            fix = (
                ""
                if isinstance(error, HearthError)
                else ". Build llama-cpp-python with mtmd, as `make run` does"
            )
            log.warning("%s cannot see: %s%s", self.file.name, error, fix)
            return 0
        if not (size := projector.memory_of(self._projector_config(path))):
            log.warning("%s cannot see: llama.cpp cannot load %s", self.file.name, path)
        return size

    def _sight(self, model: native.Model) -> Sight | None:
        if not (self.spec.projector and self._projector_bytes):
            return None
        from hearthd.runtime.llama.projector import Projector

        config = self._projector_config(self.spec.projector, self._projector_device(self.plan.layout))
        batch = min(self._config(model, self.plan.context).batch, self.plan.context)
        return Sight(
            max(_LEAST_PIXELS, config.tokens * _PIXELS_A_TOKEN), Projector(model, config, batch).segments
        )

    def _info(self, vocab: Vocab, preparer: RequestPreparer) -> ModelInfo:
        return replace(
            self.common_info(),
            template=preparer.template_source,
            thinks=preparer.thinks,
            sees=self._projector_bytes > 0,
            fills_in=vocab.fim_middle is not None,
        )

    def _cache(self, link: Link) -> PromptCache:
        settings, budget, disk = self.settings, link.cache_budget, None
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
        """As Op::supported in kernels/attention.h decides. F32 is converted to F16 before it gets there."""
        heads = self._value("attention.head_count")
        most_heads = max(heads, default=0) if isinstance(heads, list) else heads
        usual = self._value("embedding_length") // most_heads if most_heads else 0
        odd_heads = any(self._value(f"attention.{part}_length", usual) % 16 for part in ("key", "value"))
        return (
            self.placement.kernels != plugin.STOCK
            and self.settings.kv_type != "q4_0"
            and not (self._value("attention.max_alibi_bias") or odd_heads)
        )
