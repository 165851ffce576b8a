"""How to ask in each dialect, and how to tell that an answer is whole."""

import json


def _events(text):
    return [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]


def _transcript(messages):
    turns = "".join(f"<|im_start|>{turn['role']}\n{turn['content']}<|im_end|>\n" for turn in messages)
    return turns + "<|im_start|>assistant\n"


class OpenAI:
    @staticmethod
    def request(messages, limit, stream):
        return "/v1/chat/completions", {"messages": messages, "max_tokens": limit, "stream": stream}

    @staticmethod
    def answer(text, stream):
        if not stream:
            return json.loads(text)["choices"][0]["message"]["content"]
        assert text.endswith("data: [DONE]\n\n")
        return "".join(event["choices"][0]["delta"].get("content", "") for event in _events(text))

    @staticmethod
    def refusal(body):
        return body["error"]["message"]


class Responses(OpenAI):
    @staticmethod
    def request(messages, limit, stream):
        return "/v1/responses", {"input": messages, "max_output_tokens": limit, "stream": stream}

    @staticmethod
    def answer(text, stream):
        response = _events(text)[-1]["response"] if stream else json.loads(text)
        assert response["status"] in ("completed", "incomplete")
        return "".join(part["text"] for item in response["output"] for part in item["content"])


class Anthropic(OpenAI):
    @staticmethod
    def request(messages, limit, stream):
        body = {"system": messages[0]["content"], "messages": messages[1:]}
        return "/v1/messages", body | {"model": "m", "max_tokens": limit, "stream": stream}

    @staticmethod
    def answer(text, stream):
        if not stream:
            return "".join(block["text"] for block in json.loads(text)["content"])
        events = _events(text)
        assert events[-1]["type"] == "message_stop"
        return "".join(event["delta"]["text"] for event in events if event["type"] == "content_block_delta")


class Ollama:
    @staticmethod
    def request(messages, limit, stream):
        return "/api/chat", {
            "model": "m",
            "messages": messages,
            "options": {"num_predict": limit},
            "stream": stream,
        }

    @staticmethod
    def answer(text, stream):
        lines = [json.loads(line) for line in text.splitlines()]
        assert lines[-1]["done"]
        return "".join(line["message"]["content"] for line in lines)

    @staticmethod
    def refusal(body):
        return body["error"]


class Kobold:
    @staticmethod
    def request(messages, limit, stream):
        path = "/api/extra/generate/stream" if stream else "/api/v1/generate"
        return path, {"prompt": _transcript(messages), "max_length": limit}

    @staticmethod
    def answer(text, stream):
        if not stream:
            return json.loads(text)["results"][0]["text"]
        events = _events(text)
        assert events[-1]["finish_reason"] in ("stop", "length")
        return "".join(event["token"] for event in events)

    @staticmethod
    def refusal(body):
        return body["detail"]["msg"]


DIALECTS = (OpenAI, Responses, Anthropic, Ollama, Kobold)
