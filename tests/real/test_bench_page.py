"""A benchmark's page in a real browser."""

import json

from playwright.sync_api import sync_playwright

from onebit.bench.report_files import html
from tests.support.programs import needed
from tests.support.release import FOLDER

SMALLEST_TEXT = (
    "Math.min(...[...document.querySelectorAll('body *')].map(e => parseFloat(getComputedStyle(e).fontSize)))"
)


def test_on_a_phone_it_fits_the_width_with_readable_text_and_axes():
    report = json.loads(next(FOLDER.glob("*/home/**/bench.json")).read_text())
    program = needed("chromium", "chromium-browser")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program).new_page(
            viewport={"width": 360, "height": 740}
        )
        page.set_content(html(report))
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        assert page.evaluate(SMALLEST_TEXT) >= 13
        assert [axis.is_visible() for axis in page.locator(".axis").all()] == [True] * 4
