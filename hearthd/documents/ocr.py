"""Reads the text in a picture. One of RapidOCR's networks finds lines, and one reads them.

It gets only JPEGs that the decoder has made, and never a person's own file.
"""

import io
import math
import re
import unicodedata
from functools import cache
from importlib import resources
from typing import Any

import numpy as np
from PIL import Image

from hearthd import limits
from hearthd.documents import decoder
from hearthd.documents.ocr_layout import Line, along_and_across, lay_out_lines

_FINDING_PIXELS = 1_000_000
_LINE_PIXELS = 48  # The height at which the network reads.
_LINE_ASPECT = 3  # What is found in a flower or a face is about as high as it is long.
_SAMPLE_LINES = 3
_SURE = 0.97
_DOUBTFUL = 0.9
_LEGIBLE = 0.7
# The network leaves out letters that it does not know, and is sure of the rest. So a line is also judged by
# whether its characters could fill it: it has about two for each square of its height.
_LEAST_DENSITY = 0.9
_MOST_DOUBTFUL_SHARE = 0.4
_LEAST_LOST_SHARE = 0.15  # Less is mostly rules, logos and bar codes.
_SENTENCE_ASPECT = 12  # Even one lost line of this length is named.
# The network has only some of these letters, and drops the others with no sign of doubt.
_VIETNAMESE = re.compile("[ươ\u1ea0-\u1ef9]")
_PROSE = re.compile(r"\b[a-z]{3,} [a-z]{3,}\b|[\u3040-\u9fff]{4}")

_ILLEGIBLE = "text that is blurred, handwritten, or in a script that OCR cannot read"


def count_lines(jpeg: bytes) -> int:
    """A glance at a small picture, to tell a photo of paper from any other."""
    image = Image.open(io.BytesIO(jpeg))
    with decoder.limited(limits.OCR_SECONDS):
        boxes = _find_lines(image, image.width * image.height)
    sides = (sorted((abs(_step(box[0], box[1])), abs(_step(box[1], box[2])))) for box in boxes)
    return sum(long > _LINE_ASPECT * short for short, long in sides)


def read(jpeg: bytes) -> tuple[str, str]:
    """The text, and what was not read."""
    image = Image.open(io.BytesIO(jpeg))
    with decoder.limited(limits.OCR_SECONDS):
        boxes = _find_lines(image, _FINDING_PIXELS)
        if not boxes:
            return "", ""
        direction = _reading_direction(image, boxes)
        lines = [_read_line(image, _from_top_left(box, direction)) for box in boxes]
    legible = _legible(lines)
    found = sum(line.aspect for line in lines)
    lost = found - sum(line.aspect for line in legible)
    has_lost_words = lost > max(6, _LEAST_LOST_SHARE * found)
    has_lost_sentence = any(line.aspect > _SENTENCE_ASPECT and _is_lost(line) for line in lines)
    return lay_out_lines(legible, direction), _ILLEGIBLE if has_lost_words or has_lost_sentence else ""


@cache
def _networks() -> tuple[Any, Any]:
    """The models are named by their paths, so that RapidOCR never tries to download one."""
    from rapidocr import RapidOCR

    models = resources.files("rapidocr") / "models"
    shared = {
        "Global.log_level": "critical",
        "EngineConfig.onnxruntime.intra_op_num_threads": 1,
        "EngineConfig.onnxruntime.inter_op_num_threads": 1,
        "Global.use_cls": False,
        "Global.use_preprocess_img": False,
    }
    finding = {
        "Global.use_rec": False,
        "Det.model_path": str(models / "PP-OCRv6_det_small.onnx"),
        "Det.limit_type": "max",
        "Det.limit_side_len": 10_000,  # Pictures come at the size that they should be looked at.
    }
    reading = {
        "Global.use_det": False,
        "Rec.model_path": str(models / "PP-OCRv6_rec_small.onnx"),
        "Rec.rec_img_shape": [3, _LINE_PIXELS, _LINE_PIXELS],  # Otherwise short lines are padded to 320.
    }
    return RapidOCR(params=shared | finding), RapidOCR(params=shared | reading)


