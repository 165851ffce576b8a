"""hearthd: a private language model server for one household. This file wires the server together."""

import asyncio
import logging
import math
import signal
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import orjson

from hearthd import __version__, child, installed, limits
from hearthd.cli import keys
from hearthd.cli import main as command_line
from hearthd.errors import HearthError
from hearthd.hosting import cache
from hearthd.http import transport
from hearthd.http.tls import Certificate
from hearthd.ops import systemd
from hearthd.store.database import Database
from hearthd.store.keys import KeyStore
from hearthd.store.people import FIRST_PERSON, PeopleStore
from settings import Settings

if TYPE_CHECKING:
    from hearthd.api.context import App

log = logging.getLogger("hearthd")


def create_app(settings: Settings) -> "App":
    # Only serving needs these, and they would double the time that each command takes.
    from auth import Gate
    from hearthd.api import routes
    from hearthd.api.context import App, Request
    from hearthd.api.services import Services
    from hearthd.http.cors import install_cors

    database = Database(settings.state_dir).prepare()
    database.tidy()
    child.code_version()  # Cached at the start, before an upgrade can change the files.
    if settings.api_key:
        PeopleStore(database).add_shared()
    ctx = Services(settings, database)

    app = App(
        "hearthd",
        ctx=ctx,
        request_class=Request,  # type: ignore[arg-type]
        dumps=orjson.dumps,
        env_prefix=None,
        configure_logging=False,
    )
    app.config.update(
        REQUEST_MAX_SIZE=limits.BODY_BYTES,
        REQUEST_MAX_HEADER_SIZE=limits.HEADER_BYTES,
        REQUEST_TIMEOUT=limits.HEADER_SECONDS,
        RESPONSE_TIMEOUT=math.inf,  # Sanic times silence, and a long unstreamed answer is silent.
        GRACEFUL_SHUTDOWN_TIMEOUT=5,
    )
    routes.add_routes(app)
    install_cors(app, settings.cors_origin)
    app.add_signal(Gate(ctx.key_cache, ctx.admission, ctx.trust).check, "http.lifecycle.handle")

    @app.after_server_start
    async def load_models(_: App) -> None:
        def changed() -> None:
            systemd.report(ctx.host, ctx.lifecycle.failure)
            if ctx.lifecycle.failure:
                app.stop(terminate=False)

        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup, SIGHUP stays ignored.
            asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, signal.raise_signal, signal.SIGTERM)
        ctx.lifecycle.start(changed, ctx.url)
        ctx.watcher.start()
        app.add_task(systemd.feed_watchdog(), name="watchdog")
        await ctx.switches.start(app)

    @app.before_server_stop
    async def end_jobs(_: App) -> None:
        systemd.notify("STOPPING=1")
        await ctx.end_answers()
        await ctx.switches.stop_https()
        ctx.watcher.stop()

    @app.after_server_stop
    async def free_models(_: App) -> None:
        await ctx.ledger.close()  # First, because saving the cache may be slow enough to be cut short.
        await ctx.renderer.close()
        if ctx.switches.daily_backups:
            await ctx.switches.daily_backups.stop()
        await systemd.wait_for_cache(ctx.lifecycle.close(), settings.prompt_cache_dir)
        # The models may just have saved the prompt cache of a person whom a command has removed.
        ctx.key_cache.on_person_removed = partial(cache.forget, settings.prompt_cache_dir)
        await ctx.key_cache.reload()

    return app


def listen_on_other_ports(app: "App", settings: Settings, certificate: Certificate | None) -> None:
    from hearthd.http.connections import SecondPort

    servers: list[Any] = [certificate] if certificate else []
    if certificate and settings.https_port is not None:
        sock = transport.bind(settings.host, settings.https_port, "--https-port")
        app.ctx.switches.https_port = sock.getsockname()[1]
        servers.append(SecondPort(app, sock, certificate.context))
        log.info("HTTPS is at %s", transport.url_of(sock, tls=True))
    if settings.wyoming_port is not None:
        from hearthd.api.speech.wyoming import WyomingServer

        sock = transport.bind(settings.host, settings.wyoming_port, "--wyoming-port")
        servers.append(WyomingServer(app.ctx, sock))
        log.info("Wyoming is on port %d", sock.getsockname()[1])

    @app.after_server_start
    async def start(_: "App") -> None:
        await asyncio.gather(*(server.start() for server in servers))

    async def stop(_: "App") -> None:
        await asyncio.gather(*(server.stop() for server in servers))

    app.register_listener(stop, "before_server_stop", priority=1)  # After the answers have ended.


def serve(settings: Settings) -> None:
    from hearthd.http import connections
    from hearthd.ops import heap

    connections.raise_descriptor_limit()
    app = create_app(settings)
    certificate = Certificate(settings) if settings.tls_files or settings.https_port is not None else None
    tls = certificate.context if certificate and settings.only_https else None
    sock = transport.listen(settings.host, settings.port)
    url = settings.public_url or transport.url_of(sock, tls=tls is not None)
    app.ctx.url = url
    listen_on_other_ports(app, settings, certificate)
    log.info("hearthd %s is listening on %s", __version__, transport.url_of(sock, tls=tls is not None))
    store = KeyStore(app.ctx.database)
    if not settings.api_key and not store.all_keys():
        if systemd.output_is_kept():
            log.warning("There is no key yet. Make one with: %s key add NAME --admin", installed.program())
        else:
            first_key = store.add(FIRST_PERSON, admin=store.is_unused())
            print(keys.welcome(app.ctx.database, url, first_key), flush=True)
    heap.prepare()
    app.run(
        sock=sock, ssl=tls, protocol=connections.Protocol, single_process=True, motd=False, access_log=False
    )
    if failure := app.ctx.lifecycle.failure:
        raise HearthError(failure)


def main(argv: Sequence[str] | None = None) -> None:
    command_line.main(serve, argv)


if __name__ == "__main__":
    main()
