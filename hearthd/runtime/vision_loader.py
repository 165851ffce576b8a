"""Finds out whether a chat model can see with its projector, and sets that up."""

import contextlib
import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from hearthd import machine
from hearthd.errors import HearthError
from hearthd.models.files import digest, read_json, stamp, write_json
from hearthd.models.header import read_metadata
from hearthd.protocol.messages import ProcessSpec
from hearthd.runtime.llama import native
from hearthd.runtime.llama.devices import Device
from hearthd.runtime.llama.model import LlamaModel
from hearthd.runtime.preparer import Vision

if TYPE_CHECKING:  # Only a vision model loads mtmd.
    from hearthd.runtime.llama.projector import ProjectorConfig

log = logging.getLogger(__name__)

# Pictures are scaled down to this before the projector scales them further.
_PIXELS_A_TOKEN = 64 * 64  # SmolVLM's, which is the most.
_LEAST_PIXELS = 896 * 896  # Gemma 3 takes this size whatever the budget.
_RECORD_VERSION = 1


class VisionLoader:
    """A bad projector costs the model only its vision. Naming a file that is no projector is an error."""

    def __init__(self, spec: ProcessSpec, threads: int) -> None:
        self._spec = spec
        self._config: ProjectorConfig | None = None
        self.size = 0  # The memory that the projector takes once a picture has loaded it.
        self.problem = ""
        if spec.projector and self._is_projector(spec.projector):
            self._measure(spec.projector, threads)

    def load(self, model: LlamaModel, device: Device | None, batch: int) -> Vision | None:
        """None if the model cannot see."""
        if not (self._config and self._matches(model, self._config)):
            return None
        from hearthd.runtime.llama.projector import Projector

        config = replace(self._config, device=device, size=self.size)
        most_pixels = max(_LEAST_PIXELS, config.tokens * _PIXELS_A_TOKEN)
        return Vision(most_pixels, Projector(model, config, batch).segments)

    def _is_projector(self, path: Path) -> bool:
        try:
            if not read_metadata(path).get("clip.has_vision_encoder"):
                raise HearthError(f"{path} is not a vision projector. Its name usually has mmproj in it.")
        except HearthError as error:
            if self._spec.settings.projector:
                raise
            self._give_up(error.message)
        return not self.problem

    def _measure(self, path: Path, threads: int) -> None:
        try:
            from hearthd.runtime.llama import projector
        except (OSError, RuntimeError) as error:
            self._give_up(f"{error}. Build llama-cpp-python with mtmd, as `make run` does.")
            return
        tokens = min(self._spec.settings.picture_tokens, self._spec.settings.batch)
        try:
            wanted = projector.ProjectorConfig(path, f"{stamp([path])} {tokens}", tokens, threads)
            self._config, self.size = projector.measure(wanted)
        except HearthError as error:
            self._give_up(error.message)

    def _matches(self, model: LlamaModel, config: "ProjectorConfig") -> bool:
        """The check reads the whole projector, so a pair that has passed is remembered."""
        from hearthd.runtime.llama import projector

        pair = digest(self._spec.file.fingerprint, stamp([config.path]), native.library_version())
        name = digest(str(self._spec.file.path), str(config.path))
        record = machine.cache_home() / "projectors" / f"{name}.json"
        if read_json(record, _RECORD_VERSION).get("passed") == pair:
            return True
        if machine.available_memory() < 2 * self.size:  # No room is set aside for the check.
            return True
        try:
            projector.check(model, config)
        except HearthError as error:
            self._give_up(error.message)
            return False
        with contextlib.suppress(OSError):
            write_json(record, _RECORD_VERSION, passed=pair)
        return True

    def _give_up(self, problem: str) -> None:
        self.problem = problem
        log.warning("%s cannot see. %s", self._spec.file.name, problem)