def _find_lines(image: Image.Image, pixels: int) -> list[Any]:
    """Each line's four corners, clockwise, as an array of x and y."""
    finder, _ = _networks()
    scale = min(2.0, math.sqrt(pixels / (image.width * image.height)))
    size = (max(32, round(image.width * scale)), max(32, round(image.height * scale)))
    boxes = getattr(finder(image.resize(size, Image.Resampling.BICUBIC)), "boxes", None)
    return [] if boxes is None else list(boxes * np.divide(image.size, size))


def _reading_direction(image: Image.Image, boxes: list[Any]) -> complex:
    """The way in which the lines run, as a step of one pixel. The page may be askew, or on any side."""
    sides = [max(_step(box[0], box[1]), _step(box[1], box[2]), key=abs) for box in boxes]
    # Squaring doubles each angle, so that opposite sides agree. Long lines then count the most.
    doubled = sum(side**2 for side in sides) or 1
    direction = complex((doubled / abs(doubled)) ** 0.5)
    by_length = sorted(range(len(boxes)), key=lambda index: abs(sides[index]))
    # Lines of middling length are quick to read, and long enough to judge.
    sample = [boxes[index] for index in by_length[len(boxes) // 2 :][:_SAMPLE_LINES]]

    def confidence(way: complex) -> float:
        return sum(_read_line(image, _from_top_left(box, way)).confidence for box in sample) / len(sample)

    forwards = confidence(direction)
    return direction if forwards > 0.98 or forwards >= confidence(-direction) else -direction


def _step(start: Any, end: Any) -> complex:
    return complex(*(end - start))


def _from_top_left(box: Any, direction: complex) -> Any:
    along, _ = along_and_across(np.roll(box, -1, axis=0) - box, direction)
    # The top is the side that points most nearly along the line.
    lengths = np.linalg.norm(np.roll(box, -1, axis=0) - box, axis=1).clip(min=1)
    return np.roll(box, -int(np.argmax(along / lengths)), axis=0)


def _read_line(image: Image.Image, corners: Any) -> Line:
    _, reader = _networks()
    top_left, top_right, bottom_right, bottom_left = corners
    width = max(1.0, abs(_step(top_left, top_right)))
    height = max(1.0, abs(_step(top_left, bottom_left)))
    quad = [*top_left, *bottom_left, *bottom_right, *top_right]
    cut = image.transform((round(width), round(height)), Image.Transform.QUAD, quad, Image.Resampling.BICUBIC)
    size = (max(8, round(_LINE_PIXELS * width / height)), _LINE_PIXELS)
    result = reader(cut.resize(size, Image.Resampling.BICUBIC))
    text = result.txts[0] if result.txts else ""
    return Line(" ".join(text.split()), float(result.scores[0]) if text else 0.0, corners, width / height)


def _legible(lines: list[Line]) -> list[Line]:
    """On a page that is largely in an unknown script, even a sure line may be look-alike letters."""
    long_lines = [line for line in lines if line.aspect > 3 and not _is_number_or_rule(line)]
    if sum(bool(_VIETNAMESE.search(line.text)) for line in long_lines) > len(long_lines) / 4:
        return []
    doubtful = sum(line.aspect for line in long_lines if line.confidence < _DOUBTFUL or not _is_filled(line))
    if doubtful > _MOST_DOUBTFUL_SHARE * sum(line.aspect for line in long_lines):
        sure = [line for line in lines if line.confidence > _SURE and _is_filled(line)]
        return [line for line in sure if _PROSE.search(line.text)]
    return [line for line in lines if line.confidence > _LEGIBLE and line.text]


def _is_lost(line: Line) -> bool:
    is_sparse = len(line.text) < line.aspect / 2
    return (line.confidence <= _LEGIBLE or is_sparse) and not _is_number_or_rule(line)


def _is_filled(line: Line) -> bool:
    widths = (2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in line.text)
    return sum(widths) >= _LEAST_DENSITY * line.aspect


def _is_number_or_rule(line: Line) -> bool:
    """These look the same in every script, so they say nothing of a page's."""
    is_rule = bool(re.fullmatch(r"[-=_*.~#· ]{6,}", line.text))
    is_number = not any(map(str.isalpha, line.text)) and _is_filled(line)
    return is_rule or is_number
