"""What a benchmark's report shows, whichever format it is written in."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Report = Mapping[str, Any]
"""The contents of bench.json."""
_LANE_KEYS = ("concurrency", "depth", "sampling", "cache")
_TITLES = {
    "prefill": "Prefill tok/s",
    "decode": "Decode tok/s",
    "ttft": "First token ms",
    "aggregate": "Aggregate tok/s",
}
_FIGURES = {
    "ratio": "Computed over least",
    "seconds": "Wall time s",
    "wait_median": "First token s, median",
    "wait_p95": "First token s, p95",
}


@dataclass(frozen=True)
class Bar:
    label: str
    median: float
    repeats: Sequence[float]
    is_control: bool = False


@dataclass(frozen=True)
class Plot:
    title: str
    bars: Sequence[Bar]
    decimals: int | None = None


@dataclass(frozen=True)
class Sheet:
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    method: str
    plots: Sequence[Plot]
    requests: Sequence[Mapping[str, Any]]
    """The raw counts and times, one entry for each repeat."""


def figure(value: float, decimals: int | None = None) -> str:
    if decimals is None:
        decimals = 0 if value >= 100 else 1
    return f"{value:.{decimals}f}"


def cell(measured: Report, key: str, scale: float = 1, decimals: int | None = None) -> str:
    """Shows a lane's or a shape's median, with its spread if it was repeated."""
    found = measured[key]
    if not found:
        return "-"
    spread = f" ({found['spread']:.0%})" if len(measured["samples"]) > 1 else ""
    return figure(found["median"] * scale, decimals) + spread


def bar(label: str, measured: Report, key: str, scale: float = 1, is_control: bool = False) -> Bar:
    repeats = [sample[key] * scale for sample in measured["samples"] if sample[key]]
    return Bar(label, measured[key]["median"] * scale, repeats, is_control)


def cautions(report: Report) -> list[str]:
    return [f"Contaminated: {finding}" for finding in report["contamination"]] + list(report["notes"])


def facts(report: Report) -> list[tuple[str, str]]:
    """What is needed to repeat the run."""
    setup = report["setup"]
    engine, machine = setup["engine"], setup["machine"]

    def listed(hashes: Mapping[str, str | None] | None) -> str | None:
        return (
            "\n".join(f"{digest or 'unreadable'}  {name}" for name, digest in (hashes or {}).items()) or None
        )

    names = [
        f"{key} {engine[key]}".removeprefix("name ")
        for key in ("name", "pin", "commit", "build")
        if engine.get(key)
    ]
    patches = engine.get("patches")
    rows = {
        "Date": report["time"],
        "onebit": report["version"],
        "Server": setup["url"],
        "Engine": ", ".join(names) or None,
        "Patches": "none"
        if patches == []
        else listed({each["name"]: each["sha256"] for each in patches or ()}),
        "Binary SHA-256": listed(engine.get("hashes")),
        "Model": setup["model"]["name"],
        "Model SHA-256": listed(setup["model"]["hashes"]),
        "Device": ", ".join(filter(None, (setup["device"], setup["gpu"]))) or None,
        "Driver": "\n".join(f"{name}: {text}" for name, text in (machine or {}).get("drivers", {}).items())
        or None,
        "CPU": machine and machine["cpu"],
        "Command": setup["argv"] and shlex.join(setup["argv"]),
        "Environment": None
        if setup["env"] is None
        else "\n".join(f"unset {k}" if v is None else f"{k}={v}" for k, v in setup["env"].items())
        or "unchanged",
        "Prompt seed": report["seed"],
    }
    return [(name, "unknown" if value is None else str(value)) for name, value in rows.items()]


def _scale(metric: str) -> int:
    return 1000 if metric == "ttft" else 1


def _speedup(lane: Report) -> str:
    return "nothing was drafted" if lane["speedup"] is None else f"{lane['speedup']:.2f}x"


def _table(lanes: list[Report]) -> tuple[list[str], list[list[str]]]:
    headings = ["Streams", "Depth", "Lane", "Prompt", *_TITLES.values()]
    rows = [
        [str(lane[key]) for key in _LANE_KEYS] + [cell(lane, metric, _scale(metric)) for metric in _TITLES]
        for lane in lanes
    ]
    if any(lane["acceptance"] is not None for lane in lanes):
        headings.append("Accepted")
        for row, lane in zip(rows, lanes, strict=True):
            row.append("-" if lane["acceptance"] is None else f"{lane['acceptance']:.0%}")
    if any(lane["control"] for lane in lanes):
        headings += ["No draft", "Speed-up"]
        for row, lane in zip(rows, lanes, strict=True):
            row += [cell(lane["control"], "aggregate"), _speedup(lane)]
    return headings, rows


def _plot(lanes: list[Report], metric: str) -> Plot:
    bars = []
    for lane in lanes:
        label = f"{lane['concurrency']} x {lane['depth']}, {lane['sampling']}, {lane['cache']}"
        if lane[metric]:
            bars.append(bar(label, lane, metric, _scale(metric)))
        if lane["control"] and lane["control"][metric]:
            bars.append(bar(f"{label}, no draft", lane["control"], metric, _scale(metric), is_control=True))
    return Plot(f"{_TITLES[metric]} ({'lower' if metric == 'ttft' else 'higher'} is better)", bars)


def lanes_sheet(report: Report) -> Sheet:
    lanes = report["lanes"]
    method = (
        f"Workload {lanes[0]['workload']}, {lanes[0]['tokens']} tokens a stream. "
        f"Median of {report['repeats']} after a warm-up, with the range over the median in brackets. "
        "Decode is per stream; aggregate is completion tokens over the batch's wall time."
    )
    requests = [
        {key: lane[key] for key in _LANE_KEYS} | {"control": arm is not lane, "requests": sample["requests"]}
        for lane in lanes
        for arm in filter(None, (lane, lane["control"]))
        for sample in arm["samples"]
    ]
    return Sheet(*_table(lanes), method, [_plot(lanes, metric) for metric in reversed(_TITLES)], requests)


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
