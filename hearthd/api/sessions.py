"""What the server holds in memory for one person. It goes when they are removed."""

from collections import defaultdict
from dataclasses import dataclass, field

from hearthd.protocol.updates import Choice, Usage
from hearthd.serving.chats.live import LiveChats
from hearthd.serving.generation import Generation
from hearthd.serving.pins import PinTries


@dataclass
class KoboldHistory:
    """One key's work, which only that key can check, abort or time."""

    running: dict[Generation, str] = field(default_factory=dict)  # With the client's `genkey` for each.
    finished: int = 0
    last_usage: Usage = field(default_factory=Usage)
    last_choice: Choice = field(default_factory=lambda: Choice(0))


@dataclass
class Session:
    """`kobold` is by key."""

    chats: LiveChats
    pin_tries: PinTries = field(default_factory=PinTries)
    kobold: defaultdict[str, KoboldHistory] = field(default_factory=lambda: defaultdict(KoboldHistory))
