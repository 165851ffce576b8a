"""Decides whether a request with no key may be trusted by its address."""

import ipaddress
import socket
from collections.abc import Sequence
from urllib.parse import urlsplit

from hearthd.http.cors import origin_pattern
from hearthd.http.request import Request

Network = ipaddress.IPv4Network | ipaddress.IPv6Network

_PROXY_HEADERS = (
    "forwarded",
    "via",
    "x-forwarded-",
    "x-real-ip",
    "x-original-",
    "cf-",
    "true-client-ip",
    "tailscale-",
)
# Nobody on the internet can own a name under these.
_LOCAL_SUFFIXES = (".local", ".localhost", ".internal", ".lan", ".home.arpa")


class Trust:
    def __init__(
        self,
        networks: Sequence[Network],
        hosts: Sequence[str],
        origins: Sequence[str],
        *,
        admin: bool = False,
    ) -> None:
        self.admin = admin  # Whether trusted callers may add and remove models.
        self._networks = networks
        self._hosts = {socket.gethostname().lower(), *(host.lower() for host in hosts)}
        self._origins = [origin_pattern(origin) for origin in origins if origin != "*"]

    def covers(self, peer: str) -> bool:
        try:
            address = ipaddress.ip_address(peer)
        except ValueError:
            return False  # A Unix socket
        address = getattr(address, "ipv4_mapped", None) or address
        return any(address in network for network in self._networks)

    def objection(self, request: Request) -> str | None:
        """Why a covered address is not enough for this request."""
        headers = request.headers
        # By default nginx adds no forwarding header, but it gives itself away by speaking HTTP/1.0.
        if request.version != "1.1" or any(name.lower().startswith(_PROXY_HEADERS) for name in headers):
            return "it came through a proxy"
        host = headers.get("host", "").lower()
        if not self._is_own_name(host):
            # A web page can point its own domain at this server's address.
            return "its Host is not one of this server's names (add it with --trust-host)"
        origin = headers.get("origin")
        if origin is None:
            foreign = headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
        else:
            listed = any(pattern.match(origin) for pattern in self._origins)
            foreign = not listed and origin.partition("://")[2] != host
        return "it came from a web page whose origin is not listed with --cors-origin" if foreign else None

    def _is_own_name(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
            if name in self._hosts or name.endswith(_LOCAL_SUFFIXES) or (name and "." not in name):
                return True
            ipaddress.ip_address(name)
        except ValueError:
            return False
        return True
