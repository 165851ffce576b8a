"""The `worker` command: lends this machine to a server through llama.cpp's own RPC worker."""

import ctypes
import ipaddress
import logging
import signal
import socket
import threading
import time

from hearthd import machine
from hearthd.errors import HearthError
from hearthd.http import transport
from hearthd.ops import systemd
from hearthd.runtime.llama import devices, native, rpc
from settings import Settings

log = logging.getLogger(__name__)

PORT = 50052  # llama.cpp's usual port.


def run(settings: Settings, host: str, port: int) -> None:
    rpc.require_support()
    if ":" in host:
        raise HearthError("--host: llama.cpp's worker speaks only IPv4. Give an IPv4 address.")
    # llama.cpp resolves no name, picks no port and gives no reason for a failure, so try the address first.
    with transport.bind(host, port) as trial:
        host, port = trial.getsockname()
    present = devices.all_devices()
    lent = devices.choose_devices(settings.device, present)
    lent = lent or [device for device in present if device.kind == devices.CPU]
    threads = settings.threads or machine.thread_count()

    text = ctypes.c_char_p
    size = ctypes.c_size_t
    serve = native.ggml("ggml_backend_rpc_start_server", None, text, text, size, size, ctypes.c_void_p)
    pointers = (ctypes.c_void_p * len(lent))(*(device.pointer for device in lent))
    arguments = (f"{host}:{port}".encode(), None, threads, len(lent), pointers)
    thread = threading.Thread(target=serve, args=arguments, daemon=True)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # There is nothing to save, and C cannot be asked to stop.
    thread.start()

    if ipaddress.ip_address(host).is_loopback:
        reach = "Only this machine can reach the worker; --host opens it to others"
    else:
        reach = "Whoever reaches this port can run code on this machine: let only the server through"
    log.warning("The RPC protocol has no authentication or encryption. %s", reach)
    while thread.is_alive() and not _answers(host, port):
        time.sleep(0.05)
    if thread.is_alive():
        names = ", ".join(device.name for device in lent)
        log.info("The worker is listening on %s:%d with %s, threads %d", host, port, names, threads)
        systemd.notify("READY=1", f"STATUS=working on {host}:{port}")
    thread.join()
    raise HearthError(f"the worker stopped: {'; '.join(native.start()) or 'no reason was given'}")


def _answers(host: str, port: int) -> bool:
    try:
        socket.create_connection(("127.0.0.1" if host == "0.0.0.0" else host, port), 1).close()
    except OSError:
        return False
    return True
