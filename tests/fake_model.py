"""A model client with no process behind it. It answers at once, with the updates that a test gives it."""

import asyncio
import os
import pickle
from pathlib import Path
from types import SimpleNamespace

from hearthd.hosting.client import ModelClient
from hearthd.protocol import messages
from hearthd.protocol.plans import RAM, Layout, Plan
from hearthd.protocol.updates import ChoiceUpdate, Finished, Text, Usage

HELLO = [Text("Hello."), Finished("stop", Usage(5, 0, 5, 2))]


class FakeModels:
    """Stands in for ModelClient's class. `script` is each answer: pieces, events, and "crash" or "hang"."""

    def __init__(self):
        self.script = HELLO
        self.load_result = None  # An error, or "hang".
        self.load_seconds = 0.0
        self.sizes = {}
        self.obeys_stop = True
        self.clients = []

    def next_script(self, request):
        return self.script

    def __call__(self, load, on_loading):
        self.clients.append(FakeClient(self, load, on_loading))
        return self.clients[-1]


class FakeClient(ModelClient):
    def __init__(self, models, load, on_loading):
        self._models, self._ended, self._request = models, asyncio.Event(), None
        super().__init__(load, on_loading)
        self.started_at = self._loop.time()

    def _spawn(self):
        return SimpleNamespace(process=SimpleNamespace(pid=0, returncode=None, kill=lambda: self.end(-9)))

    def end(self, status):
        if not self._ended.is_set():
            self.process.returncode = status
            self._ended.set()

    async def run(self):
        load, result = self._load, self._models.load_result
        self._plan = Plan(
            Layout(load.spec.settings.ctx or 2048),
            3,
            4,
            1,
            {RAM: self._models.sizes.get(load.spec.file.name, 1 << 20)},
        )
        if result != "hang":
            self._receive(result or messages.Planned(self._plan, {}))
        await self._ended.wait()

    async def close(self):
        self.process.kill()

    def send(self, message):
        match message:
            case messages.Call(call, messages.Prepare(request)):
                self._request = request
                self._loop.call_soon(self._receive, messages.Result(call, messages.Prepared(5, 0, 0)))
            case messages.Proceed():
                info = messages.ModelInfo(self._load.spec.file, {}, "F16", self._plan)
                self._loop.call_later(self._models.load_seconds, self._receive, info)
            case messages.Call(call, messages.Start()):
                self._loop.call_soon(self._answer, call)
            case messages.Stop() if self._models.obeys_stop:
                self.end(0)

    def _answer(self, call):
        for step in self._models.next_script(self._request):
            if step == "crash":
                self.end(-11)
            elif isinstance(step, Finished):
                self._receive(
                    [ChoiceUpdate(call, 0, step, [], step.usage), messages.Result(call, not step.error)]
                )
            elif step != "hang":
                self._receive([ChoiceUpdate(call, 0, None, [step], Usage(5, 0, 5, 1))])


class _FromFiles(FakeModels):
    """For a server in another process. The test writes the script, and reads the last request."""

    def __init__(self, folder):
        super().__init__()
        self._folder = folder

    def next_script(self, request):
        (self._folder / "request.pickle").write_bytes(pickle.dumps(request))
        return pickle.loads((self._folder / "script.pickle").read_bytes())


if __name__ == "__main__":
    import app
    from hearthd.hosting import supervisor

    supervisor.ModelClient = _FromFiles(Path(os.environ["SCRIPT_FILE"]).parent)
    app.main()
