"""`onebit load`, `unload`, `reload` and `stop`: changing a running instance."""

from collections.abc import Sequence
from typing import Annotated

import typer

from onebit.cli import output
from onebit.cli.options import PortOption, ProfileOption
from onebit.cli.output import JsonFlag
from onebit.errors import UsageError
from onebit.host import instances

ModelsArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar="MODEL", help="Names from `onebit status`. A lone model needs none."),
]


def _apply(
    instance: instances.Instance, action: str, typed: Sequence[str], everything: bool = False
) -> dict[str, list[str]]:
    """Loads or unloads models, and gives the names of all that were loaded and unloaded by it."""
    from onebit.cli.served_models import named_models

    before = instance.status()["models"]
    had_engine = [each["name"] for each in before if each["engine_pid"]]
    was_ready = [each["name"] for each in before if each["state"] == "ready"]
    for name in [each["name"] for each in before] if everything else named_models(before, typed):
        instance.post(f"/onebit/{action}", {"model": name})
    after = instance.status()["models"]
    return {
        "loaded": [
            each["name"] for each in after if each["state"] == "ready" and each["name"] not in was_ready
        ],
        "unloaded": [each["name"] for each in after if not each["engine_pid"] and each["name"] in had_engine],
    }


def _show_changes(changes: dict[str, list[str]], as_json: bool, if_none: str) -> None:
    if as_json:
        output.print_json(changes)
    else:
        done = [f"{what.capitalize()} {', '.join(names)}." for what, names in changes.items() if names]
        output.say(" ".join(done) or if_none)


def load(
    names: ModelsArgument = None,
    port: PortOption = None,
    profile: ProfileOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Load models of the running server now, and wait until they answer. Others may leave to make room."""
    _show_changes(_apply(instances.find(port, profile), "load", names or ()), as_json, "Already loaded.")


def unload(
    names: ModelsArgument = None,
    everything: Annotated[bool, typer.Option("--all", help="Every model that is loaded.")] = False,
    port: PortOption = None,
    profile: ProfileOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Let a model's requests finish, then free its memory. Its next request loads it again."""
    instance = instances.find(port, profile)
    if names and everything:
        raise UsageError("Both --all and a model are given.", "Give one of the two.")
    _show_changes(_apply(instance, "unload", names or (), everything), as_json, "Nothing to unload.")


def reload(
    port: PortOption = None,
    profile: ProfileOption = None,
    pid: Annotated[int | None, typer.Option(metavar="N", help="The instance with this process id.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Plan again from config.yaml, profiles and engines, and restart what changed. All of it applies, or none."""
    changes = instances.find(port, profile, pid).post("/onebit/reload")
    cut = [] if as_json else changes.pop("cut")
    left_out = [] if as_json else changes.pop("left_out", [])
    _show_changes(changes, as_json, "Reloaded. No engine needed a restart.")
    for each in left_out:
        output.warn(f"Not served: {each}")
    if cut:
        output.warn(f"Running requests of {', '.join(cut)} were cut.", "See --drain-timeout.")


def stop(
    port: PortOption = None,
    profile: ProfileOption = None,
    force: Annotated[bool, typer.Option("--force", help="Do not wait for running requests.")] = False,
) -> None:
    """Let running requests finish, then stop."""
    instance = instances.find(port, profile)
    instance.stop(force)
    output.say(f"Stopped onebit on port {instance.port}.")
