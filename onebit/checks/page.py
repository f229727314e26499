"""A benchmark's record as one HTML page with plots. It has no script and fetches nothing."""

from collections.abc import Iterable, Sequence
from html import escape

from onebit.checks.report import TITLES, Report, cautions, facts, method, raw_samples, scaled, table

_STYLE = """
:root { color-scheme: light dark; --bar: #3b78c4; --control: #9aa3ad; --line: #8884; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 68rem; margin: 2rem auto; padding: 0 1rem; }
h1 { margin-bottom: 0; } h1 + p { margin-top: 0; overflow-wrap: anywhere; }
.wide { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { padding: .3rem .6rem; border-bottom: 1px solid var(--line); text-align: right; white-space: nowrap; }
.facts th, .facts td { text-align: left; vertical-align: top; }
.facts td, pre { font: 12.5px/1.6 ui-monospace, monospace; white-space: pre-wrap; overflow-wrap: anywhere; }
.caution { border-left: 4px solid #d9930d; background: #d9930d22; padding: .5rem .8rem; }
.plots { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(26rem, 100%), 1fr)); gap: 1.5rem; }
figure { margin: 0; } figcaption { font-weight: 600; }
svg text { font-size: 12px; fill: currentColor; } svg circle { fill: currentColor; opacity: .65; }
.bar { fill: var(--bar); } .control { fill: var(--control); }
"""
_LEFT, _BARS, _WIDTH, _ROW = 190, 270, 520, 22


def _plot(report: Report, metric: str) -> str:
    """A bar for each median, and a dot for each repeat."""
    bars = [
        (f"{lane['concurrency']} x {lane['depth']}, {lane['sampling']}, {lane['cache']}", "bar", arm)
        if arm is lane
        else ("no draft", "control", arm)
        for lane in report["lanes"]
        for arm in (lane, lane["control"])
        if arm and arm[metric]
    ]
    if not bars:
        return ""
    scale = _BARS / max(arm[metric]["max"] for _, _, arm in bars)
    shapes = []
    for row, (label, kind, arm) in enumerate(bars):
        y, found = row * _ROW, arm[metric]
        width, end = found["median"] * scale, _LEFT + found["max"] * scale
        shapes += [
            f'<text x="{_LEFT - 8}" y="{y + 15}" text-anchor="end">{escape(label)}</text>',
            f'<rect class="{kind}" x="{_LEFT}" y="{y + 3}" width="{width:.1f}" height="16"/>',
            *(
                f'<circle cx="{_LEFT + sample[metric] * scale:.1f}" cy="{y + 11}" r="2.5"/>'
                for sample in arm["samples"]
                if sample[metric]
            ),
            f'<text x="{end + 8:.1f}" y="{y + 15}">{scaled(metric, found["median"])}</text>',
        ]
    title = f"{TITLES[metric]} ({'lower' if metric == 'ttft' else 'higher'} is better)"
    return (
        f'<figure><figcaption>{title}</figcaption><svg role="img" aria-label="{title}" '
        f'viewBox="0 0 {_WIDTH} {len(bars) * _ROW}">{"".join(shapes)}</svg></figure>'
    )


def _cells(tag: str, cells: Iterable[str]) -> str:
    return "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells)


def _rows(rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"<tr>{_cells('td', row)}</tr>" for row in rows)


def html(report: Report) -> str:
    headings, rows = table(report)
    name = escape(str(report["setup"]["model"]["name"] or report["setup"]["url"]))
    warnings = "".join(f'<p class="caution">{escape(caution)}</p>' for caution in cautions(report))
    setup = "\n".join(
        f"<tr>{_cells('th', [key])}{_cells('td', [value])}</tr>" for key, value in facts(report)
    )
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
<div class="wide"><table><tr>{_cells("th", headings)}</tr>
{_rows(rows)}</table></div>
<p>{escape(method(report))}</p>
<h2>Plots</h2>
<p>Lanes are streams x prompt depth. A bar is the median, and each dot is a repeat.</p>
<div class="plots">{"".join(_plot(report, metric) for metric in reversed(TITLES))}</div>
<h2>Setup</h2>
<table class="facts">{setup}</table>
<h2>Raw samples</h2>
<details><summary>Every request</summary><pre>{escape(raw_samples(report))}</pre></details>
</html>
"""
