"""`onebit profile`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from onebit.cli import completion, config, output
from onebit.cli.config import shown, without_secrets
from onebit.cli.options import Given, with_settings
from onebit.cli.output import JsonFlag
from onebit.errors import OnebitError, UsageError

if TYPE_CHECKING:
    from onebit.config.profiles import SettingsFile

app = typer.Typer(help="Named bundles of settings.")
Name = Annotated[
    str, typer.Argument(metavar="NAME", help="The profile's name.", autocompletion=completion.profiles)
]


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


def _values_to_save(name: str, path: Path, given: Given, description: str | None) -> dict[str, Any]:
    """Checks the options, and makes their paths absolute, so that the profile works from any folder."""
    from onebit.config import profiles
    from onebit.config.layers import Origin, Source, Stack
    from onebit.manage import settings

    bases = [layer for base in given.profiles for layer in profiles.chain(base)]
    settings.check(Stack((*bases, given.layer)))
    if path.exists() and any(layer.source == Source(Origin.PROFILE, name) for layer in bases):
        raise UsageError(
            f"{name} cannot extend itself.",
            f"Use `onebit profile edit {shlex.quote(name)}`, or save under another name.",
        )
    named = {"description": description, "extends": given.profiles}
    return settings.with_absolute_paths({**{k: v for k, v in named.items() if v}, **given.layer.values})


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
    from onebit.config import profiles

    path = profiles.path_to_save(name, force)
    before = profiles.keys_in(path)
    path = profiles.save(name, _values_to_save(name, path, given, description), force)
    output.say(f"Saved {path}. Run it with `onebit serve --profile {shlex.quote(name)}`.")
    if kept := [
        key for key in profiles.kept_when_replaced(path) if not (key == "description" and description)
    ]:
        output.note(f"It keeps its {', '.join(kept)}.")
    if gone := [key for key in before if key not in profiles.keys_in(path)]:
        output.note(f"It no longer sets {', '.join(gone)}.")


def _file(name: str) -> "SettingsFile":
    """A name that is mistyped must not make a new profile."""
    from onebit.config.profiles import SettingsFile

    try:
        return SettingsFile.profile(name)
    except UsageError as error:
        error.hint += f" `onebit profile save {shlex.quote(name)}` makes a new one."
        raise


@app.command("set", context_settings=config.TAKES_FLAGS_AS_VALUES)
def set_(
    context: typer.Context,
    name: Name,
    key: config.KeyArgument,
    values: Annotated[list[str] | None, config.VALUE] = None,
) -> None:
    """Store a setting in a profile. The file's other lines and comments stay as they are."""
    if not (words := [*(values or ()), *(context.obj or ())]):  # What follows `--` is in the context.
        raise UsageError(
            "No value is given.",
            f"Give one, or run `onebit profile unset {shlex.quote(name)} {shlex.quote(key)}`.",
        )
    config.change_key(_file(name), key, words)


@app.command()
def unset(name: Name, key: config.KeyArgument) -> None:
    """Remove a setting from a profile, so that what it extends, config.yaml or the default applies."""
    config.change_key(_file(name), key)


@app.command()
def edit(name: Name) -> None:
    """Open a profile in $VISUAL or $EDITOR, and store it once it is free of mistakes."""
    config.edit_file(_file(name))


@app.command()
def remove(name: Name) -> None:
    """Delete one of your profiles."""
    from onebit.config import profiles

    output.say(f"Removed {profiles.remove(name)}.")
