"""Making, installing and removing launcher entries."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from onebit.errors import OnebitError, UsageError
from onebit.manage.service import environment, owned
from onebit.manage.service.desktop import ICON
from onebit.manage.service.owned import one_line, sealed
from onebit.manage.service.setups import (
    Caution,
    Selection,
    check_key,
    folders_needed_on_path,
    short_name,
    summarise,
)
from onebit.manage.service.unit_files import through_env
from onebit.server.background import onebit_command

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


def parse(text: str) -> DesktopEntry:
    """Undoes `render`. An entry that was edited beyond recognition raises ValueError."""
    escaped = {escape: chr(character) for character, escape in _ESCAPES.items()}

    def value(key: str) -> str:
        line = "".join(re.findall(rf"^{key}=(.*)", text, re.MULTILINE)[:1])
        return re.sub(r"\\.", lambda found: escaped.get(found[0], found[0]), line)

    found = re.findall(r'"((?:\\.|[^"\\])*)"|(\S+)', value("Exec").replace("%%", "%"))
    *words, profile = (re.sub(r"\\(.)", r"\1", quoted or plain) for quoted, plain in found)
    python, verb = words.index("-P") - 1, words.index("open")
    variables = dict(word.split("=", 1) for word in words[1:python])
    return DesktopEntry(
        value("Name"), value("Comment"), value("Icon"), words[python:verb], profile, variables
    )


def _data_home() -> Path:
    return owned.xdg_folder("XDG_DATA_HOME", ".local/share")


def entry_path(profile: str) -> Path:
    return _data_home() / "applications" / f"onebit-{owned.slug(short_name(profile))}.desktop"


def entry_paths() -> list[Path]:
    return sorted((_data_home() / "applications").glob("onebit-*.desktop"))


def _icon_path() -> Path:
    return _data_home() / "icons/hicolor/scalable/apps/onebit.svg"


def render_entry(profile: str) -> tuple[str, list[Caution]]:
    summary = summarise(Selection((profile,)), plan=False)
    name, variables = short_name(summary.profiles[0]), environment.carried()
    if folders_needed_on_path(summary):
        # All of it, since a click also starts the browser, which may lie anywhere on the user's PATH.
        variables["PATH"] = os.environ["PATH"]
    entry = DesktopEntry(
        title=f"{name} (onebit)",
        comment=summary.description or f"Serve {name} and open its dashboard",
        icon=str(_icon_path()),
        command=onebit_command("launcher"),
        profile=summary.profiles[0],
        environment=variables,
    )
    return render(entry), check_key(summary)


def _planning_cautions(profile: str) -> list[Caution]:
    try:
        summarise(Selection((profile,)), plan=True)
    except OnebitError as error:
        return [Caution(f"As things are, a click will fail: {error.message}", error.hint)]
    return []


def install(profile: str, force: bool = False) -> tuple[list[Path], list[Caution]]:
    """The files written, and cautions. An icon that the user put in our place is used as it is."""
    text, about_keys = render_entry(profile)
    path = entry_path(profile)
    if not force:
        owned.check_is_ours(path, "Move it away, or add --force.")
    cautions, written = _planning_cautions(profile) + about_keys, [path]
    if owned.state(_icon_path()) in ("absent", "ours"):
        owned.write(_icon_path(), sealed(ICON.read_text(), xml=True))
        written.append(_icon_path())
    owned.write(path, text)
    return written, cautions


def uninstall(profile: str, force: bool = False) -> list[Path]:
    """The icon goes with the last entry."""
    path = entry_path(profile)
    if not os.path.lexists(path):
        raise UsageError(
            f"There is no launcher entry for {profile}: {path} does not exist.",
            f"onebit's entries are the files onebit-*.desktop in {path.parent}.",
        )
    if not force:
        owned.check_is_ours(path, "Remove it yourself, or add --force.")
    path.unlink()
    with suppress(UsageError):
        if not entry_paths() and owned.state(_icon_path()) == "ours":
            _icon_path().unlink()
            return [path, _icon_path()]
    return [path]
