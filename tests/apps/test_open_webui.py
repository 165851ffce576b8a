"""Open WebUI, set up as docs/clients.md says and driven through the routes that its page calls."""

import contextlib
import json
import secrets
import time
import uuid

import httpx
import pytest

from tests.apps.kit import free_port, install, running
from tests.harness import KEY, sse_data, user, wait_until
from tests.pictures.kit import word
from tests.speech.kit import converted, words

FRANCE = "What is the capital of France?"
QUIET = {
    "OFFLINE_MODE": "true",
    "ENABLE_VERSION_UPDATE_CHECK": "false",
    "ANONYMIZED_TELEMETRY": "false",
    "DO_NOT_TRACK": "true",
    "ENABLE_OLLAMA_API": "false",
}
SHOPS = ["TESCO", "SHELL", "BOOTS", "LIDL"]
STATEMENT = [
    f"{n % 28 + 1:02}/03/2026,{90817 + n * 7919},{SHOPS[n % 4]},-{n * 37 % 90}.{n + 10},{9000 - n}.07,GBP"
    for n in range(39)
] + ["29/03/2026,401993,VETERINARY CLINIC dog vaccination,-84.50,7357.57,GBP"]
RUSSIAN = [
    f"В {year} году наша семья провела всё лето в деревне у бабушки. По утрам мы ходили на речку, днём "
    "собирали ягоды и грибы, а вечером пили чай на веранде и слушали длинные рассказы о прошлом."
    for year in range(2010, 2022)
] + ["Запасной ключ от гаража лежит под синим цветочным горшком."]


def checked(response):
    assert response.is_success, f"{response.request.url}: {response.status_code} {response.text}"
    return response.json()


@pytest.fixture(scope="module")
def webui(tmp_path_factory, hearthd):
    """An HTTP client that is signed in as the admin."""
    command = install("open-webui", "WEBUI_PYTHON", "3.11", "3.12") / "open-webui"
    folder, port = tmp_path_factory.mktemp("open-webui"), free_port()
    settings = QUIET | {
        "DATA_DIR": str(folder),
        "OLLAMA_BASE_URL": hearthd.url,  # Without one it probes for Ollama, even when that is turned off.
        "OPENAI_API_BASE_URL": f"{hearthd.url}/v1",
        "OPENAI_API_KEY": KEY,
        "RAG_EMBEDDING_ENGINE": "openai",
        "RAG_OPENAI_API_BASE_URL": f"{hearthd.url}/v1",
        "RAG_OPENAI_API_KEY": KEY,
        "ENABLE_RETRIEVAL_QUERY_GENERATION": "false",  # A 135M model writes empty search queries.
    }
    with (
        running([command, "serve", "--host", "127.0.0.1", "--port", port], folder, settings) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as client,
    ):

        def started():
            assert process.poll() is None, (folder / "app.log").read_text()
            with contextlib.suppress(httpx.TransportError):
                return client.get("/health").is_success

        wait_until(started, 300)
        admin = {"name": "Ann", "email": "ann@example.org", "password": secrets.token_hex()}
        token = checked(client.post("/api/v1/auths/signup", json=admin))["token"]
        client.headers["authorization"] = f"Bearer {token}"
        yield client


def models(webui):
    return {model["id"] for model in checked(webui.get("/api/models", params={"refresh": True}))["data"]}


def upload(webui, name, data, kind, process=True):
    """Returns the file as the page attaches it to a message."""
    query = {"process": process, "process_in_background": False}
    made = checked(webui.post("/api/v1/files/", params=query, files={"file": (name, data, kind)}))
    if process:
        status = checked(webui.get(f"/api/v1/files/{made['id']}"))["data"]
        assert status["status"] == "completed", status.get("error")
    return {"type": "file", "id": made["id"], "url": made["id"], "name": name, "content_type": kind}


class Chat:
    """A saved chat. Open WebUI rebuilds the history from its database, and answers in the background."""

    def __init__(self, webui):
        self.webui, self.id, self.last = webui, None, None

    def ask(self, model, text, pictures=(), documents=(), tools=False):
        question, answer = str(uuid.uuid4()), str(uuid.uuid4())
        files = [*pictures, *documents]
        body = {
            "model": model,
            "stream": True,
            "session_id": "page",
            "chat_id": self.id,
            "id": answer,
            "parent_id": self.last,
            "user_message": {"id": question, "parentId": self.last, "files": files, **user(text)[0]},
            "messages": user(text),
            "files": list(documents),
            # The built-in tools, which are on by default, are thousands of tokens for each chat to read.
            "params": {"max_tokens": 16} | ({} if tools else {"function_calling": "legacy"}),
        }
        self.id, self.last = checked(self.webui.post("/api/chat/completions", json=body))["chat_id"], answer

        def finished():
            saved = checked(self.webui.get(f"/api/v1/chats/{self.id}"))["chat"]["history"]["messages"][answer]
            time.sleep(0.2)  # Faster polling takes a core from the model.
            return (saved.get("done") or saved.get("error")) and saved

        self.saved = wait_until(finished, 300)
        assert not self.saved.get("error"), self.saved["error"]
        parts = [part for item in self.saved["output"] for part in item.get("content", [])]
        return "".join(part["text"] for part in parts)


