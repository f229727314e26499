"""`onebit config`."""

import json
import shlex
from collections.abc import Mapping
from typing import Annotated, Any

import typer

from onebit.cli import completion, output
from onebit.cli.output import JsonFlag
from onebit.config import folders
from onebit.config.schema import OPTIONS, json_schema
from onebit.config.secrets import hide_secret, hide_secrets
from onebit.errors import UsageError

app = typer.Typer(help="Read and change config.yaml, the settings under every profile.")
_KEY = typer.Argument(
    metavar="KEY", help="A setting, such as default_model.", autocompletion=completion.settings
)


def without_secrets(key: str, value: Any) -> Any:
    if key == "env" and value:
        return {name: hide_secret(name, text) for name, text in value.items()}
    return hide_secrets(value) if key == "args" else value


def shown(value: Any) -> str:
    if isinstance(value, Mapping):
        if any(isinstance(each, Mapping) for each in value.values()):
            return json.dumps(value, ensure_ascii=False)
        value = [f"{name}={'(unset)' if text is None else text}" for name, text in value.items()]
    if isinstance(value, tuple | list):
        return shlex.join(value)
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, float):
        return f"{value:g}"
    return "" if value is None else str(value)


@app.command()
def get(key: Annotated[str | None, _KEY] = None, as_json: JsonFlag = False) -> None:
    """Print one setting's value, or list them all."""
    from onebit.config import profiles
    from onebit.config.layers import known_key

    stack = profiles.stack()
    names = [known_key(key)] if key else OPTIONS
    values = {name: without_secrets(name, getattr(stack.settings, name)) for name in names}
    if as_json:
        output.print_json(values)
    elif key:
        output.say(shown(*values.values()))
    else:
        rows = (
            (name, shown(value), stack.source(name), OPTIONS[name].help) for name, value in values.items()
        )
        output.table(("Setting", "Value", "From", "Meaning"), rows)


@app.command("set", context_settings={"ignore_unknown_options": True})
def set_(
    key: Annotated[str, _KEY],
    values: Annotated[list[str], typer.Argument(metavar="VALUE", help="The value; several for a list.")],
) -> None:
    """Store a setting. The file's other lines and comments stay as they are."""
    from onebit.config.layers import from_command_line, known_key
    from onebit.config.profiles import set_key

    key = known_key(key)
    if len(values) > 1 and not (OPTIONS[key].type.repeats or key == "args"):
        raise UsageError(f"{key} takes one value.", "Put quotes around a value that holds spaces.")
    value = from_command_line({key: values if len(values) > 1 else values[0]}, as_options=False).values[key]
    set_key(key, value)
    output.say(f"{key}: {shown(without_secrets(key, value))}")


@app.command()
def unset(key: Annotated[str, _KEY]) -> None:
    """Remove a setting, so that its default applies."""
    from onebit.config.layers import known_key
    from onebit.config.profiles import set_key

    set_key(known_key(key), None)


@app.command()
def path() -> None:
    """Print where config.yaml is."""
    output.say(str(folders.config_file()))


@app.command()
def schema() -> None:
    """Print the JSON Schema of config.yaml and profiles, for editors."""
    output.print_json(json_schema())
