"""The dashboard in a real Chromium, on a scripted status for the rarer states."""

from playwright.sync_api import expect

from tests.support.dashboard import MARKUP, say, script, wait_polls


def test_every_figure_is_shown_and_all_text_stays_text(page):
    answers = script(page)
    ready, loading, failed = page.locator("article").all()
    expect(ready.locator("dd")).to_have_text(["3 / 4", "7", "65,536", "0", "2stall 2"])
    expect(ready.locator(".speed figcaption")).to_contain_text("90.0tok/smedian 50.0 of the last 3")
    expect(ready.locator(".wait strong")).to_have_text("250 ms")
    expect(ready.locator(".depths b")).to_have_text(["75%", "60%", "0%", "\N{EN DASH}"])
    expect(ready.locator(".command")).to_have_text("env -u A llama-server 'a b'")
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
    expect(ready.locator(".slot")).to_contain_text(["3 messages", "empty", "1.00 GiB on disk"])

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


def test_the_log_stands_still_while_it_is_being_read(page):
    answers = script(page)
    log = page.locator("#log-lines")
    answers["/onebit/log"] = {"json": {"lines": [f"old {n}" for n in range(300)]}}
    expect(log).to_contain_text("old 299")
    log.evaluate("box => box.scrollTop = 100")
    answers["/onebit/log"] = {"json": {"lines": ["new"]}}
    wait_polls(page)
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


def test_a_panel_that_stands_still_for_a_selection_says_so(page):
    answers = script(page)
    listed = answers["/onebit/requests"]["json"]["requests"]
    expect(page.locator("#log-lines")).to_contain_text(MARKUP)
    page.locator("#log-lines").select_text()
    expect(page.locator("#log").get_by_text("paused")).to_be_visible()
    page.locator(".requests td").first.select_text()
    expect(page.locator("#requests").get_by_text("paused")).to_be_visible()
    expect(page.locator("#log").get_by_text("paused")).to_be_hidden()

    page.locator(".usage tbody th").select_text()
    listed.append(listed[-1] | {"id": "ab-new", "number": 99})
    usage = answers["/onebit/usage"]["json"]["usage"]
    usage[0] = usage[0] | {"requests": 77}
    expect(page.locator("#usage")).to_contain_text("123,456,789 tokens77 requests")
    expect(page.locator("#requests")).to_contain_text("ab-new")
    expect(page.locator("#requests").get_by_text("paused")).to_be_hidden()
    assert MARKUP in page.evaluate("() => getSelection().toString()")


def test_forgetting_the_key_empties_the_page_while_the_server_is_down(page):
    page.add_init_script("if (location.host) sessionStorage.setItem('onebit-key', 'secret')")
    answers = script(page)
    page.route("**/chat/completions", lambda _: None)
    say(page, "A private question")
    answers["/onebit/usage"] = None
    expect(page.locator("#health")).to_have_text("offline")
    page.get_by_role("button", name="Forget key").click()
    expect(page.get_by_label("API key")).to_be_visible()
    left = page.locator("body").text_content() + page.locator("#prompt").input_value()
    assert not [word for word in ("private", "bold", "192.168", "big") if word in left]


def test_a_server_that_answers_with_an_error_is_not_called_offline(page):
    answers = script(page)
    answers["/onebit/log"] = {"status": 503, "json": {"error": {"message": "The log cannot be read."}}}
    page.get_by_label("Filter the log").fill("anything")
    expect(page.locator("#log-lines")).to_have_text("The log cannot be read.")
    wait_polls(page, 1)
    assert page.locator("#health").text_content() == "serving"
    answers["/onebit/requests"] = {"status": 500, "json": {}}
    expect(page.locator("#health")).to_have_text("error 500")


def test_an_ordinary_key_is_told_when_the_server_is_not_ready(page):
    answers = script(page)
    answers["/v1/models"] = {"json": {"data": []}}
    answers["/health"] = {"status": 503, "json": {"error": {"message": "It is paused."}}}
    answers["/onebit/usage"]["json"]["admin"] = False
    expect(page.locator("#health")).to_have_text("not ready")
    expect(page.locator("#about")).to_contain_text("It is paused.")
