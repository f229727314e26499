"""`onebit status`, `logs`, `reload` and `stop`: the commands for a running instance."""

import sys
import time
from datetime import timedelta
from statistics import median
from typing import Annotated, Any

import typer

from onebit.cli import completion, output
from onebit.cli.output import JsonFlag
from onebit.config.values import show_bytes
from onebit.errors import OnebitError

PortOption = Annotated[
    int | None, typer.Option("--port", "-p", metavar="N", help="The instance on this port.")
]
ProfileOption = Annotated[
    str | None,
    typer.Option(
        "--profile",
        metavar="NAME",
        help="The instance that serves this profile.",
        autocompletion=completion.profiles,
    ),
]


def _typical(model: dict[str, Any], key: str, layout: str) -> str:
    samples = [each[key] for each in model["recent"][-20:] if each[key] is not None]
    return layout.format(median(samples)) if samples else ""


def _row(model: dict[str, Any]) -> tuple[object, ...]:
    progress = "" if model["load_progress"] is None else f" {model['load_progress']:.0%}"
    return (
        model["name"],
        model["state"] + progress,
        model["device"],
        f"{model['busy']}/{model['slots']}",
        model["queued"],
        model["ctx_per_slot"],
        _typical(model, "tokens_per_second", "{:.1f}"),
        _typical(model, "ttft_seconds", "{:.2f} s"),
    )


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
        if restarts := model["restarts"]:
            output.say(
                f"[{model['name']}] Restarts: {', '.join(f'{n} {cause}' for cause, n in restarts.items())}"
            )
        if failure := model["last_failure"]:
            line = f": {failure['line']}" if failure["line"] else "."
            output.say(f"[{model['name']}] Last failure: {failure['message']}{line} {failure['hint']}")
        for warning in model["warnings"]:
            output.say(f"[{model['name']}] Warning: {warning['message']} {warning['hint']}")


def status(
    port: PortOption = None,
    profile: ProfileOption = None,
    watch: Annotated[
        bool, typer.Option("--watch", "-w", help="Show it anew every second, until Ctrl-C.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show each model's state, slots, queue, speed, failures and warnings."""
    from onebit.app.instances import find

    show = output.print_json if as_json else _render
    instance = find(port, profile)
    if not watch:
        show(instance.status())
    while watch:
        try:
            current: dict[str, Any] | str = find(instance.port).status()
        except OnebitError as error:
            if as_json:
                raise
            current = error.message
        if sys.stdout.isatty():
            output.console().clear()
        output.say(current) if isinstance(current, str) else show(current)
        time.sleep(1)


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
    from onebit.app.logs import find_log, read_lines

    for line in read_lines(find_log(port, profile), lines, follow):
        output.say(line.rstrip("\n"))


def reload(port: PortOption = None, profile: ProfileOption = None, as_json: JsonFlag = False) -> None:
    """Plan again from config.yaml, profiles and current engines, and restart only what changed."""
    from onebit.app.instances import find

    changes = find(port, profile).post("/onebit/reload")
    if as_json:
        output.print_json(changes)
    else:
        done = [f"{what.capitalize()} {', '.join(names)}." for what, names in changes.items() if names]
        output.say(" ".join(done) or "Reloaded. No engine needed a restart.")


def stop(
    port: PortOption = None,
    profile: ProfileOption = None,
    force: Annotated[bool, typer.Option("--force", help="Do not wait for running requests.")] = False,
) -> None:
    """Let running requests finish, then stop."""
    from onebit.app.instances import find

    instance = find(port, profile)
    instance.stop(force)
    output.say(f"Stopped onebit on port {instance.port}.")
