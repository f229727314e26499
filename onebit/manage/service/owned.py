"""Files that onebit puts among the user's own. A seal tells whether one is still as onebit wrote it."""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Literal

from onebit.config.files import FORMAT, check_format, write_atomic
from onebit.errors import UsageError

State = Literal["absent", "ours", "edited", "foreign"]
_SEAL = re.compile(rb"^(?:#|<!--) Written by onebit, format (\d+), seal ([0-9a-f]{16})\.(?: -->)?\n", re.M)
_PROBLEMS = {"edited": "has been edited since onebit wrote it", "foreign": "was not written by onebit"}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def sealed(text: str, xml: bool = False) -> str:
    """In XML the seal comes last, because image loaders tell the type by the first bytes."""
    seal = f"Written by onebit, format {FORMAT}, seal {_digest(text.encode())}."
    return f"{text}<!-- {seal} -->\n" if xml else f"# {seal}\n{text}"


def state(path: Path) -> State:
    if not os.path.lexists(path):
        return "absent"
    # A link is the user's doing: `systemctl mask` makes one, and so do dotfile managers.
    if path.is_symlink() or not path.is_file():
        return "foreign"
    content = path.read_bytes()
    if not (seal := _SEAL.search(content)):
        return "foreign"
    check_format(seal[1].decode(), path)
    return (
        "ours" if _digest(content[: seal.start()] + content[seal.end() :]) == seal[2].decode() else "edited"
    )


def has_seal(path: Path) -> bool:
    """Whether onebit wrote it, in a format that this onebit knows. It may have been edited since."""
    with suppress(OSError, UsageError):
        return state(path) in ("ours", "edited")
    return False


def check_is_ours(path: Path, hint: str) -> None:
    if problem := _PROBLEMS.get(state(path)):
        raise UsageError(f"{path} {problem}, so nothing was changed.", hint)


def write(path: Path, text: str) -> None:
    """A link is replaced, never written through."""
    if path.is_symlink():
        path.unlink()
    write_atomic(path, text)


def xdg_folder(variable: str, default: str) -> Path:
    """Where systemd and the desktop look, whatever ONEBIT_HOME says. They ignore a relative value."""
    given = os.environ.get(variable, "")
    return Path(given) if given.startswith("/") else Path.home() / default


def slug(text: str, longest: int = 80) -> str:
    """A piece of a file name that systemd and desktops accept. Different texts stay different."""
    plain = re.sub(r"[^a-z0-9_.-]+", "_", text.lower())[:longest]
    return plain if plain == text.lower() else f"{plain}-{_digest(os.fsencode(text.lower()))[:6]}"


def one_line(text: str) -> str:
    return " ".join("".join(each if each.isprintable() else " " for each in text).split())
