"""A llama-server flag typed before `--` gets the corrected line."""

import re
import shlex
from difflib import get_close_matches
from typing import Any

from onebit.errors import UsageError


def refuse_engine_flags(command: Any, args: list[str], engine_args: list[str]) -> None:
    """Runs before Typer parses, which would read `-ctk` as `-c tk` and `-md` as `-m d`."""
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
            taken = int(takes_value.get(name, False) and name.startswith("-") and not equals)
            kept += [word, *rest[:taken]]
        else:
            from onebit.planning.vocabulary import BUILT_IN

            spec = BUILT_IN.find(name)
            # Typer suggests the right spelling of one of onebit's own options.
            if not spec and get_close_matches(name, takes_value, cutoff=0.8):
                return
            guess = bool(rest) and not re.match(r"--?[a-z]", rest[0])
            taken = 0 if equals else spec.arity if spec else int(guess)
            moved += [word, *rest[:taken]]
        rest = rest[taken:]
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
