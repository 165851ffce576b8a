"""A device, as the page is one: it calls the routes of stored chats with one key."""

import itertools
import secrets

from tests.harness import sse_data

_numbers = itertools.count()


def new_id():
    return secrets.token_hex(8)


class Device:
    def __init__(self, server, *flags, person=None):
        """A new person's, unless `person` names one."""
        self.server, self.name = server, f"key{next(_numbers)}"
        self.person = person or f"person{next(_numbers)}"
        self.headers = server.add_key(self.name, "--person", self.person, *flags)
        self.key = self.headers["authorization"].split()[1]

    def call(self, method, path, json=None, **options):
        return self.server.http.request(method, path, json=json, headers=self.headers, **options)

    def get(self, path, **params):
        return self.call("GET", path, params=params).raise_for_status().json()

    def send(self, chat, content, **fields):
        body = {"id": new_id(), "question": new_id(), "content": content, **fields}
        return self.call("POST", f"/chats/{chat}/answers", body)

    def ask(self, chat, content, **fields):
        """Returns the finished answer."""
        answer = self.send(chat, content, **fields).raise_for_status().json()["id"]
        return next(each for each in self.settled(chat)["messages"] if each["id"] == answer)

    def events(self, chat):
        with self.server.http.stream("GET", f"/chats/{chat}/events", headers=self.headers) as response:
            yield from sse_data(response)

    def settled(self, chat):
        return next(
            news["chat"] for news in self.events(chat) if "chat" in news and not news["chat"]["writing"]
        )

    def attach(self, chat, name, data):
        return self.call("POST", f"/chats/{chat}/files", params={"name": name}, content=data)

    def titles(self, query=""):
        return [chat["title"] for chat in self.get("/chats", q=query)["chats"]]

    def store(self, chat, title, *texts):
        messages = [
            {
                "id": f"m{at}",
                "parent": f"m{at - 1}" if at else None,
                "role": ("user", "assistant")[at % 2],
                "content": text,
            }
            for at, text in enumerate(texts)
        ]
        return self.call("POST", "/chats", {"id": chat, "title": title, "messages": messages})

    def set(self, *flags):
        result = self.server.cli("person", "set", self.person, *flags)
        assert result.returncode == 0, result.stderr


def on_disk(server, data):
    """The state folder's files that hold these bytes, or these words as the tiny model's tokens."""
    tokens = server.http.post("/tokenize", json={"content": data.decode()}).json()["tokens"][1:]
    forms = data, b"".join(token.to_bytes(4, "little") for token in tokens)
    found = []
    for path in server.state_dir.rglob("*"):
        try:
            content = path.read_bytes()
        except OSError:
            continue
        found += [path.suffix] if any(form in content for form in forms) else []
    return set(found)
