"""Parses the command line and runs the command. Each command imports what it needs when it runs."""

import argparse
import difflib
import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

import settings as config
from hearthd import __version__, installed
from hearthd.cli import backup, flags, invocation, keys, libraries, models, people
from hearthd.errors import HearthError
from hearthd.hosting import cache
from hearthd.hosting.status import StatusFile
from hearthd.http import transport
from hearthd.models import options
from hearthd.ops import systemd
from hearthd.ops.choices import read_choices, use_time_zone
from hearthd.store.database import Database
from settings import Settings

Command = Callable[[Settings, argparse.Namespace], None]

_ABOUT = "hearthd: a private language model server for one household. With no command, it serves."


def add_key(settings: Settings, args: argparse.Namespace) -> None:
    database = invocation.open_database(settings)
    status = StatusFile(settings.state_dir)
    url = settings.public_url or transport.public_url(settings.host, settings.port, tls=settings.only_https)
    address_flags = {"host", "port", "tls_cert", "public_url"} & vars(args).keys()
    running = None if address_flags else status.running()
    if running and running.url.startswith("http"):
        url = running.url
    keys.add(database, args, url)


def remove_person(settings: Settings, args: argparse.Namespace) -> None:
    people.remove(settings, invocation.open_database(settings), args)


def clear_cache(settings: Settings, _: argparse.Namespace) -> None:
    invocation.become_owner(settings.state_dir)
    freed = cache.clear(settings.prompt_cache_dir)
    print(f"Cleared the prompt cache on disk: {freed / 2**20:.1f} MiB.")


def on_store(action: Callable[[Database, argparse.Namespace], None]) -> Command:
    return lambda settings, args: action(invocation.open_database(settings), args)


def run_doctor(settings: Settings, _: argparse.Namespace) -> None:
    from hearthd.cli import doctor

    doctor.run(settings)


def run_worker(settings: Settings, args: argparse.Namespace) -> None:
    from hearthd.cli import worker

    # Only flags count: a host in the environment or the file is the server's, which has keys to guard it.
    host = settings.host if "host" in args else "127.0.0.1"
    worker.run(settings, host, settings.port if "port" in args else worker.PORT)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # A misspelt flag's value is taken for a command, and argparse would complain of that instead.
        given = [word.partition("=")[0] for word in sys.argv[1:] if word.startswith("--")]
        unknown = [flag for flag in given if flag not in self._option_string_actions]
        if unknown and message.startswith(("unrecognized", "argument COMMAND")):
            near = difflib.get_close_matches(unknown[-1], self._option_string_actions, 1)
            hint = f"Did you mean {near[0]}?" if near else "See --help."
            message = f"{unknown[-1]} is not a flag. {hint}"
        self.exit(2, f"hearthd: {message}\n")


