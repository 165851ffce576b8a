"""hearthd: a private language model server for one household. With no command, it serves."""

import argparse
import asyncio
import contextlib
import difflib
import logging
import math
import os
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import NoReturn

import orjson
from sanic import Sanic

import settings as config
from auth import Gate
from hearthd import __version__
from hearthd.api import routes
from hearthd.cli import invocation
from hearthd.cli import keys as keys
from hearthd.errors import HearthError
from hearthd.http import limits, transport
from hearthd.http.context import App, AppContext, Request
from hearthd.http.cors import install_cors
from hearthd.http.trust import Trust
from hearthd.ops import systemd
from hearthd.ops.metrics import Metrics
from hearthd.options import Options
from hearthd.runtime.engine.cache import disk
from hearthd.service import ModelHost
from hearthd.store.keys import KeyStore
from hearthd.store.ledger import Ledger
from settings import Settings

log = logging.getLogger("hearthd")

Command = Callable[[Settings, argparse.Namespace], None]


def options_from(settings: Settings) -> Options:
    return Options(**{field.name: getattr(settings, field.name) for field in fields(Options)})


def tls_files(settings: Settings) -> tuple[Path, Path] | None:
    return (settings.tls_cert, settings.tls_key) if settings.tls_cert and settings.tls_key else None


