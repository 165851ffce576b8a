"""HTTPS: a certificate that is given or made here, kept up to date while the server runs."""

import asyncio
import contextlib
import hashlib
import ipaddress
import logging
import os
import re
import socket
import ssl
import subprocess
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

from hearthd.errors import HearthError
from hearthd.http import transport
from hearthd.threads import in_own_thread
from settings import Settings

log = logging.getLogger("hearthd")

_DAYS = 820  # Apple's devices refuse a certificate that lasts over 825 days.
_RENEW_DAYS = 30
_CHECK_SECONDS = 2
_IDLE_CHECK_SECONDS = 300


class Certificate:
    """Each connection to `context` gets the newest certificate."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._seen: object = None
        self._problem = ""
        self._refresh()
        self.context = self._newest
        self.context.sni_callback = self._on_handshake
        self._was_used = asyncio.Event()

    async def start(self) -> None:
        self._watching = asyncio.create_task(self._keep_fresh())

    async def stop(self) -> None:
        self._watching.cancel()

    def _on_handshake(self, connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        connection.context = self._newest
        self._was_used.set()

    async def _keep_fresh(self) -> None:
        """A pair that is half replaced, or wrong, leaves the earlier one in use."""
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_IDLE_CHECK_SECONDS):
                    await self._was_used.wait()
            self._was_used.clear()
            try:
                if await in_own_thread(self._refresh):
                    log.info("Now serving a new certificate")
                self._problem = ""
            except HearthError as error:
                if error.message != self._problem:
                    log.warning("The earlier certificate stays in use: %s", error.message)
                self._problem = error.message

    def _refresh(self) -> bool:
        """Loads the certificate if its files have changed, and returns whether they had."""
        files = self._settings.tls_files
        if not files:
            combined = own_certificate(self._settings)
            files = (combined, combined)
        stamps = None
        with contextlib.suppress(OSError):  # Loading them says what is wrong.
            stamps = [(stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in map(Path.stat, files)]
        if stamps and stamps == self._seen:
            return False
        self._newest = load_context(*files)
        self._seen = stamps
        return True


def load_context(certificate: Path, key: Path) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise HearthError(
            f"--tls-cert and --tls-key must be a matching pair of readable PEM files, unencrypted: {error}"
        ) from error
    return context


def own_certificate(settings: Settings) -> Path:
    """A self-signed certificate, with its key in the same file.

    Each new certificate costs every browser a warning. So the file is replaced only when it is about to
    expire, or when the server has a name or an address that the certificate lacks.
    """
    names = _names(settings)
    folder = settings.state_dir / "tls"
    path = folder / f"{hashlib.sha256(names.encode()).hexdigest()[:16]}.pem"
    with contextlib.suppress(OSError):
        if time.time() - path.stat().st_mtime < (_DAYS - _RENEW_DAYS) * 86400:
            return path
    options = f"-x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days {_DAYS} -subj /CN=hearthd"
    extensions = (
        f"subjectAltName={names}",
        "extendedKeyUsage=serverAuth",
        "basicConstraints=critical,CA:FALSE",
    )
    command = [
        "openssl",
        "req",
        "-config",
        "/dev/null",
        *options.split(),
        *(f"-addext={extension}" for extension in extensions),
    ]
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            new = Path(scratch, "new.pem")
            subprocess.run([*command, "-keyout", new, "-out", new], check=True, capture_output=True)
            new.chmod(0o600)
            new.replace(path)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = error.stderr.decode(errors="replace").strip() if hasattr(error, "stderr") else error
        raise HearthError(
            f"cannot make a certificate for --https-port: {cause}. Install the program openssl, or give "
            "--tls-cert and --tls-key."
        ) from error
    return path


def _names(settings: Settings) -> str:
    names = []
    for host in dict.fromkeys(_hosts(settings)):
        try:
            names.append(f"IP:{ipaddress.ip_address(host.partition('%')[0])}")
        except ValueError:
            if re.fullmatch(r"[A-Za-z0-9.-]+", host):
                names.append(f"DNS:{host}")
    return ",".join(names)


def _hosts(settings: Settings) -> list[str]:
    hosts = ["localhost", "127.0.0.1", "::1"]
    if os.environ.get("INVOKED_AS", "").startswith("docker"):
        # A container gets a new name and address whenever it is recreated, and no browser uses either.
        hosts += settings.trust_host
    else:
        machine = socket.gethostname().partition(".")[0]
        hosts += [machine, f"{machine}.local", *settings.trust_host, transport.public_host(settings.host)]
    if settings.public_url:
        public_host = urlsplit(settings.public_url).hostname or ""
        with contextlib.suppress(UnicodeError):  # No browser could look such a name up.
            hosts.append(public_host.encode("idna").decode())
    return hosts
