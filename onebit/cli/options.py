"""The serve options as Typer parameters, made from the settings schema for every command that takes them."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from onebit.cli import completion
from onebit.config import types
from onebit.config.schema import OPTIONS, Option, Scope, Settings, option_name
from onebit.errors import UsageError

if TYPE_CHECKING:
    from onebit.config.layers import Layer, Stack

Command = Callable[..., None]
YesFlag = Annotated[
    bool, typer.Option("--yes", "-y", help="Build or download what is missing without asking.")
]
AllFlag = Annotated[
    bool, typer.Option("--all", help="Every profile that names a model, and the rest of the library.")
]
_PANELS = {"model": "Model options", "server": "Server options"}
_SHORT_METAVARS = {"device": "DEVICE", "spec": "KIND", "cache_type": "TYPE"}


@dataclass(frozen=True)
class Given:
    """What was typed: the settings, with the arguments after `--` as `args`, and the profiles named."""

    layer: "Layer"
    profiles: tuple[str, ...]

    def stack(self) -> "Stack":
        """The layers of a command that works on one setup."""
        from onebit.config import profiles

        if len(self.profiles) > 1:
            raise UsageError("This command takes one --profile.", "Run it once for each profile.")
        return profiles.stack(self.profiles[0] if self.profiles else None, self.layer)


def _parameter(name: str, annotation: Any, info: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=info, annotation=annotation)


def _option(key: str, option: Option, default: object) -> inspect.Parameter:
    name, kind, text = option_name(key), option.type, option.help
    if key in _SHORT_METAVARS:
        text += f" One of {', '.join(kind.choices)}."
    if default and default != "auto" and kind is not types.SWITCH:
        shown = f"{default:g}" if isinstance(default, float) else default
        text += f" Default: {shown}{' MiB' if kind is types.MEMORY else ''}."
    common: dict[str, Any] = {"help": text, "rich_help_panel": _PANELS[option.scope], "show_default": False}
    if kind is types.SWITCH:
        return _parameter(key, bool | None, typer.Option(None, f"{name}/--no-{name[2:]}", **common))
    info = typer.Option(
        None,
        name,
        *option.also,
        metavar=_SHORT_METAVARS.get(key, kind.metavar),
        autocompletion=completion.for_setting(key),
        **common,
    )
    return _parameter(key, list[str] | None if kind.repeats else str | None, info)


def with_settings(
    *scopes: Scope, only: tuple[str, ...] = (), defaults: dict[str, object] | None = None
) -> Callable[[Command], Command]:
    """Give a command MODEL, --profile and the options of some scopes, as its `given` parameter.

    With `only`, the command gets just those settings, and no MODEL. `defaults` are shown in the help.
    """
    keys = list(only) or [key for key, option in OPTIONS.items() if option.scope in scopes]

    def decorate(command: Command) -> Command:
        def run(context: typer.Context, **typed: Any) -> None:
            from onebit.config.layers import from_command_line

            raw = {key: value for key in keys if (value := typed.pop(key)) is not None}
            if (positional := typed.pop("model_argument", None)) is not None:
                if "model" in raw:
                    raise UsageError("The model is given twice.", "Give MODEL or --model, not both.")
                raw["model"] = positional
            if context.obj:
                raw["args"] = list(context.obj)
            texts = {key: str(value) if isinstance(value, bool) else value for key, value in raw.items()}
            profiles = tuple(dict.fromkeys(typed.pop("profile") or ()))
            command(given=Given(from_command_line(texts), profiles), **typed)

        own = [
            each.replace(kind=inspect.Parameter.KEYWORD_ONLY)
            for each in inspect.signature(command).parameters.values()
            if each.name != "given"
        ]
        model = typer.Argument(
            None, metavar="MODEL", help=OPTIONS["model"].help, autocompletion=completion.models
        )
        profile = typer.Option(
            None,
            "--profile",
            metavar="NAME",
            help="A profile to start from.",
            autocompletion=completion.profiles,
        )
        parameters = [
            _parameter("context", typer.Context, inspect.Parameter.empty),
            *own,
            *([] if only else [_parameter("model_argument", str | None, model)]),
            _parameter("profile", list[str] | None, profile),
            *(_option(key, OPTIONS[key], (defaults or {}).get(key, getattr(Settings, key))) for key in keys),
        ]
        run.__name__, run.__doc__ = command.__name__, command.__doc__
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        run.__dict__["__signature__"] = inspect.Signature(parameters)
        return run

    return decorate
