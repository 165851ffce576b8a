"""A picture, or a scanned page, as it looks. For the decoder's process."""

import io
import math
import zlib
from contextlib import suppress

from PIL import Image, ImageOps, ImageStat, UnidentifiedImageError

from hearthd import limits
from hearthd.documents.common import is_pdf
from hearthd.errors import HearthError

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "BMP", "TIFF")
_ASPECT = 50  # Encoders refuse a sliver, or round its short side to nothing.
_PALE = 200  # Of 255. Anything lighter is hard to see on white.
_JPEG_START = b"\xff\xd8\xff"
_JPEG_SCAN = b"\xff\xda"
_JPEG_END = b"\xff\xd9"


def open_picture(data: bytes, page: int, most_pixels: int) -> Image.Image:
    if is_pdf(data):
        from hearthd.documents import pdf

        return pdf.render(data, page, most_pixels)
    Image.MAX_IMAGE_PIXELS = None  # The limit in `scaled` is lower, and has a better message.
    if data.startswith(_JPEG_START) and data.rfind(_JPEG_END) < data.rfind(_JPEG_SCAN):
        data = _with_end_marker(data)
    is_heif = data[4:8] == b"ftyp"
    if is_heif:
        import pi_heif  # type: ignore[import-untyped]
        from PIL import AvifImagePlugin

        # Each thread's stack would count against the limit on memory.
        pi_heif.register_heif_opener(decode_threads=1)
        AvifImagePlugin.DEFAULT_MAX_THREADS = 1
    try:
        image = Image.open(io.BytesIO(data), formats=(*_FORMATS, "HEIF") if is_heif else _FORMATS)
    except UnidentifiedImageError:
        kinds = "JPEG, PNG, WebP, GIF, HEIC, AVIF, BMP or TIFF"
        raise HearthError(f"is damaged, or is not {kinds}. Send one of those") from None
    if page:
        image.seek(page - 1)
    return image


def scaled(image: Image.Image, most_pixels: int) -> Image.Image:
    """Upright, opaque, and within the budget."""
    scale = min(1.0, math.sqrt(most_pixels / (image.width * image.height)))
    image.draft("RGB", _times(scale, image.size))  # A JPEG is then decoded at a fraction of its size.
    if image.width * image.height > limits.PICTURE_PIXELS:
        raise HearthError(f"has over {limits.PICTURE_PIXELS // 10**6} megapixels. Scale it down")
    if image.mode.startswith("I"):
        image = image.convert("I").point(lambda value: value * (1 / 257))  # Converting would clip 16 bits.
    image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    scale = min(1.0, math.sqrt(most_pixels / (image.width * image.height)))
    image = image.resize(_times(scale, image.size), Image.Resampling.BICUBIC)
    with suppress(Exception):  # Pillow turns the picture before it rewrites the EXIF, which may be malformed.
        ImageOps.exif_transpose(image, in_place=True)
    alpha = image.getchannel("A") if image.mode == "RGBA" else None
    least = max(2, max(image.size) // _ASPECT)
    size = max(image.width, least), max(image.height, least)
    ground = Image.new("RGB", size, "black" if alpha and _is_pale_drawing(image, alpha) else "white")
    ground.paste(image, mask=alpha)
    return ground


def _with_end_marker(jpeg: bytes) -> bytes:
    """Some cameras leave the marker out. But a JPEG that was cut short must not get one, or it turns grey.

    A decoder ignores filler after a whole picture, and draws it into one that was cut short.
    """
    checksums = set()
    for filler in (b"", bytes(range(1, 255)) * 4):
        image = Image.open(io.BytesIO(jpeg + filler + _JPEG_END), formats=["JPEG"])
        image.draft("RGB", (1000, 1000))
        checksums.add(zlib.crc32(image.tobytes()))
    return jpeg + _JPEG_END if len(checksums) == 1 else jpeg


def _times(scale: float, size: tuple[int, int]) -> tuple[int, int]:
    return max(1, int(size[0] * scale)), max(1, int(size[1] * scale))


def _is_pale_drawing(image: Image.Image, alpha: Image.Image) -> bool:
    """A screenshot with clear corners is pale too, but is mostly opaque."""
    opaque = ImageStat.Stat(alpha).mean[0] / 255
    return 0 < opaque < 0.7 and ImageStat.Stat(image.convert("L"), alpha).mean[0] > _PALE
