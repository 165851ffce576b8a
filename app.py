"""hearthd: a private language model server for one household. This file wires the server together."""

import logging
import math
from collections.abc import Sequence

import orjson
from sanic import Sanic

from auth import Gate
from hearthd import __version__
from hearthd.api import routes
from hearthd.cli import invocation, keys
from hearthd.cli import main as command_line
from hearthd.errors import HearthError
from hearthd.http import limits, transport
from hearthd.http.context import App, AppContext, Request
from hearthd.http.cors import install_cors
from hearthd.http.trust import Trust
from hearthd.models.host import ModelHost
from hearthd.ops import systemd
from hearthd.ops.metrics import Metrics
from hearthd.store.keys import KeyStore
from hearthd.store.ledger import Ledger
from settings import Settings

log = logging.getLogger("hearthd")


def create_app(settings: Settings) -> App:
    store = KeyStore(settings.state_dir)
    models = ModelHost(settings)
    ledger = Ledger(store)
    trust = Trust(
        settings.trust_network, settings.trust_host, settings.cors_origin, admin=settings.trust_admin
    )

    app: App = Sanic(
        "hearthd",
        ctx=AppContext(models, Metrics(models)),
        request_class=Request,  # type: ignore[arg-type]
        dumps=orjson.dumps,
        env_prefix=None,
        configure_logging=False,
    )
    app.config.update(
        REQUEST_MAX_SIZE=limits.BODY_BYTES,
        REQUEST_MAX_HEADER_SIZE=limits.HEADER_BYTES,
        REQUEST_TIMEOUT=limits.HEADER_SECONDS,
        RESPONSE_TIMEOUT=math.inf,  # It measures silence, and a long answer that is not streamed is silent.
        GRACEFUL_SHUTDOWN_TIMEOUT=5,
    )
    routes.add_routes(app)
    install_cors(app, settings.cors_origin)
    app.add_signal(Gate(store, ledger, settings.api_key, trust).check, "http.lifecycle.handle")

    @app.after_server_start
    async def load_models(_: App) -> None:
        def changed() -> None:
            systemd.report(models)
            if models.failure:
                app.stop(terminate=False)

        models.start(changed)
        app.add_task(systemd.feed_watchdog(), name="watchdog")

    @app.before_server_stop
    async def end_jobs(_: App) -> None:
        systemd.notify("STOPPING=1")
        models.stop()
        await routes.drain(app)

    @app.after_server_stop
    async def free_models(_: App) -> None:
        await ledger.close()  # First, because saving the cache may be slow enough to be cut short.
        await systemd.wait_for_cache(models.close(), settings.prompt_cache_dir)

    return app


def serve(settings: Settings) -> None:
    tls = transport.tls_context(*settings.tls_files) if settings.tls_files else None
    app = create_app(settings)
    sock = transport.listen(settings.host, settings.port)
    url = transport.url_of(sock, tls=tls is not None)
    log.info("hearthd %s is listening on %s", __version__, url)
    store = KeyStore(settings.state_dir)
    if not settings.api_key and not store.all_keys():
        if systemd.output_is_kept():
            log.warning("There is no key yet. Make one with: %s key add NAME", invocation.program())
        else:
            print(keys.welcome(url, store.add("owner", admin=store.is_unused())), flush=True)
    app.run(
        sock=sock, ssl=tls, protocol=transport.Protocol, single_process=True, motd=False, access_log=False
    )
    if failure := app.ctx.models.failure:
        raise HearthError(failure)


def main(argv: Sequence[str] | None = None) -> None:
    command_line.main(serve, argv)


if __name__ == "__main__":
    main()
