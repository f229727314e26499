"""`onebit profile`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from onebit.cli import completion, output
from onebit.cli.config import shown, without_secrets
from onebit.cli.options import Given, with_settings
from onebit.cli.output import JsonFlag
from onebit.config import profiles
from onebit.config.layers import Layer, Origin, Source, Stack
from onebit.engines.llama.planning.request import lift
from onebit.engines.llama.planning.rules import check_ignored
from onebit.errors import OnebitError, UsageError

app = typer.Typer(help="Named bundles of settings.")
Name = Annotated[
    str, typer.Argument(metavar="NAME", help="The profile's name.", autocompletion=completion.profiles)
]


def save_profile(name: str, layer: Layer, bases: Sequence[str], description: str | None, force: bool) -> Path:
    path = profiles.path_to_save(name, force)
    lift(Stack((layer,)))
    check_ignored(layer.values.get("ignore_rule", ()))
    values: dict[str, Any] = {"description": description} if description else {}
    for base in bases:
        if path.exists() and Source(Origin.PROFILE, name) in (each.source for each in profiles.chain(base)):
            raise UsageError(f"{name} cannot extend itself.", f"Edit {path}, or save under another name.")
        profiles.chain(base)
        values.setdefault("extends", []).append(
            str(profiles.find(base)) if "/" in base or os.path.isfile(base) else base
        )
    values |= layer.values
    if "args" in values:
        values["args"] = [os.path.abspath(word) if os.path.isfile(word) else word for word in values["args"]]
    return profiles.save(name, values, force)


@app.command("list")
def list_(as_json: JsonFlag = False) -> None:
    """List your profiles and those that ship with onebit."""
    from onebit.config import profiles
    from onebit.config.layers import Stack

    own, rows = profiles.own(), []
    for name, path in profiles.available().items():
        row: dict[str, Any] = {"name": name, "path": str(path), "shipped": name not in own}
        try:
            settings = Stack(profiles.chain(name)).settings
            rows.append(row | {"model": settings.model, "description": settings.description, "problem": None})
        except OnebitError as error:
            rows.append(row | {"model": None, "description": "", "problem": error.message})
    if as_json:
        output.print_json({"profiles": rows})
    else:
        output.table(
            ("Name", "From", "Model", "Description"),
            (
                (r["name"], "onebit" if r["shipped"] else "you", r["model"], r["problem"] or r["description"])
                for r in rows
            ),
        )


@app.command()
def show(name: Name, as_json: JsonFlag = False) -> None:
    """Show a profile's settings, over config.yaml and what it extends, and where each comes from."""
    from onebit.config import profiles

    stack = profiles.stack(name)
    rows = [(key, *given) for key, given in stack.given.items() if key not in ("args", "env", "unset_env")]
    for layer in stack.layers:
        rows += [
            (key, without_secrets(key, value), layer.source)
            for key, value in (("args", layer.values.get("args")), ("env", layer.env))
            if value
        ]
    if as_json:
        settings = [{"key": key, "value": value, "source": source} for key, value, source in rows]
        output.print_json({"name": stack.profile, "path": str(profiles.find(name)), "settings": settings})
    else:
        output.say(f"{profiles.find(name)}\n")
        output.table(
            ("Setting", "Value", "From"), ((key, shown(value), source) for key, value, source in rows)
        )


@app.command()
@with_settings("model", "server")
def save(
    name: Name,
    given: Given,
    description: Annotated[str | None, typer.Option(metavar="TEXT", help="What the profile is for.")] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Replace its options, and keep its presets.")
    ] = False,
) -> None:
    """Save serve's options as a profile. With --profile, it extends that one."""
    from onebit.config.profiles import kept_when_replaced, keys_in, path_to_save

    before = keys_in(path_to_save(name, force))
    path = save_profile(name, given.layer, given.profiles, description, force)
    output.say(f"Saved {path}. Run it with `onebit serve --profile {name}`.")
    if kept := [key for key in kept_when_replaced(path) if not (key == "description" and description)]:
        output.note(f"It keeps its {', '.join(kept)}.")
    if gone := [key for key in before if key not in keys_in(path)]:
        output.note(f"It no longer sets {', '.join(gone)}.")


@app.command()
def remove(name: Name) -> None:
    """Delete one of your profiles."""
    from onebit.config import profiles

    output.say(f"Removed {profiles.remove(name)}.")
