"""Exports of ChatGPT and Open WebUI, written here in the shapes that those give them."""

import base64
import io
import json
import zipfile

import pytest
from playwright.sync_api import expect

from tests.household.kit import Device
from tests.pictures.kit import noise
from tests.web.tab import link
from tests.web.test_chats import import_file

PICTURE, THEN = noise(1), 1_700_000_000
# Long enough to cross the pieces in which a file is read, at every kind of sign.
AWKWARD = 'a \\" ]} 🦔\\' * 40_000


def node(parent, role, *parts, recipient="all", at=0, content=None, **metadata):
    content = content or {"content_type": "multimodal_text", "parts": list(parts)}
    message = {"author": {"role": role}, "create_time": THEN + at, "content": content}
    return {"parent": parent, "message": message | {"recipient": recipient, "metadata": metadata}}


def pointer(address):
    return {"content_type": "image_asset_pointer", "asset_pointer": address}


def conversation(identity, **mapping):
    head = {"conversation_id": identity, "title": identity, "create_time": THEN, "update_time": THEN + 0.5}
    return head | {"mapping": {"root": {"parent": None, "message": None}, **mapping}, "current_node": "now"}


ATTACHED = [{"id": "file-Abc1", "name": "bird.png"}, {"id": "file-Gone", "name": "lease.pdf"}]
BIRDS = conversation(
    "Birds",
    hidden=node("root", "user", "Custom instructions", is_visually_hidden_from_conversation=True),
    q=node("hidden", "user", pointer("file-service://file-Abc1"), "What is it?", at=1, attachments=ATTACHED),
    old=node("q", "assistant", "A crane.", at=2),
    think=node(
        "q", "assistant", at=3, content={"content_type": "thoughts", "thoughts": [{"content": "Grey."}]}
    ),
    call=node("think", "assistant", "{}", recipient="web", at=4),
    found=node("call", "tool", "Pages of results", at=5),
    new=node("found", "assistant", "A heron. \ue200cite\ue202turn0search1\ue201", at=6, model_slug="gpt-5"),
    draw=node("new", "user", "Draw one", at=7),
    now=node("draw", "tool", pointer("sediment://file_00ff"), at=8),
    edited=node("new", "user", "Paint one", at=9),
)


def chatgpt_zip():
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("conversations-000.json", json.dumps([BIRDS, conversation("Empty")]))
        archive.writestr(
            "conversations-001.json", json.dumps([conversation("Long", now=node("root", "user", AWKWARD))])
        )
        archive.writestr("shared_conversations.json", "[{}]")
        archive.writestr("file-Abc1-bird.png", PICTURE, zipfile.ZIP_STORED)
        archive.writestr("file_00ff.dat", PICTURE)
    return data.getvalue()


def outline(chat):
    return {
        each["id"]: (
            each.get("parent"),
            each.get("content", ""),
            *(file["name"] for file in each.get("files", ())),
        )
        for each in chat["messages"]
    }


@pytest.mark.parametrize("zip64", [False, True])
def test_chatgpt(scripted, open_tab, monkeypatch, zip64):
    if zip64:
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    device, export = Device(scripted), chatgpt_zip()
    tab = open_tab(link(scripted, device))
    tab.button("Settings").click()
    import_file(tab, export[:-100], "damaged")
    left_out = (
        "1 file that the export does not hold (lease.pdf); 1 use of a tool (web); "
        "1 chat with no messages (Empty)"
    )
    import_file(tab, export, f"Imported 2 chats. Left out: {left_out}.")
    chat = device.get("/chats/Birds")
    assert outline(chat) == {
        "q": (None, "What is it?", "bird.png"),
        "old": ("q", "A crane."),
        "new": ("q", "A heron."),
        "draw": ("new", "Draw one"),
        "now": ("draw", "", "file_00ff.dat"),
        "edited": ("new", "Paint one"),
    }
    [answer] = [each for each in chat["messages"] if each["id"] == "new"]
    assert (answer["reasoning"], answer["model"], answer["created"]) == ("Grey.", "gpt-5", (THEN + 6) * 1000)
    assert (chat["leaf"], chat["updated"]) == ("now", THEN * 1000 + 500)
    assert (
        device.call("GET", f"/chats/Birds/files/{chat['messages'][0]['files'][0]['id']}").content == PICTURE
    )
    assert outline(device.get("/chats/Long")) == {"now": (None, AWKWARD)}
    used = device.get("/me")["storage"]["used"]
    import_file(tab, json.dumps([BIRDS]).encode(), "Nothing new was imported.")
    import_file(tab, export, f"Nothing new was imported. Left out: {left_out}")
    assert device.get("/me")["storage"]["used"] == used
    scripted.say("Yes.")
    assert device.ask("Birds", "Thanks", parent="now")["content"] == "Yes."


def test_open_webui(scripted, open_tab):
    files = [
        {"type": "image", "url": f"data:image/png;base64,{base64.b64encode(PICTURE).decode()}"},
        {"type": "file", "name": "lease.pdf", "url": "1f", "file": {"data": {"content": "Rent is due."}}},
        {"type": "file", "name": "photo.jpg", "url": "2f", "file": {"data": {}}},
    ]
    output = [
        {"type": "reasoning", "content": [{"type": "output_text", "text": "Look."}]},
        {"type": "message", "content": [{"type": "output_text", "text": "Monthly."}]},
    ]
    thought = '<details type="reasoning" done="true">\n<summary>Thought</summary>\n> Hm.\n</details>\nSoon.'
    messages = {  # Its order says nothing.
        "b": {"parentId": "q", "role": "assistant", "content": "", "output": output, "timestamp": THEN + 2},
        "q": {"parentId": None, "role": "user", "content": "When?", "files": files, "timestamp": THEN},
        "a": {"parentId": "q", "role": "assistant", "content": thought, "timestamp": THEN + 1},
    }
    export = [
        {
            "id": "rent",
            "title": "Rent",
            "updated_at": THEN,
            "pinned": True,
            "chat": {"history": {"currentId": "a", "messages": messages}},
        },
        {"id": "old", "title": "Old", "messages": [{"role": "user", "content": "Hi"}]},
        {"id": "odd", "title": "Odd", "chat": {"title": "Odd"}},
    ]
    device = Device(scripted)
    tab = open_tab(link(scripted, device))
    tab.button("Settings").click()
    import_file(tab, export, "Imported 2 chats. Left out: 1 file that the export does not hold (photo.jpg)")
    expect(tab.page.get_by_role("dialog")).to_contain_text("1 chat that could not be read (Odd).")
    chat = device.get("/chats/rent")
    assert outline(chat) == {
        "q": (None, "When?", "picture.png", "lease.pdf.txt"),
        "a": ("q", "Soon."),
        "b": ("q", "Monthly."),
    }
    assert [each.get("reasoning") for each in chat["messages"]] == [None, "Hm.", "Look."]
    assert (chat["leaf"], chat["pinned"], chat["updated"]) == ("a", True, THEN * 1000)
    import_file(tab, export, "Nothing new")
