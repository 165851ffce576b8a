"""Where a caller's chat is kept: on the disk, or in memory if it is temporary."""

import asyncio
import re
from dataclasses import dataclass

from hearthd.errors import HearthError
from hearthd.protocol.scopes import scope_of
from hearthd.serving.caller import Caller
from hearthd.serving.work import Work
from hearthd.store.chat_parts import Chat
from hearthd.store.chats import ChatStore
from hearthd.store.database import Database

CHAT_ID = re.compile(r"[\w-]{1,64}", re.ASCII)
TEMPORARY = "temp-"  # Begins the id of a temporary chat.


def stored_chats(database: Database, caller: Caller) -> ChatStore:
    if caller.by_address:
        message = "Chats are kept only for someone with a key. Sign in, or use a temporary chat."
        raise HearthError(message, status=403, code="needs_key")
    return ChatStore(database, caller.person.id, caller.person.rules.storage)


@dataclass(frozen=True)
class ChatStorage:
    """One chat, as one piece of work sees it. `LiveChats.open` makes these."""

    work: Work
    chat: str
    store: ChatStore

    @property
    def temporary(self) -> bool:
        return self.chat.startswith(TEMPORARY)

    @property
    def scope(self) -> str:
        return scope_of(self.work.caller.person.id, self.chat, temporary=self.temporary)

    async def read(self) -> Chat | None:
        await self.work.reserve_memory(await asyncio.to_thread(self.store.text_size, self.chat))
        return await asyncio.to_thread(self.store.read, self.chat)
