"""The child process that runs llama.cpp's quantizer for models/convert/quantize.py."""

import ctypes
import os

import llama_cpp

from hearthd import machine
from hearthd.child import Channel
from hearthd.runtime.llama import native

_BUFFER_BYTES = 64 << 20  # The default would hold a whole embedding table as floats.


def serve(channel: Channel) -> None:
    """Takes two paths. Sends the cause of a failure, or an empty string."""
    source, target = channel.receive()
    os.nice(19)  # The server may be answering meanwhile.
    errors = native.start()
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M
    params.nthread = machine.thread_count()
    params.max_buf_size = _BUFFER_BYTES
    with native.quietly():
        status = llama_cpp.llama_model_quantize(
            os.fsencode(source), os.fsencode(target), ctypes.pointer(params)
        )
    if status:
        channel.send("; ".join(errors) or f"error {status}")
        return
    with target.open("rb") as file:
        os.fsync(file.fileno())
    channel.send("")
