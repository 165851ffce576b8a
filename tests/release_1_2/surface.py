"""What release 1.2's docs added to what a program can see. Release 1.0's surface.py has the method."""

from tests.harness import wait_until
from tests.household.kit import new_id
from tests.release_1_0.surface import fields_of
from tests.release_1_1 import surface

COMMANDS = (*surface.COMMANDS, "library add", "library list", "library remove")
LISTS = (*surface.LISTS, "library list")
PIN = "2468"


def replies(admin, other_person):
    """`admin` is a Device. Each new route is called once, in an order in which it succeeds."""
    found = {}
    values = {"CHAT": new_id(), "PERSON": other_person}

    def call(route, body=None, **options):
        method, path = route.split()
        for name, value in values.items():
            path = path.replace(name, value)
        reply = admin.call(method, path, body, **options).raise_for_status()
        found[route] = sorted(fields_of(reply))
        return reply

    values["LIBRARY"] = call("POST /libraries", {"name": "Garden"}).json()["id"]
    upload = call("POST /libraries/LIBRARY/files", params={"name": "a.txt"}, content=b"Prune the roses.")
    values["FILE"] = upload.json()["id"]
    call("PATCH /libraries/LIBRARY", {"shared": True})
    wait_until(lambda: call("POST /v1/vector_stores/LIBRARY/search", {"query": "roses"}).json()["data"])
    for path in (
        "/libraries",
        "/libraries/LIBRARY/files/FILE",
        "/v1/vector_stores",
        "/v1/vector_stores/LIBRARY",
    ):
        call(f"GET {path}")
    call(
        "POST /admin/assistants",
        {"name": "Gardener", "model": "tiny", "prompt": "Hi", "libraries": ["Garden"]},
    )
    admin.ask(values["CHAT"], "roses", model="Gardener")
    call("PATCH /chats/CHAT", {"pinned": True})
    call("POST /chats/CHAT/copies", {"person": other_person})
    for path in ("/chats", "/chats/CHAT", "/me", "/admin/people", "/admin/models"):
        call(f"GET {path}")
    call("POST /completion", {"prompt": "hi", "n_predict": 2, "temperature": 0})
    call("GET /props")
    for path in (
        "/libraries/LIBRARY/files/FILE",
        "/libraries/LIBRARY",
        "/admin/downloads",
        "/admin/people/PERSON/pin",
    ):
        call(f"DELETE {path}")
    call("POST /me/pin", {"new": PIN})
    call("POST /me/unlock", {"pin": PIN})
    call("POST /me/browser-key")
    return found


def holdings(server, headers):
    """All that one person has stored, as their device reads it."""

    def get(path):
        return server.http.get(path, headers=headers).raise_for_status()

    libraries = [
        {name: library[name] for name in ("id", "name", "shared", "own", "uploads")}
        for library in get("/libraries").json()["libraries"]
    ]
    uploads = {
        file["name"]: get(f"/libraries/{library['id']}/files/{file['id']}").text
        for library in libraries
        for file in library["uploads"]
    }
    chats = [get(f"/chats/{chat['id']}").json() for chat in get("/chats").json()["chats"]]
    me = {name: get("/me").json()[name] for name in ("id", "name", "preferences", "storage", "pin")}
    return {"chats": chats, "libraries": libraries, "uploads": uploads, **me}


def unlocked(server, secret):
    """The headers of a person who has given their PIN."""
    headers = {"authorization": f"Bearer {secret}"}
    reply = server.http.post("/me/unlock", json={"pin": PIN}, headers=headers).raise_for_status()
    return headers | {"x-unlock": reply.json()["unlock"]}
