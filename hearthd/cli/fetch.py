"""Fetches the models that a server would, for set-up to run while it compiles. It needs no llama.cpp."""

import os
from collections.abc import Sequence

import settings as config
from hearthd.cli import invocation
from hearthd.cli.main import build_parser
from hearthd.models import catalog
from hearthd.protocol.messages import Loading


def main(argv: Sequence[str]) -> None:
    """Each line of output is a stage, a tab and perhaps a percentage."""

    def report(loading: Loading) -> None:
        percent = "" if loading.fraction is None else int(100 * loading.fraction)
        print(loading.stage, percent, sep="\t", flush=True)

    args = build_parser().parse_args(argv)
    if "run" in args:  # The arguments name a command, so no server will start.
        return
    settings = config.load(vars(args), os.environ)
    saved = catalog.read(invocation.open_database(settings))
    entries = catalog.from_settings(settings, saved, report)
    failed = any(entry.problem for entry in entries)
    report(Loading("A model could not be fetched" if failed else "Models ready"))
