"""The dashboard in a real Chromium: on the real engine, and on a scripted status for the rarer states."""

import mimetypes
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

import onebit.gateway
from onebit.config import keys
from onebit.gateway.records import Record
from tests.support.programs import needed
from tests.support.serving import serving

STATIC = Path(onebit.gateway.__file__).parent / "static"
MARKUP = '<img src="x"><b>bold</b> & "quotes"'
GIB = 1 << 30
USED = {
    "key": MARKUP,
    "day": "a",
    "model": MARKUP,
    "requests": 2,
    "prompt_tokens": 900,
    "completion_tokens": 300,
}
expect.set_options(timeout=90_000)


@pytest.fixture(scope="module")
def browser():
    program = needed("chromium", "chromium-browser")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--no-proxy-server"])


@pytest.fixture
def page(browser):
    """No test may end with a script error, a breach of the content policy, or a request to a second host."""
    context = browser.new_context(viewport={"width": 1280, "height": 900})
    page, faults, hosts = context.new_page(), [], set()
    page.on("pageerror", lambda error: faults.append(error.message))
    page.on("console", lambda note: "Content Security Policy" in note.text and faults.append(note.text))
    page.on("request", lambda request: hosts.add(urlsplit(request.url).netloc))
    yield page
    page.goto("about:blank")  # Ends the polling, which would otherwise outlive the scripted answers.
    page.unroute_all(behavior="ignoreErrors")
    context.close()
    assert faults == []
    assert len(hosts) == 1


def model_entry(name, state, **changes):
    reason = {"target": "-np", "value": "4", "source": MARKUP, "why": MARKUP}
    plan = {"mode": "chat", "argv": ["llama-server", "it's"], "env": {"A": None}, "reasons": [reason]}
    entry = {
        "name": name,
        "aliases": [],
        "profile": None,
        "state": state,
        "detail": "",
        "load_progress": None,
    }
    entry |= {"device": "vulkan", "slots": 4, "busy": 0, "queued": 0, "ctx_per_slot": 65536, "requests": 0}
    entry |= {"restarts": {}, "last_failure": None, "warnings": [], "recent": [], "acceptance": []}
    return entry | {"plan": plan | {"memory": {"total_bytes": 20 * GIB}}} | changes


def scripted_status():
    recent = [{"time": 1e9, "ttft_seconds": 0.25, "tokens_per_second": rate} for rate in (40, None, 50, 90)]
    depths = [("0-1k", 200, 150), ("1k-4k", 100, 60), ("4k-16k", 80, 0), ("16k+", 0, 0)]
    models = [
        model_entry(
            "org/Model-GGUF:UD-Q4_K_XL" + "x" * 40,
            "ready",
            busy=3,
            queued=7,
            recent=recent,
            restarts={"stall": 2},
            acceptance=[dict(zip(("depth", "drafted", "accepted"), each, strict=True)) for each in depths],
            warnings=[{"id": "w", "message": MARKUP, "hint": "Use `-c 32k`."}],
        ),
        model_entry("big", "loading", load_progress=0.42),
        model_entry(MARKUP, "failed", last_failure={"message": "Device lost.", "line": MARKUP, "hint": ""}),
    ]
    slots = [
        {"slot": 0, "busy": True, "conversation": "a1b2", "turns": 3, "tokens": 16384, "idle_seconds": 0},
        {"slot": 1, "busy": False, "conversation": None, "turns": 0, "tokens": 0, "idle_seconds": None},
    ]
    parked = {"conversation": "c3d4", "shared_start": True, "turns": 0, "tokens": 900, "bytes": GIB}
    cache = {"slots": slots, "parked": [parked | {"place": "disk", "idle_seconds": 130}], "parked_bytes": GIB}
    models[0]["cache"] = cache | {
        "parked_limit_bytes": 4 * GIB,
        "reused_tokens": 50_000,
        "saved_seconds": 450,
    }
    held = {"resident_bytes": GIB, "planned_host_bytes": 3 * GIB, "leaking": True, "replacements": 1}
    models[0]["held"] = held | {"gpu_bytes": 25 * GIB, "planned_gpu_bytes": 20 * GIB}
    sizes = {"total_bytes": 120 * GIB, "capacity_bytes": 116 * GIB}
    pools = [
        {"name": "GTT", **sizes, "planned_bytes": 60 * GIB, "used_bytes": 30 * GIB},
        {"name": "worker", "capacity_bytes": None, "planned_bytes": 0, "used_bytes": None},
    ]
    memory = {"available_bytes": None, "pools": pools}
    return {"version": "1", "uptime_seconds": 4000, "ready": True, "memory": memory, "models": models}


