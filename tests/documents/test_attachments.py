"""Long attachments in a stored chat."""

from hearthd.documents import decoder
from tests.documents.kit import PRESSURE, docx, manual, places
from tests.harness import wait_until
from tests.household.kit import Device, new_id, on_disk


def test_one_that_fits_goes_whole_and_is_read_once(home):
    ann, chat = Device(home), new_id()
    file = ann.attach(chat, "trip.docx", docx("We go to the aquarium. " * 50)).json()
    first = ann.ask(chat, "Where?", files=[file["id"]])
    assert "search" not in first and first["used"] > 1150
    for process in home.children(decoder.__name__):
        process.kill()
    assert ann.ask(chat, "When?", parent=first["id"])["used"] > first["used"]
    assert not home.children(decoder.__name__)


def test_of_a_long_one_each_question_gets_its_passages(home):
    ann, chat = Device(home), new_id()
    file = ann.attach(chat, "manual.pdf", manual()).json()
    assert ann.call("POST", f"/chats/{chat}/read-ahead", {"files": [file["id"]]}).json()["tokens"] < 500
    first = ann.ask(chat, "When does the warranty end?", files=[file["id"]])
    assert (first["content"], places(first), first["search"]["excerpted"]) == (
        "Yes.",
        [("manual.pdf", 41)],
        ["manual.pdf"],
    )
    second = ann.ask(chat, "What should the water pressure be?", parent=first["id"])
    assert (second["search"]["sources"][0]["text"], second["search"]["sources"][0]["file"]) == (
        PRESSURE,
        file["id"],
    )


def test_a_summary_of_long_files_is_made_from_every_page_of_each(home):
    ann = Device(home)
    chat = new_id()
    files = [ann.attach(chat, name, manual()).json()["id"] for name in ("a.pdf", "b.pdf")]
    search = ann.ask(chat, "Summarize these documents.", files=files)["search"]
    assert search["read_in_parts"] == ["a.pdf", "b.pdf"]
    for name in ("a.pdf", "b.pdf"):
        notes = [source for source in search["sources"] if source["name"] == name]
        pages = {page for note in notes for page in range(note["page"], note["last_page"] + 1)}
        assert pages == set(range(1, 61))


def test_a_summary_of_both_files_takes_in_an_earlier_one_and_a_fact_is_only_searched(home):
    ann = Device(home)
    chat = new_id()
    long = ann.attach(chat, "manual.pdf", manual()).json()["id"]
    first = ann.ask(chat, "When does the warranty resume, by the summary table?", files=[long])
    assert "read_in_parts" not in first["search"]
    short = ann.attach(chat, "note.txt", b"Bins go out on Monday.").json()["id"]
    both = ann.ask(chat, "Summarize both documents.", files=[short], parent=first["id"])
    assert both["search"]["read_in_parts"] == ["manual.pdf"]


def test_reading_in_parts_shows_progress_and_can_be_stopped(start_scripted):
    server = start_scripted("--ctx", 2048)
    server.say("Notes. " * 20, delay=0.02)
    ann = Device(server)
    chat = new_id()
    file = ann.attach(chat, "manual.pdf", manual(300)).json()
    ann.send(chat, "Summarise this.", files=[file["id"]]).raise_for_status()
    status = next(news["status"] for news in ann.events(chat) if "parts_total" in news.get("status", {}))
    total = status["parts_total"]
    assert status["parts_done"] < total > 10
    ann.call("POST", f"/chats/{chat}/stop").raise_for_status()
    wait_until(lambda: not ann.get(f"/chats/{chat}")["writing"])
    assert server.metric("generated_tokens_total") < 140 * total / 2


def test_one_that_is_slow_to_read_goes_whole_when_asked(start_scripted):
    server = start_scripted("--ctx", 16384)
    server.say("Yes.")
    ann, chat = Device(server), new_id()
    file = ann.attach(chat, "manual.pdf", manual(120)).json()
    quick = ann.ask(chat, "When does the warranty end?", files=[file["id"]])
    assert quick["search"]["would_fit"] and quick["used"] < 1000
    whole = ann.ask(chat, "", question=None, parent=quick["parent"], whole=True)
    later = ann.ask(chat, "Thanks.", parent=whole["id"])
    assert later["used"] > whole["used"] > 8000 and "search" not in later


def test_a_file_whose_turn_no_longer_fits_is_searched(home):
    ann, chat, parent = Device(home), new_id(), None
    for name, fact in (("a.txt", "The spare key is under the gnome."), ("b.txt", "Bins go out on Monday.")):
        file = ann.attach(chat, name, (fact + "\n\n" + "Nothing much happened. " * 90).encode()).json()
        parent = ann.ask(chat, "Note this.", files=[file["id"]], parent=parent)["id"]
    assert places(ann.ask(chat, "Where is the spare key?", parent=parent))[0] == ("a.txt", None)


def test_a_files_text_goes_with_the_file(home):
    ann, chat = Device(home), new_id()
    file = ann.attach(chat, "a.docx", docx("The word is marzipanorbit.")).json()
    before = ann.get("/me")["storage"]["used"]
    ann.call("POST", f"/chats/{chat}/read-ahead", {"files": [file["id"]]}).raise_for_status()
    assert ".db" in on_disk(home, b"marzipanorbit") and ann.get("/me")["storage"]["used"] > before
    ann.call("DELETE", f"/chats/{chat}/files/{file['id']}").raise_for_status()
    wait_until(lambda: not on_disk(home, b"marzipanorbit"))
    assert ann.get("/me")["storage"]["used"] == 256
