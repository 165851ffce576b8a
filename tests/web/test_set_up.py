"""A new owner's first evening, on a phone."""

import re

from playwright.sync_api import expect

from hearthd import machine
from hearthd.models import recommended
from tests.harness import wait_until

PHONE = {"viewport": {"width": 390, "height": 780}, "has_touch": True, "is_mobile": True}


def as_if_quick_and_idle(route):
    """Which models suit depends on the machine that runs this test."""
    state = route.fetch().json()
    for row in state.get("suggestions", ()):
        row["suits"] = row["name"] in ("Qwen3.5-4B", recommended.DEFAULT.name, recommended.FALLBACK.name)
    route.fulfill(json=state | {"was_quiet": True})


def test_the_first_link_leads_to_a_name_a_better_model_and_a_time_zone(
    hub, start_scripted, open_tab, tmp_path
):
    # With the usual cache, the stand-in hub's file would become this machine's built-in model.
    cache = tmp_path / "cache/hearthd"
    cache.mkdir(parents=True)
    kernels = machine.cache_home() / "kernels"
    kernels.mkdir(parents=True, exist_ok=True)
    (cache / "kernels").symlink_to(kernels)
    env = {"HEARTHD_API_KEY": None, "TZ": "UTC", "XDG_CACHE_HOME": cache.parent}
    server = start_scripted("--model", recommended.FALLBACK.source, env=env)
    first_link = wait_until(lambda: re.search(r"http\S+#\S+", server.log))[0]
    tab = open_tab(first_link, timezone_id="Asia/Tokyo", **PHONE)
    page = tab.page
    page.route("**/admin/set-up", as_if_quick_and_idle)
    tab.button("Finish setting up").tap()
    page.get_by_role("textbox", name="Your name").fill("Sam")
    tab.in_dialog("Save").tap()
    expect(page.get_by_role("listitem", name="Your name")).to_contain_text("Sam")

    better = page.get_by_role("listitem", name="A better model")
    expect(better).to_contain_text("Qwen3.5-4B is abler")
    tab.button("Add and use").tap()
    refusal = page.get_by_role("dialog", name="Adding Qwen3.5-4B")
    expect(refusal).to_contain_text("will not give out Qwen3.5-4B")
    refusal.get_by_role("button", name="Close").tap()
    expect(better).to_contain_text(f"{recommended.DEFAULT.name} is abler")
    tab.button("Add and use").tap()
    expect(better).to_contain_text(f"No abler model than {recommended.DEFAULT.name}")

    tab.button("Use Asia/Tokyo").tap()
    expect(page.get_by_role("listitem", name="Time zone")).to_contain_text("agrees with this device")
    assert page.locator("#admin section").evaluate("node => node.scrollWidth") == 390
    tab.button("Put this away").tap()
    expect(page.locator("#set-up")).to_be_hidden()
    page.unroute_all(behavior="ignoreErrors")
