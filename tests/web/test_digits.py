"""Every digit, sign and currency symbol of a sum, a list or a mixed-direction line is shown as written."""

import html
import itertools
import random
import re

from hypothesis import given, settings
from hypothesis import strategies as st
from playwright.sync_api import expect

from hearthd.markdown.html import to_html
from tests.household.kit import Device
from tests.web.tab import link

SYMBOL = re.compile(r"[-+−*/×=<>%$€£₪0-9]")
RULE = "-----"
WORDS = ["שלום", "התוצאה היא", "مرحبا"]

# The characters that are not white space, each with the rectangle of its glyph.
GLYPHS = """(messages) => messages.map((message) => {
  message.scrollIntoView();
  const frame = message.getBoundingClientRect();
  const walker = document.createTreeWalker(message, NodeFilter.SHOW_TEXT);
  const range = new Range();
  const glyphs = [];
  while (walker.nextNode()) {
    const node = walker.currentNode;
    for (const match of node.data.matchAll(/\\S/g)) {
      range.setStart(node, match.index);
      range.setEnd(node, match.index + 1);
      const { left, right, top, bottom } = range.getBoundingClientRect();
      const isInside = left >= Math.max(frame.left, 0) - 1 && right <= Math.min(frame.right, innerWidth) + 1;
      const isDrawn = node.parentElement.checkVisibility({ opacityProperty: true, visibilityProperty: true });
      const visible = isInside && isDrawn && right > left;
      glyphs.push({ character: match[0], left, right, top, bottom, visible });
    }
  }
  return glyphs;
})"""


def amount(rng):
    number = rng.choice(["7", "120", "14400", "3.5", "1,250", "-5", "20–30"])
    if number.startswith("-"):
        return number
    return rng.choice(["{}", "{}", "${}", "€{}", "£{}", "{}$", "{}₪", "{}%"]).format(number)


def inline_sum(rng):
    text = amount(rng)
    for _ in range(rng.randint(1, 3)):
        text += rng.choice([" + ", " - ", " − ", " * ", "*", " × ", " / ", " = ", " < ", " > "])
        text += amount(rng)
    return text


def column_sum(rng):
    unit = rng.choice(["", " g", " גרם"])
    lines = rng.choice([[], ["What is left:"], ["נשאר:"]])
    lines.append(amount(rng) + unit)
    for _ in range(rng.randint(1, 3)):
        lines.append(rng.choice(["- ", "+ ", "* ", "-  ", "× "]) + amount(rng) + unit)
    return "\n".join([*lines, RULE, amount(rng) + unit])


def listed(rng):
    markers = rng.choice([["-"], ["+"], [">"], ["1.", "2.", "01.", "1984.", "123456789."], ["1)", "7)"]])
    ending = rng.choice(["", ".", " eggs", " ביצים"])
    gap = rng.choice(["\n", "\n\n"])
    return gap.join(f"{rng.choice(markers)} {amount(rng)}{ending}" for _ in range(rng.randint(1, 3)))


def mixed_line(rng):
    """A line, and the part of it that reads from left to right."""
    run = rng.choice([inline_sum(rng), inline_sum(rng), amount(rng), "4580 1234", "C++", "(1 + 2) * 3"])
    before = rng.choice(["", "{} ", "{}: ", "{} ב-", "It is said that {} "]).format(rng.choice(WORDS))
    after = rng.choice([" {}", ", {}.", " ({})"]).format(rng.choice(WORDS))
    return before + run + after, run


def symbols(text):
    return SYMBOL.findall(text.replace(RULE, ""))


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(st.randoms(use_true_random=False))
def test_the_html_keeps_every_symbol_in_order(rng):
    text = rng.choice([inline_sum(rng), column_sum(rng), listed(rng), mixed_line(rng)[0]])
    reply = to_html(text)
    marked = re.sub(r'<li[^>]* data-marker="([^"]*)"[^>]*>', r"\1", reply["settled"] + reply["rest"])
    shown = html.unescape(re.sub(r"<[^>]*>", "", marked))
    assert symbols(shown) == symbols(text), text