def scripted_requests():
    common = Record(path="/v1/messages", client="192.168.1.7", program=MARKUP, model="big").to_json()
    times = {
        "total_seconds": 10,
        "load_seconds": 1,
        "prepare_seconds": 0,
        "queue_seconds": 2,
        "prefill_seconds": 3,
        "decode_seconds": 4,
    }
    tokens = {"computed_tokens": 1200, "reused_tokens": 13000, "written_tokens": 90}
    failed = common | {"id": "ab-1", "number": 1, "status": 502, "outcome": "failed", "cause": "It died."}
    good = [
        common | times | tokens | {"id": f"ab-{n}", "number": n, "status": 200, "outcome": "ok"}
        for n in range(2, 32)
    ]
    return {"requests": [failed, *good], "running": []}


def script(page, origin="http://localhost"):
    """Answer every request from the returned table, which a test may change. None is a dead server."""
    answers = {
        "/onebit/status": {"json": scripted_status()},
        "/onebit/usage": {
            "json": {"key": MARKUP, "admin": True, "started": 1, "today": "a", "usage": [USED]}
        },
        "/onebit/requests": {"json": scripted_requests()},
        "/onebit/log": {"json": {"lines": [MARKUP, "b"]}},
    }

    def answer(route):
        path = urlsplit(route.request.url).path
        if path in answers:
            return route.fulfill(**answers[path]) if answers[path] else route.abort()
        file = STATIC / (path.rpartition("/")[2] or "index.html")
        policy = {"Content-Security-Policy": "default-src 'self'"}
        return route.fulfill(path=file, content_type=mimetypes.guess_type(file)[0], headers=policy)

    page.route("**/*", answer)
    page.goto(f"{origin}/onebit/")
    expect(page.locator("article")).to_have_count(3)
    return answers


