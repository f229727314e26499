"""The dashboard in a real Chromium: on the real engine, and on a scripted status for the rarer states."""

import mimetypes
import shutil
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

import onebit.gateway
from tests.serving import serving

STATIC = Path(onebit.gateway.__file__).parent / "static"
MARKUP = '<img src="x"><b>bold</b> & "quotes"'
GIB = 1 << 30
expect.set_options(timeout=90_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        program = shutil.which("chromium") or shutil.which("chromium-browser")
        assert program, "These tests need chromium on PATH."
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
            warnings=[{"id": "w", "message": MARKUP, "hint": "Use -c 32k."}],
        ),
        model_entry("big", "loading", load_progress=0.42),
        model_entry(MARKUP, "failed", last_failure={"message": "Device lost.", "line": MARKUP, "hint": ""}),
    ]
    pools = [
        {"name": "GTT", "capacity_bytes": 120 * GIB, "planned_bytes": 60 * GIB, "used_bytes": 30 * GIB},
        {"name": "worker", "capacity_bytes": None, "planned_bytes": 0, "used_bytes": None},
    ]
    memory = {"available_bytes": None, "pools": pools}
    return {"version": "1", "uptime_seconds": 4000, "ready": True, "memory": memory, "models": models}


def script(page):
    """Answer every request from the returned table, which a test may change. None is a dead server."""
    answers = {
        "/onebit/status": {"json": scripted_status()},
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
    page.goto("http://localhost/onebit/")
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
        expect(page.locator("#memory")).to_contain_text("planned")
        expect(page.locator("#log-lines")).not_to_be_empty()
        page.locator("summary").click()
        expect(page.locator("tbody")).to_contain_text("--jinja")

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
    page.get_by_label("Filter the log").fill("QUOTES")
    expect(page.locator("#log-lines")).to_have_text(MARKUP)


def test_failures_are_said_and_the_page_recovers(page):
    answers = script(page)
    half = 'data: {"choices": [{"delta": {"content": "Half"}}]}\n\n'
    for ending, said in (("", "broke off"), ('data: {"error": {"message": "It died."}}\n\n', "It died.")):
        answers["/v1/chat/completions"] = {"body": half + ending}
        expect(say(page, "Hello")).to_contain_text(said)

    answers["/onebit/load"] = {
        "status": 503,
        "json": {"error": {"message": "No room.", "hint": "Unload one."}},
    }
    with page.expect_request("**/load") as sent:
        page.locator("[data-action=load]").last.click()
    assert sent.value.post_data_json == {"model": MARKUP}
    expect(page.locator("article").last).to_contain_text("No room. Unload one.")

    status, answers["/onebit/status"] = answers["/onebit/status"], None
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
