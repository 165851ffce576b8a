"""The `wyoming` package is the client, as it is in Home Assistant."""

import asyncio
import socket

import pytest
from wyoming import asr, audio, info, tts
from wyoming.client import AsyncTcpClient

from tests.speech.kit import COMMAND, heard, port_of, said, wav, words


def exchange(server, *steps):
    """Sends each message. A step that is a string reads events until one of that type."""

    async def run():
        events = []
        async with AsyncTcpClient("127.0.0.1", port_of(server, "Wyoming")) as client, asyncio.timeout(100):
            for step in steps:
                if not isinstance(step, str):
                    await client.write_event(step.event())
                while isinstance(step, str):
                    events.append(await client.read_event())
                    assert events[-1].type != "error", events[-1]
                    step = None if events[-1].type == step else step
        return events

    return asyncio.run(run())


def test_both_directions_are_described(voices):
    described = info.Info.from_event(*exchange(voices, info.Describe(), "info"))
    assert "de" in described.asr[0].models[0].languages
    assert described.tts[0].supports_synthesize_streaming
    assert described.tts[0].voices[0].languages == ["en-US"]


def test_a_command_is_transcribed(voices):
    samples, shape = said(COMMAND), (16000, 2, 1)
    chunks = [audio.AudioChunk(*shape, samples[at : at + 2048]) for at in range(0, len(samples), 2048)]
    steps = asr.Transcribe(language="en"), audio.AudioStart(*shape), *chunks, audio.AudioStop(), "transcript"
    assert words(exchange(voices, *steps)[0].data["text"]) == COMMAND


def test_streamed_text_is_spoken_before_it_ends_and_only_once(voices):
    first, second = "The weather is warm today. The gar", "den needs water."
    steps = tts.SynthesizeStart(), tts.SynthesizeChunk(first), "audio-chunk", tts.SynthesizeChunk(second)
    events = exchange(
        voices, *steps, tts.Synthesize(first + second), tts.SynthesizeStop(), "synthesize-stopped"
    )
    samples = b"".join(each.payload or b"" for each in events)
    assert heard(voices, wav(samples, events[0].data["rate"])) == words(first + second)


@pytest.mark.parametrize(
    "line",
    [
        b'{"type":"audio-chunk","payload_length":99999999999}\n',
        b'{"type":"describe","data_length":-1}\n',
        b"x" * 300_000,
        b"GET / HTTP/1.1\r\n",
    ],
    ids=["payload", "data", "line", "http"],
)
def test_every_length_is_bounded(voices, line):
    with socket.create_connection(("127.0.0.1", port_of(voices, "Wyoming")), 30) as connection:
        connection.sendall(line)
        assert connection.makefile("rb").readline().startswith(b'{"type":"error"')


def test_an_address_that_is_not_trusted_gets_nothing(start_server, tiny_model):
    server = start_server(tiny_model, "--wyoming-port", 0, "--trust-network", "192.0.2.0/24")
    with socket.create_connection(("127.0.0.1", port_of(server, "Wyoming")), 30) as connection:
        assert connection.recv(1) == b""
    assert "not in --trust-network" in server.log