def say(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")
    return page.locator(".message.assistant").last


def test_a_real_server_with_a_key(page, engine, model):
    args = (model, "--llama-server", engine, "--device", "cpu", "--threads", "1", "-c", "512")
    with serving(*args, "--", "--temp", "0", "-n", "10", env={"ONEBIT_API_KEY": "secret"}) as server:
        page.goto(server.url)
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.type("wrong\n")
        expect(page.get_by_text("does not accept that key")).to_be_visible()
        page.keyboard.type("secret\n")
        state = page.locator("article .pill")
        expect(state).to_have_text("ready")
        assert page.url == f"{server.url}/onebit/"

        reply = say(page, "What is the capital of France?")
        expect(reply).to_contain_text("The capital of France is Paris.")
        expect(reply).to_contain_text("tok/s")
        expect(page.locator(".chart path.line")).to_have_count(2)
        expect(page.locator("#memory")).to_contain_text("for models")
        expect(page.locator("#log-lines")).not_to_be_empty()
        expect(reply.locator(".author")).to_have_text(server.model()["name"])
        expect(page.locator(".requests tbody tr").first).to_contain_text("127.0.0.1, key owner")
        page.locator("summary").click()
        expect(page.locator(".reasons")).to_contain_text("--jinja")

        too_long = "word " * 600
        expect(say(page, too_long)).to_contain_text(
            "no longer fits the model's context. Clear starts a new one."
        )
        expect(page.locator("#prompt")).to_have_value(too_long.strip())
        page.get_by_label("Filter the log").fill("400 FAILED")
        expect(page.locator("#log-lines")).to_contain_text("400 failed, POST /v1/chat/completions")

        page.reload()
        page.locator("[data-action=unload]").click()
        expect(state).to_have_text("unloaded")
        assert server.status()["models"][0]["engine_pid"] is None
        page.locator("[data-action=load]").click()
        expect(state).to_have_text("ready")
        before = server.status()["models"][0]["engine_pid"]
        with page.expect_response("**/restart", timeout=90_000) as restart:
            page.locator("[data-action=restart]").click()
        assert restart.value.ok
        expect(page.locator("[data-action=restart]")).to_be_enabled()
        assert server.status()["models"][0]["engine_pid"] not in (None, before)

        page.get_by_role("button", name="Forget key").click()
        expect(page.locator("#board")).to_be_hidden()


def test_an_ordinary_key_gets_the_chat_and_its_own_requests_and_usage(page, engine, model):
    secrets = {name: keys.add(name, name == "root", ()) for name in ("ann", "root")}
    args = (model, "--llama-server", engine, "--device", "cpu", "--threads", "1", "-c", "512")
    with serving(*args, "--", "--temp", "0", "-n", "10") as server:
        page.goto(server.url)
        page.get_by_label("API key").fill(secrets["root"])
        page.keyboard.press("Enter")
        expect(say(page, "Say hello.")).to_contain_text("tok/s")
        expect(page.locator("#usage")).to_contain_text("root")
        page.get_by_role("button", name="Forget key").click()
        page.get_by_label("API key").fill(secrets["ann"])
        page.keyboard.press("Enter")
        expect(say(page, "What is the capital of France?")).to_contain_text("Paris")
        expect(page.locator("#usage tbody tr")).to_contain_text(["ann"])
        expect(page.locator(".requests tbody tr")).to_contain_text(["key ann"])
        expect(page.locator("#log")).to_be_hidden()
        assert not [
            word for word in ("root", "Say hello", "--jinja") if word in page.locator("main").text_content()
        ]


def test_every_figure_is_shown_and_all_text_stays_text(page):
    answers = script(page)
    ready, loading, failed = page.locator("article").all()
    expect(ready.locator("dd")).to_have_text(["3 / 4", "7", "65,536", "0", "2stall 2"])
    expect(ready.locator(".speed figcaption")).to_contain_text("90.0tok/smedian 50.0 of the last 3")
    expect(ready.locator(".wait strong")).to_have_text("250 ms")
    expect(ready.locator(".depths b")).to_have_text(["75%", "60%", "0%", "\N{EN DASH}"])
    expect(ready.locator(".command")).to_have_text("env -u A llama-server 'it'\"'\"'s'")
    expect(loading.get_by_role("progressbar")).to_have_attribute("value", "0.42")
    expect(page.locator(".pool").first.locator("rect.used")).to_have_attribute("width", "50.0%")

    piece = '{"choices": [{"delta": {"content": "<img src=\\"x\\"><b>bold</b> & \\"quotes\\""}}]}'
    answers["/v1/chat/completions"] = {"body": f": ping\n\ndata: {piece}\n\ndata: [DONE]\n\n"}
    reply = say(page, MARKUP)
    for place in (reply, ready.locator(".notice"), failed.locator("h2"), page.locator("#log-lines")):
        expect(place).to_contain_text(MARKUP)
    assert page.locator("main img").count() == page.locator("b", has_text="bold").count() == 0
    expect(ready.locator(".notice code")).to_have_text("-c 32k")

    expect(page.locator(".pool").first.locator(".legend span")).to_have_text(
        [
            "60.00 GiB for models",
            "56.00 GiB left",
            "4.00 GiB kept for the system",
            "30.00 GiB in use",
            "90.00 GiB free",
        ]
    )
    expect(page.locator(".pool.engine")).to_contain_text("5.00 GiB over the plan")
    expect(ready.locator(".cache")).to_contain_text("50,000 tokens reused, about 7 min of prefill saved")
    expect(ready.locator(".slot")).to_contain_text(["3 turns · 16,384 tokens", "empty", "1.00 GiB on disk"])

    rows = page.locator(".requests tbody tr")
    expect(rows).to_have_count(10)
    bars = [
        (each.get_attribute("x"), each.get_attribute("width")) for each in rows.first.locator("rect").all()
    ]
    assert bars == [
        ("0.0%", "10.0%"),
        ("10.0%", "0.0%"),
        ("10.0%", "20.0%"),
        ("30.0%", "30.0%"),
        ("60.0%", "40.0%"),
    ]
    page.get_by_role("button", name="Show more").click()
    expect(rows).to_have_count(31)
    page.get_by_label("Filter the requests").fill("DIED")
    expect(rows).to_contain_text(["502"])


def test_the_command_is_copied_also_over_plain_http(page):
    script(page, "http://box.test")
    assert page.evaluate("() => navigator.clipboard") is None
    page.evaluate("() => { window.setTimeout = () => 0; }")  # The label would change back after two seconds.
    page.locator("summary").first.click()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator(".copy").first).to_have_text("Copied")
    page.locator("#prompt").press("Control+v")
    expect(page.locator("#prompt")).to_have_value(page.locator(".command").first.text_content())