def build_parser() -> Parser:
    usage = "%(prog)s [settings] [command]"
    parser = Parser(installed.program(), usage, _ABOUT, invocation.install_hint(), allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"hearthd {__version__}")
    top = parser.add_subparsers(title="commands", metavar="COMMAND", prog=parser.prog)
    flags.add_flags(parser)
    key = top.add_parser("key", help="add, set, list or revoke API keys").add_subparsers(required=True)
    person = top.add_parser("person", help="list, set or remove people").add_subparsers(required=True)
    model = top.add_parser("model", help="add, list, set or remove models").add_subparsers(required=True)
    library = top.add_parser("library", help="add, list or remove libraries").add_subparsers(required=True)

    name_help = {
        library: "the library's",
        key: "the key's, such as a device's or an app's",
        person: "the person's",
        model: "the model's",
    }

    def command(group: "argparse._SubParsersAction[Parser]", words: str, run: Command, text: str) -> Parser:
        """`words` is the command's name, then any of NAME, FILE, OPTIONS and --json that it takes."""
        name, *arguments = words.split()
        sub = group.add_parser(name, help=text, description=text, allow_abbrev=False)
        sub.set_defaults(run=run)
        shown = ["config", "state_dir"]
        if name == "worker":
            shown += ["threads", "device"]
        flags.add_flags(sub, only=shown, without=options.PROCESS if "OPTIONS" in arguments else ())
        if "OPTIONS" in arguments:
            models.add_option_flags(sub)
        if "NAME" in arguments:
            sub.add_argument("name", metavar="NAME", help=name_help[group])
        if "FILE" in arguments:
            sub.add_argument("file", metavar="FILE")
        if "--json" in arguments:
            sub.add_argument("--json", action="store_true", help="print JSON")
        return sub

    keys.add_flags(command(key, "add NAME --json", add_key, "make a key and show it once"))
    keys.add_flags(command(key, "set NAME", on_store(keys.change), "change a key's limits"))
    command(key, "list --json", on_store(keys.show_keys), "list the keys")
    command(key, "revoke NAME", on_store(keys.revoke), "stop a key from working")
    command(person, "list --json", on_store(people.show), "list the people")
    people.add_flags(command(person, "set NAME", on_store(people.change), "change a person's rules"))
    command(person, "remove NAME", remove_person, "remove a person, with their keys, chats and libraries")
    doctor = command(top, "doctor", run_doctor, "check this machine, the database and the settings")
    doctor.epilog = "Give it the flags that you give the server."
    keys.add_days_flag(command(top, "usage --json", on_store(keys.show_usage), "show usage by key and day"))
    model_add = command(
        model, "add OPTIONS", models.add, "put a model in the catalog, downloading it if need be"
    )
    model_add.add_argument("spec", metavar="SOURCE", help="whatever --model takes, or a name in the catalog")
    model_add.add_argument("--name", help="what requests call it (default: from its source)")
    command(model, "suggest --json", models.show_suggestions, "say which models suit this machine")
    command(model, "list --json", models.show, "list the models")
    model_set = command(model, "set NAME OPTIONS", models.change, "change a model's own options")
    model_set.add_argument(
        "--unset", action="append", default=[], metavar="OPTION", help="take an option away"
    )
    command(model, "default NAME", models.make_default, "choose the model that unknown names get")
    command(model, "remove NAME", models.remove, "remove a model, and what hearthd downloaded for it")
    command(
        model, "forget NAME", models.forget, "free a name that an embedding model or an assistant has used"
    )
    model_import = command(
        model, "import", models.import_all, "add the models that Ollama and LM Studio have"
    )
    model_import.add_argument(
        "--copy", action="store_true", help="link or copy them, so those programs can go"
    )
    library_add = command(
        library, "add NAME", on_store(libraries.add), "let chats draw on a folder of documents"
    )
    library_add.add_argument("folder", metavar="FOLDER")
    library_add.add_argument("--person", help="the one person who can search it (default: everyone)")
    command(
        library, "list --json", on_store(libraries.show), "list the libraries, and what they could not read"
    )
    library_remove = command(
        library, "remove NAME", on_store(libraries.remove), "remove a library, but not its folder"
    )
    library_remove.add_argument("--person", help="whose, if several have that name")
    command(
        top, "backup FILE", backup.write, "copy people, keys, usage, chats and the models' catalog to a file"
    )
    command(top, "restore FILE", backup.restore, "replace them with a backup")
    command(top, "repair", backup.repair, "rescue what can be read of a damaged database")
    caches = top.add_parser("cache", help="clear the prompt cache").add_subparsers(required=True)
    command(caches, "clear", clear_cache, "delete the prompt cache on disk")
    worker = command(top, "worker", run_worker, "hold some of a model's layers for a server elsewhere")
    worker.epilog = (
        "It listens on 127.0.0.1 port 50052, unless --host and --port say otherwise. Whoever reaches "
        "that port can run code on this machine."
    )
    return parser


def main(serve: Callable[[Settings], None], argv: Sequence[str] | None = None) -> None:
    args = build_parser().parse_args(argv)
    try:
        settings = config.load(vars(args), os.environ)
        use_time_zone(settings.time_zone or read_choices(settings.state_dir).time_zone)
        logging.basicConfig()
        logging.root.handlers[0].setFormatter(systemd.log_formatter())
        logging.getLogger("hearthd").setLevel(settings.log_level.upper())
        if "run" in args:
            args.run(settings, args)
        else:
            serve(settings)
        print(end="", flush=True)
    except HearthError as error:
        sys.exit(f"hearthd: {invocation.reword(error.message)}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        # The reader has left, as `head` does. Python flushes once more at exit, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
