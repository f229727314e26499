"""`onebit requests`: who asked for what, and where the time went."""

import json
import time
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import typer

from onebit.cli import output
from onebit.cli.options import PortOption, ProfileOption
from onebit.errors import NotNowError
from onebit.host import instances

_POLL_SECONDS = 0.5
_TOKENS = ("computed", "reused", "written")
_STAGES = ("load", "prepare", "queue", "prefill", "decode", "total")
_HEADINGS = [name.capitalize() for name in ("time", "id", "status", *_TOKENS, *_STAGES)]
# Fixed widths, so that the rows of --follow line up.
_LAYOUT = "{:8}  {:10} {:>7} {:>8} {:>7} {:>7} {:>6} {:>7} {:>6} {:>7} {:>6} {:>6}"


def _follow(instance: instances.Instance, count: int) -> Iterator[dict[str, Any]]:
    """Gives the last requests, and then each one as it ends, also across a restart of the server."""
    entries = instance.get(f"/onebit/requests?limit={max(count, 1)}")["requests"]
    yield from entries[-count:] if count else ()
    seen = 0
    while True:
        seen = entries[-1]["number"] if entries else seen
        time.sleep(_POLL_SECONDS)
        try:
            if not instance.alive:
                instance, seen = instances.find(instance.port), 0
            entries = instance.get(f"/onebit/requests?after={seen}")["requests"]
        except (instances.NotRunningError, NotNowError):
            entries = []
        yield from entries


def _seconds(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.2f}" if value < 100 else f"{value:.0f}"


def _describe(entry: dict[str, Any]) -> str:
    """A row of figures, and under it the route, the caller and any remarks."""
    tokens = [entry[f"{name}_tokens"] for name in _TOKENS]
    row = _LAYOUT.format(
        time.strftime("%H:%M:%S", time.localtime(entry["time"])),
        entry["id"],
        entry["status"] or "running",
        *("-" if count is None else f"{count:,}" for count in tokens),
        *(_seconds(entry[f"{name}_seconds"]) for name in _STAGES),
    )
    key = entry.get("key_name") or entry["key"]
    who = [entry["program"], f"from {entry['client']}", key and f"with key {key}"]
    what = [entry["route"], entry["model"] and f"on {entry['model']}"]
    place = [f"{name} {entry[name]}" for name in ("slot", "conversation") if entry.get(name) is not None]
    notes = [
        ", ".join(" ".join(filter(None, part)) for part in (what, who)),
        ", ".join(filter(None, [*place, entry["cache"] and f"cache: {entry['cache']}"])),
        entry["adaptations"] and f"adapted: {', '.join(entry['adaptations'])}",
        entry["cause"] and f"{entry['outcome']}: {entry['cause']}",
    ]
    return "\n          ".join([row, *(" ".join(note.split()) for note in notes if note)])


def _table(entries: Iterable[dict[str, Any]]) -> Iterator[str]:
    """Rows hold only a time, so a date heads those of another day."""
    yield _LAYOUT.format(*_HEADINGS)
    day = time.strftime("%Y-%m-%d")
    for entry in entries:
        if (its_day := time.strftime("%Y-%m-%d", time.localtime(entry["time"]))) != day:
            day = its_day
            yield day
        yield _describe(entry)


def requests(
    port: PortOption = None,
    profile: ProfileOption = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on printing requests as they end, until Ctrl-C.")
    ] = False,
    count: Annotated[
        int | None,
        typer.Option(
            "--last", "-n", metavar="N", min=0, help="How many. Default: 20, or with --json all 1,000."
        ),
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON alone on stdout; with --follow, one request a line.")
    ] = False,
) -> None:
    """Show recent requests: who sent each, its tokens, and its seconds in load, queue, prefill and decode."""
    instance = instances.find(port, profile)
    if count is None:
        count = 1000 if as_json and not follow else 20
    if follow:
        entries = _follow(instance, count)
    else:
        found = instance.get(f"/onebit/requests?limit={count}")
        if as_json:
            output.print_json(found)
            return
        if not (found["requests"] or found["running"]):
            output.say("No requests yet.")
            return
        entries = iter(found["requests"] + found["running"])
    for text in map(json.dumps, entries) if as_json else _table(entries):
        output.say(text)
