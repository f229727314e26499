"""What a benchmark's report shows, whichever format it is written in."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Report = Mapping[str, Any]
"""The contents of bench.json."""
_LANE_KEYS = ("concurrency", "depth", "sampling", "cache")
_LANE_TITLES = {
    "prefill": "Prefill tok/s",
    "decode": "Decode tok/s",
    "ttft": "First token ms",
    "aggregate": "Aggregate tok/s",
}
_AGENT_TITLES = {
    "ratio": "Computed over least",
    "seconds": "Wall time s",
    "wait_median": "First token s, median",
    "wait_p95": "First token s, p95",
}
_SHARED_TITLES = {
    "agent_turn": "Agent's turn s",
    "chat_turn": "Chat's turn s",
    "wait_p95": "First token s, p95",
    "longest_pause": "Longest pause s",
    "ratio": "Computed over least",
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
    """A report's table and plots, ready to be written out."""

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


def _cell(measured: Report, key: str, scale: float = 1, decimals: int | None = None) -> str:
    """Shows a lane's or a shape's median, with its spread if it was repeated."""
    found = measured[key]
    if not found:
        return "-"
    spread = f" ({found['spread']:.0%})" if len(measured["samples"]) > 1 else ""
    return figure(found["median"] * scale, decimals) + spread


def _bar(label: str, measured: Report, key: str, scale: float = 1, *, is_control: bool = False) -> Bar:
    repeats = [sample[key] * scale for sample in measured["samples"] if sample[key]]
    return Bar(label, measured[key]["median"] * scale, repeats, is_control)


def cautions(report: Report) -> list[str]:
    return [f"Contaminated: {finding}" for finding in report["contamination"]] + list(report["notes"])


def _hash_lines(hashes: Mapping[str, str | None] | None) -> str | None:
    return "\n".join(f"{digest or 'unreadable'}  {name}" for name, digest in (hashes or {}).items()) or None


def facts(report: Report) -> list[tuple[str, str]]:
    """What is needed to repeat the run."""
    setup = report["setup"]
    engine, machine, env = setup["engine"], setup["machine"] or {}, setup["env"]
    versions = [f"{key} {engine[key]}" for key in ("pin", "commit", "build") if engine.get(key)]
    patches = {each["name"]: each["sha256"] for each in engine.get("patches") or ()}
    drivers = [f"{name}: {text}" for name, text in machine.get("drivers", {}).items()]
    variables = [
        f"unset {name}" if value is None else f"{name}={value}" for name, value in (env or {}).items()
    ]
    rows = {
        "Date": report["time"],
        "onebit": report["version"],
        "Server": setup["url"],
        "Engine": ", ".join(filter(None, (engine.get("name"), *versions))) or None,
        "Patches": "none" if engine.get("patches") == [] else _hash_lines(patches),
        "Binary SHA-256": _hash_lines(engine.get("hashes")),
        "Model": setup["model"]["name"],
        "Model SHA-256": _hash_lines(setup["model"]["hashes"]),
        "Device": ", ".join(filter(None, (setup["device"], setup["gpu"]))) or None,
        "Driver": "\n".join(drivers) or None,
        "CPU": machine.get("cpu"),
        "Command": setup["argv"] and shlex.join(setup["argv"]),
        "Environment": None if env is None else "\n".join(variables) or "unchanged",
        "Prompt seed": report["seed"],
    }
    return [(name, "unknown" if value is None else str(value)) for name, value in rows.items()]


def _scale(metric: str) -> int:
    return 1000 if metric == "ttft" else 1


def _speedup(lane: Report) -> str:
    return "nothing was drafted" if lane["speedup"] is None else f"{lane['speedup']:.2f}x"


def _table(lanes: list[Report]) -> tuple[list[str], list[list[str]]]:
    headings = ["Streams", "Depth", "Lane", "Prompt", *_LANE_TITLES.values()]
    rows = [
        [str(lane[key]) for key in _LANE_KEYS]
        + [_cell(lane, metric, _scale(metric)) for metric in _LANE_TITLES]
        for lane in lanes
    ]
    if any(lane["acceptance"] is not None for lane in lanes):
        headings.append("Accepted")
        for row, lane in zip(rows, lanes, strict=True):
            row.append("-" if lane["acceptance"] is None else f"{lane['acceptance']:.0%}")
    if any(lane["control"] for lane in lanes):
        headings += ["No draft", "Speed-up"]
        for row, lane in zip(rows, lanes, strict=True):
            row += [_cell(lane["control"], "aggregate"), _speedup(lane)]
    return headings, rows


def _plot(lanes: list[Report], metric: str) -> Plot:
    bars = []
    for lane in lanes:
        label = f"{lane['concurrency']} x {lane['depth']}, {lane['sampling']}, {lane['cache']}"
        if lane[metric]:
            bars.append(_bar(label, lane, metric, _scale(metric)))
        if lane["control"] and lane["control"][metric]:
            bars.append(_bar(f"{label}, no draft", lane["control"], metric, _scale(metric), is_control=True))
    return Plot(f"{_LANE_TITLES[metric]} ({'lower' if metric == 'ttft' else 'higher'} is better)", bars)


def _lanes_sheet(report: Report) -> Sheet:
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
    return Sheet(
        *_table(lanes), method, [_plot(lanes, metric) for metric in reversed(_LANE_TITLES)], requests
    )


def _count(shape: Report, key: str) -> str:
    return f"{shape[key]['median']:.0f}" if shape[key] else "-"


def _source(shape: Report) -> str:
    return ", by the answers" if any(run["counted_by"] == "answers" for run in shape["samples"]) else ""


def _agents_sheet(report: Report) -> Sheet:
    shapes, is_shared = report["shapes"], report["workload"] == "shared"
    titles = _SHARED_TITLES if is_shared else _AGENT_TITLES
    rows = [
        [shape["label"], _count(shape, "computed") + _source(shape), _count(shape, "least")]
        + [_cell(shape, key, decimals=2) for key in titles]
        for shape in shapes
    ]
    method = (
        "The agents share a system prompt of 12 units. Each has a task of 4 units and "
        f"{shapes[0]['turns']} turns, and each later turn adds 1 unit. A unit is {shapes[0]['unit']} tokens, "
        f"and an answer {shapes[0]['tokens']}. The least is every prompt token computed once."
    )
    if is_shared:
        method += (
            f" An agent spends up to {shapes[0]['tool_seconds']:g} s in tools between turns. The person asks twice as "
            "many short questions, with half the answers and pauses. A turn is the mean time to the end of an answer."
        )
    if report["repeats"] > 1:
        method += f" Median of {report['repeats']}, with the range over the median in brackets."
    plots = [
        Plot(
            f"{title} (lower is better)", [_bar(each["label"], each, key) for each in shapes if each[key]], 2
        )
        for key, title in titles.items()
    ]
    requests = [{"shape": shape["label"], **sample} for shape in shapes for sample in shape["samples"]]
    return Sheet(["Work", "Computed", "Least", *titles.values()], rows, method, plots, requests)


def sheet_of(report: Report) -> Sheet:
    return _agents_sheet(report) if "shapes" in report else _lanes_sheet(report)
