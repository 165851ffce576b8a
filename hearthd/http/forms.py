"""Reads a multipart form as it arrives, so that its file is never in memory."""

import asyncio
from collections import defaultdict
from typing import IO, Any

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from hearthd import limits
from hearthd.errors import HearthError, disk_full
from hearthd.http.receiving import body_size, chunks_of
from hearthd.http.request import Request

_FIELDS_BYTES = 64 << 10  # Of all that is not the file, with the headers.


class _Form:
    def __init__(self, file: IO[bytes]) -> None:
        self.fields: defaultdict[str, list[bytearray]] = defaultdict(list)
        self.ended = False
        self._file = file
        self._header = bytearray()
        self._name = ""
        self._size = 0

    def on_header_data(self, data: bytes, start: int, end: int) -> None:
        self._header += self._counted(data[start:end])

    def on_header_end(self) -> None:
        header = bytes(self._header)
        self._header = bytearray()
        if header.lower().startswith(b"content-disposition"):
            _, options = parse_options_header(header[len("content-disposition") :])
            name = options.get(b"name", b"")
            self._name = name.decode(errors="replace").partition("[")[0]
            self.fields[self._name].append(bytearray())

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        if self._name == "file":
            self._file.write(data[start:end])
        elif self._name:
            self.fields[self._name][-1] += self._counted(data[start:end])

    def on_end(self) -> None:
        self.ended = True

    def _counted(self, data: bytes) -> bytes:
        self._size += len(data)
        if self._size > _FIELDS_BYTES:
            raise HearthError("The form's other fields are too long. Send the sound as `file`.", status=413)
        return data


async def read_form(request: Request, file: IO[bytes]) -> dict[str, list[str]]:
    """The part named `file` goes to `file`. Other names lose their brackets. Empty parts are dropped."""
    kind, options = parse_options_header(request.headers.get("content-type", ""))
    if kind.lower() != b"multipart/form-data" or not options.get(b"boundary"):
        raise HearthError(
            "Send a multipart form, with the sound as `file`: curl -F file=@talk.mp3", param="file"
        )
    if body_size(request) > limits.AUDIO_BYTES:
        request.close_afterwards()
        message = f"A recording may have {limits.AUDIO_BYTES >> 20} MiB. Compress it, or send it in parts."
        raise HearthError(message, status=413, code="too_large", param="file")
    form = _Form(file)
    callbacks: Any = {
        "on_header_field": form.on_header_data,
        "on_header_value": form.on_header_data,
        "on_header_end": form.on_header_end,
        "on_part_data": form.on_part_data,
        "on_end": form.on_end,
    }
    try:
        parser = MultipartParser(options[b"boundary"], callbacks)
        async for chunk in chunks_of(request, limits.AUDIO_BYTES):
            await asyncio.to_thread(parser.write, chunk)
        file.flush()
    except FormParserError:
        form.ended = False
    except OSError as error:
        raise disk_full() from error
    if not form.ended:
        raise HearthError("The multipart form is damaged or cut short. Send it again.")
    if len(form.fields.pop("file", ())) != 1 or not file.tell():
        raise HearthError("file: send one file that is not empty.", param="file")
    texts = {
        name: [value.decode(errors="replace") for value in values if value]
        for name, values in form.fields.items()
    }
    return {name: values for name, values in texts.items() if values}
