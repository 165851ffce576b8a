"""Measure OCR on SROIE's receipts. Beside each NAME.jpg, NAME.json has its fields and NAME.csv its text."""

import argparse
import io
import json
import re
import statistics
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from PIL import Image, ImageChops

from hearthd import limits
from hearthd.documents import decoder, ocr
from hearthd.protocol.attachments import Scan


def as_photo(scan: Image.Image) -> Image.Image:
    """Five degrees askew on a brown table, and twice as dark at one edge."""
    turned = scan.rotate(5, Image.Resampling.BICUBIC, expand=True, fillcolor=(120, 85, 55))
    light = Image.linear_gradient("L").rotate(90).resize(turned.size).point(lambda value: 128 + value // 2)
    return ImageChops.multiply(turned, light.convert("RGB"))


VIEWS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "scans": lambda scan: scan,
    "photos": as_photo,
    "on their sides": lambda scan: scan.rotate(90, expand=True),
    "upside down": lambda scan: scan.rotate(180),
}


def words(text: str) -> Counter[str]:
    return Counter(re.findall(r"[^\W_]+", text.upper()))


def read(image: Image.Image) -> str:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=90)
    text, _ = ocr.read(decoder.draw_for_ocr(Scan(file.getvalue()), limits.OCR_PIXELS))
    return text


def measure(receipts: list[Path], view: str) -> str:
    wanted: Counter[str] = Counter()
    found: Counter[str] = Counter()
    seconds = []
    for receipt in receipts:
        image = VIEWS[view](Image.open(receipt).convert("RGB"))
        began = time.process_time()
        text = read(image)
        seconds.append(time.process_time() - began)
        fields = json.loads(receipt.with_suffix(".json").read_text())
        boxes = receipt.with_suffix(".csv").read_text().splitlines()
        printed = words(" ".join(box.split(",", 8)[-1] for box in boxes))
        wanted["words"] += printed.total()
        found["words"] += (printed & words(text)).total()
        for name in ("date", "total"):
            value = re.sub(r"^(RM|\$)|\s", "", fields[name].upper())
            wanted["fields"] += 1
            found["fields"] += value in re.sub(r"\s", "", text.upper())
        # The total must stand in one line with the word that names it.
        total = re.escape(re.sub(r"^(RM|\$) ?", "", fields["total"]))
        found["lines"] += bool(re.search(rf"(?i)(total|amount|amt|due|cash).*{total}", text))
    return (
        f"{view}: {found['words'] / wanted['words']:.1%} of words, "
        f"{found['fields']} of {wanted['fields']} dates and totals, "
        f"{found['lines']} of {len(receipts)} totals beside their label, "
        f"{statistics.median(seconds):.1f} CPU seconds each"
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.ocr", description=__doc__)
    parser.add_argument("receipts", type=Path, nargs="+")
    parser.add_argument("--only", choices=VIEWS, action="append")
    args = parser.parse_args()
    for view in args.only or VIEWS:
        print(measure(args.receipts, view), flush=True)


if __name__ == "__main__":
    main()
