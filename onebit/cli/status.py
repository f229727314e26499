"""`onebit status` and `onebit logs`: looking at an instance."""

import os
import sys
import time
from collections import deque
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import typer

from onebit.cli import output
from onebit.cli.options import PortOption, ProfileOption
from onebit.cli.output import JsonFlag
from onebit.config.values import show_bytes
from onebit.errors import OnebitError
from onebit.host import instances


def _recent_median(model: dict[str, Any], key: str, layout: str) -> str:
    samples = [each[key] for each in model["recent"][-20:] if each[key] is not None]
    return layout.format(median(samples)) if samples else ""


def _row(model: dict[str, Any]) -> tuple[object, ...]:
    progress = "" if model["load_progress"] is None else f" {model['load_progress']:.0%}"
    return (
        model["name"],
        "stalled" if model.get("stalled") else model["state"] + progress,
        model["device"],
        f"{model['busy']}/{model['slots']}",
        model["queued"],
        model["ctx_per_slot"],
        _recent_median(model, "tokens_per_second", "{:.1f}"),
        _recent_median(model, "ttft_seconds", "{:.2f} s"),
    )


def _memory_held(held: dict[str, Any]) -> str | None:
    if held["resident_bytes"] is None:
        return None
    parts = [f"RAM {show_bytes(held['resident_bytes'])} (planned {show_bytes(held['planned_host_bytes'])})"]
    if held["gpu_bytes"] is not None:
        parts.append(f"GPU {show_bytes(held['gpu_bytes'])} (planned {show_bytes(held['planned_gpu_bytes'])})")
    replaced = f" Replaced for a leak: {held['replacements']}." if held["replacements"] else ""
    return f"Holds {', '.join(parts)}.{replaced}"


def _remarks(model: dict[str, Any]) -> Iterator[str]:
    yield from filter(None, (model["detail"], _memory_held(model["held"])))
    if restarts := model["restarts"]:
        yield f"Restarts: {', '.join(f'{count} {cause}' for cause, count in restarts.items())}"
    if failure := model["last_failure"]:
        line = f": {failure['line']}" if failure["line"] else "."
        yield f"Last failure: {failure['message']}{line} {failure['hint']}"
    for warning in model["warnings"]:
        yield f"Warning: {warning['message']} {warning['hint']}"


def _render(status: dict[str, Any]) -> None:
    uptime = timedelta(seconds=int(status["uptime_seconds"]))
    state = "ready" if status["ready"] else f"not ready: {status['detail']}"
    output.say(f"onebit at {status['url']} (pid {status['pid']}, up {uptime}) is {state}\n")
    output.table(
        ("Model", "State", "Device", "Slots", "Queued", "Context", "Tok/s", "First token"),
        map(_row, status["models"]),
    )
    pools = (
        f"{pool['name']} {show_bytes(pool['planned_bytes'])}"
        + (f" of {show_bytes(size)}" if (size := pool["capacity_bytes"]) else "")
        for pool in status["memory"]["pools"]
    )
    output.say(f"\nPlanned memory: {'; '.join(pools)}\nLog: {status['log']}")
    for model in status["models"]:
        for remark in _remarks(model):
            output.say(f"[{model['name']}] {remark}")


def status(
    port: PortOption = None,
    profile: ProfileOption = None,
    watch: Annotated[
        bool, typer.Option("--watch", "-w", help="Show it anew every second, until Ctrl-C.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show each model's state, slots, queue, speed, failures and warnings."""
    from onebit.manage.upgrade import outdated

    show = output.print_json if as_json else _render
    if old := outdated.find().lines():
        output.warn(" ".join(old), "Run `onebit upgrade`.")
    instance = instances.find(port, profile)
    if not watch:
        show(instance.status())
    while watch:
        try:
            current: dict[str, Any] | str = instances.find(instance.port).status()
        except OnebitError as error:
            if as_json:
                raise
            current = error.message
        if sys.stdout.isatty():
            output.console().clear()
        if isinstance(current, str):
            output.say(current)
        else:
            show(current)
        time.sleep(1)


def _find_log(port: int | None, profile: str | None) -> Path:
    """With nothing running, the last log written: that is where the reason is."""
    try:
        return instances.find(port, profile).log
    except instances.NotRunningError:
        every_log = instances.log_path(0).parent.glob("*.log")
        of_port = [path for path in every_log if path.stem.isdigit() and port in (None, int(path.stem))]
        if not of_port:
            raise
        return max(of_port, key=lambda path: path.stat().st_mtime)


def _tail(path: Path, count: int | None, follow: bool) -> Iterator[str]:
    """Gives the last lines. With `follow` it goes on with new ones, and with all of the file after a rotation."""
    while True:
        with path.open(errors="replace") as file:
            yield from deque(file, maxlen=count)
            if not follow:
                return
            while True:
                rotated = path.exists() and path.stat().st_ino != os.fstat(file.fileno()).st_ino
                yield from file.readlines()
                if rotated:
                    break
                time.sleep(0.2)
        count = None


def logs(
    port: PortOption = None,
    profile: ProfileOption = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on printing new lines, until Ctrl-C.")
    ] = False,
    lines: Annotated[
        int, typer.Option("--lines", "-n", metavar="N", min=0, help="How many of the last lines.")
    ] = 100,
) -> None:
    """Print the log, the engine's own lines included. With nothing running, the last log written."""
    for line in _tail(_find_log(port, profile), lines, follow):
        output.say(line.rstrip("\n"))
