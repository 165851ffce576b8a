"""A kind of model that counts aloud. It is one entry and its loader, as any new kind should be."""

import queue
from dataclasses import dataclass

from hearthd.models.kinds import KINDS, Kind
from hearthd.protocol.messages import Call, ModelInfo, Operation, Planned, Result, Stop
from hearthd.protocol.plans import RAM, Layout, Plan
from hearthd.protocol.updates import Update

WITH_COUNTING = KINDS | {
    "counting": Kind("counting", "a counter", lambda _: False, f"{__name__}:Counter", "owner/counter")
}


@dataclass(frozen=True)
class Count(Operation[str]):
    to: int


@dataclass(frozen=True)
class Number(Update):
    value: int


class Counter:
    def __init__(self, message, send):
        self._send, self._inbox = send, queue.SimpleQueue()
        self.info = ModelInfo(message.spec.file, {}, "none", Plan(Layout(1), 1, 1, 1, {RAM: 1000}))

    def planned(self):
        return Planned(self.info.plan, {})

    def get_ready(self):
        pass

    def load(self, message, proceed):
        return self

    def receive(self, message):
        self._inbox.put(message)

    def serve(self):
        while (message := self._inbox.get()) != Stop():
            if isinstance(message, Call):
                for number in range(message.operation.to):
                    self._send(Number(message.id, number))
                self._send(Result(message.id, "done"))


def serve(channel):
    from hearthd.runtime import main

    main.KINDS = WITH_COUNTING
    main.serve(channel)
