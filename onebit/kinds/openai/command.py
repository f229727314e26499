"""The command line of a server: reading it as typed, and filling in its placeholders."""

import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence

from onebit.errors import UsageError, did_you_mean

PLACEHOLDERS = ("model", "host", "port", "ctx", "slots", "name")
_PLACEHOLDER = re.compile(r"(?<!\$)\{([A-Za-z_]+)\}")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=", re.ASCII)
_OPERATOR = re.compile(r"\|\|?|&&?|;|\d?>>?(&\d|/\S*)?|<")
_VARIABLE = re.compile(r"\$(\{?[A-Z][A-Z0-9_]+\b|\()")


def split_assignments(words: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    """Parts the leading NAME=VALUE words from the program and its arguments."""
    at = next((at for at, word in enumerate(words) if not _ASSIGNMENT.match(word)), len(words))
    return words[:at], words[at:]


def placeholders_in(words: Sequence[str]) -> set[str]:
    return {name for word in words for name in _PLACEHOLDER.findall(word)}


def fill(word: str, values: Mapping[str, object]) -> str:
    """Replaces in one pass, so that a value which looks like a placeholder stays as it is."""
    return _PLACEHOLDER.sub(lambda found: str(values.get(found[1], found[0])), word)


def _from_anywhere(word: str) -> str:
    """Makes a path mean the same whatever folder onebit is later started in."""
    if word.startswith("~/"):
        return os.path.expanduser(word)
    is_path = word.startswith(("./", "../")) or ("." in word and os.path.isfile(word))
    return os.path.abspath(word) if is_path else word


def parse(line: str) -> tuple[str, ...]:
    """Splits as a shell would. The program becomes an absolute path."""
    try:
        words = shlex.split(re.sub(r"\\[ \t]*\r?\n", " ", line))
    except ValueError:
        raise UsageError("--command has a quote that is not closed.", "Close it.") from None
    assignments, argv = split_assignments(words)
    if not argv:
        raise UsageError("--command names no program.", "Give it as in --command 'server --port {port}'.")
    is_shell = os.path.basename(argv[0]) in ("sh", "bash")
    unexpanded = assignments if is_shell else words
    for word in words:
        if _OPERATOR.fullmatch(word) or (word in unexpanded and _VARIABLE.search(word)):
            raise UsageError(
                f"--command holds {word[:60]!r}, and no shell will read it.",
                "Write the value out, use {port} for the port, or put the line in a script.",
            )
    named = placeholders_in(words)
    if unknown := sorted(named - set(PLACEHOLDERS)):
        known = ", ".join(f"{{{each}}}" for each in PLACEHOLDERS)
        raise UsageError(
            f"--command holds {{{unknown[0]}}}, which onebit does not know.",
            f"{did_you_mean(unknown[0].lower(), PLACEHOLDERS)}There are {known}.",
        )
    if "port" not in named:
        raise UsageError(
            "--command does not say where the server listens.",
            "onebit picks a free port at each start. Pass it on, as in `--host {host} --port {port}`.",
        )
    # A link is kept, since the Python of a virtual environment is one.
    program = shutil.which(os.path.expanduser(argv[0]))
    if not program:
        raise UsageError(f"There is no program {argv[0][:200]!r}.", "Give its whole path.")
    variables = [
        f"{name}={_from_anywhere(value)}" for name, _, value in (a.partition("=") for a in assignments)
    ]
    return (*variables, os.path.abspath(program), *map(_from_anywhere, argv[1:]))
