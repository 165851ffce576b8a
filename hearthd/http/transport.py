"""The listening socket, and its address."""

import contextlib
import errno
import os
import socket
from pathlib import Path

import psutil

from hearthd.errors import HearthError

_FIRST_INHERITED_FD = 3


def listen(host: str, port: int) -> socket.socket:
    """The socket that systemd passed, or else a new one."""
    count = os.environ.get("LISTEN_FDS", "0")
    if os.environ.get("LISTEN_PID") != str(os.getpid()) or count == "0":
        return bind(host, port)
    with contextlib.suppress(OSError):
        sock = socket.socket(fileno=_FIRST_INHERITED_FD)
        # A second socket would take connections that nobody answers.
        if count == "1" and sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            return sock
    raise HearthError("the socket unit must have exactly one ListenStream, and Accept=no.")


def bind(host: str, port: int, flag: str = "--port") -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=512, dualstack_ipv6=host == "::")
    except (OSError, ValueError) as error:
        fix = flag if getattr(error, "errno", 0) in (errno.EADDRINUSE, errno.EACCES) else "--host"
        cause = str(getattr(error, "strerror", None) or error).split(" (while")[0]
        raise HearthError(f"cannot listen on {host} port {port}: {cause}. Choose another {fix}.") from error


def public_url(host: str, port: int, *, tls: bool) -> str:
    """Where others in the house can reach the server."""
    host = public_host(host)
    if ":" in host:
        host = f"[{host}]"
    scheme = "https" if tls else "http"
    return f"{scheme}://{host}:{port}"


def public_host(host: str) -> str:
    if host in ("0.0.0.0", "::"):
        return _lan_address() or "localhost"
    return host


def _lan_address() -> str | None:
    """The address of the interface that has the default route, as Linux reports it."""
    try:
        routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()]
        interface = next(route[0] for route in routes if route[1] == "00000000")
        addresses = psutil.net_if_addrs()[interface]
        return next(entry.address for entry in addresses if entry.family == socket.AF_INET)
    except (OSError, KeyError, StopIteration):
        return None


def url_of(sock: socket.socket, *, tls: bool) -> str:
    address = sock.getsockname()
    return public_url(*address[:2], tls=tls) if isinstance(address, tuple) else f"unix:{address}"
