"""A seeded random walk: two people share two devices, with two tabs on each.

The walk keeps its own account of who may be seen where, and of what was sent. It checks the page and the
database against that after every step.
"""

import collections
import itertools
import json
import random
import re
import sqlite3
import time
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from playwright.sync_api import Error

from tests.household.kit import Device
from tests.web.network import Network

LOOK = Path(__file__).with_name("look.js").read_text().strip().rstrip(";")
PIN = "2468"
PATIENCE_SECONDS = 30


class Person:
    def __init__(self, server, marker, *, has_pin):
        self.marker = marker
        self.has_pin = has_pin
        self.api = Device(server, "--admin")
        self.name = self.api.person
        self.id = self.api.get("/me")["id"]
        self.api.call("PATCH", "/me/preferences", {"system": f"I am {marker}"}).raise_for_status()
        self.api.store("old", f"{marker} from before", f"{marker}-0", "Yes.").raise_for_status()
        if has_pin:
            self.api.headers["x-unlock"] = self.api.call("POST", "/me/pin", {"new": PIN}).json()["unlock"]


@dataclass(eq=False)
class Account:
    """A person's sign-in on a device."""

    person: Person
    key: str = ""
    is_locked: bool = False
    is_revoked: bool = False


@dataclass(eq=False)
class Tablet:
    network: Network
    accounts: list = field(default_factory=list)
    last: Account | None = None  # Whose a new tab is.


@dataclass(eq=False)
class WalkedTab:
    page: object
    device: Tablet
    account: Account | None

    @property
    def is_signed_in(self):
        return self.account in self.device.accounts

    @property
    def is_open(self):
        return self.is_signed_in and not self.account.is_locked and not self.account.is_revoked


@dataclass
class Sent:
    account: Account
    files: list
    begins_chat: bool
    may_be_lost: bool = False  # It was stopped, or its person left for good, before the server had it.


