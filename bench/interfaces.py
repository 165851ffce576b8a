"""Time each interface as its users call it, on a small and a large input, beside llama-server.

The text is Python's own reference manual, which nothing in hearthd was tuned to.
"""

import argparse
import asyncio
import contextlib
import io
import itertools
import os
import secrets
import statistics
import sys
import tempfile
import textwrap
import time
import wave
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import httpx
import pypdf
from pypdf.generic import ContentStream, DictionaryObject, NameObject
from wyoming.asr import Transcribe
from wyoming.audio import AudioStop, wav_to_chunks
from wyoming.client import AsyncTcpClient
from wyoming.event import Event
from wyoming.tts import Synthesize

from bench import builds, models, servers
from bench.__main__ import hardware, say
from bench.household import Household
from hearthd.models import recommended

EMBEDDER = recommended.ENGLISH_EMBEDDER.source
RERANKER = recommended.RERANKER.source
SPEECH = ("openai/whisper-small", "rhasspy/piper-voices:en_US-ljspeech-medium")

_TEXT = " ".join(" ".join(topics.values()).split())
_PASSAGES = textwrap.wrap(_TEXT[:300_000], 600)
_SENTENCE = "Please turn on the light in the kitchen."
_THREADS = len(os.sched_getaffinity(0))
_ROUNDS = 5

Action = Callable[[], object]


@dataclass(frozen=True)
class Row:
    name: str
    ours: Action
    peers: Action | None = None


def milliseconds(action: Action) -> float:
    began = time.perf_counter()
    action()
    return 1000 * (time.perf_counter() - began)


def measure(row: Row) -> None:
    """The first call is shown apart, since it may start a process or fill a cache."""
    ours = []
    peers = []
    for _ in range(1 + _ROUNDS):
        ours.append(milliseconds(row.ours))
        if row.peers:
            peers.append(milliseconds(row.peers))
        time.sleep(0.5)  # Either server may work on after its reply.
    later = statistics.median(ours[1:])
    peer = statistics.median(peers[1:]) if peers else None
    comparison = f"{peer:,.0f} | {peer / later:.1f}x" if peer else "|"
    print(f"| {row.name} | {ours[0]:,.0f} | {later:,.0f} | {comparison} |", flush=True)


@contextlib.contextmanager
def llama_server(model: Path, *flags: object) -> Iterator[httpx.Client]:
    with tempfile.TemporaryDirectory() as folder:
        server = servers.LlamaServer(builds.llama_server(), model, _THREADS, Path(folder), flags=flags)
        try:
            server.start()
            yield httpx.Client(base_url=server.url, timeout=600, trust_env=False)
        finally:
            server.stop()


def posting(http: httpx.Client, path: str, body: object) -> Action:
    return lambda: http.post(path, json=body).raise_for_status()


def start_up(home: Household) -> Iterator[Row]:
    def restart(server: servers.Server) -> None:
        server.start()
        for process in server.tree():
            process.kill()
        assert server.process
        server.process.wait()

    folder = home.folder / "start-up"
    folder.mkdir()
    model = models.find_file(models.DEFAULT)
    ours = servers.Hearthd(sys.executable, model, _THREADS, folder)
    peer = servers.LlamaServer(builds.llama_server(), model, _THREADS, folder)
    yield Row("Start-up", partial(restart, ours), partial(restart, peer))


def _ask(http: httpx.Client, path: str, turns: int) -> None:
    """A request for one token. All but its last sentence is the same each time, as in a chat."""
    question = f"{secrets.randbelow(10**6)}. {_SENTENCE}"
    texts = [*(passage[:150] for passage in _PASSAGES[:turns]), question]
    roles = itertools.cycle(("user", "assistant"))
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    items = [message | {"type": "message"} for message in messages]
    prompt = "\n".join(texts)
    bodies: dict[str, dict[str, Any]] = {
        "/v1/chat/completions": {"messages": messages, "max_tokens": 1},
        "/v1/responses": {"input": items, "max_output_tokens": 1},
        "/v1/messages": {"messages": messages, "max_tokens": 1},
        "/api/chat": {"messages": messages, "stream": False, "options": {"num_predict": 1}},
        "/v1/completions": {"prompt": prompt, "max_tokens": 1},
        "/api/v1/generate": {"prompt": prompt, "max_length": 1, "max_context_length": servers.CONTEXT},
    }
    http.post(path, json=bodies[path] | {"model": servers.MODEL_NAME}).raise_for_status()


