"""The dashboard's chat in a real Chromium: what it shows is what the model is sent."""

from playwright.sync_api import expect

from tests.support.dashboard import say, script

ANSWER = {"body": 'data: {"choices": [{"delta": {"content": "%s"}}]}\n\ndata: [DONE]\n\n' % ("Line\\n" * 40)}


def test_send_sends_once_and_escape_stops_it_from_the_button_too(page):
    script(page)
    page.route("**/chat/completions", lambda _: None)  # It is never answered.
    page.locator("#prompt").fill("Hello")
    page.locator("#send").dblclick()
    assert (page.locator(".message.user").count(), page.locator("#send").text_content()) == (1, "Stop")
    page.keyboard.press("Escape")
    expect(page.locator(".message.assistant")).to_contain_text("Stopped.")


def test_a_message_stopped_before_its_first_token_goes_back_into_the_box(page):
    answers = script(page)
    page.route("**/chat/completions", lambda _: None)
    say(page, "First")
    page.locator("#prompt").fill("typed since")
    page.keyboard.press("Escape")
    expect(page.locator("#prompt")).to_have_value("First\ntyped since")
    expect(page.locator(".message.user")).to_have_count(0)

    page.unroute("**/chat/completions")
    answers["/v1/chat/completions"] = ANSWER
    with page.expect_request("**/chat/completions") as sent:
        say(page, "Second")
    assert sent.value.post_data_json["messages"] == [{"role": "user", "content": "Second"}]
    expect(page.locator(".message")).to_contain_text(["Second", "Line"])
    expect(page.locator(".message")).to_have_count(2)


def test_escape_in_another_field_leaves_the_answer_running(page):
    script(page)
    page.route("**/chat/completions", lambda _: None)
    say(page, "Hello")
    for field in ("#log-filter", "#requests-filter", "#chat-model"):
        page.locator(field).press("Escape")
        assert page.locator("#send").text_content() == "Stop"


def test_the_end_of_the_chat_stays_in_view_when_the_box_grows(page):
    answers = script(page)
    answers["/v1/chat/completions"] = ANSWER
    foot = say(page, "Hello").locator(".foot")
    expect(foot).to_contain_text("first after")
    page.locator("#prompt").fill("one\ntwo\nthree\nfour")
    expect(foot).to_be_in_viewport()

    answers["/v1/chat/completions"] = {"status": 503, "json": {"error": {"message": "No room."}}}
    page.keyboard.press("Enter")
    expect(foot).to_contain_text("No room.")
    expect(foot).to_be_in_viewport(ratio=0.9)
