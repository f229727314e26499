"""The entry point: finds the command, and turns every error into a message and an exit code."""

import gc
import io
import os
import sys
from importlib import import_module
from typing import Annotated, Any

import typer
from typer._click.exceptions import ClickException
from typer.core import TyperCommand, TyperGroup

from onebit import __version__
from onebit.cli import output
from onebit.errors import OnebitError, UsageError, did_you_mean, from_os_error, is_own_shortage
from onebit.host import journal

# Name: the module under onebit.cli, the function or Typer app in it, and the panel and line for --help.
# Only the command that runs is imported.
COMMANDS = {
    "run": ("run", "run", "Serve", "Chat with a model, after getting whatever is missing."),
    "serve": ("serve", "serve", "Serve", "Serve a model, or several, behind one port."),
    "plan": ("plan", "plan", "Serve", "Show what serve would run, and why."),
    "chat": ("chat", "chat", "Serve", "Chat with the running server."),
    "agent": ("agent", "agent", "Serve", "Start a coding agent, such as Claude Code, against it."),
    "status": ("status", "status", "Serve", "Show the running server's state."),
    "requests": ("requests", "requests", "Serve", "Show recent requests, and where their time went."),
    "logs": ("status", "logs", "Serve", "Print the server's log."),
    "reload": ("control", "reload", "Serve", "Apply changed settings without closing the port."),
    "load": ("control", "load", "Serve", "Load a model of the running server now."),
    "unload": ("control", "unload", "Serve", "Free a model's memory until its next request."),
    "stop": ("control", "stop", "Serve", "Stop the running server."),
    "worker": ("serve", "worker", "Serve", "Lend this machine to another's `serve --rpc`."),
    "build": ("build", "build", "Set up", "Build a pinned llama.cpp for a device."),
    "engine": ("engine", "app", "Set up", "List, add, switch and remove engines."),
    "pull": ("pull", "pull", "Set up", "See which models suit this machine, or download one."),
    "models": ("models", "app", "Set up", "List and remove the models on this machine."),
    "disk": ("disk", "app", "Set up", "Show the disk that onebit takes, and free it."),
    "import": (
        "importing",
        "import_",
        "Set up",
        "Make profiles of a llama-swap file, a router preset or a script.",
    ),
    "profile": ("profile", "app", "Set up", "List, show, save, change and remove profiles."),
    "config": ("config", "app", "Set up", "Read and change config.yaml."),
    "key": ("key", "app", "Set up", "Give each person or program an API key, and see its usage."),
    "service": ("service", "app", "Set up", "Run as a systemd unit."),
    "launcher": ("launcher", "app", "Set up", "Add a profile to the desktop's menu."),
    "upgrade": ("upgrade", "upgrade", "Set up", "Bring engines, units and the server up to this onebit."),
    "doctor": ("doctor", "doctor", "Prove", "Find what is wrong with this machine's set-up."),
    "verify": ("verify", "verify", "Prove", "Check that a setup answers correctly."),
    "bench": ("bench", "bench", "Prove", "Measure a setup's speed."),
    "tune": ("tune", "tune", "Prove", "Search for faster settings and save them."),
    "qualify": ("qualify", "qualify", "Prove", "Judge a new engine against the current one."),
    "version": ("main", "version", "Set up", "Print the version."),
}
_TAKE_ENGINE_ARGS = ("serve", "plan", "verify", "bench", "tune", "qualify", "profile")
_HELP = ["-h", "--help"]


def _tidy_flags(command: Any) -> Any:
    """Typer would print `<bool>` after each flag, as if it took a value."""
    for parameter in command.get_params(typer.Context(command, help_option_names=_HELP)):
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    for each in getattr(command, "commands", {}).values():
        _tidy_flags(each)
    return command


def load_command(name: str) -> Any:
    module, attribute, _, _ = COMMANDS[name]
    found = getattr(import_module(f"onebit.cli.{module}"), attribute)
    holder = typer.Typer(add_completion=False)
    if isinstance(found, typer.Typer):
        runs_bare = found.registered_callback is not None  # Such as `onebit models`, which lists.
        holder.add_typer(found, name=name, no_args_is_help=not runs_bare)
        return _tidy_flags(typer.main.get_group(holder).commands[name])
    holder.command(name)(found)
    return _tidy_flags(typer.main.get_command(holder))


class _LazyGroup(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _tidy_flags(self)
        super().format_help(ctx, formatter)

    def list_commands(self, ctx: Any) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        """Enough of a command to list it."""
        _, _, panel, summary = COMMANDS[cmd_name]
        return TyperCommand(cmd_name, help=summary, rich_help_panel=panel)

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, rest = args[0], args[1:]
        if name not in COMMANDS:
            if ctx.resilient_parsing:
                return None, None, rest
            raise UsageError(
                f"onebit has no command {name!r}.", f"{did_you_mean(name, COMMANDS)}See `onebit --help`."
            )
        command = load_command(name)
        if name in _TAKE_ENGINE_ARGS and not ctx.resilient_parsing:
            from onebit.cli.options import refuse_engine_flags

            refuse_engine_flags(command, args, ctx.obj or [])
        return name, command, rest


app = typer.Typer(cls=_LazyGroup, no_args_is_help=True, context_settings={"help_option_names": _HELP})


def version() -> None:
    """Print the version."""
    output.say(f"onebit {__version__}")


def _version_option(asked: bool) -> None:
    if asked:
        version()
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_version_option, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Serve language models with llama.cpp on AMD machines: every flag explained, every setup provable."""


def _as_onebit_error(error: Exception) -> OnebitError:
    if isinstance(error, OnebitError):
        return error
    if isinstance(error, ClickException):
        context = getattr(error, "ctx", None)
        return UsageError(
            error.format_message(), f"See `{context.command_path if context else 'onebit'} --help`."
        )
    if isinstance(error, OSError) and (error.filename or is_own_shortage(error)):
        return from_os_error(error)
    if os.environ.get("ONEBIT_DEBUG"):
        raise error
    return OnebitError(
        f"Unexpected {type(error).__name__}: {error}",
        "This is a bug. ONEBIT_DEBUG=1 prints a traceback to report.",
    )


def run(argv: list[str]) -> int:
    own, engine_args = argv, []
    # Typer would take what follows `--` for the model.
    if "--" in argv and argv[0] in _TAKE_ENGINE_ARGS:
        own, engine_args = argv[: argv.index("--")], argv[argv.index("--") + 1 :]
    try:
        result = app(own, prog_name="onebit", standalone_mode=False, obj=engine_args)
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except Exception as caught:
        error = _as_onebit_error(caught)
        if not error.message:  # A bare group has printed its help.
            return error.exit_code
        if "--json" in own:
            output.print_json({"error": error.to_json()})
        output.note(journal.marked(f"error: {error.message}", journal.Priority.ERROR), "bold red")
        if error.hint:
            output.note(journal.marked(error.hint, journal.Priority.ERROR))
        return error.exit_code
    return result if isinstance(result, int) else 0


def main() -> None:
    gc.set_threshold(50_000)  # At the default of 700, collecting takes a tenth of the start-up.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    status = run(sys.argv[1:])
    gc.freeze()  # Else the exit looks through every object for cycles, which takes another tenth.
    sys.exit(status)
