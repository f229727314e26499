"""The dashboard's layout in a real Chromium, with long names, at every width."""

from playwright.sync_api import expect

from tests.support.dashboard import script

WIDTHS = (320, 390, 480, 600, 601, 700, 768, 900, 960, 961, 1024, 1179, 1180, 1280)
LONG = {
    "model": "unsloth/Qwen3-Coder-30B-A3B-Instruct-1M-GGUF:UD-Q4_K_XL",
    "program": "ai-sdk/openai-compatible/1.0.29 runtime/bun",
    "key_name": "open-webui-in-the-living-room",
    "slot": 12,
    "conversation": "a1b2c3",
    "cache": "computed again, since its cache was in use or slower to copy",
    "outcome": "abandoned",
    "cause": "The connection closed during prefill or decode.",
    "reused_tokens": 1_048_576,
}
FAULTS = """() => {
  const all = (selector) => [...document.querySelectorAll(selector)];
  const found = {
    "sticks out": all("html, .card, .slot, td").filter((each) => each.scrollWidth > each.clientWidth + 1),
    crushed: all(".what, .who, .time, .model h2, .reasons td:nth-child(2)").filter(
      (each) => each.offsetWidth > 0 && each.offsetWidth < 120 && each.offsetHeight > 60,
    ),
    giant: all("tbody tr").filter((each) => each.offsetHeight > 360),
  };
  const said = ([fault, nodes]) => nodes.map((each) => `${fault}: ${each.outerHTML.slice(0, 60)}`);
  return Object.entries(found).flatMap(said);
}"""


def test_nothing_sticks_out_is_crushed_or_towers_at_any_width(page):
    listed = script(page)["/onebit/requests"]["json"]["requests"]
    listed.append(listed[-1] | LONG | {"id": "ab12-10000", "number": 99})
    expect(page.locator("#requests")).to_contain_text("ab12-10000")
    page.locator("summary").first.click()
    for width in WIDTHS:
        page.set_viewport_size({"width": width, "height": 900})
        assert page.evaluate(FAULTS) == [], f"at {width} px"


def test_the_theme_follows_the_system_until_one_is_picked(page):
    script(page)
    light, dark = "rgb(243, 245, 246)", "rgb(13, 18, 20)"
    expect(page.locator("body")).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", dark)
    page.get_by_role("button", name="Theme").click()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", light)
