"""The sheet of a benchmark that ran agents' conversations."""

from onebit.checks.reports.sheet import Plot, Report, Sheet, bar, cell

_FIGURES = {
    "ratio": "Computed over least",
    "seconds": "Wall time s",
    "wait_median": "First token s, median",
    "wait_p95": "First token s, p95",
}


def _count(shape: Report, key: str) -> str:
    return f"{shape[key]['median']:.0f}" if shape[key] else "-"


def _source(shape: Report) -> str:
    return ", by the answers" if any(run["counted_by"] == "answers" for run in shape["samples"]) else ""


def agents_sheet(report: Report) -> Sheet:
    shapes = report["shapes"]
    rows = [
        [shape["label"], _count(shape, "computed") + _source(shape), _count(shape, "least")]
        + [cell(shape, key, decimals=2) for key in _FIGURES]
        for shape in shapes
    ]
    method = (
        "The agents share a system prompt of 12 units. Each has a task of 4 units and "
        f"{shapes[0]['turns']} turns, and each later turn adds 1 unit. A unit is {shapes[0]['unit']} tokens, "
        f"and an answer {shapes[0]['tokens']}. The least is every prompt token computed once."
    )
    if report["repeats"] > 1:
        method += f" Median of {report['repeats']}, with the range over the median in brackets."
    plots = [
        Plot(f"{title} (lower is better)", [bar(each["label"], each, key) for each in shapes if each[key]], 2)
        for key, title in _FIGURES.items()
    ]
    requests = [{"shape": shape["label"], **sample} for shape in shapes for sample in shape["samples"]]
    return Sheet(["Work", "Computed", "Least", *_FIGURES.values()], rows, method, plots, requests)