def create_app(settings: Settings) -> App:
    service = ModelHost(options_from(settings))
    store = KeyStore(settings.state_dir)
    ledger = Ledger(store)
    trust = Trust(settings.trust_network, settings.trust_host, settings.cors_origin)

    context = AppContext(service=service, metrics=Metrics(service.stats), generations=set(), key_limiters={})
    app: App = Sanic(
        "hearthd",
        ctx=context,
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
    async def start_engine(_: App) -> None:
        loop = asyncio.get_running_loop()

        def changed() -> None:
            systemd.report(service)
            if service.failure and not service.stopping:
                app.stop(terminate=False)

        def on_change() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(changed)

        service.start(on_change)
        app.add_task(systemd.feed_watchdog(service), name="watchdog")

    @app.before_server_stop
    async def end_jobs(_: App) -> None:
        systemd.notify("STOPPING=1")
        service.stop()
        await routes.drain(app)

    @app.after_server_stop
    async def free_model(_: App) -> None:
        await systemd.close(service)
        await ledger.close()

    return app


def serve(settings: Settings, _: argparse.Namespace) -> None:
    tls = transport.tls_context(*files) if (files := tls_files(settings)) else None
    app = create_app(settings)
    sock = transport.listen(settings.host, settings.port)
    url = transport.url_of(sock, tls=tls is not None)
    log.info("hearthd %s is listening on %s", __version__, url)
    store = KeyStore(settings.state_dir)
    if not settings.api_key and not store.all_keys():
        if systemd.output_is_kept():
            log.warning("There is no key yet. Make one with: %s key add NAME", invocation.program())
        else:
            print(keys.welcome(url, store.add("owner")), flush=True)
    # A busy thread otherwise keeps the GIL from the engine for 5 ms at a time.
    sys.setswitchinterval(0.001)
    app.run(
        sock=sock, ssl=tls, protocol=transport.Protocol, single_process=True, motd=False, access_log=False
    )
    if failure := app.ctx.service.failure:
        raise HearthError(failure)


def add_key(settings: Settings, args: argparse.Namespace) -> None:
    url = transport.public_url(settings.host, settings.port, tls=settings.tls_cert is not None)
    invocation.become_owner(settings.state_dir)
    keys.add(KeyStore(settings.state_dir), args, url)


def clear_cache(settings: Settings, _: argparse.Namespace) -> None:
    invocation.become_owner(settings.state_dir)
    freed = disk.clear(options_from(settings).prompt_cache_dir)
    print(f"Cleared the prompt cache on disk: {freed / 2**20:.1f} MiB.")


def on_store(action: Callable[[KeyStore, argparse.Namespace], None]) -> Command:
    def run(settings: Settings, args: argparse.Namespace) -> None:
        invocation.become_owner(settings.state_dir)
        action(KeyStore(settings.state_dir), args)

    return run


def run_doctor(settings: Settings, _: argparse.Namespace) -> None:
    from hearthd.cli import doctor

    shown = {name: f"{config.default_of(name)} (default)" for name in Settings.model_fields}
    shown |= {
        name: value for name, value in settings if name in settings.model_fields_set and value is not None
    }
    if settings.api_key:
        shown["api_key"] = "(hidden)"
    doctor.run(options_from(settings), settings.host, settings.port, tls_files(settings), shown)


def run_worker(settings: Settings, args: argparse.Namespace) -> None:
    from hearthd.cli import worker

    # Only flags count: a host in the environment or the file is the server's, which has keys to guard it.
    host = settings.host if "host" in args else "127.0.0.1"
    worker.run(options_from(settings), host, settings.port if "port" in args else worker.PORT)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # A misspelt flag's value is taken for a command, and argparse would complain of that instead.
        flags = [word.partition("=")[0] for word in sys.argv[1:] if word.startswith("--")]
        unknown = [flag for flag in flags if flag not in self._option_string_actions]
        if unknown and message.startswith(("unrecognized", "argument COMMAND")):
            near = difflib.get_close_matches(unknown[-1], self._option_string_actions, 1)
            message = f"{unknown[-1]} is not a flag. " + (
                f"Did you mean {near[0]}?" if near else "See --help."
            )
        self.exit(2, f"hearthd: {message}\n")


def build_parser() -> Parser:
    usage = "%(prog)s [settings] [command]"
    parser = Parser(invocation.program(), usage, __doc__, invocation.install_hint(), allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"hearthd {__version__}")
    parser.set_defaults(run=serve)
    config.add_flags(parser)
    top = parser.add_subparsers(title="commands", metavar="COMMAND", prog=parser.prog)
    key = top.add_parser("key", help="add, set, list or revoke API keys").add_subparsers(required=True)
    cache = top.add_parser("cache", help="clear the prompt cache").add_subparsers(required=True)

    def command(group: "argparse._SubParsersAction[Parser]", words: str, run: Command, text: str) -> Parser:
        name, *arguments = words.split()
        sub = group.add_parser(name, help=text, description=text, allow_abbrev=False)
        sub.set_defaults(run=run)
        config.add_flags(sub, hidden=True)
        if "NAME" in arguments:
            sub.add_argument("name", metavar="NAME")
        if "--json" in arguments:
            sub.add_argument("--json", action="store_true", help="print JSON")
        return sub

    keys.add_limit_flags(command(key, "add NAME --json", add_key, "make a key and show it once"))
    keys.add_limit_flags(command(key, "set NAME", on_store(keys.change), "change a key's limits"))
    command(key, "list --json", on_store(keys.show_keys), "list the keys")
    command(key, "revoke NAME", on_store(keys.revoke), "stop a key from working")
    keys.add_days_flag(command(top, "usage --json", on_store(keys.show_usage), "show usage by key and day"))
    command(cache, "clear", clear_cache, "delete the prompt cache on disk")
    command(top, "doctor", run_doctor, "check this machine and the settings")
    command(top, "worker", run_worker, "hold layers for a server; takes --host, --port, --threads, --device")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    args = build_parser().parse_args(argv)
    try:
        settings = config.load(vars(args), os.environ)
        logging.basicConfig()
        logging.root.handlers[0].setFormatter(systemd.log_formatter())
        log.setLevel(settings.log_level.upper())
        args.run(settings, args)
        print(end="", flush=True)
    except HearthError as error:
        sys.exit(f"hearthd: {invocation.reword(error.message)}")
    except BrokenPipeError:
        # The reader has left, as `head` does. Python flushes once more at exit, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)


if __name__ == "__main__":
    main()
