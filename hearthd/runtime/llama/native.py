"""Starts llama.cpp, captures its log, and calls its C functions."""

import contextlib
import ctypes
import logging
import re
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import llama_cpp

log = logging.getLogger("hearthd.llama")

VERSION: str = llama_cpp.__version__


# ggml_log_level
_LOG_WARNING = 3
_LOG_ERROR = 4

_MOST_WARNINGS = 20
_OMP_PAUSE_SOFT = 1
# Warnings that sound models cause, or that hearthd gives in its own words.
# The first three are what llama.cpp says when a cancel cuts a step short.
_ROUTINE = re.compile(
    r"failed with error 1$|compute status: 1$|removing memory module entries|"
    r"n_ctx_train|control-looking|special_eo|full-size SWA|rounding|non-consecutive|default pooling|"
    r"over K/V rows"
)


def keeping_gil(function: Any) -> Any:
    """The same C function, called without releasing the GIL.

    Taking the GIL back from a busy thread costs milliseconds, which would dwarf a call that takes
    nanoseconds and is made for every token.
    """
    address = ctypes.cast(function, ctypes.c_void_p).value
    assert address is not None
    return ctypes.PYFUNCTYPE(function.restype, *function.argtypes)(address)


class _Log(logging.Handler):
    """Logs llama.cpp's warnings, once each, and the rest at debug level. Keeps its last errors to quote.

    llama.cpp keeps its callbacks for the life of the process. This object holds them, and is attached to
    the logger so that it lives as long.
    """

    def __init__(self) -> None:
        super().__init__()
        self.errors: deque[str] = deque(maxlen=3)
        self.callback = llama_cpp.llama_log_callback(self._write)
        self.abort_callback: object = None
        self.quiet = self.attends_by_sequence = False
        self._warned: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        """Records go on to the root logger's handlers."""

    def _write(self, level: int, text: bytes, _: object) -> None:
        line = text.decode(errors="replace").strip()
        if level == _LOG_ERROR:
            self.errors.append(line)
        self.attends_by_sequence |= line.endswith("over K/V rows enabled")
        if self.quiet:
            return
        warns = level in (_LOG_WARNING, _LOG_ERROR) and not _ROUTINE.search(line)
        if warns and line not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(line)
            log.warning("llama.cpp: %s", line)
        elif len(line) > 1:
            log.debug("%s", line)


def start() -> deque[str]:
    """Start the library if need be. Returns its latest error lines, which it keeps up to date."""
    return captured_log().errors


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Silence llama.cpp for a trial, whose log the real load would repeat or make irrelevant."""
    capture = captured_log()
    capture.quiet = True
    try:
        yield
    finally:
        capture.quiet = False


def log_callback() -> Any:
    return captured_log().callback


def captured_log() -> _Log:
    for handler in log.handlers:
        if isinstance(handler, _Log):
            return handler
    capture = _Log()
    log.addHandler(capture)
    llama_cpp.llama_log_set(capture.callback, ctypes.c_void_p())
    llama_cpp.llama_backend_init()
    return capture


def ggml(name: str, result: Any, *arguments: Any) -> Any:
    """A ggml function. The Python package has no bindings for these, but libllama links to them."""
    return ctypes.CFUNCTYPE(result, *arguments)((name, llama_cpp.llama_cpp._lib))


def on_abort(report: Callable[[str], None]) -> None:
    """`report` gets the cause when llama.cpp is about to end the process."""

    def aborting(message: bytes) -> None:
        cause = message.decode(errors="replace").strip()
        report("a worker was lost. Start it again" if "Remote RPC server" in cause else cause)

    capture = captured_log()
    capture.abort_callback = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(aborting)
    ggml("ggml_set_abort_callback", ctypes.c_void_p, ctypes.c_void_p)(capture.abort_callback)


def end_idle_threads() -> None:
    """OpenMP's threads spin for up to 20 ms after a step, on cores that another model may need.

    The next step starts new ones. A build without OpenMP keeps no threads between steps.
    """
    if pause := getattr(llama_cpp.llama_cpp._lib, "omp_pause_resource_all", None):
        pause(_OMP_PAUSE_SOFT)


def library_version() -> str:
    return f"{VERSION} {llama_cpp.llama_version().decode()}"


def build_features() -> list[str]:
    """The instruction sets and options that llama.cpp was compiled with."""
    return re.findall(r"(\w+) = 1\b", llama_cpp.llama_print_system_info().decode())
