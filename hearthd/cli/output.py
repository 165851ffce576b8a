"""Tables, times and a progress bar, for the commands."""

import shutil
import sys
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from hearthd.protocol.messages import Loading

_BAR = 24


def moment(when: float | None, timespec: str = "minutes") -> str | None:
    return None if when is None else datetime.fromtimestamp(when).astimezone().isoformat(timespec=timespec)


def print_table(heads: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    def cell(value: Any) -> str:
        if value is None or value is False:
            return "-"
        return "yes" if value is True else str(value)

    lines = [[head.replace("_", " ") for head in heads]]
    for row in rows:
        lines.append([cell(value) for value in row])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(text.ljust(width) for text, width in zip(line, widths, strict=True)).rstrip())


class ProgressBar:
    """One line for each stage, on standard error. Without a terminal it prints every tenth."""

    def __init__(self) -> None:
        self._shown: tuple[str, int | None] = ("", None)
        self._live = sys.stderr.isatty()

    def show(self, loading: Loading) -> None:
        step = 1 if self._live else 10
        percent = None if loading.fraction is None else int(100 * loading.fraction) // step * step
        if (loading.stage, percent) == self._shown:
            return
        if loading.stage != self._shown[0]:
            self.close()
        self._shown = loading.stage, percent
        bar = "" if percent is None else f" [{'#' * (_BAR * percent // 100):<{_BAR}}] {percent:3}%"
        if self._live:
            width = shutil.get_terminal_size().columns - 1
            print(f"\r{loading.stage[: max(10, width - len(bar))]}{bar}", end="", file=sys.stderr, flush=True)
        else:
            print(loading.stage + bar, file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._live and self._shown[0]:
            print(file=sys.stderr)
        self._shown = ("", None)
