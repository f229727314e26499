"""A report's files: JSON, Markdown, and one HTML page with plots that has no script and fetches nothing."""

import json
import math
import re
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from html import escape
from pathlib import Path

from onebit.bench.report import Bar, Plot, Report, Sheet, cautions, facts, figure, sheet_of
from onebit.config import folders
from onebit.config.files import write_atomic
from onebit.errors import UsageError

_FILES = {"json": "bench.json", "html": "bench.html", "markdown": "bench.md"}
# The plots are laid out as HTML, since the text of a drawing would shrink with a phone's screen.
_STYLE = """
:root { color-scheme: light dark; --bar: #3b78c4; --control: #9aa3ad; --line: #8884; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 68rem; margin: 2rem auto; padding: 0 1rem; }
h1 { margin-bottom: 0; } h1 + p { margin-top: 0; overflow-wrap: anywhere; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { padding: .3rem .6rem; border-bottom: 1px solid var(--line); text-align: right; }
.facts th, .facts td { text-align: left; vertical-align: top; }
.facts td, pre { font: 13px/1.6 ui-monospace, monospace; white-space: pre-wrap; overflow-wrap: anywhere; }
.caution { border-left: 4px solid #d9930d; background: #d9930d22; padding: .5rem .8rem; }
.plots { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(26rem, 100%), 1fr)); gap: 2rem 3rem; }
figure { margin: 0; } figcaption { font-weight: 600; }
.label, .axis { display: flex; justify-content: space-between; gap: 1rem; font-size: 13px; }
.label { margin-top: .4rem; }
.axis { margin-top: .4rem; border-top: 1px solid currentColor; }
.axis span { flex: 1; text-align: center; }
.axis span:first-child { text-align: left; } .axis span:last-child { text-align: right; }
.track { position: relative; height: 14px; border-inline: 1px solid var(--line);
  background: linear-gradient(var(--line), var(--line)) center / 1px 100% no-repeat; }
.bar, .control { height: 100%; background: var(--bar); } .control { background: var(--control); }
.dot { position: absolute; top: 4px; width: 6px; height: 6px; margin-left: -3px; border-radius: 50%;
  background: currentColor; opacity: .7; }
@media (max-width: 48rem) {
  .figures thead { display: none; }
  .figures tr { display: grid; grid-template-columns: 1fr 1fr; margin-bottom: .6rem; border: 1px solid var(--line); }
  .figures td { text-align: left; border: 0; }
  .figures td::before { content: attr(data-heading); display: block; font-size: 13px; opacity: .7; }
  .facts th, .facts td { display: block; padding-inline: 0; } .facts th { border: 0; padding-bottom: 0; }
}
"""


def _fenced(text: str) -> list[str]:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return [fence, text, fence]


def _markdown_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _repeats(sheet: Sheet) -> str:
    lines = []
    for plot in (plot for plot in sheet.plots if plot.bars):
        lines.append(plot.title)
        for bar in plot.bars:
            lines.append(f"  {bar.label}: {' '.join(figure(each, plot.decimals) for each in bar.repeats)}")
    return "\n".join(lines)


def markdown(report: Report) -> str:
    """Names and commands go inside code fences, where they stay text. Samples are cut to fit an issue."""
    sheet = sheet_of(report)
    setup = "\n".join(f"{name}: " + value.replace("\n", "\n    ") for name, value in facts(report))
    lines = [
        "### onebit bench",
        "",
        *(line for caution in cautions(report) for line in (f"> {caution}", "")),
        *map(_markdown_row, [sheet.headings, ["---"] * len(sheet.headings), *sheet.rows]),
        "",
        sheet.method,
        "",
        *_fenced(setup),
        "",
        "<details><summary>Raw samples</summary>",
        "",
        *_fenced(_repeats(sheet)),
        "",
        "</details>",
    ]
    return "\n".join(lines) + "\n"


def axis_end(largest: float) -> float:
    """Gives the smallest round number that is not below the largest value."""
    power = 10.0 ** math.floor(math.log10(largest))
    return next(step * power for step in (1, 1.5, 2, 3, 4, 6, 8, 10) if step * power >= largest)


