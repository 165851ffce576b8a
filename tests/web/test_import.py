"""Exports of ChatGPT and Open WebUI, written here in the shapes that those give them."""

import base64
import io
import json
import re
import zipfile

import pytest
from playwright.sync_api import expect

from tests.household.kit import Device
from tests.pictures.kit import noise
from tests.web.tab import link
from tests.web.test_chats import import_file

PICTURE = noise(1)
THEN = 1_700_000_000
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
    device = Device(scripted)
    export = chatgpt_zip()
    tab = open_tab(link(scripted, device))
    tab.button("Settings").click()
    import_file(tab, export[:-100], "damaged")
    left_out = (
        "1 message that ChatGPT hid (Birds); 1 file that the export does not hold (lease.pdf); "
        "1 use of a tool (web); 1 result of a tool (multimodal_text); "
        "1 citation whose source the export does not name (cite); 1 chat with no messages (Empty); "
        "1 file that is in no message (shared_conversations.json)"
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


@pytest.fixture
def run_import(scripted, open_tab):
    """run_import(export, chat): the page's sentence about the export, and that chat as it was stored."""
    device = Device(scripted)
    tab = open_tab(link(scripted, device))
    tab.button("Settings").click()

    def run(export, chat):
        import_file(tab, export, "Imported 1 chat.")
        sentence = tab.page.get_by_role("dialog").get_by_role("status").inner_text()
        return sentence, device.get(f"/chats/{chat}")

    return run


def zipped(members):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content if isinstance(content, bytes) else json.dumps(content))
    return data.getvalue()


def marker(name, *arguments):
    texts = [each if isinstance(each, str) else json.dumps(each) for each in arguments]
    return "\ue200" + "\ue202".join([name, *texts]) + "\ue201"


def typed(role, kind, recipient="all", **fields):
    return node("q", role, recipient=recipient, content={"content_type": kind, **fields})


def test_the_privacy_portals_zip_and_the_names_of_its_pictures(run_import):
    chat = conversation("Art", now=node("root", "user", pointer("sediment://file_01")))
    inner = {
        "conversations-000.json": [chat],
        "conversation_asset_file_names.json": {"file_01.dat": "art/heron.png", "file_02.dat": "stray.png"},
        "file_01.dat": PICTURE,
        "file_02.dat": PICTURE,
    }
    export = zipped({"User Online Activity/Conversations__1-chatgpt-0001.zip": zipped(inner)})
    sentence, stored = run_import(export, "Art")
    assert sentence == "Imported 1 chat. Left out: 1 file that is in no message (stray.png)."
    assert outline(stored) == {"now": (None, "", "heron.png")}


def test_one_chat_outside_a_list(run_import):
    _, stored = run_import(conversation("Alone", now=node("root", "user", "Hi")), "Alone")
    assert outline(stored) == {"now": (None, "Hi")}


def test_markers_become_markdown(run_import):
    cite = marker("cite", "turn0search1")
    url = marker("url", "the guide", "turn0search2")
    filecite = marker("filecite", "turn0file0")
    references = [
        {"matched_text": cite, "items": [{"title": "Birds [UK]", "url": "https://a.test/(1)"}]},
        {"matched_text": url, "item": {"title": "Guide", "url": "https://b.test/"}},
        {"matched_text": filecite, "name": "notes.pdf"},
        {"matched_text": " ", "sources": [{"title": "More", "url": "https://c.test/"}]},
    ]
    cases = {
        f"{marker('entity', ['bird', 'Herons', 'a family'])} wade.{cite}": (
            r"Herons wade. ([Birds \[UK\]](https://a.test/%281%29))"
        ),
        f"See {url}. {filecite}": "See [the guide](https://b.test/). (notes.pdf)",
        marker("genui", {"math_block_widget_v2": {"content": r"\frac{a}{b}"}}): "$$\n\\frac{a}{b}\n$$",
        marker("products", {"selections": [["turn0product1", "Boots"]], "tags": ["Dry"]}): "- Boots: Dry",
        ':::writing{variant="email" id="1" subject="Hi"}\nDear Jo\n:::': "Subject: Hi\n\nDear Jo",
        marker("quiz", {"question": "Which bird?"}, "turn0quiz0"): "Which bird?",
    }
    answer = node("root", "assistant", *cases, content_references=references)
    sentence, stored = run_import([conversation("Marked", now=answer)], "Marked")
    assert sentence == "Imported 1 chat. Kept as plain text: 1 marker that hearthd cannot show (quiz)."
    content = re.sub(r"\n{3,}", "\n\n", stored["messages"][0]["content"])
    assert content == "\n\n".join([*cases.values(), "Sources:\n- [More](https://c.test/)"])