class Walk:
    def __init__(self, server, context, seed):
        self.server = server
        self.context = context
        self.random = random.Random(seed)
        self.numbers = itertools.count(1)
        self.steps = []
        self.errors = []
        self.people = [Person(server, "ALPHA", has_pin=True), Person(server, "BRAVO", has_pin=False)]
        self.devices = [Tablet(Network(server)) for _ in range(2)]
        self.tabs = []
        self.sent = {f"{person.marker}-0": Sent(Account(person), [], True) for person in self.people}
        self.renames = collections.defaultdict(list)  # By person and chat: the accounts and their titles.

    def run(self, length):
        self.server.say("word " * 12, delay=0.01)
        try:
            for device in self.devices:
                for person in self.people:
                    self.sign_in(self.open_tab(device), person)
            tab = self.tabs[0]
            while len(self.steps) < length:
                # People stay at a tab for a while.
                if tab not in self.tabs or self.random.random() < 0.25:
                    tab = self.random.choice(self.tabs)
                self.step(tab)
                self.check()
            self.finish()
        except (AssertionError, Error) as error:
            tabs = [self.look(tab) | {"everything": ""} for tab in self.tabs]
            story = f"After {len(self.steps)} steps: {self.steps[-25:]}"
            raise AssertionError("\n".join(map(str, [error, story, *self.errors, *tabs]))) from error
        finally:
            for device in self.devices:
                device.network.close()

    def step(self, tab):
        self.touch(tab)
        seen = self.settle(tab)
        is_online = tab.device.network.state == "up"
        weights = {self.reload: 1, self.back: 1, self.close_tab: 1, self.cut: 1.5 if is_online else 4}
        if not seen["is_page"]:
            weights |= {self.back: 6, self.come_back: 6}
        elif len(tab.device.accounts) > tab.is_signed_in:
            weights[self.switch] = 2 if seen["is_open"] else 6
        if seen["is_page"] and is_online and not tab.is_open:
            weights[self.get_in] = 12
        if seen["is_open"]:
            weights |= {self.type: 3, self.attach: 1, self.open_dialog: 3, self.new_chat: 2, self.search: 0.5}
            weights |= {self.leave_site: 1, self.sign_out: 0.7, self.revoke: 0.7}
            weights[self.stop if seen["is_busy"] else self.send] = 7
            if seen["chats"]:
                weights |= {self.rename: 2, self.open_chat: 2}
            if tab.account.person.has_pin:
                weights[self.lock] = 1
        (action,) = self.random.choices(list(weights), list(weights.values()))
        self.steps.append(f"{self.devices.index(tab.device)}.{self.tabs.index(tab)} {action.__name__}")
        if seen["is_page"] and action not in (self.revoke, self.cut):
            self.close_dialogs(tab)
        action(tab)

    # What is checked.

    def check(self):
        for tab in self.tabs:
            self.check_privacy(tab)
        self.until(lambda: not self.overdue(), lambda: f"not stored: {self.overdue()}")
        self.check_stored()
        assert not self.errors, self.errors

    def check_privacy(self, tab):
        # A tab that is offline or out of sight has no stream, and cannot know that its key was revoked.
        has_no_stream = tab.device.network.state != "up" or self.look(tab)["is_hidden"]
        is_unaware = has_no_stream and tab.is_signed_in and not tab.account.is_locked
        allowed = tab.account.person if tab.is_open or is_unaware else None
        pattern = "|".join(person.marker for person in self.people if person is not allowed)

        def leaks():
            return re.findall(f".{{0,60}}(?:{pattern})-?\\d*", self.look(tab)["everything"])

        self.until(lambda: not leaks(), lambda: f"tab {self.tabs.index(tab)} shows {leaks()[:2]}")

    def overdue(self):
        """What the server could have by now, and does not."""
        reachable = [tab for tab in self.tabs if tab.device.network.state == "up" and tab.is_open]
        present = {tab.account for tab in reachable if self.look(tab)["is_page"]}
        stored = {message["content"] for message in self.questions()}
        due = [text for text, sent in self.sent.items() if sent.account in present and not sent.may_be_lost]
        missing = [text for text in due if text not in stored]
        titles = {(person, chat): title for person, chat, title in self.query("person, id, title FROM chats")}
        for chat, renames in list(self.renames.items()):
            if not all(account in present for account, _ in renames):
                continue
            # Of two devices that rename while offline, either may come last.
            if titles[chat] in dict(renames).values():
                del self.renames[chat]
            else:
                missing.append(renames)
        return missing

    def check_stored(self):
        questions = self.questions()
        for message in questions:
            text = message["content"]
            sent = self.sent.get(text)
            assert sent, f"{text!r} was stored, and never sent"
            assert sent.account.person.id == message["person"], f"{text} is in another person's chat"
            assert [other["content"] for other in questions].count(text) == 1, f"{text} was stored twice"
            assert [file["name"] for file in message.get("files", [])] == sent.files, (
                f"{text} has other files"
            )
            assert not (sent.begins_chat and message.get("parent")), f"{text} is not in a new chat"

    def finish(self):
        """Everyone comes back to each device, so that all that waits can go."""
        for device in self.devices:
            device.network.set("up")
            tab = self.open_tab(device)
            for account in list(device.accounts):
                if not account.is_revoked:
                    if account is not tab.account:
                        self.switch(tab, account)
                    if account.is_locked:
                        self.get_in(tab)
                    self.settle(tab)
                    self.check()

    def questions(self):
        rows = self.query("person, json FROM messages JOIN chats ON chat = chats.number")
        own = {person.id for person in self.people}
        messages = [json.loads(text) | {"person": person} for person, text in rows if person in own]
        return [message for message in messages if message["role"] == "user"]

    def query(self, what):
        with closing(sqlite3.connect(self.server.state_dir / "hearthd.db", timeout=30)) as db:
            return db.execute(f"SELECT {what}").fetchall()

    # The steps.

    def type(self, tab):
        box = tab.page.locator("#text")
        box.fill(f"{box.input_value()} {self.marked(tab)}")

    def send(self, tab):
        text = self.marked(tab)
        if tab.device.network.state == "up":
            self.until(lambda: not self.look(tab)["is_uploading"], lambda: "an upload is stuck")
        tab.page.locator("#text").fill(text)
        before = self.look(tab)
        if before["is_uploading"] or before["is_busy"]:
            return
        tab.page.locator("#text").press("Enter")

        pressed_at = time.monotonic()

        def outcome():
            seen = self.look(tab)
            if not seen["box"] or (seen["is_busy"] and "Not sent yet" in seen["notices"]):
                return "sent"
            # Another tab's answer may have begun just before Enter.
            was_busy = seen["is_busy"] and time.monotonic() > pressed_at + 2
            return was_busy or "has not loaded" in seen["notices"]

        if self.until(outcome, lambda: f"Enter did nothing: {self.look(tab)['notices']}") == "sent":
            self.sent[text] = Sent(
                tab.account, before["files"], not before["messages"], tab.account.is_revoked
            )

    def stop(self, tab):
        for text in tab.page.locator("#log .pending .bubble").all_inner_texts():
            self.sent[text].may_be_lost = True
        tab.page.locator("#text").press("Escape")

    def attach(self, tab):
        file = {"name": f"{self.marked(tab)}.txt", "mimeType": "text/plain", "buffer": b"Six eggs"}
        tab.page.locator("#attach-input").set_input_files(file)

    def rename(self, tab):
        rows = tab.page.locator(".chat", has=tab.page.locator("[title=Rename]"))
        if not rows.count():
            return
        link = rows.first.locator("a").get_attribute("href")
        title = f"{self.marked(tab)} title"
        self.use_row(tab, link, "Rename")
        tab.page.get_by_label("Chat name").fill(title)
        tab.page.keyboard.press("Enter")
        if not tab.account.is_revoked:
            self.renames[tab.account.person.id, link.partition("=")[2]].append((tab.account, title))

    def open_dialog(self, tab):
        """It stays open until the tab is next used."""
        which = self.random.choice(["#open-settings", "#open-admin", "#person", "Delete"])
        chats = self.look(tab)["chats"]
        if which != "Delete":
            tab.page.locator(which).click()
        elif chats:
            self.use_row(tab, chats[-1], which)
        else:
            return
        self.until(
            lambda: (seen := self.look(tab))["dialogs"] or "out of reach" in seen["notices"],
            lambda: f"{which} opens nothing",
        )

    def search(self, tab):
        box = tab.page.locator("#search")
        box.fill("" if box.input_value() else tab.account.person.marker)

    def new_chat(self, tab):
        tab.page.locator("#sidebar > a").first.click()
        self.until(
            lambda: not (seen := self.look(tab))["messages"] and not seen["is_busy"],
            lambda: "New chat gives an old one",
        )

    def open_chat(self, tab):
        address = self.random.choice(self.look(tab)["chats"] or ["#"])
        tab.page.evaluate("(address) => { location.hash = address }", address)
        tab.page.wait_for_timeout(50)

    def cut(self, tab):
        network = tab.device.network
        network.set(self.random.choice(["down", "down", "one way"]) if network.state == "up" else "up")
        for other in self.tabs:
            if network.state == "up" and other.device is tab.device:
                with suppress(Error):
                    other.page.evaluate("dispatchEvent(new Event('online'))")

    def reload(self, tab):
        self.navigate(tab, "location.reload()")

    def back(self, tab):
        self.navigate(tab, "history.back()")

    def leave_site(self, tab):
        self.navigate(tab, f"location.href = '{self.server.url}/health'")

    def come_back(self, tab):
        self.visit(tab, tab.device.network.url)

    def close_tab(self, tab):
        # A tab takes its person when the page first loads.
        if tab.device.network.state == "up":
            self.tabs.remove(tab)
            self.touch(self.random.choice(self.tabs))  # Otherwise the browser would choose one.
            tab.page.close()
            self.open_tab(tab.device)

    def switch(self, tab, account=None):
        account = account or next(other for other in tab.device.accounts if other is not tab.account)
        self.open_people(tab)
        row = tab.page.locator("dialog li", has=tab.page.get_by_text(account.person.name, exact=True))
        row.get_by_role("button", name="Switch").click()
        self.take_over(tab, account)

    def lock(self, tab):
        self.open_people(tab)
        tab.page.get_by_role("button", name="Lock", exact=True).click()
        tab.account.is_locked = True

    def sign_out(self, tab):
        self.open_people(tab)
        tab.page.get_by_role("button", name="Sign out").click()
        tab.page.locator("dialog[open]").last.get_by_role("button", name="Sign out").click()
        self.excuse(tab.account)
        tab.device.accounts.remove(tab.account)
        tab.device.last = None

    def revoke(self, tab):
        if not tab.account.is_revoked:
            tab.account.person.api.call("DELETE", f"/me/keys/{tab.account.key}").raise_for_status()
        tab.account.is_revoked = True
        self.excuse(tab.account)

    def get_in(self, tab):
        if not tab.is_signed_in or tab.account.is_revoked:
            working = {account.person for account in tab.device.accounts if not account.is_revoked}
            absent = [person for person in self.people if person not in working]
            return self.sign_in(tab, self.random.choice(absent)) if absent else self.switch(tab)
        self.until(lambda: "Enter your PIN" in self.look(tab)["notices"], lambda: "no PIN is asked for")
        if not self.look(tab)["dialogs"]:
            tab.page.get_by_role("button", name="Unlock").click()
        tab.page.get_by_label("PIN", exact=True).fill(PIN)
        tab.page.keyboard.press("Enter")
        tab.account.is_locked = False
        return self.settle(tab)

    def sign_in(self, tab, person):
        body = {"name": f"device{next(self.numbers)}", "link_only": True, "link": "/#key="}
        made = person.api.call("POST", "/me/keys", body).raise_for_status().json()
        self.open_people(tab)
        tab.page.get_by_label("link or key").fill(tab.device.network.url + made["link"])
        tab.page.keyboard.press("Enter")
        known = [account for account in tab.device.accounts if account.person is person]
        account = known[0] if known else Account(person)
        if not known:
            tab.device.accounts.append(account)
        account.key = made["name"]
        account.is_revoked = False
        account.is_locked = person.has_pin
        self.take_over(tab, account)
        if account.is_locked:
            self.get_in(tab)
        self.settle(tab)

    # What the steps are made of.

    def open_tab(self, device):
        page = self.context.new_page()
        page.set_default_timeout(PATIENCE_SECONDS * 1000)
        page.on("pageerror", lambda error: self.errors.append(f"{error} {error.stack}"))
        tab = WalkedTab(page, device, device.last)
        self.tabs.append(tab)
        page.bring_to_front()
        self.visit(tab, device.network.url)
        self.settle(tab)
        return tab

    def take_over(self, tab, account):
        tab.account = account
        tab.device.last = account
        self.lock_others(tab)

    def lock_others(self, tab):
        for account in tab.device.accounts:
            account.is_locked |= account.person.has_pin and account is not tab.account

    def touch(self, tab):
        """Someone is now at this tab."""
        tab.page.bring_to_front()
        if self.look(tab)["is_page"]:
            tab.page.keyboard.press("Shift")
            self.lock_others(tab)

    def close_dialogs(self, tab):
        tab.page.evaluate("document.querySelectorAll('dialog[open]').forEach((dialog) => dialog.close())")

    def open_people(self, tab):
        def has_opened():
            self.close_dialogs(tab)
            with suppress(Error):  # A dialog that asks for a PIN may get in the way.
                tab.page.locator("#person:visible, #notices .primary").first.click(timeout=1000)
            return tab.page.get_by_label("link or key").count()

        self.until(has_opened, lambda: "the list of people does not open")

    def use_row(self, tab, address, button):
        row = tab.page.locator(".chat", has=tab.page.locator(f'a[href="{address}"]'))
        row.locator(f"[title={button}]").dispatch_event("click")

    def visit(self, tab, url):
        self.navigate(tab, f"location.href = '{url}'")

    def navigate(self, tab, script):
        """The browser's own error page counts as a place to arrive at."""
        with suppress(Error):
            tab.page.evaluate(f"window.isOld = true; setTimeout(() => {{ {script} }})")
        deadline = time.monotonic() + (0.4 if "back" in script else PATIENCE_SECONDS)
        while time.monotonic() < deadline:
            with suppress(Error):
                if tab.page.evaluate("!window.isOld && document.readyState === 'complete'"):
                    break
            time.sleep(0.02)
        if self.look(tab)["is_page"]:
            self.lock_others(tab)

    def settle(self, tab):
        """Waits until the tab shows what it should. One that may be open must get there by itself."""

        def settled():
            seen = self.look(tab)
            if not seen["is_page"]:
                return seen
            if tab.device.network.state != "up":
                return (seen["is_open"] or seen["notices"]) and seen
            is_right = (
                seen["is_open"] and seen["person"] == tab.account.person.name
                if tab.is_open
                else seen["notices"]
            )
            return is_right and seen

        seen = self.until(
            settled, lambda: f"tab {self.tabs.index(tab)} is stuck: {self.look(tab)['notices']}"
        )
        may_be_unaware = tab.device.network.state != "up" and tab.is_signed_in and not tab.account.is_locked
        return seen | {"is_open": seen["is_open"] and (tab.is_open or may_be_unaware)}

    def look(self, tab):
        def attempt():
            with suppress(Error):  # It is on its way to another address.
                return tab.page.evaluate(LOOK)

        return self.until(attempt, lambda: "a tab does not answer")

    def marked(self, tab):
        return f"{tab.account.person.marker}-{next(self.numbers)}"

    def excuse(self, account):
        """What waits for a person who has left for good never goes."""
        for sent in self.sent.values():
            sent.may_be_lost |= sent.account is account
        for chat in [chat for chat, renames in self.renames.items() if account in dict(renames)]:
            del self.renames[chat]

    def until(self, condition, complaint):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (result := condition()):
            assert time.monotonic() < deadline, complaint()
            time.sleep(0.02)
        return result
