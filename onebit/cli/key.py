"""`onebit key`."""

from contextlib import suppress
from typing import Annotated, Any

import typer

from onebit.cli import output
from onebit.cli.output import JsonFlag
from onebit.errors import OnebitError, UsageError
from onebit.host import instances

app = typer.Typer(help="Give each person or program an API key, and see its usage.")
Name = Annotated[str, typer.Argument(metavar="NAME", help="Whose it is. Records and metrics show this.")]


def _ask_servers(path: str) -> list[dict[str, Any]]:
    answers = []
    for instance in instances.running():
        with suppress(OnebitError):
            answers.append(instance.get(path))
    return answers


def _key_files() -> list[str | None]:
    """Those of running servers, and of config.yaml."""
    from onebit.config import profiles

    served = [status.get("api_key_file") for status in _ask_servers("/onebit/status")]
    return list(dict.fromkeys([profiles.stack(None).settings.api_key_file, *served]))


def _warn_of_unknown(models: list[str]) -> None:
    from onebit.config import profiles

    served = [card["id"] for listed in _ask_servers("/v1/models") for card in listed["data"]]
    known = {name.lower() for name in (*served, *profiles.available())}
    if unknown := [name for name in models if name.lower() not in known]:
        output.warn(
            f"No profile or running server has the name {', '.join(unknown)}.",
            "The key may ask it once it is served.",
        )


@app.command()
def add(
    name: Name,
    admin: Annotated[
        bool,
        typer.Option("--admin", help="It may also control the server, and read all records and metrics."),
    ] = False,
    models: Annotated[
        list[str] | None,
        typer.Option(
            "--model", "-m", metavar="NAME", help="A model or preset that it may ask. Default: all."
        ),
    ] = None,
) -> None:
    """Make a key, and print it once. From then on the server asks for keys."""
    from onebit.config import keys

    output.say(keys.add(name, admin, models or ()))
    output.note(f"That is the key of {name}. It works at once, and cannot be shown again.")
    if models:
        _warn_of_unknown(models)


def _sums(usage: list[dict[str, Any]]) -> list[str]:
    tokens = sum(row["prompt_tokens"] + row["completion_tokens"] for row in usage)
    return [f"{sum(row['requests'] for row in usage):,}", f"{tokens:,}"]


@app.command("list")
def list_(as_json: JsonFlag = False) -> None:
    """List the keys, with their roles and usage. The JSON has it for each model and day."""
    from onebit.config import keys
    from onebit.host.usage_log import day_of, read_usage

    _ask_servers("/onebit/usage")  # They then save what they have counted.
    usage, found = read_usage().rows_by_key(), dict[str, keys.Key]()
    for listed in map(keys.read_keys, _key_files()):
        found = {key.id: key for key in listed.keys} | found
        for problem in listed.problems:
            output.warn(problem.message, problem.hint)
    if keys.OWNER in usage:
        found.setdefault(keys.OWNER, keys.Key(keys.OWNER, keys.OWNER, keys.Role.OWNER, (), "no key"))
    rows: list[dict[str, Any]] = [
        {"name": key.name, "role": key.role.name.lower(), "models": key.models, "from": key.origin}
        | {"usage": usage.get(key.id, [])}
        for key in found.values()
    ]
    if as_json:
        output.print_json({"keys": rows})
    elif not rows:
        output.say("There are no keys. `onebit key add NAME` makes one.")
    else:
        today = day_of()
        output.table(
            ("Name", "Role", "Models", "Requests today", "Tokens today", "Requests", "Tokens", "From"),
            (
                (
                    *(row["name"], row["role"], ", ".join(row["models"]) or "all"),
                    *_sums([each for each in row["usage"] if each["day"] == today]),
                    *_sums(row["usage"]),
                    row["from"],
                )
                for row in rows
            ),
        )


@app.command()
def remove(name: Name, yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False) -> None:
    """Remove a key. It stops working at once, and its running requests end."""
    from onebit.config import keys

    key_file = next(filter(None, _key_files()), None)
    key = keys.removable(name, key_file)
    if not output.confirm(f"Remove the key of {key.name}? It cannot be made again.", yes, default=False):
        raise UsageError(f"The key of {key.name} was not removed.", "Give --yes to remove it unasked.")
    keys.remove(key.name)
    output.say(f"Removed the key of {key.name}.")
    if key.id != keys.AGENT and not keys.read_keys(key_file).are_asked_for:
        output.warn(
            "That was the last key.",
            "After its next reload or start, a server on loopback asks for none, and any other refuses to run.",
        )