def on_one_line(first, second):
    middle = (first["top"] + first["bottom"]) / 2
    return second["top"] < middle < second["bottom"]


def assert_legible(glyphs, text):
    shown = "".join(glyph["character"] for glyph in glyphs)
    assert symbols(shown) == symbols(text), text
    for glyph in glyphs:
        if not SYMBOL.match(glyph["character"]):
            continue
        assert glyph["visible"], text
        for other in glyphs:
            overlap = min(glyph["right"], other["right"]) - max(glyph["left"], other["left"])
            assert other is glyph or overlap < 1 or not on_one_line(glyph, other), text


def assert_left_to_right(glyphs, run, text):
    characters = re.sub(r"\s", "", run)
    start = "".join(glyph["character"] for glyph in glyphs).rindex(characters)
    for first, second in itertools.pairwise(glyphs[start : start + len(characters)]):
        edge = "left" if on_one_line(first, second) else "top"
        assert first[edge] < second[edge], text


def show(server, open_tab, texts):
    """Each text is both a question and its answer."""
    device = Device(server)
    device.store("c", "Title", *(text for text in texts for _ in range(2)))
    tab = open_tab(link(server, device))
    tab.chats.first.click()
    expect(tab.answers).to_have_count(len(texts))
    expect(tab.answers.locator(".plain")).to_have_count(0)
    return tab


def test_the_page_draws_every_symbol_in_order_and_apart(scripted, open_tab):
    rng = random.Random(1)
    cases = [
        ("500 g\n- 120 g\n-----\n380 g", "500 g - 120 g"),
        ("1. 14400.", "1. 14400."),
        ("123456789. 5 ביצים\n1. 7 ביצים", "123456789"),
        ("1. [x] 5 eggs", "5 eggs"),
        ("$5–10 or $20–30$", "$5–10 or $20–30$"),
        ("התוצאה היא 10 - 3 = 7.", "10 - 3 = 7"),
        ("נשאר לנו:\n500\n- 120", "- 120"),
        *(mixed_line(rng) for _ in range(13)),
        *((column_sum(rng), "") for _ in range(4)),
        *((listed(rng), "") for _ in range(6)),
    ]
    tab = show(scripted, open_tab, [text for text, _ in cases])
    for width in (1280, 390):
        tab.page.set_viewport_size({"width": width, "height": 800})
        for messages in (tab.questions, tab.answers):
            for (text, run), glyphs in zip(cases, messages.evaluate_all(GLYPHS), strict=True):
                assert_legible(glyphs, text)
                assert_left_to_right(glyphs, run, text)


# A line, and its characters from the left of the screen. A bracket is named as typed, not as mirrored.
LAYOUTS = {
    "אב **10** - *3* = **7 גד**": "דג10-3=7בא",
    "אב `x` - 3 = 7.": ".x-3=7בא",
    "אב ב-5, גד -5": "-5דג,5-בבא",
    "5 אב + 3 גד = 8": "8=דג3+בא5",
    "C אב 2020, 15 גד": "דג15,2020באC",
    "אב 12 (34 גד)": ")דג34(12בא",
    "אב f(1, 2) גד": "דגf(1,2)בא",
    'אב "A1" 2 גד': 'דג"A1"2בא',
    "אב 50 ₪ גד": "דג₪50בא",
    "אב 1 + 2 = ?": "1+2=?בא",
    "1. A2 אב גד": "דגבאA2.1",
    "אב ١ + ٢": "٢+١בא",
    "a אב b גד c": "aבאbדגc",
}


def test_the_words_and_punctuation_around_a_run_keep_their_places(scripted, open_tab):
    tab = show(scripted, open_tab, list(LAYOUTS))
    for (text, layout), glyphs in zip(LAYOUTS.items(), tab.answers.evaluate_all(GLYPHS), strict=True):
        glyphs.sort(key=lambda glyph: glyph["left"])
        assert "".join(glyph["character"] for glyph in glyphs) == layout, text
    assert tab.questions.all_text_contents() == list(LAYOUTS)  # Nothing invisible is added to copied text.
