"""A benchmark's record as rows of text, and as Markdown for a bug report."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

Report = Mapping[str, Any]
TITLES = {
    "prefill": "Prefill tok/s",
    "decode": "Decode tok/s",
    "ttft": "First token ms",
    "aggregate": "Aggregate tok/s",
}


def scaled(metric: str, value: float) -> str:
    value *= 1000 if metric == "ttft" else 1
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}"


def _cell(lane: Report, metric: str) -> str:
    found = lane[metric]
    if not found:
        return "-"
    spread = f" ({found['spread']:.0%})" if len(lane["samples"]) > 1 else ""
    return scaled(metric, found["median"]) + spread


def table(report: Report) -> tuple[list[str], list[list[str]]]:
    lanes = report["lanes"]
    headings = ["Streams", "Depth", "Lane", "Prompt", *TITLES.values()]
    rows = [
        [str(lane[key]) for key in ("concurrency", "depth", "sampling", "cache")]
        + [_cell(lane, metric) for metric in TITLES]
        for lane in lanes
    ]
    if any(lane["acceptance"] is not None for lane in lanes):
        headings.append("Accepted")
        for row, lane in zip(rows, lanes, strict=True):
            row.append("-" if lane["acceptance"] is None else f"{lane['acceptance']:.0%}")
    if any(lane["control"] for lane in lanes):
        headings += ["No draft", "Speed-up"]
        for row, lane in zip(rows, lanes, strict=True):
            row += [_cell(lane["control"], "aggregate"), f"{lane['speedup']:.2f}x"]
    return headings, rows


def method(report: Report) -> str:
    first = report["lanes"][0]
    return (
        f"Workload {first['workload']}, {first['tokens']} tokens a stream. Median of {report['repeats']} "
        "after a warm-up, with the range over the median in brackets. Decode is per stream; "
        "aggregate is completion tokens over the batch's wall time."
    )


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


def raw_samples(report: Report) -> str:
    """A line of JSON for each batch."""
    return "\n".join(
        json.dumps(
            {key: lane[key] for key in ("concurrency", "depth", "sampling", "cache")}
            | {"control": arm is not lane, "requests": sample["requests"]},
            separators=(",", ":"),
        )
        for lane in report["lanes"]
        for arm in filter(None, (lane, lane["control"]))
        for sample in arm["samples"]
    )


def _fenced(text: str) -> list[str]:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return [fence, text, fence]


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def markdown(report: Report) -> str:
    """Names and commands go inside code fences, where they stay text. Samples are cut to fit an issue."""
    headings, rows = table(report)
    setup = "\n".join(f"{name}: " + value.replace("\n", "\n    ") for name, value in facts(report))
    samples = "\n".join(
        f"{lane['concurrency']} x {lane['depth']}, {lane['sampling']}, {lane['cache']}"
        f"{'' if arm is lane else ', no draft'}: "
        + "; ".join(
            f"{metric} {' '.join(scaled(metric, each[metric]) for each in arm['samples'] if each[metric])}"
            for metric in TITLES
            if arm[metric]
        )
        for lane in report["lanes"]
        for arm in filter(None, (lane, lane["control"]))
    )
    lines = [
        "### onebit bench",
        "",
        *(line for caution in cautions(report) for line in (f"> {caution}", "")),
        *map(_row, [headings, ["---"] * len(headings), *rows]),
        "",
        method(report),
        "",
        *_fenced(setup),
        "",
        "<details><summary>Raw samples</summary>",
        "",
        *_fenced(samples),
        "",
        "</details>",
    ]
    return "\n".join(lines) + "\n"