def test_a_canvas_is_edited_on_each_branch(run_import):
    def call(parent, tool, **arguments):
        return node(parent, "assistant", json.dumps(arguments), recipient=f"canmore.{tool}_textdoc")

    def receipt(parent, textdoc):
        return node(parent, "tool", "Successfully saved", canvas={"textdoc_id": textdoc})

    def edit(pattern, replacement, **options):
        return call("q", "update", updates=[{"pattern": pattern, "replacement": replacement, **options}])

    chat = conversation(
        "Canvas",
        poem=call("root", "create", name="Poem", type="document", content="one two\ntwo " + "a" * 50),
        poem_saved=receipt("poem", "1"),
        script=call("poem_saved", "create", name="Script", type="code/python", content="pass"),
        script_saved=receipt("script", "2"),
        q=node("script_saved", "user", "Change it"),
        now=edit("t(w)o| a+", r"$&\1", multiple=True),
        now_saved=receipt("now", "1"),
        whole=edit(".*", "print()"),
        slow=edit("(a+)+b", "never"),
        slow_saved=receipt("slow", "1"),
    )
    sentence, stored = run_import([chat], "Canvas")
    assert sentence.endswith("chat. Kept as plain text: 1 edit to a canvas that could not be applied (Poem).")
    content = {each["id"]: each["content"] for each in stored["messages"]}
    assert content["script"].startswith("**Poem**\n\none two\ntwo")
    assert content["now"] == "**Poem**\n\none $&w\n$&w$&"
    assert content["whole"] == "**Script**\n\n```python\nprint()\n```"
    assert "never" in content["slow"]


def assert_nothing_is_lost(export, sentence, stored, reported):
    """Each word like `zzname` in the export is in the chat, or else `reported` has its kind by its name."""
    words = set(re.findall(r"zz(\w+)", json.dumps(export)))
    kept = set(re.findall(r"zz(\w+)", json.dumps(stored)))
    assert words - kept == set(reported)
    assert [kind for kind in reported.values() if kind not in sentence] == []


def test_nothing_of_chatgpts_is_lost_in_silence(run_import):
    def research(word):
        return json.dumps({"report_message": {"content": {"content_type": "text", "parts": [word]}}})

    def cited(text, **reference):
        return node("q", "assistant", text, content_references=[{"matched_text": text, **reference}])

    markers = [
        marker("url", "zzlabel", "https://a.test/zzaddress"),
        marker("product_entity", ["turn0product0", "zzproduct"]),
        marker("entity", "zzmalformed"),
        marker("genui", {"chart": {"title": "zzchart"}}),
        marker("image_group", {"query": ["zzquery"]}),
        ':::writing{title="zztitle"}\n zzunclosed \ue200entity\ue202 zzstopped',
    ]
    old_citation = {"start_ix": 1, "metadata": {"title": "zzoldsource"}}
    messages = [
        node("q", "assistant", *markers),
        cited(marker("navlist", "zzheading", "turn0news1"), items=[{"url": "https://a.test/zznews"}]),
        cited(marker("finance", "turn0finance0"), alt="zzalt"),
        cited(marker("cite", "turn0search0"), safe_urls=["https://a.test/zzsafe"]),
        cited("【4†L1-L2】", title="zzpage", url="https://a.test/"),
        node("q", "assistant", "🦔【1†source】", citations=[old_citation]),
        node("q", "assistant", "[Here](sandbox:/mnt/data/zzsandbox.csv)"),
        node("q", "assistant", '{"content": "zzcut', recipient="canmore.create_textdoc"),
        node("q", "assistant", '{"comments": ["zzcomment"]}', recipient="canmore.comment_textdoc"),
        node("q", "assistant", "zzcall", recipient="web"),
        node("q", "assistant", "zzhidden", is_visually_hidden_from_conversation=True),
        node("q", "assistant", "Found", search_result_groups=[{"entries": [{"title": "zzresult"}]}]),
        node("q", "tool", chatgpt_sdk={"widget_state": research("zzresearch")}),
        node("q", "tool", f"The latest state of the widget is: {research('zzstate')}"),
        node("q", "tool", "zzasync", is_async_task_result_message=True),
        node("q", "system", "zzsystem"),
        node("q", "critic", "zzrole"),
        node("q", "user", {"content_type": "sticker", "caption": "zzpart"}, targeted_reply="zzreply"),
        node("q", "user", {"content_type": "audio_transcription", "text": "zzspoken"}),
        node("q", "user", {"content_type": "audio_asset_pointer", "asset_pointer": "zzrecording"}),
        node("q", "user", canvas={"user_created_textdocs": [{"content": "zzpasted"}]}),
        node("gone", "user", "zzorphan"),
        typed("assistant", "code", text="zzcode"),
        typed("assistant", "code", recipient="python", text="zzpython"),
        typed("assistant", "thoughts", thoughts=[{"summary": "zzsummary", "content": "zzthought"}]),
        typed("assistant", "reasoning_recap", content="zzrecap"),
        typed("assistant", "model_editable_context", model_set_context="zzmemory"),
        typed("assistant", "hologram", scene={"caption": "zzunknown"}),
        typed("tool", "execution_output", text="zzoutput"),
        typed("tool", "tether_quote", text="zzquote"),
        typed("user", "user_editable_context", user_instructions="zzinstructions"),
    ]
    chat = conversation(
        "All",
        q=node("root", "user", "zzquestion"),
        egg=node("hen", "user", "zzegg"),
        hen=node("egg", "assistant", "zzhen"),
        **{f"m{at}": message for at, message in enumerate(messages)},
    )
    sentence, stored = run_import([chat], "All")
    reported = {
        "call": "1 use of a tool (web)",
        "hidden": "1 message that ChatGPT hid",
        "result": "1 list of search results",
        "system": "1 message from the system",
        "recording": "1 recording",
        "memory": "1 set of memories",
        "quote": "1 result of a tool (tether_quote)",
        "instructions": "1 set of custom instructions",
    }
    assert_nothing_is_lost(chat, sentence, stored, reported)
    for name in ("entity, genui, finance", "zzsandbox.csv", "critic", "sticker", "hologram"):
        assert f"({name})" in sentence


