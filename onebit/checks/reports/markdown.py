"""A benchmark as Markdown for a bug report."""

import re
from collections.abc import Sequence

from onebit.checks.reports.sheet import Report, Sheet, cautions, facts, figure


def _fenced(text: str) -> list[str]:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return [fence, text, fence]


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _repeats(sheet: Sheet) -> str:
    lines = []
    for plot in (plot for plot in sheet.plots if plot.bars):
        lines.append(plot.title)
        for bar in plot.bars:
            lines.append(f"  {bar.label}: {' '.join(figure(each, plot.decimals) for each in bar.repeats)}")
    return "\n".join(lines)


def markdown(report: Report, sheet: Sheet) -> str:
    """Names and commands go inside code fences, where they stay text. Samples are cut to fit an issue."""
    setup = "\n".join(f"{name}: " + value.replace("\n", "\n    ") for name, value in facts(report))
    lines = [
        "### onebit bench",
        "",
        *(line for caution in cautions(report) for line in (f"> {caution}", "")),
        *map(_row, [sheet.headings, ["---"] * len(sheet.headings), *sheet.rows]),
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