def test_both_models_are_listed_and_each_answers(webui):
    assert {"words", "eyes"} <= models(webui)
    for model in ("words", "eyes"):
        assert "Paris" in Chat(webui).ask(model, FRANCE)
        body = {"model": model, "messages": user(FRANCE), "max_tokens": 1}
        assert checked(webui.post("/api/chat/completions", json=body))["model"] == model


def test_a_chat_with_the_built_in_tools_is_answered(webui):
    chat = Chat(webui)
    assert "Paris" in chat.ask("words", FRANCE, tools=True)
    assert chat.saved["usage"]["input_tokens"] > 4000  # docs/clients.md warns of this.


def test_a_photo_is_read_and_the_chat_goes_on_with_either_model(webui):
    chat, photo = Chat(webui), upload(webui, "sign.jpg", word("GARDEN"), "image/jpeg", process=False)
    assert "garden" in chat.ask("eyes", "What word is written?", pictures=[photo]).lower()
    assert "Paris" in chat.ask("eyes", FRANCE)
    assert "Rome" in chat.ask("words", "What is the capital of Italy?")


@pytest.mark.parametrize(
    ("lines", "question"),
    [
        (STATEMENT, "What did the vet's dog vaccination cost?"),
        (RUSSIAN, "Где лежит запасной ключ от гаража?"),
    ],
    ids=["statement", "russian"],
)
def test_a_document_is_indexed_and_its_last_line_is_found(webui, hearthd, lines, question):
    document = upload(webui, "notes.txt", "\n".join(lines).encode(), "text/plain")
    query = {"collection_names": [f"file-{document['id']}"], "query": question, "k": 10}
    [chunks] = checked(webui.post("/api/v1/retrieval/query/collection", json=query))["documents"]
    assert all(any(line in chunk for chunk in chunks) for line in lines)
    assert len(chunks) > 1 and lines[-1] in chunks[0]
    # The point of these documents: a chunk of the default size is more than MiniLM can read.
    whole = hearthd.http.post("/v1/embeddings", json={"input": chunks, "truncate": False})
    assert whole.status_code == 400 and whole.json()["error"]["code"] == "context_length_exceeded"
    chat = Chat(webui)
    assert chat.ask("words", question, documents=[document])
    assert any(lines[-1] in text for source in chat.saved["sources"] for text in source["document"])


def stream_through_ollama(webui, server, model):
    """Returns the text of an answer, and each chunk's finish_reason."""
    connection = {
        "ENABLE_OLLAMA_API": True,
        "OLLAMA_BASE_URLS": [server.url],
        "OLLAMA_API_CONFIGS": {"0": {"key": KEY, "prefix_id": "ollama"}},
    }
    checked(webui.post("/ollama/config/update", json=connection))
    try:
        name = f"ollama.{model}"
        assert name in models(webui)
        body = {"model": name, "messages": user(f"{FRANCE} Answer in one word."), "stream": True}
        with webui.stream("POST", "/api/chat/completions", json=body) as response:
            assert response.is_success, response.read()
            choices = [chunk["choices"][0] for chunk in sse_data(response)]
    finally:
        checked(webui.post("/ollama/config/update", json=connection | {"ENABLE_OLLAMA_API": False}))
    text = "".join(choice["delta"].get("content", "") for choice in choices)
    return text, [choice.get("finish_reason") for choice in choices]


def test_an_ollama_stream_stops_once_at_its_end(webui, hearthd):
    text, reasons = stream_through_ollama(webui, hearthd, "words:latest")
    assert "Paris" in text
    assert reasons[-1] == "stop" and not any(reasons[:-1]), reasons


def test_silence_in_an_ollama_stream_is_not_a_stop(webui, start_scripted):
    slow = start_scripted(env={"SCRIPT_LIMITS": json.dumps({"HEARTBEAT_SECONDS": 0.1})})
    slow.say("Hi", delay=0.5)
    text, reasons = stream_through_ollama(
        webui, slow, slow.http.get("/api/tags").json()["models"][0]["model"]
    )
    assert text == "Hi"
    assert reasons[-1] == "stop" and not any(reasons[:-1]), reasons


def use_for_speech(webui, server):
    """Returns the voices that it then offers."""
    config = checked(webui.get("/api/v1/audio/config"))
    engine = {"ENGINE": "openai", "OPENAI_API_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": KEY}
    config = {
        "tts": config["tts"] | engine | {"MODEL": "tts-1"},
        "stt": config["stt"] | engine | {"MODEL": "whisper-1"},
    }
    checked(webui.post("/api/v1/audio/config/update", json=config))
    return [each["id"] for each in checked(webui.get("/api/v1/audio/voices"))["voices"]]


def test_it_speaks_and_takes_dictation(webui, hearthd):
    # It asks for the voices without the key. When this fails it sends one: correct docs/clients.md.
    assert "alloy" in use_for_speech(webui, hearthd)
    spoken = webui.post("/api/v1/audio/speech", json={"input": "The garden needs water.", "voice": "alloy"})
    file = "recording.webm", converted(spoken.raise_for_status().content, "webm"), "audio/webm"
    transcript = checked(webui.post("/api/v1/audio/transcriptions", files={"file": file}))["text"]
    assert "garden needs water" in words(transcript)


def test_it_lists_the_voices_from_a_trusted_network(webui, voices):
    assert use_for_speech(webui, voices) == ["voice"]