def dialects(home: Household) -> Iterator[Row]:
    paths = {
        "OpenAI chat": "/v1/chat/completions",
        "Responses": "/v1/responses",
        "Anthropic": "/v1/messages",
        "Ollama": "/api/chat",
        "OpenAI completion": "/v1/completions",
        "KoboldAI": "/api/v1/generate",
    }
    with llama_server(models.find_file(models.DEFAULT)) as peer:
        for turns, size in ((0, "a sentence"), (100, "after 100 turns")):
            for name, path in paths.items():
                peers = partial(_ask, peer, path, turns) if path.startswith("/v1") else None
                yield Row(f"{name}, {size}", partial(_ask, home.http, path, turns), peers)
        for text, size in ((_SENTENCE, "a sentence"), (_TEXT[:300_000], "300 KB")):
            body = {"content": text}
            yield Row(f"Tokenize {size}", *(posting(http, "/tokenize", body) for http in (home.http, peer)))


def embeddings(home: Household) -> Iterator[Row]:
    with llama_server(models.find_file(EMBEDDER), "--embeddings") as peer:
        for texts, size in (([_SENTENCE], "a sentence"), (_PASSAGES[:200], "200 passages")):
            body = {"input": texts}
            yield Row(f"Embed {size}", *(posting(http, "/v1/embeddings", body) for http in (home.http, peer)))
    with llama_server(models.find_file(RERANKER), "--reranking") as peer:
        for count in (3, 100):
            asked = {"query": _SENTENCE, "documents": _PASSAGES[:count]}
            actions = (posting(http, "/v1/rerank", asked) for http in (home.http, peer))
            yield Row(f"Rerank {count} passages", *actions)


def _pdf(pages: int) -> bytes:
    """Full pages of text. Each file is new, so that no cache holds it."""
    writer = pypdf.PdfWriter()
    names = {"/Type": "/Font", "/Subtype": "/Type1", "/BaseFont": "/Helvetica"}
    font = DictionaryObject({NameObject(key): NameObject(value) for key, value in names.items()})
    for number in range(pages):
        lines = [secrets.token_hex(4), *textwrap.wrap(_TEXT[3000 * number : 3000 * (number + 1)], 90)]
        shown = "".join(f"<{line.encode('ascii', 'ignore').hex()}> Tj T* " for line in lines)
        stream = ContentStream(None, writer)
        stream.set_data(f"BT /F 10 Tf 14 TL 50 750 Td {shown} ET".encode())
        page = writer.add_blank_page(600, 800)
        fonts = DictionaryObject({NameObject("/F"): font})
        page[NameObject("/Resources")] = DictionaryObject({NameObject("/Font"): fonts})
        page.replace_contents(stream)
    file = io.BytesIO()
    writer.write(file)
    return file.getvalue()


def documents(home: Household) -> Iterator[Row]:
    library = home.post("/libraries", {"name": "Manuals"})["id"]

    def attach(files: list[bytes]) -> None:
        chat = secrets.token_hex(8)
        added = home.http.post(f"/chats/{chat}/files?name=manual.pdf", content=files.pop())
        home.ask(chat, "How is a name deleted?", files=[added.raise_for_status().json()["id"]])

    def index(files: list[bytes]) -> None:
        count = home.get("/libraries")["libraries"][0]["passages"]
        home.http.post(f"/libraries/{library}/files?name=manual.pdf", content=files.pop()).raise_for_status()
        while True:
            now = home.get("/libraries")["libraries"][0]
            if count < now["passages"] == now["embedded"]:
                return
            time.sleep(0.05)

    for pages in (1, 100):
        for name, action in (("Ask about", attach), ("Index", index)):
            files = [_pdf(pages) for _ in range(1 + _ROUNDS)]
            yield Row(f"{name} a {pages}-page PDF", partial(action, files))
    search = {"query": "How is a name deleted?"}
    yield Row("Search those 600 pages", posting(home.http, f"/v1/vector_stores/{library}/search", search))


def page(home: Household) -> Iterator[Row]:
    def import_chats(count: int) -> None:
        for _ in range(count):
            messages = [
                {
                    "id": str(at),
                    "parent": str(at - 1) if at else None,
                    "role": "assistant" if at % 2 else "user",
                    "content": secrets.choice(_PASSAGES),
                    "created": 0,
                }
                for at in range(40)
            ]
            chat = {"id": secrets.token_hex(8), "title": "Notes", "updated": 0, "leaf": "39"}
            home.post("/chats", chat | {"messages": messages})

    def backup() -> None:
        home.command("backup", str(home.folder / f"{secrets.token_hex(4)}.db"))

    yield Row("Send on the page", lambda: home.ask(secrets.token_hex(8), _SENTENCE))
    for text, size in ((_SENTENCE, "a sentence"), ("\n\n".join(_PASSAGES[:100]), "60 KB")):
        yield Row(f"Render {size} of Markdown", posting(home.http, "/markdown", {"text": text}))
    yield Row("`backup`, before the import", backup)
    yield Row("Import a chat of 40 messages", partial(import_chats, 1))
    yield Row("Import 300 of them", partial(import_chats, 300))
    yield Row("List 1,800 chats", partial(home.get, "/chats"))
    yield Row("Search 1,800 chats", partial(home.get, "/chats?q=decorator"))
    yield Row("`backup`, with 1,800 chats", backup)
    yield Row("The owner's set-up card", partial(home.get, "/admin/set-up"))


