"""/libraries: those that a person can search, and the ones that they make from uploads."""

import asyncio
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import StringConstraints
from sanic import HTTPResponse

from hearthd import limits
from hearthd.api.common.attachments import uploaded
from hearthd.api.context import Request
from hearthd.errors import HearthError, not_found
from hearthd.http.body import Body, read_object, validate
from hearthd.http.stream import json_reply
from hearthd.store.libraries import Library

if TYPE_CHECKING:
    from hearthd.documents.index import Progress


class _Library(Body):
    name: Annotated[str, StringConstraints(strip_whitespace=True)] | None = None
    shared: bool | None = None


async def progress_of(request: Request, library: Library) -> "Progress":
    from hearthd.documents.index import progress

    return await asyncio.to_thread(progress, request.app.ctx.libraries.store.index_of(library))


async def listing(request: Request) -> HTTPResponse:
    libraries = request.app.ctx.libraries.open_to(request.caller)
    described = [await _describe(request, library) for library in libraries]
    return json_reply({"libraries": described, "embeds": "embedding" in request.all_models.defaults})


async def add(request: Request) -> HTTPResponse:
    libraries = request.app.ctx.libraries
    body = validate(_Library, read_object(request))
    request.caller.require_key()
    person = request.caller.person.id
    library = await asyncio.to_thread(libraries.store.add, body.name or "", person, shared=bool(body.shared))
    await libraries.refresh()
    return json_reply(await _describe(request, library))


async def change(request: Request, library: str) -> HTTPResponse:
    libraries = request.app.ctx.libraries
    own_library = _find_own(request, library)
    body = validate(_Library, read_object(request))
    shared = own_library.shared if body.shared is None else body.shared
    await asyncio.to_thread(
        libraries.store.change, own_library, body.name or own_library.name, shared=bool(shared)
    )
    await libraries.refresh()
    return json_reply({})


async def remove(request: Request, library: str) -> HTTPResponse:
    await asyncio.to_thread(request.app.ctx.libraries.store.remove, _find_own(request, library))
    await request.app.ctx.libraries.refresh()
    return json_reply({})


async def add_file(request: Request, library: str) -> HTTPResponse:
    """The body is the file itself."""
    libraries = request.app.ctx.libraries
    own_library = _find_own(request, library)
    wanted_name, _ = uploaded(request)
    quota = request.caller.person.rules.storage
    name = await asyncio.to_thread(libraries.store.add_upload, own_library, wanted_name, request.body, quota)
    libraries.files_changed(own_library)
    return json_reply({"id": _file_id(name), "name": name, "size": len(request.body)})


async def read_file(request: Request, library: str, file: str) -> HTTPResponse:
    from hearthd.documents import index

    libraries = request.app.ctx.libraries
    found = libraries.find(request.caller, library)

    def read_upload() -> bytes:
        return libraries.store.upload_data(found, _upload_named(request, found, file))

    def indexed_path() -> bytes:
        with index.reading(libraries.store.index_of(found)) as known:
            if path := known.path_of(file):
                return path
        raise not_found("file")

    await request.work.reserve_memory(limits.BODY_BYTES)
    if found.folder:
        data = await libraries.read_from_folder(found, await asyncio.to_thread(indexed_path))
    else:
        data = await asyncio.to_thread(read_upload)
    request.work.shrink_memory_to(len(data))
    return HTTPResponse(data, content_type="application/octet-stream")


async def remove_file(request: Request, library: str, file: str) -> HTTPResponse:
    libraries = request.app.ctx.libraries
    own_library = _find_own(request, library)
    await asyncio.to_thread(
        lambda: libraries.store.remove_upload(own_library, _upload_named(request, own_library, file))
    )
    libraries.files_changed(own_library)
    return json_reply({})


def _is_own(request: Request, library: Library) -> bool:
    return library.person == request.caller.person.id and not library.folder


def _find_own(request: Request, library_id: str) -> Library:
    library = request.app.ctx.libraries.find(request.caller, library_id)
    if not _is_own(request, library):
        raise HearthError("Only whoever made this library can change it.", status=403, code="not_yours")
    return library


def _file_id(name: str) -> str:
    from hearthd.documents.index import file_id

    return file_id(name.encode())


def _upload_named(request: Request, library: Library, file: str) -> str:
    for name in request.app.ctx.libraries.store.uploads(library):
        if _file_id(name) == file:
            return name
    raise not_found("file")


async def _describe(request: Request, library: Library) -> dict[str, Any]:
    """A folder's place on the server is left out."""
    ctx = request.app.ctx
    own = _is_own(request, library)
    uploads = await asyncio.to_thread(ctx.libraries.store.uploads, library) if own else {}
    maker = None if library.folder else ctx.key_cache.people.get(library.person or "")
    return {
        "id": library.id,
        "name": library.name,
        "shared": bool(library.shared),
        "own": own,
        "maker": maker.name if maker else None,
        "uploads": [
            {"id": _file_id(name), "name": name, "size": size} for name, (_, size) in uploads.items()
        ],
        **asdict(await progress_of(request, library)),
        "behind": request.app.ctx.libraries.is_behind(library),
    }
