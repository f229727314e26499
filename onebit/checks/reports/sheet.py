"""What every report shows, whatever was measured and whichever format it is written in."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Report = Mapping[str, Any]
"""The contents of bench.json."""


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
