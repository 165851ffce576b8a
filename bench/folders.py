"""Measure what following a large folder costs: writes to the disk, time for photos, and a chat's speed."""

import argparse
import contextlib
import random
import shutil
import statistics
import string
import tempfile
import time
from pathlib import Path

from bench import models
from bench.__main__ import hardware, say
from bench.documents import wait_for_index
from bench.household import Household

_FILES = 30_000
_FILES_A_FOLDER = 100
_STORY = "Write a long story about a lighthouse."


def follow(home: Household, folder: Path) -> str:
    home.command("library", "add", folder.name, str(folder))
    while not (found := [row for row in home.get("/libraries")["libraries"] if row["name"] == folder.name]):
        time.sleep(0.2)
    return str(found[0]["id"])


def megabytes_written(home: Household) -> float:
    """A helper's writes are added to its parent's once it has left."""
    return float(sum(process.io_counters().write_bytes for process in home.processes())) / 1e6


def notes(home: Household, folder: Path) -> None:
    generator = random.Random(0)
    words = ["".join(generator.choices(string.ascii_lowercase, k=6)) for _ in range(30_000)]
    shares = [1 / rank for rank in range(1, len(words) + 1)]  # As in real text.
    text = generator.choices(words, shares, k=120 * _FILES)
    for number in range(_FILES):
        path = folder / str(number // _FILES_A_FOLDER) / f"{number}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(" ".join(text[120 * number : 120 * (number + 1)]))
    before = megabytes_written(home)
    began = time.perf_counter()
    library = follow(home, folder)
    wait_for_index(home, library, vectors=False)
    seconds = time.perf_counter() - began
    time.sleep(15)
    written = megabytes_written(home) - before
    size = (home.folder / "state/index" / f"{library}.db").stat().st_size / 1e6
    print(f"{_FILES:,} files: {seconds:.0f} s, and {written:.0f} MB written for an index of {size:.0f} MB")
    before = megabytes_written(home)
    began = time.perf_counter()
    (folder / "7/700.txt").write_text("The safe opens with xylophone.")
    while not home.post(f"/v1/vector_stores/{library}/search", {"query": "xylophone"})["data"]:
        time.sleep(0.2)
    seconds = time.perf_counter() - began
    time.sleep(10)
    print(f"An edit: found after {seconds:.1f} s, and {megabytes_written(home) - before:.2f} MB written")


def pictures(home: Household, folder: Path, originals: list[Path], count: int) -> str:
    folder.mkdir()
    for number in range(count):
        original = originals[number % len(originals)]
        shutil.copy(original, folder / f"{number}{original.suffix}")
    return follow(home, folder)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.folders", description=__doc__)
    parser.add_argument("--photos", type=Path, nargs="+", help="photos of anything but paper")
    parser.add_argument("--scans", type=Path, nargs="+", help="photos of paper")
    parser.add_argument("--model", default=models.LARGE)
    args = parser.parse_args()
    say(hardware())
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Household(Path(folder), models.find_file(args.model))) as home,
    ):
        notes(home, Path(folder, "notes"))
        if args.photos:
            library = pictures(home, Path(folder, "photos"), args.photos, 200)
            began = time.perf_counter()
            wait_for_index(home, library, vectors=False)
            print(f"5,000 photos, from 200: {(time.perf_counter() - began) * 25 / 60:.0f} minutes")
        if args.scans:
            quiet = [home.answer_rate(_STORY) for _ in range(6)][1:]
            pictures(home, Path(folder, "scans"), args.scans, 200)
            busy = []
            for _ in range(5):
                time.sleep(3)  # OCR carries on between answers, and is in the middle of a page at each start.
                busy.append(home.answer_rate(_STORY))
            print(f"A chat keeps {statistics.median(busy) / statistics.median(quiet):.0%} of its speed")
            print(f"Each process's peak, in MB: {home.peak_megabytes()}")


if __name__ == "__main__":
    main()