def commands(home: Household) -> Iterator[Row]:
    yield Row("`key add`", lambda: home.command("key", "add", f"key{secrets.token_hex(4)}"))
    for command in ("model list", "model suggest", "library list", "usage", "doctor"):
        yield Row(f"`{command}`", partial(home.command, *command.split(), check=False))


def _transcribe(home: Household, sound: bytes) -> None:
    home.http.post("/v1/audio/transcriptions", files={"file": ("sound", sound)}).raise_for_status()


async def _wyoming(port: int, events: list[Event], last: str) -> None:
    async with AsyncTcpClient("127.0.0.1", port) as client:
        for event in events:
            await client.write_event(event)
        while True:
            reply = await client.read_event()
            assert reply and reply.type != "error", reply
            if reply.type == last:
                return


def speech(home: Household, port: int) -> Iterator[Row]:
    def over_wyoming(events: list[Event], last: str) -> Action:
        return lambda: asyncio.run(_wyoming(port, events, last))

    for text, size in ((_SENTENCE, "a command"), (_PASSAGES[0], "a paragraph")):
        body = {"input": text, "response_format": "wav"}
        yield Row(f"Speak {size}", posting(home.http, "/v1/audio/speech", body))
        yield Row("The same over Wyoming", over_wyoming([Synthesize(text).event()], "audio-stop"))
        sound = home.http.post("/v1/audio/speech", json=body).content
        yield Row(f"Transcribe {size}", partial(_transcribe, home, sound))
        with wave.open(io.BytesIO(sound)) as file:
            chunks = [chunk.event() for chunk in wav_to_chunks(file, 1024)]
        events = [Transcribe().event(), *chunks, AudioStop().event()]
        yield Row("The same over Wyoming", over_wyoming(events, "transcript"))


def idle(home: Household) -> None:
    """Every model has been used, and a library follows a folder."""

    def wake_ups() -> int:
        tasks = (Path(f"/proc/{process.pid}/task") for process in home.processes())
        lines = (
            line for task in tasks for file in task.glob("*/status") for line in file.read_text().splitlines()
        )
        return sum(int(line.split()[1]) for line in lines if line.startswith("voluntary_ctxt_switches"))

    folder = home.folder / "papers"
    folder.mkdir()
    (folder / "manual.pdf").write_bytes(_pdf(1))
    home.command("library", "add", "Papers", str(folder))
    sound = home.http.post("/v1/audio/speech", json={"input": _SENTENCE}).content
    _transcribe(home, sound)
    home.post("/markdown", {"text": _SENTENCE})
    libraries = [library["id"] for library in home.get("/libraries")["libraries"]]
    home.ask(secrets.token_hex(8), "How is a name deleted?", libraries=libraries)
    home.http.close()
    say("Waiting for 16 minutes.")
    time.sleep(11 * 60)
    before = wake_ups()
    time.sleep(5 * 60)
    megabytes = [process.memory_info().rss // 10**6 for process in home.processes()]
    print(f"Idle: {(wake_ups() - before) / 5:.0f} wake-ups a minute, and processes of {megabytes} MB")


def main() -> None:
    port = servers.free_port()
    groups: dict[str, Callable[[Household], Iterator[Row]]] = {
        "start-up": start_up,
        "dialects": dialects,
        "embeddings": embeddings,
        "documents": documents,
        "page": page,
        "commands": commands,
        "speech": partial(speech, port=port),
    }
    parser = argparse.ArgumentParser("python -m bench.interfaces", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=groups, default=list(groups))
    parser.add_argument("--idle", action="store_true", help="instead, measure an idle server")
    args = parser.parse_args()
    say(hardware())
    flags = ("--wyoming-port", port, "--trust-network", "127.0.0.1", "--no-titles")
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Household(Path(folder), models.find_file(models.DEFAULT), *flags)) as home,
    ):
        for model in (EMBEDDER, RERANKER, *SPEECH):
            home.command("model", "add", model)
        if args.idle:
            idle(home)
            return
        home.sign_in_as("owner", "--admin")
        home.http.patch("/me/preferences", json={"length": 1}).raise_for_status()
        print("| Milliseconds | The first time | Later | llama-server | Gain |\n|---|--:|--:|--:|--:|")
        for name in args.only:
            for row in groups[name](home):
                measure(row)


if __name__ == "__main__":
    main()
