"""What release 1.1 added to what a program can see. Release 1.0's surface.py has the method."""

from tests.household.kit import new_id
from tests.release_1_0 import surface
from tests.release_1_0.surface import fields, fields_of

COMMANDS = (
    *surface.COMMANDS,
    *("person list", "person set", "person remove", "backup", "restore", "repair"),
    *("model add", "model list", "model set", "model default", "model remove", "model import"),
)
LISTS = ("key list", "person list", "model list", "usage")
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
MODEL_FLAGS = ("--embedding-model", "sentence-transformers/all-MiniLM-L6-v2", "--max-tokens", 64)
BODIES = {"/apply-template": surface.CHAT} | {
    path: {"query": "a", "documents": ["a", "b"], "return_documents": True}
    for path in ("/v1/rerank", "/rerank", "/v2/rerank", "/v1/reranking", "/reranking")
}
_HOUSEHOLD = ("/chats", "/me", "/admin")


def replies(server, routes, admin):
    """`admin` is a Device. Each route of the household is called once, in an order in which it succeeds."""
    own = {route for route in routes if route.split()[1].removeprefix("/metrics").startswith(_HOUSEHOLD)}
    found = surface.replies(server, [route for route in routes if route not in own], BODIES)
    values = {"chat": new_id()}

    def call(route, body=None, **options):
        method, path = route.split()
        for name, value in values.items():
            path = path.replace(f"<{name}:str>", value)
        reply = admin.call(method, path, body, **options).raise_for_status()
        found[route] = sorted(fields_of(reply))
        return reply

    chat = "/chats/<chat:str>"
    values["file"] = call(f"POST {chat}/files", params={"name": "a.txt"}, content=b"Hi").json()["id"]
    call(f"GET {chat}/files/<file:str>")
    call(f"POST {chat}/read-ahead", {"content": "Hi", "files": [values["file"]]})
    call(f"DELETE {chat}/files/<file:str>")
    call("PATCH /me/preferences", {"system": "Hi", "temperature": 0, "length": 2, "model": "tiny"})
    call(f"POST {chat}/answers", {"id": "a", "question": "q", "content": "Hi"})
    found[f"GET {chat}/events"] = sorted(fields(admin.settled(values["chat"])))
    call(f"POST {chat}/stop", {"id": "a"})
    call(f"PATCH {chat}", {"title": "Mine", "leaf": "a"})
    call("POST /chats", call(f"GET {chat}").json() | {"id": new_id()})
    call("GET /chats")
    call(f"DELETE {chat}")
    values["name"] = call("POST /me/keys", {"name": new_id()}).json()["name"]
    call("GET /me")
    call("DELETE /me/keys/<name:str>")
    values["name"] = call("POST /admin/keys", {"name": new_id()}).json()["name"]
    call("PATCH /admin/keys/<name:str>", {"tokens_per_day": 9})
    people = call("GET /admin/people").json()["people"]
    values["person"] = next(each["id"] for each in people if each["name"] == values["name"])
    call("PATCH /admin/people/<person:str>", {"hours": ["7-20"]})
    for path in ("models/unload", "models/load"):
        call(f"POST /admin/{path}", {"model": "tiny"})
    for path in ("models", "usage", "work"):
        call(f"GET /admin/{path}")
    call("DELETE /admin/keys/<name:str>")
    call("DELETE /admin/people/<person:str>")
    assert own <= found.keys()
    return found


def holdings(server, secret):
    """All that one person has stored, as their device reads it."""

    def get(path, **params):
        headers = {"authorization": f"Bearer {secret}"}
        return server.http.get(path, params=params, headers=headers).raise_for_status()

    chats = [get(f"/chats/{chat['id']}").json() for chat in get("/chats").json()["chats"]]
    files = {
        file["name"]: get(f"/chats/{chat['id']}/files/{file['id']}").text
        for chat in chats
        for message in chat["messages"]
        for file in message.get("files", [])
    }
    found = {
        query: [chat["title"] for chat in get("/chats", q=query).json()["chats"]]
        for query in ("crepe", "eggs.txt", "天气", "absent")
    }
    me = get("/me").json()
    return {"chats": chats, "files": files, "found": found} | {
        name: me[name] for name in ("id", "name", "preferences", "storage")
    }