def _bar(bar: Bar, end: float, decimals: int | None) -> str:
    dots = "".join(f'<div class="dot" style="left:{each / end:.1%}"></div>' for each in bar.repeats)
    return (
        f'<div class="label"><span>{escape(bar.label)}</span><span>{figure(bar.median, decimals)}</span></div>'
        f'<div class="track"><div class="{"control" if bar.is_control else "bar"}" '
        f'style="width:{bar.median / end:.1%}"></div>{dots}</div>'
    )


def _plot(plot: Plot) -> str:
    end = axis_end(max(max(bar.repeats) for bar in plot.bars))
    ticks = "".join(f"<span>{tick:g}</span>" for tick in (0, end / 2, end))
    bars = "\n".join(_bar(bar, end, plot.decimals) for bar in plot.bars)
    return (
        f'<figure><figcaption>{escape(plot.title)}</figcaption>{bars}<div class="axis">{ticks}</div></figure>'
    )


def _row(headings: Iterable[str], cells: Iterable[str]) -> str:
    pairs = zip(headings, cells, strict=True)
    return f"""<tr>{"".join(f'<td data-heading="{escape(h)}">{escape(c)}</td>' for h, c in pairs)}</tr>"""


def html(report: Report) -> str:
    sheet = sheet_of(report)
    name = escape(str(report["setup"]["model"]["name"] or report["setup"]["url"]))
    warnings = "".join(f'<p class="caution">{escape(caution)}</p>' for caution in cautions(report))
    headings = "".join(f"<th>{escape(heading)}</th>" for heading in sheet.headings)
    rows = "\n".join(_row(sheet.headings, row) for row in sheet.rows)
    setup = "\n".join(
        f"<tr><th>{escape(key)}</th><td>{escape(value)}</td></tr>" for key, value in facts(report)
    )
    requests = "\n".join(json.dumps(each, separators=(",", ":")) for each in sheet.requests)
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>onebit bench: {name}</title>
<style>{_STYLE}</style>
<h1>onebit bench</h1>
<p>{name}</p>
{warnings}
<table class="figures"><thead><tr>{headings}</tr></thead>
{rows}</table>
<p>{escape(sheet.method)}</p>
<h2>Plots</h2>
<p>A bar is the median, and each dot is a repeat.</p>
<div class="plots">{"".join(_plot(plot) for plot in sheet.plots if plot.bars)}</div>
<h2>Setup</h2>
<table class="facts">{setup}</table>
<h2>Raw samples</h2>
<details><summary>Every request</summary><pre>{escape(requests)}</pre></details>
</html>
"""


def new_report_folder(command: str) -> Path:
    """Makes a folder that did not exist before."""
    parent = folders.state_dir() / "reports"
    parent.mkdir(parents=True, exist_ok=True)
    stem, attempt = f"{command}-{time.strftime('%Y%m%d-%H%M%S')}", 1
    while True:
        folder = parent / (stem if attempt == 1 else f"{stem}-{attempt}")
        with suppress(FileExistsError):
            folder.mkdir()
            return folder
        attempt += 1


def prepare_folder(folder: Path) -> None:
    """Checks before the run that the report can be written, so that no measurement is lost."""
    if taken := next((folder / name for name in _FILES.values() if (folder / name).exists()), None):
        raise UsageError(f"{taken} exists.", "Give --output another folder.")
    probe = folder / ".onebit-write-test"
    try:
        write_atomic(probe, "")
        probe.unlink()
    except OSError as error:
        raise UsageError(
            f"Cannot write to {folder}: {error.strerror}.", "Give --output another folder."
        ) from None


def save(report: Report, folder: Path | None) -> dict[str, str]:
    """Writes the report in each format, and gives the paths."""
    folder = (folder or new_report_folder("bench")).absolute()
    texts = {"json": json.dumps(report, indent=2) + "\n", "html": html(report), "markdown": markdown(report)}
    for kind, text in texts.items():
        write_atomic(folder / _FILES[kind], text.encode(errors="replace"))
    return {kind: str(folder / name) for kind, name in _FILES.items()}
