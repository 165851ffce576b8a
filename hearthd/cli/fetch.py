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
        print(
            loading.stage,
            "" if loading.fraction is None else int(100 * loading.fraction),
            sep="\t",
            flush=True,
        )

    if "run" not in (args := build_parser().parse_args(argv)):
        settings = config.load(vars(args), os.environ)
        entries = catalog.from_settings(settings, catalog.read(invocation.open_database(settings)), report)
        report(
            Loading(
                "A model could not be fetched" if any(each.problem for each in entries) else "Models ready"
            )
        )
