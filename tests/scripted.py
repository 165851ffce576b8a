"""The real server, but each answer follows a script: for output that a tiny model cannot be made to give."""

import json
import os
import threading
import time
from pathlib import Path

from hearthd.protocol.messages import Loading


class Scripted:
    """Where a constraint forbids the script's next token, the real sampler picks."""

    def __init__(self, real, vocab, prompt):
        Path(os.environ["SCRIPT_FILE"]).with_name("prompt.txt").write_text(vocab.detokenize(prompt))
        script = json.loads(Path(os.environ["SCRIPT_FILE"]).read_text())
        if script["text"] is None:
            raise SystemExit("the script killed the engine")
        self.real, self.delay = real, script["delay"]
        self.tokens = vocab.tokenize(script["text"], special=True)
        self.end = vocab.eos

    @property
    def needed(self):
        return self.real.needed

    def sample(self, logits, allowed):
        time.sleep(self.delay)
        token = self.tokens[0] if self.tokens else self.end
        return token if allowed is None or allowed[token] else self.real.sample(logits, allowed)

    def accept(self, token):
        del self.tokens[:1]

    def close(self):
        self.real.close()


def load_forever(spec, state_dir, progress, **_):
    while True:
        progress(Loading("downloading", 0.4))
        time.sleep(0.05)


def stall_when_there_is(flag):
    """From then on, the server's calls on any path in a folder named `share` never return."""

    def stalling(call):
        def stalls(path, *args, **kwargs):
            if "/share" in str(path) and flag.exists():
                with flag.open("a") as calls:
                    calls.write(".")
                threading.Event().wait()
            return call(path, *args, **kwargs)

        return stalls

    os.stat = stalling(os.stat)
    os.lstat = stalling(os.lstat)


def serve(channel):
    """The model's process."""
    from hearthd.runtime import main
    from hearthd.runtime.llama.sampler import Samplers

    real_new = Samplers.new
    Samplers.new = lambda self, options, prompt: Scripted(real_new(self, options, prompt), self.vocab, prompt)
    main.serve(channel)


if __name__ == "__main__":
    import app
    from hearthd import limits
    from hearthd.models import catalog, inspection
    from hearthd.store import key_cache

    inspection.RUNTIME = "tests.scripted"
    key_cache.PATIENCE_SECONDS = 5  # Even on a busy machine.
    vars(limits).update(json.loads(os.environ.get("SCRIPT_LIMITS", "{}")))
    if flag := os.environ.get("SCRIPT_STALL_FILE"):
        stall_when_there_is(Path(flag))
    if os.environ.get("SCRIPT_LOAD_FOREVER"):
        catalog.locate = load_forever
    app.main()
