"""The options that several commands share. Those of `serve` are made from the settings schema."""

import inspect
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from difflib import get_close_matches
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer

from onebit.cli import completion
from onebit.config import types
from onebit.config.schema import OPTIONS, Option, Scope, Settings, option_name
from onebit.config.secrets import hide_secret, hide_secrets
from onebit.errors import OnebitError, UsageError

if TYPE_CHECKING:
    from onebit.config.layers import Layer, Stack

Command = Callable[..., None]
YesFlag = Annotated[
    bool, typer.Option("--yes", "-y", help="Build or download what is missing without asking.")
]
AllFlag = Annotated[
    bool, typer.Option("--all", help="Every profile that names a model, and the rest of the library.")
]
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
PANELS = {"model": "Model options", "server": "Server options"}
_COMMON = "profile everything device ctx_per_slot parallel alias idle_unload host port yes".split()
"""The parameters of `serve` that most people need."""
_ABOUT_A_SETUP = re.compile(r"`onebit\s(serve|plan|verify|bench|tune)`")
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


@contextmanager
def hints_about(setup: Sequence[str]) -> Iterator[None]:
    """Completes a command such as `onebit plan` in an error's hint, so that it is about the setup that failed."""
    try:
        yield
    except OnebitError as error:
        error.hint = _ABOUT_A_SETUP.sub(
            lambda found: f"`{shlex.join(['onebit', found[1], *hide_secrets(setup)])}`", error.hint
        )
        raise


def _setup_words(texts: Mapping[str, Any], profiles: Sequence[str]) -> Iterator[str]:
    """What was typed of a model's settings, as options again."""
    yield from (f"--profile={each}" for each in profiles)
    for key, typed in texts.items():
        name, option = option_name(key), OPTIONS[key]
        if option.scope == "model" and option.type is types.SWITCH:
            yield name if typed == "True" else f"--no-{name[2:]}"
        elif key == "env":
            pairs = (each.partition("=") for each in typed)
            yield from (f"{name}={variable}={hide_secret(variable, value)}" for variable, _, value in pairs)
        elif option.scope == "model":
            yield from (f"{name}={each}" for each in (typed if option.type.repeats else [typed]))
    if "args" in texts:
        yield from ("--", *texts["args"])


def _parameter(name: str, annotation: Any, info: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=info, annotation=annotation)


def _option(key: str, option: Option, default: object) -> inspect.Parameter:
    name, kind, text = option_name(key), option.type, option.help
    if key in _SHORT_METAVARS:
        text += f" One of {', '.join(kind.choices)}."
    if default and default != "auto" and kind is not types.SWITCH:
        shown = f"{default:g}" if isinstance(default, float) else default
        text += f" Default: {shown}{' MiB' if kind is types.MEMORY else ''}."
    common: dict[str, Any] = {"help": text, "rich_help_panel": PANELS[option.scope], "show_default": False}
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


def _print_help(context: typer.Context, asked: bool) -> None:
    if asked and not context.resilient_parsing:
        typer.echo(context.get_help())
        raise typer.Exit


def _common_first(parameters: list[inspect.Parameter]) -> list[inspect.Parameter]:
    """Typer prints the options that have no panel first, so each gets one, and --help is declared anew."""
    text = "Show this message and exit."
    info = typer.Option(False, "--help", "-h", help=text, is_eager=True, callback=_print_help)
    placed = []
    for each in (*parameters, _parameter("help", bool, info)):
        kind, info = (
            get_args(each.annotation) if hasattr(each.annotation, "__metadata__") else (None, each.default)
        )
        if not isinstance(info, typer.models.OptionInfo):
            placed.append(each)
            continue
        info = copy(info)  # Other commands share it.
        info.rich_help_panel = (
            "Common options" if each.name in _COMMON else info.rich_help_panel or "Other options"
        )
        placed.append(each.replace(annotation=Annotated[kind, info]) if kind else each.replace(default=info))
    return sorted(placed, key=lambda each: (*_COMMON, each.name).index(each.name))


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
            typed.pop("help", None)
            is_one_setup = len(profiles) <= 1 and not typed.get("everything")
            with hints_about(list(_setup_words(texts, profiles)) if is_one_setup else ()):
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
        if "server" in scopes:
            parameters = _common_first(parameters)
        run.__name__, run.__doc__ = command.__name__, command.__doc__
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        run.__dict__["__signature__"] = inspect.Signature(parameters)
        return run

    return decorate


def refuse_engine_flags(command: Any, args: list[str], engine_args: list[str]) -> None:
    """Gives the corrected line for llama-server flags that were typed before `--`.

    It runs before Typer parses, which would read `-ctk` as `-c tk` and `-md` as `-m d`.
    """
    kept, rest = args[:1], args[1:]
    if hasattr(command, "commands"):
        if rest[:1] != ["save"]:
            return
        command, kept, rest = command.commands["save"], args[:2], args[2:]
    takes_value = {"-h": False, "--help": False}
    for parameter in command.params:
        for name in (*parameter.opts, *parameter.secondary_opts):
            takes_value[name] = not getattr(parameter, "is_flag", False)

    moved: list[str] = []
    while rest:
        word, *rest = rest
        name, equals, _ = word.partition("=")
        if name in takes_value or not word.startswith("-") or re.fullmatch(r"-[cp]\d+k?", word):
            goes_to, arity = kept, 1 if name.startswith("-") and takes_value.get(name) else 0
        else:
            from onebit.engines.llama.planning.flag_table import BUILT_IN

            spec = BUILT_IN.find(name)
            # Typer suggests the right spelling of one of onebit's own options.
            if not spec and get_close_matches(name, takes_value, cutoff=0.8):
                return
            guessed_arity = 1 if rest and not re.match(r"--?[a-z]", rest[0]) else 0
            goes_to, arity = moved, spec.arity if spec else guessed_arity
        following = 0 if equals else arity
        goes_to += [word, *rest[:following]]
        rest = rest[following:]
    if not moved:
        return
    if any(word.partition("=")[0] == "--api-key" for word in moved + engine_args):
        raise UsageError(
            "Any user can read a key on a command line.", "Use --api-key-file or ONEBIT_API_KEY."
        )
    raise UsageError(
        f"{moved[0].partition('=')[0]} is not an option of onebit. llama-server's own flags go after `--`.",
        shlex.join(["onebit", *kept, "--", *moved, *engine_args]),
    )
