"""Speaks with a Piper voice."""

import json
import os
from collections.abc import Callable

import numpy as np

from hearthd.protocol.speech import SPEAKING_RATE, Speak
from hearthd.runtime.speech.normalizer import Normalizer
from hearthd.runtime.speech.phonemes import phonemes_of

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Otherwise onnxruntime reports to Microsoft, from its import on.
import onnxruntime

_PAUSE_SECONDS = 0.15  # After a sentence.
# In one run. A number or a row of symbols has very many phonemes, and memory grows with their square.
_MOST_PHONEMES = 600
_LOG_ERRORS_ONLY = 3
_PEAK = 0.9 * 32767  # Of the 16-bit output.


class Piper:
    def __init__(self, files: dict[str, bytes], threads: int) -> None:
        self._config = json.loads(files["voice.json"])
        language = self._config.get("language", {}).get("code") or self._config["espeak"]["voice"]
        self._normalizer = Normalizer(language)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = _LOG_ERRORS_ONLY
        options.enable_cpu_mem_arena = False  # The arena would keep the longest sentence's memory for good.
        options.add_session_config_entry("session.force_spinning_stop", "1")  # Another model may run next.
        self._session = onnxruntime.InferenceSession(files["voice.onnx"], options, ["CPUExecutionProvider"])
        self.run(Speak("Hi.", "", 1.0, True), lambda: True, shared=False)  # The first run is slow.

    def run(self, operation: Speak, go_on: Callable[[], bool], *, shared: bool) -> bytes | None:
        phonemes = phonemes_of(self._normalizer.normalize(operation.text), self._config)
        audio = b""
        for start in range(0, len(phonemes), _MOST_PHONEMES):
            if not go_on():
                return None
            audio += self._say(phonemes[start : start + _MOST_PHONEMES], operation)
        pause = _PAUSE_SECONDS / operation.speed if audio and phonemes[-1] in (".", "!", "?") else 0
        return audio + np.zeros(int(pause * SPEAKING_RATE), "<i2").tobytes()

    def _say(self, phonemes: list[str], operation: Speak) -> bytes:
        config = self._config
        usual = config["inference"]
        symbols = ["^", "_"]  # Piper's symbols: ^ begins, _ pads and $ ends.
        for phoneme in phonemes:
            symbols += [phoneme, "_"]
        symbols.append("$")
        ids = [number for symbol in symbols for number in config["phoneme_id_map"][symbol]]
        scales = usual["noise_scale"], usual["length_scale"] / operation.speed, usual["noise_w"]
        inputs = {
            "input": np.array([ids], np.int64),
            "input_lengths": np.array([len(ids)], np.int64),
            "scales": np.array(scales, np.float32),
        }
        if config.get("num_speakers", 1) > 1:
            speaker = config["speaker_id_map"].get(operation.speaker, config.get("default_speaker_id", 0))
            inputs["sid"] = np.array([speaker], np.int64)
        samples = self._session.run(None, inputs)[0].ravel()
        # Cutting or padding the spectrum changes the rate.
        count = round(len(samples) * SPEAKING_RATE / config["audio"]["sample_rate"])
        samples = np.fft.irfft(np.fft.rfft(samples), count)
        gain = _PEAK / max(0.01, np.abs(samples).max())
        audio: bytes = (samples * gain).astype("<i2").tobytes()
        return audio
