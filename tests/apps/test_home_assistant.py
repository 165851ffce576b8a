"""Home Assistant's Ollama and llama.cpp integrations, set up through their own forms."""

import datetime
import json
from subprocess import PIPE

import pytest

from bench.models import REASONING, find_file
from tests.apps.kit import HERE, free_port, install, running
from tests.harness import KEY, Server
from tests.pictures.kit import word
from tests.speech.kit import COMMAND, heard, port_of, said, silence, wav, words

PORCH = "input_boolean.porch"
KITCHEN = "input_boolean.kitchen"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """home(method, *arguments) calls ha_driver.py."""
    python = install("home-assistant", "HA_PYTHON", "3.14") / "python"
    folder = tmp_path_factory.mktemp("home-assistant")
    command = [python, "-P", HERE / "ha_driver.py", free_port()]
    with running(command, folder, stdin=PIPE, stdout=PIPE) as process:

        def call(*request):
            print(json.dumps(request), file=process.stdin, flush=True)
            line = process.stdout.readline()
            assert line, (folder / "app.log").read_text()
            reply = json.loads(line)
            assert "error" not in reply, reply["error"]
            return reply["result"]

        yield call


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """SmolLM3 3B, set up as docs/clients.md advises."""
    folder = tmp_path_factory.mktemp("trained")
    (folder / "hearthd.toml").write_text(f"""
        [models.assist]
        source = "{REASONING}"
        reasoning_effort = "none"
        temperature = 0
        answer_tokens = 300
    """)
    find_file(REASONING)  # The server would take too long to start if it had to fetch it.
    server = Server(folder, None, "--config", folder / "hearthd.toml", "--ctx", 8192, "--threads", "auto")
    yield server
    assert server.stop() == 0


def add_ollama(home, server):
    return home("add_integration", "ollama", [{"url": server.url, "api_key": KEY}])["entry"]


def add_llama_cpp(home, server, model):
    forms = [{"base_url": f"{server.url}/v1", "api_key": KEY}, {"chat_model": model}]
    return home("add_integration", "llama_cpp", forms)


@pytest.fixture(scope="module")
def task(home, hearthd):
    """task(model, instructions, ...) gives the data of ai_task.generate_data."""
    entry, entities = add_ollama(home, hearthd), {}
    for model in ("words", "eyes"):
        added = home("add_subentry", entry, "ai_task_data", [{"name": model, "model": f"{model}:latest"}])
        assert f"{model}:latest (downloaded)" in [choice["label"] for choice in added["offered"]["model"]]
        [entities[model]] = added["entities"]

    def run(model, instructions, **fields):
        data = {"entity_id": entities[model], "task_name": "test", "instructions": instructions, **fields}
        return home("call", "ai_task", "generate_data", data)["data"]

    return run


@pytest.mark.parametrize("integration", ["ollama", "llama_cpp"])
def test_assist_switches_an_entity_and_answers_from_a_tools_result(home, trained, integration):
    if integration == "ollama":
        model = trained.http.get("/api/tags").json()["models"][0]["model"]
        form = {"name": "Assist", "model": model, "llm_hass_api": ["assist"]}
        added = home("add_subentry", add_ollama(home, trained), "conversation", [form])
    else:
        model = trained.openai.models.list().data[0].id
        entry = add_llama_cpp(home, trained, model)["entry"]
        # This integration always sends a temperature, so the one in the model's options does not apply.
        form = {"chat_model": model, "llm_hass_api": ["assist"], "recommended": False, "temperature": 0}
        added = home("add_subentry", entry, "conversation", [form])
    [agent] = added["entities"]

    def say(text):
        response = home("call", "conversation", "process", {"agent_id": agent, "text": text})["response"]
        speech = response["speech"]["plain"]["speech"]
        print(f"{text!r}: {speech!r}")
        assert speech and "tool_call" not in speech and "{" not in speech
        return speech

    for light in (KITCHEN, PORCH):
        home("call", "input_boolean", "turn_off", {"entity_id": light})
    say("Turn on the kitchen light")
    assert (home("state", KITCHEN), home("state", PORCH)) == ("on", "off")
    say("Turn off the kitchen light")
    assert home("state", KITCHEN) == "off"

    # The prompt names the sensor but not its state, which only a tool can give.
    degrees = {"ollama": "17", "llama_cpp": "23"}[integration]
    home("set_thermometer", degrees)
    assert degrees in say("What is the greenhouse temperature right now?")


