"""`onebit config`."""

import json
import shlex
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from onebit.cli import completion, output
from onebit.cli.output import JsonFlag
from onebit.config import folders
from onebit.config.schema import OPTIONS, json_schema
from onebit.config.secrets import hide_secret, hide_secrets
from onebit.errors import UsageError

if TYPE_CHECKING:
    from onebit.config.profiles import SettingsFile

app = typer.Typer(help="Read and change config.yaml, the settings under every profile.")
_KEY = typer.Argument(
    metavar="KEY", help="A setting, such as default_model.", autocompletion=completion.settings
)
KeyArgument = Annotated[
    str,
    typer.Argument(
        metavar="KEY",
        help="A setting, or a part of one: env.NAME, presets.NAME.defaults.FIELD.",
        autocompletion=completion.settings,
    ),
]
VALUE = typer.Argument(metavar="VALUE", help="The value; several for a list. null takes a weaker one back.")
TAKES_FLAGS_AS_VALUES = {"ignore_unknown_options": True}


def without_secrets(key: str, value: Any) -> Any:
    if key == "env" and value:
        return {name: hide_secret(name, text) for name, text in value.items()}
    return hide_secrets(value) if key == "args" else value


def shown(value: Any) -> str:
    if isinstance(value, Mapping) and all(isinstance(each, str | None) for each in value.values()):
        value = [f"{name}={'(unset)' if text is None else text}" for name, text in value.items()]
    if isinstance(value, tuple | list) and all(isinstance(each, str) for each in value):
        return shlex.join(value)
    if isinstance(value, Mapping | list):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, float):
        return f"{value:g}"
    return "" if value is None else str(value)


def _report(file: "SettingsFile", changed: bool, needs_restart: bool = False) -> None:
    from onebit.manage.settings import servers_using

    if not changed:
        output.note(f"{file.read_from} is unchanged.")
        return
    if file.path != file.read_from:
        back = shlex.join(["onebit", "profile", "remove", file.source.name])
        output.note(f"Your copy, {file.path}, now hides the shipped profile. `{back}` undoes that.")
    for each in servers_using(file):
        stop = f"`onebit stop --port {each.port}` and start it again"
        how = stop if needs_restart else f"`onebit reload --port {each.port}`"
        output.note(f"The server on port {each.port} uses this file. To apply the change, run {how}.")


def change_key(file: "SettingsFile", key: str, words: Sequence[str] = ()) -> None:
    """Sets the key, or with no words removes it."""
    from onebit.config.editing import ABSENT, key_path, value_at
    from onebit.manage import settings

    keys = key_path(key)
    changed = settings.change_key(file, keys, words)
    for layer in reversed(file.stack(file.text()).layers):
        safe = {name: without_secrets(name, each) for name, each in layer.values.items() if each is not None}
        if (value := value_at({**layer.values, **safe}, keys)) is not ABSENT:
            line = f"{'.'.join(keys)}: {'null' if value is None else shown(value)}"
            if words:
                output.say(line)
            else:
                output.note(f"What {layer.source} sets applies: {line}")
            break
    _report(file, changed, needs_restart=keys[0] in ("host", "port"))


def edit_file(file: "SettingsFile") -> None:
    from onebit.manage.settings import edit_in_editor

    def edit_again(error: UsageError) -> bool:
        return output.confirm(output.harmless(f"{error.message} {error.hint}\nEdit it again?"))

    if changed := edit_in_editor(file, edit_again):
        output.say(f"Saved {file.path}.")
    _report(file, changed)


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


@app.command("set", context_settings=TAKES_FLAGS_AS_VALUES)
def set_(key: KeyArgument, values: Annotated[list[str], VALUE]) -> None:
    """Store a setting. The file's other lines and comments stay as they are."""
    from onebit.config.profiles import SettingsFile

    change_key(SettingsFile.config(), key, values)


@app.command()
def unset(key: KeyArgument) -> None:
    """Remove a setting, so that its default applies."""
    from onebit.config.profiles import SettingsFile

    change_key(SettingsFile.config(), key)


@app.command()
def edit() -> None:
    """Open config.yaml in $VISUAL or $EDITOR, and store it once it is free of mistakes."""
    from onebit.config.profiles import SettingsFile

    edit_file(SettingsFile.config())


@app.command()
def path() -> None:
    """Print where config.yaml is."""
    output.say(str(folders.config_file()))


@app.command()
def schema() -> None:
    """Print the JSON Schema of config.yaml and profiles, for editors."""
    output.print_json(json_schema())