def test_nothing_of_open_webuis_is_lost_in_silence(run_import):
    details = (
        '<details type="reasoning"><summary>Thought</summary>&gt; zzthought</details>'
        '<details type="code_interpreter" output="&quot; zzprinted">zzprogram</details>'
        '<details type="tool_calls" name="clock" result="zztime"></details>'
        '<details type="plan"><summary>zzsummary</summary>zzplan</details>'
    )
    output = [
        {"type": "function_call", "name": "weather", "arguments": "zzarguments"},
        {"type": "function_call_output", "output": [{"text": "zzweather"}]},
        {"type": "open_webui:code_interpreter", "code": "zzcode", "output": {"stdout": "zzstdout"}},
        {"type": "web_search_call", "action": {"query": "zzquery"}},
        {"type": "message", "content": [{"text": "zzanswer"}, {"type": "refusal", "refusal": "zzrefusal"}]},
    ]
    sources = [{"source": {"name": "zzsource"}, "document": ["zzpassage"]}]
    messages = [
        {"role": "assistant", "content": details, "sources": sources},
        {"role": "assistant", "content": "zzedited", "output": output},
        {"role": "assistant", "error": {"content": "zzerror"}},
        {"role": "assistant", "merged": {"content": "zzmerged"}, "annotation": {"comment": "zzrating"}},
        {"role": "assistant", "code_executions": [{"code": "zzrun", "result": {"output": "zzran"}}]},
        {"role": "system", "content": "zzsystem"},
        {"role": "critic", "content": "zzrole"},
    ]
    tree = {f"m{at}": message | {"parentId": "q"} for at, message in enumerate(messages)}
    tree["q"] = {"role": "user", "content": [{"type": "text", "text": "zzquestion"}]}
    tree["loop"] = {"role": "user", "content": "zzloop", "parentId": "loop"}
    chat = {
        "history": {"messages": tree},
        "messages": [{"id": "gone", "content": "zzlisted"}],
        "params": {"system": "zzprompt", "stop": "zzstop"},
        "files": [{"name": "zzfile"}],
    }
    export = [{"id": "all", "chat": chat, "folder_id": "zzfolder", "meta": {"tags": ["zztag"]}}]
    sentence, stored = run_import(export, "all")
    reported = {
        "time": "2 uses of a tool (clock, weather)",
        "arguments": "2 uses of a tool (clock, weather)",
        "weather": "1 result of a tool",
        "passage": "1 passage of a source (zzsource)",
        "rating": "1 field that hearthd does not keep (annotation)",
        "system": "2 messages from the system",
        "prompt": "2 messages from the system",
        "listed": "1 message that is not in its chat's history",
        "stop": "1 setting (stop)",
        "file": "1 file that is in no message (zzfile)",
        "folder": "1 place in a folder",
        "tag": "1 tag (zztag)",
    }
    assert_nothing_is_lost(export, sentence, stored, reported)


def test_nothing_of_hearthds_own_is_lost_in_silence(run_import):
    files = [{"name": f"{at}.txt", "data": "SGk="} for at in range(64)]
    files[0]["caption"] = "zzcaption"
    files.append({"name": "zzlast.txt", "data": "SGk="})
    question = {"id": "q", "role": "user", "content": "zzquestion", "files": files, "note": "zznote"}
    answer = {"id": "a", "parent": "q", "role": "assistant", "reasoning": ["zzlist"]}
    chat = {
        "id": "own",
        "title": "x" * 200 + " zztitle",
        "folder": "zzfolder",
        "messages": [question, answer],
    }
    export = {"format": "hearthd-chats", "version": 2, "chats": [chat], "owner": "zzowner"}
    sentence, stored = run_import(export, "own")
    fields = "5 fields that hearthd does not keep (folder, note, caption, reasoning, owner)"
    reported = dict.fromkeys(["folder", "note", "caption", "list", "owner"], fields)
    reported["last"] = "1 file beyond the 64 that a message holds (zzlast.txt)"
    reported["title"] = "1 end of a long title"
    assert_nothing_is_lost(export, sentence, stored, reported)
