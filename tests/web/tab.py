"""The chat page as a user meets it: by roles and names."""

from playwright.sync_api import expect

from tests.household.kit import Device


def link(server, device=None):
    """Without a device, a new person's."""
    return f"{server.url}/#key={(device or Device(server)).key}"


class Tab:
    def __init__(self, page, errors):
        self.page = page
        self.errors = errors
        self.box = page.get_by_role("textbox", name="Message")
        self.log = page.get_by_role("log")
        self.questions = self.log.locator(".bubble")
        self.answers = self.log.locator("article > .markdown")
        self.chats = page.locator("#chats a")
        self.notices = page.locator("#notices")
        self.requests = []
        page.on("request", lambda request: self.requests.append(request))

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def in_dialog(self, name):
        return self.page.get_by_role("dialog").last.get_by_role("button", name=name, exact=True)

    def ready(self):
        """Signed in and connected."""
        expect(self.page.locator("#model")).to_be_visible()
        return self

    def send(self, text):
        self.page.bring_to_front()
        expect(self.page.locator("dialog[open]")).to_have_count(0)  # Behind one, the box takes no text.
        self.box.fill(text)
        self.button("Send").click()

    def ask(self, text):
        before = self.questions.count()
        self.send(text)
        expect(self.questions).to_have_count(before + 1)
        self.wait()

    def wait(self):
        self.page.wait_for_selector("[aria-label=Regenerate]")

    def new_chat(self):
        self.page.get_by_role("link", name="New chat").first.click()
        expect(self.questions).to_have_count(0)

    def configure(self, **fields):
        self.button("Settings").click()
        self.page.locator("dialog summary").click()
        for name, value in fields.items():
            self.page.locator(f"dialog [name={name}]").fill(str(value))
        self.button("Save").click()
        expect(self.page.locator("dialog")).to_have_count(0)

    def posted(self, path):
        return [r.post_data_json for r in self.requests if r.url.endswith(path) and r.method == "POST"]

    def pasted(self):
        """What is on the clipboard."""
        self.box.fill("")
        self.box.press("ControlOrMeta+v")
        return self.box.input_value()

    def until(self, condition):
        for _ in range(1000):
            if condition():
                return
            self.page.wait_for_timeout(30)
        raise AssertionError("gave up waiting")