def test_llama_cpp_offers_the_models_and_streams_a_real_answer(home, hearthd):
    added = add_llama_cpp(home, hearthd, "words")
    assert {"words", "eyes"} <= set(added["offered"]["chat_model"])
    assert added["data"]["streaming"]
    # When this fails, the integration has gained AI tasks: test them, and correct docs/clients.md.
    assert added["kinds"] == ["conversation"]
    form = {"chat_model": "words", "recommended": False, "max_tokens": 16, "temperature": 0}
    [agent] = home("add_subentry", added["entry"], "conversation", [form])["entities"]
    said = home(
        "call", "conversation", "process", {"agent_id": agent, "text": "What is the capital of France?"}
    )
    assert "Paris" in said["response"]["speech"]["plain"]["speech"]


def test_a_task_with_a_multi_select_gives_a_list_without_repeats(task):
    rooms = ["hall", "attic", "kitchen"]
    field = {"required": True, "selector": {"select": {"options": rooms, "multiple": True}}}
    data = task("words", 'Repeat exactly: {"rooms": ["hall", "hall", "attic"]}', structure={"rooms": field})
    assert "hall" in data["rooms"] and set(data["rooms"]) <= set(rooms)
    assert len(data["rooms"]) == len(set(data["rooms"]))


def test_a_task_with_a_time_gives_that_time(task):
    field = {"required": True, "selector": {"time": {}}}
    data = task("words", 'Repeat exactly: {"alarm": "07:00:00"}', structure={"alarm": field})
    assert datetime.time.fromisoformat(data["alarm"]).replace(tzinfo=None) == datetime.time(7)


def test_a_task_reads_a_camera_picture(home, task, tmp_path):
    (picture := tmp_path / "door.jpg").write_bytes(word("GARDEN"))
    [camera] = home("add_integration", "local_file", [{"file_path": str(picture)}])["entities"]
    shot = [{"media_content_id": f"media-source://camera/{camera}", "media_content_type": "image/jpeg"}]
    assert "garden" in task("eyes", "What word is written?", attachments=shot).lower()
    picture.write_bytes(word("WINTER"))
    field = {"required": True, "selector": {"select": {"options": ["GARDEN", "WINTER"]}}}
    data = task("eyes", "What word is written?", attachments=shot, structure={"word": field})
    assert data == {"word": "WINTER"}


def test_an_assist_pipeline_goes_from_a_recording_to_speech(home, voices, tmp_path):
    voices.say("The garden needs water. It has not rained for a week, and the tomatoes are very thirsty.")
    (question := tmp_path / "question.wav").write_bytes(wav(said(COMMAND) + silence(2)))
    form = {"host": "127.0.0.1", "port": port_of(voices, "Wyoming")}
    listener, speaker = home("add_integration", "wyoming", [form])["entities"]
    # This agent has no tools: at one token for each byte, they would not fit in the context.
    form = {"name": "Talk", "model": voices.http.get("/api/tags").json()["models"][0]["model"]}
    [agent] = home("add_subentry", add_ollama(home, voices), "conversation", [form])["entities"]
    transcript = home("assist", listener, agent, speaker, str(question), str(answer := tmp_path / "answer"))
    assert words(transcript) == COMMAND
    spoken = heard(voices, answer.read_bytes())
    assert spoken.count("garden needs water") == spoken.count("very thirsty") == 1, spoken


def test_nothing_that_discovers_or_reports_was_started(home):
    started = set(home("components"))
    assert "conversation" in started
    assert not started & {"zeroconf", "ssdp", "dhcp", "usb", "bluetooth", "cloud", "analytics"}