def test_a_failure_is_shown_once_and_is_red_only_while_it_holds(page):
    answers = script(page)
    card, entry = page.locator("article").last, answers["/onebit/status"]["json"]["models"][-1]
    entry["detail"], entry["last_failure"]["time"] = "Device lost.", 1e9
    for message, notices in (("Device lost. See the log.", 1), ("No room.", 2)):
        answers["/onebit/load"] = {"status": 503, "json": {"error": {"message": message}}}
        with page.expect_response("**/load"):
            card.locator("[data-action=load]").click()
        expect(card.locator("[data-action=load]")).to_be_enabled()
        expect(card).to_contain_text("Failed at")
        expect(card.locator(".notice.bad")).to_have_count(notices)
        assert card.text_content().count("Device lost.") == 1
    for state in ("ready", "unloaded"):
        entry |= {"state": state, "detail": "", "engine_pid": 7}
        expect(card.locator(".pill")).to_have_text(state)
        expect(card.locator(".notice")).to_contain_text(["Earlier failure at"])
        assert card.locator(".notice.bad").count() == 0


def test_a_failed_action_is_not_shown_on_a_model_that_has_recovered_since_the_last_poll(page):
    answers = script(page)
    card, entry = page.locator("article").last, answers["/onebit/status"]["json"]["models"][-1]

    def fail_and_recover(route):
        entry.update(state="ready", engine_pid=7)
        route.fulfill(status=503, json={"error": {"message": "No room."}})

    page.route("**/load", fail_and_recover)
    with page.expect_response("**/load"):
        card.locator("[data-action=load]").click()
    expect(card.locator(".pill")).to_have_text("ready")
    expect(card.locator(".notice.bad")).to_have_count(0)


def test_send_sends_once_and_escape_stops_it_wherever_the_focus_is(page):
    script(page)
    page.route("**/chat/completions", lambda _: None)  # It is never answered.
    page.locator("#prompt").fill("Hello")
    page.locator("#send").dblclick()
    assert (page.locator(".message.user").count(), page.locator("#send").text_content()) == (1, "Stop")
    page.keyboard.press("Escape")
    expect(page.locator(".message.assistant")).to_contain_text("Stopped.")


def test_the_log_stands_still_while_it_is_being_read(page):
    answers = script(page)
    log = page.locator("#log-lines")
    answers["/onebit/log"] = {"json": {"lines": [f"old {n}" for n in range(300)]}}
    expect(log).to_contain_text("old 299")
    log.evaluate("box => box.scrollTop = 100")
    answers["/onebit/log"] = {"json": {"lines": ["new"]}}
    for _ in range(2):
        with page.expect_response("**/status"):
            pass
    assert (log.evaluate("box => box.scrollTop"), log.text_content()[:5]) == (100, "old 0")
    page.get_by_role("button", name="Jump to the latest").click()
    expect(log).to_have_text("new")


def test_failures_are_said_and_the_page_recovers(page):
    answers = script(page)
    half = 'data: {"choices": [{"delta": {"content": "Half"}}]}\n\n'
    for ending, said in (("", "broke off"), ('data: {"error": {"message": "It died."}}\n\n', "It died.")):
        answers["/v1/chat/completions"] = {"body": half + ending}
        expect(say(page, "Hello")).to_contain_text(said)
    answers["/v1/chat/completions"] = None
    expect(say(page, "Not lost")).to_contain_text("The server does not answer. See onebit status.")
    expect(page.locator("#prompt")).to_have_value("Not lost")

    answers["/onebit/load"] = {
        "status": 503,
        "json": {"error": {"message": "No room.", "hint": "Unload one."}},
    }
    status, answers["/onebit/status"] = answers["/onebit/status"], None
    with page.expect_request("**/load") as sent:
        page.locator("[data-action=load]").last.click()
    assert sent.value.post_data_json == {"model": MARKUP}
    expect(page.locator("article").last).to_contain_text("No room. Unload one.")

    expect(page.locator("#health")).to_have_text("offline")
    answers["/onebit/status"] = status
    expect(page.locator("#health")).to_have_text("serving")
    expect(page.locator("#trouble")).to_be_hidden()


def test_the_keyboard_keeps_its_place_through_updates(page):
    answers = script(page)
    for _ in range(5):
        page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    answers["/onebit/status"]["json"]["models"][0] |= {"state": "draining", "warnings": [], "acceptance": []}
    expect(page.locator("article .pill").first).to_have_text("draining")
    expect(page.locator("summary").first).to_be_focused()
    expect(page.locator("table").first).to_be_visible()


def test_it_fits_a_phone_in_light_and_dark(page):
    page.set_viewport_size({"width": 320, "height": 700})
    script(page)
    page.locator("summary").first.click()
    assert page.evaluate("() => document.documentElement.scrollWidth") == 320
    light, dark = "rgb(243, 245, 246)", "rgb(13, 18, 20)"
    expect(page.locator("body")).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", dark)
    page.get_by_role("button", name="Theme").click()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", light)
