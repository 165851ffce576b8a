"""HTTPS, daily backups and the time zone: a setting turns each on, or the owner's view does."""

import asyncio
import contextlib
import logging
from dataclasses import replace
from typing import Any

from hearthd.errors import HearthError
from hearthd.http import transport
from hearthd.http.connections import SecondPort
from hearthd.http.tls import Certificate
from hearthd.ops.choices import read_choices, use_time_zone, write_choices
from hearthd.ops.daily_backups import DailyBackups
from hearthd.store.database import Database
from hearthd.threads import in_own_thread
from settings import Settings

log = logging.getLogger("hearthd")


class Switches:
    def __init__(self, settings: Settings, database: Database) -> None:
        self._settings = settings
        self._database = database
        self._changing = asyncio.Lock()
        self._https_servers: list[Certificate | SecondPort] = []
        self.choices = read_choices(settings.state_dir)
        self.https_port: int | None = None  # The second port, once it is listened on.
        self.daily_backups: DailyBackups | None = None

    @property
    def has_https(self) -> bool:
        settings = self._settings
        is_behind_proxy = (settings.public_url or "").startswith("https:")
        return self.https_port is not None or settings.only_https or is_behind_proxy

    async def start(self, app: Any) -> None:
        if self._settings.backup_dir or self.choices.daily_backups:
            self._start_backups()
        if self.choices.https_port is not None and not self.has_https:
            try:
                await self._start_https(app, self.choices.https_port)
            except HearthError as error:
                # No flag asked for it, so it must not keep the server from starting.
                log.error("HTTPS is off, although the owner's view turned it on: %s", error)

    async def stop_https(self) -> None:
        await asyncio.gather(*(server.stop() for server in self._https_servers))

    async def change(self, app: Any, **changes: Any) -> None:
        """What is turned on here stays on. The choice is saved only once it works."""
        async with self._changing:
            choices = replace(self.choices, **changes)
            if "time_zone" in changes and self._settings.time_zone:
                raise HearthError("The setting --time-zone decides that. Change it there.", status=409)
            if "https_port" in changes and self.has_https:
                raise HearthError("HTTPS is on already.", status=409)
            if "https_port" in changes and choices.https_port is not None:
                await self._start_https(app, choices.https_port)
                choices = replace(choices, https_port=self.https_port)
            await asyncio.to_thread(write_choices, self._settings.state_dir, choices)
            self.choices = choices
            use_time_zone(self._settings.time_zone or choices.time_zone)
            if choices.daily_backups and not self.daily_backups:
                self._start_backups()

    def _start_backups(self) -> None:
        # The page cannot name a folder: an admin could pick one that they can read, and so read every chat.
        folder = self._settings.backup_dir or self._settings.state_dir / "daily-backups"
        if not self._settings.backup_dir:
            with contextlib.suppress(OSError):  # The first backup then fails, and says why.
                folder.mkdir(mode=0o700, exist_ok=True)
        self.daily_backups = DailyBackups(self._database, folder)
        self.daily_backups.start()

    async def _start_https(self, app: Any, port: int) -> None:
        certificate = await in_own_thread(Certificate, self._settings)
        sock = transport.bind(self._settings.host, port, "--https-port")
        self._https_servers = [certificate, SecondPort(app, sock, certificate.context)]
        await asyncio.gather(*(server.start() for server in self._https_servers))
        self.https_port = sock.getsockname()[1]
        log.info("HTTPS is at %s", transport.url_of(sock, tls=True))
