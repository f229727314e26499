"""The text of launcher entries, after the Desktop Entry Specification. No I/O."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onebit.desktop.owned import one_line, sealed
from onebit.desktop.systemd.units import through_env
from onebit.errors import UsageError

_ESCAPES = str.maketrans({"\\": "\\\\", "\n": "\\n", "\t": "\\t", "\r": "\\r"})
_ACTIONS = {"stop": "Stop the server", "logs": "Show the log"}


@dataclass(frozen=True)
class DesktopEntry:
    title: str
    comment: str
    icon: str
    command: Sequence[str]
    """What comes before `open`, `stop` or `logs`."""
    profile: str
    environment: Mapping[str, str]


def _string(text: str) -> str:
    if re.search(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\ud800-\udfff]", text):
        raise UsageError(
            f"A launcher entry cannot hold {text!a}: it has a control character or is not UTF-8.",
            "Rename the file or folder.",
        )
    return text.translate(_ESCAPES)


def _argument(word: str) -> str:
    """Three layers read this, in turn: the file's escapes, the field codes, and the quoting."""
    if not re.fullmatch(r"[\w@+=:,./-]+", word, re.ASCII):
        word = '"' + re.sub(r'["`$\\]', r"\\\g<0>", word) + '"'
    return _string(word).replace("%", "%%")


def _exec(entry: DesktopEntry, verb: str) -> str:
    command = [*entry.command, verb, *(["--"] if entry.profile.startswith("-") else []), entry.profile]
    # Desktops look for the program before they undo `%%`.
    if entry.environment or "%" in command[0]:
        command = through_env(command, entry.environment)
    return "Exec=" + " ".join(map(_argument, command))


def render(entry: DesktopEntry) -> str:
    lines = [
        "[Desktop Entry]",
        "Type=Application",
        "Version=1.1",
        f"Name={_string(one_line(entry.title))}",
        "GenericName=Language model server",
        f"Comment={_string(one_line(entry.comment))}",
        f"Icon={_string(entry.icon)}",
        _exec(entry, "open"),
        "Terminal=false",
        "StartupNotify=false",
        "Categories=Utility;",
        "Keywords=LLM;AI;llama;chat;",
        f"Actions={';'.join(_ACTIONS)};",
    ]
    for verb, name in _ACTIONS.items():
        lines += ["", f"[Desktop Action {verb}]", f"Name={name}", _exec(entry, verb)]
    return sealed("\n".join([*lines, ""]))
