"""The commands that onebit's messages suggest, put through the real parser as if they had been pasted."""

import re
import shlex

import typer
from typer._click.exceptions import ClickException

from onebit.cli.main import COMMANDS, load_command
from onebit.cli.options import refuse_engine_flags
from onebit.errors import OnebitError

_SUGGESTED = re.compile(r"`(?:sudo )?(onebit [^`]*)`")
_QUOTED = re.compile(r"'[^']*'|\"[^\"$`\\]*\"")


def suggested_in(text):
    return _SUGGESTED.findall(text)


def _parse(name, *words):
    own = list(words[: words.index("--")] if "--" in words else words)
    command = load_command(name)
    if name == "serve":
        refuse_engine_flags(command, [name, *own], [])
    if hasattr(command, "commands") and own and not own[0].startswith("-"):
        subcommand, *own = own
        command = command.commands[subcommand]
    elif hasattr(command, "commands") and not command.invoke_without_command:
        raise KeyError("a subcommand")
    command.make_context(name, own)


def fault_of(command):
    """Why it would fail in a shell before it got to work. None if it would not."""
    if re.search(r"[$;&|<>()*?#~'\"\\]", _QUOTED.sub("", command)):
        return "the shell would change it"
    _, *words = shlex.split(command)
    if words[-1] == "--help" and (len(words) == 1 or words[0] in COMMANDS):
        return None
    try:
        _parse(*words)
    except (ClickException, OnebitError, KeyError, typer.Exit) as error:
        return f"{type(error).__name__}: {error}"
    return None


def check_suggestions(text):
    faults = {command: fault for command in suggested_in(text) if (fault := fault_of(command))}
    assert not faults, faults
