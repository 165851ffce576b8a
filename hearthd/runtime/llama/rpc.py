"""Reaches workers: other machines that hold layers, through llama.cpp's RPC backend."""

import ctypes
import socket
import struct
from collections.abc import Sequence
from contextlib import ExitStack

import llama_cpp

from hearthd.errors import HearthError
from hearthd.runtime.llama import native
from hearthd.runtime.llama.devices import Device, describe
from hearthd.runtime.llama.native import ggml

_PATIENCE_SECONDS = 5
_HELLO = struct.pack("<BQ24x", 14, 24)  # The command, its length, and no wish for another transport.
_HELLO_REPLY_BYTES = 28


def require_support() -> None:
    native.start()
    if not llama_cpp.llama_supports_rpc():
        raise HearthError(
            "this build of llama-cpp-python has no RPC support. Reinstall it with CMAKE_ARGS=-DGGML_RPC=ON "
            "(docs/deploy.md has the command)."
        )


def worker_devices(endpoints: Sequence[str]) -> list[Device]:
    if not endpoints:
        return []
    require_support()
    # llama.cpp would wait for ever on a silent peer. A worker serves one connection at a time, so holding
    # every connection open also finds a worker that is listed under two names.
    with ExitStack() as connections:
        for endpoint in endpoints:
            connections.enter_context(greet(endpoint))
    return [device for endpoint in endpoints for device in _devices_at(endpoint)]


def greet(endpoint: str) -> socket.socket:
    """An open connection to a worker that has answered."""
    host, _, port = endpoint.rpartition(":")
    try:
        # llama.cpp speaks only IPv4.
        sock = socket.create_connection((socket.gethostbyname(host), int(port)), _PATIENCE_SECONDS)
    except (OSError, UnicodeError) as error:
        raise HearthError(
            f"--rpc: cannot reach {endpoint}: {getattr(error, 'strerror', None) or error}. Start "
            "`python app.py worker --host ADDRESS` on that machine, and check its firewall."
        ) from error
    problem = "is not a worker of this llama.cpp version. Check the port, and run one version everywhere"
    try:
        sock.sendall(_HELLO)
        with sock.makefile("rb") as reply:
            if reply.read(8) == struct.pack("<Q", _HELLO_REPLY_BYTES) and reply.read(_HELLO_REPLY_BYTES):
                return sock
    except TimeoutError:
        problem = (
            "does not answer. It is not a worker, or is listed twice, or is in use: a worker serves one "
            "server at a time. Restart it if its last server vanished"
        )
    except OSError:
        pass
    sock.close()
    raise HearthError(f"--rpc: {endpoint} {problem}.")


def _devices_at(endpoint: str) -> list[Device]:
    handle = ctypes.c_void_p
    size = ctypes.c_size_t
    errors = native.start()
    errors.clear()
    worker = ggml("ggml_backend_rpc_add_server", handle, ctypes.c_char_p)(endpoint.encode())
    if not worker:
        cause = errors[0] if errors else "it has no devices"
        raise HearthError(f"--rpc: cannot use {endpoint}: {cause}. Run one version of hearthd everywhere.")
    count = ggml("ggml_backend_reg_dev_count", size, handle)(worker)
    device = ggml("ggml_backend_reg_dev_get", handle, handle, size)
    return [describe(device(worker, number)) for number in range(count)]
