"""Where a request's chat is kept: on the disk, or in memory if it is temporary."""

import asyncio
import re

from hearthd import limits
from hearthd.errors import HearthError
from hearthd.http.context import Request
from hearthd.protocol.scopes import scope_of
from hearthd.store.chats import ChatStore, Memory, not_found
from hearthd.store.messages import Chat

CHAT_ID = re.compile(r"[\w-]{1,64}", re.ASCII)
TEMPORARY = "temp-"  # Begins the id of a temporary chat.


def stored_chats(request: Request) -> ChatStore:
    caller = request.caller
    if caller.by_address:
        message = "Chats are kept only for someone with a key. Sign in, or use a temporary chat."
        raise HearthError(message, status=403, code="needs_key")
    return ChatStore(request.app.ctx.database, caller.owner, caller.person.rules.storage)


class Place:
    def __init__(self, request: Request, chat: str) -> None:
        if not CHAT_ID.fullmatch(chat):
            raise not_found()
        owner = request.caller.owner
        self.chat = chat
        self.temporary = chat.startswith(TEMPORARY)
        self.scope = scope_of(owner, chat, temporary=self.temporary)
        self.store = (
            ChatStore(request.app.ctx.state(Memory, owner), owner, limits.TEMPORARY_CHAT_BYTES)
            if self.temporary
            else stored_chats(request)
        )
        self._request = request

    async def read(self) -> Chat | None:
        """The request's ticket holds the memory for it."""
        await self._request.ticket.reserve_memory(await asyncio.to_thread(self.store.text_size, self.chat))
        return await asyncio.to_thread(self.store.read, self.chat)

    async def uncache(self) -> None:
        await self._request.models.forget(self.scope)

    async def erase(self) -> bool:
        """The cache goes first: a crash between the two leaves a chat that can be deleted again."""
        await self.uncache()
        return await asyncio.to_thread(self.store.delete, self.chat)
