"""What a file or a process says about its models, in the same terms for every format."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onebit.engines.llama.planning.flag_table import FlagTable
from onebit.errors import UsageError

_MOST_MODELS = 500
MOST_WORDS = 500
UNKNOWN = re.compile(r"\$\{[^{}]*\}")
"""How a reader writes a variable whose value it does not know, or must not copy."""
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.ASCII | re.DOTALL)
USE_PID = "Start the server as usual, find it with `pgrep llama-server`, and give that number to --pid."


@dataclass(frozen=True)
class Difference:
    """Something that the profile does not say as the original did. It never holds a key."""

    what: str
    why: str


@dataclass
class ImportEntry:
    """One model."""

    names: list[str]
    """Those that clients use, the main one first. Empty if only the command can tell."""
    command: list[str]
    folder: Path
    """Where its relative paths start."""
    env: dict[str, str] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    """Profile keys that the file states apart from the command."""
    changes: list[Difference] = field(default_factory=list)
    folder_is_a_guess: bool = True
    to_host: Callable[[str], str] = str
    """Gives this machine's name for a path that the command sees."""
    binary_is_here: bool = True
    build_clues: str = ""
    """Names of the binary's libraries, folder or image, which may tell its GPU back end."""
    flag_table: FlagTable | None = None
    """The binary's own. Only one that is running already is ever asked."""
    upstream_name: str | None = None
    """What the server behind it knows the model as."""
    problem: str | None = None
    """Why it could not be read."""

    def note(self, what: str, why: str) -> None:
        self.changes.append(Difference(what[:60], why))

    def locate(self, path: str) -> str:
        """Where the folder is a guess, a file that is found only from the current one is taken from there."""
        found = self.folder / os.path.expanduser(path)
        if self.folder_is_a_guess and not os.path.exists(found) and os.path.exists(path):
            found = Path(path).absolute()
        # A link is kept, since shards are found by its name. Only `..` depends on where one leads.
        parent = os.path.realpath(found.parent) if ".." in found.parts else found.parent
        return self.to_host(os.path.abspath(Path(parent, found.name)))


@dataclass
class Contents:
    format: str
    entries: list[ImportEntry] = field(default_factory=list)
    changes: list[Difference] = field(default_factory=list)
    """Those that concern the whole file."""
    has_the_public_address: bool = False
    """Whether clients use the --host and --port of its one command, and not those of a proxy before it."""
    shares_engines: bool = False
    """Whether models that differ only in their sampling become one profile. Other formats have presets of their own."""

    def note(self, what: str, why: str) -> None:
        self.changes.append(Difference(what[:60], why))

    def add(self, entry: ImportEntry) -> None:
        if len(self.entries) == _MOST_MODELS:
            raise UsageError(f"The file has more than the limit of {_MOST_MODELS} models.", "Split it.")
        self.entries.append(entry)


class UnreadableError(Exception):
    """One model cannot be moved. The message says why, and the others go on."""

    def __init__(self, message: str, *instead: str) -> None:
        super().__init__(message)
        self.instead = instead
        """Commands that would serve it in another way."""
