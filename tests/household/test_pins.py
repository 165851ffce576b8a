"""What a PIN guards, whatever a browser's storage gives away."""

from tests.household.kit import Device


def with_pin(server, *flags):
    """Returns the device, the headers that a browser would store, and the unlock token's."""
    device = Device(server, *flags)
    unlock = device.call("POST", "/me/pin", {"new": "2468"}).raise_for_status().json()["unlock"]
    stored = device.call("POST", "/me/browser-key").json()["key"]
    return device, {"authorization": f"Bearer {stored}"}, {"x-unlock": unlock}


def test_what_a_browser_stores_opens_nothing_without_the_pin_and_apps_go_on(home):
    home.say("Yes.")
    device, stored, unlock = with_pin(home, "--admin")
    public = ("/", "/health", "/sign-in", "/sign-out")
    for route in home.http.get("/").json()["routes"]:
        method, path = route.split()
        if (
            path not in (*public, "/me", "/me/unlock", "/me/browser-key", "/me/invitation")
            and "/web/" not in path
        ):
            reply = home.http.request(method, path, headers=stored)
            assert reply.status_code == 403 and (method == "HEAD" or "PIN" in reply.text), route
    assert set(home.http.get("/me", headers=stored).json()) == {"id", "name", "locked"}
    assert home.http.post("/me/browser-key", headers=stored).json() == {"key": None}
    assert home.chat("hi", stored | unlock).status_code == home.chat("hi", device.headers).status_code == 200
    # The link, which may be in the browser's history, opens no chat either.
    for path in ("/chats", "/chats/", "/admin/people"):
        assert device.call("GET", path).status_code == 403
    assert device.call("GET", "/%63hats").status_code in (403, 404)
    home.cli("key", "revoke", device.name)
    assert home.http.get("/chats", headers=stored | unlock).status_code == 401


def test_tries_are_limited_across_devices_and_an_admin_or_the_command_takes_a_pin_off(home):
    device, stored, unlock = with_pin(home)
    second = Device(home, person=device.person)
    assert second.call("POST", "/me/unlock", {"pin": "2468"}).json()["unlock"] != unlock["x-unlock"]
    tries = [device.call("POST", "/me/unlock", {"pin": f"000{n}"}).status_code for n in range(6)]
    assert tries == [403] * 5 + [429]
    assert second.call("POST", "/me/unlock", {"pin": "2468"}).headers["retry-after"] in ("59", "60")
    Device(home, "--admin").call("DELETE", f"/admin/people/{device.get('/me')['id']}/pin").raise_for_status()
    assert home.http.get("/chats", headers=stored).status_code == 200
    device.call("POST", "/me/pin", {"new": "2468"}).raise_for_status()
    assert home.http.get("/chats", headers=stored | unlock).status_code == 403
    device.set("--no-pin")
    assert device.titles() == []


def test_changing_a_pin_takes_the_present_one(home):
    _, stored, unlock = with_pin(home)

    def change(**body):
        return home.http.post("/me/pin", json=body, headers=stored | unlock).status_code

    assert [change(new="1357"), change(pin="2468", new="12"), change(pin="2468", new="1357")] == [
        403,
        400,
        200,
    ]
    assert home.http.get("/chats", headers=stored | unlock).status_code == 403
    assert home.http.post("/me/pin", json={"new": "2468"}).status_code == 403  # Many share the --api-key.
