"""`onebit status`, `reload` and `stop`: the commands for a running instance."""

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


def _held(held: dict[str, Any] | None) -> str | None:
    if not held or held["resident_bytes"] is None:
        return None
    parts = [f"RAM {show_bytes(held['resident_bytes'])} (planned {show_bytes(held['planned_host_bytes'])})"]
    if held["gpu_bytes"] is not None:
        parts.append(f"GPU {show_bytes(held['gpu_bytes'])} (planned {show_bytes(held['planned_gpu_bytes'])})")
    replaced = f" Replaced for a leak: {held['replacements']}." if held["replacements"] else ""
    return f"Holds {', '.join(parts)}.{replaced}"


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
        if model["detail"]:
            output.say(f"[{model['name']}] {model['detail']}")
        if held := _held(model.get("held")):
            output.say(f"[{model['name']}] {held}")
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
    from onebit.host.instances import find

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


def reload(
    port: PortOption = None,
    profile: ProfileOption = None,
    pid: Annotated[int | None, typer.Option(metavar="N", help="The instance with this process id.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Plan again from config.yaml, profiles and engines, and restart what changed. All of it applies, or none."""
    from onebit.host.instances import find

    changes = find(port, profile, pid).post("/onebit/reload")
    if as_json:
        output.print_json(changes)
    else:
        cut = changes.pop("cut", ())
        done = [f"{what.capitalize()} {', '.join(names)}." for what, names in changes.items() if names]
        output.say(" ".join(done) or "Reloaded. No engine needed a restart.")
        if cut:
            output.warn(f"Running requests of {', '.join(cut)} were cut.", "See --drain-timeout.")


def stop(
    port: PortOption = None,
    profile: ProfileOption = None,
    force: Annotated[bool, typer.Option("--force", help="Do not wait for running requests.")] = False,
) -> None:
    """Let running requests finish, then stop."""
    from onebit.host.instances import find

    instance = find(port, profile)
    instance.stop(force)
    output.say(f"Stopped onebit on port {instance.port}.")
