"""What a file says about its models, in the same terms for every format."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onebit.errors import UsageError

MOST_MODELS = 500
MOST_WORDS = 500
LONGEST_COMMAND = 64 * 1024
PORT = "${PORT}"
UNKNOWN = re.compile(r"\$\{[^{}]*\}")
"""How a reader writes a variable whose value it does not know, or must not copy."""
KEY_FLAGS = ("--api-key", "--api_key", "--hf-token", "-hft", "--token")


@dataclass(frozen=True)
class Difference:
    """Something that the profile does not say as the file did. It never holds a key."""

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
    label: str | None = None
    """What a script calls it, for want of a name."""
    upstream_name: str | None = None
    """What the server behind it knows the model as."""
    problem: str | None = None
    """Why it could not be read."""


@dataclass
class Contents:
    format: str
    entries: list[ImportEntry] = field(default_factory=list)
    changes: list[Difference] = field(default_factory=list)
    """Those that concern the whole file."""
    has_the_public_address: bool = False
    """Whether clients use the --host and --port of its commands, and not those of a proxy before them."""
    shares_engines: bool = False
    """Whether models that differ only in their sampling become one profile. Other formats have presets of their own."""

    def add(self, entry: ImportEntry) -> None:
        if len(self.entries) == MOST_MODELS:
            raise UsageError(f"The file has more than the limit of {MOST_MODELS} models.", "Split it.")
        self.entries.append(entry)


class UnreadableError(Exception):
    """One model of a file cannot be moved. The message says why, and the others go on."""

    def __init__(self, message: str, *instead: str) -> None:
        super().__init__(message)
        self.instead = instead
        """Commands that would serve it in another way."""
