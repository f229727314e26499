"""A real Chromium, for the dashboard's tests."""

from urllib.parse import urlsplit

import pytest

from tests.support.programs import needed


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=90_000)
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
