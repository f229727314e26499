"""What is older than the installed onebit. `status`, `doctor` and `upgrade` all ask here, so it must be quick."""

import os
import pwd
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from onebit.builds import store
from onebit.builds.moved_pins import is_old
from onebit.errors import OnebitError
from onebit.host import instances
from onebit.manage.service import launcher, owned, systemd, unit_files
from onebit.server.background import onebit_command


@dataclass(frozen=True)
class OldFile:
    """A unit or a launcher entry."""

    path: Path
    stored: str
    text: str
    """What this onebit writes for the same options and variables."""
    edited: bool
    manager: systemd.Manager | None


@dataclass(frozen=True)
class Outdated:
    engines: list[store.EngineRecord]
    files: list[OldFile]
    servers: list[instances.Instance]

    def lines(self) -> list[str]:
        return [
            *(f"Engine {each.name} is behind its pin or its patches." for each in self.engines),
            *(f"{each.path} is not as the installed onebit writes it." for each in self.files),
            *(
                f"The server on port {each.port} is not running the installed onebit."
                for each in self.servers
            ),
        ]


def _with_this_onebit(command: Sequence[str]) -> list[str]:
    """Raises ValueError for a command that onebit did not write."""
    python, *words = command
    if words[:3] != onebit_command()[1:]:
        raise ValueError(command)
    now = onebit_command(*words[3:])
    # `python` and `python3` of one environment are the same.
    return list(command) if Path(python).parent == Path(now[0]).parent and os.path.exists(python) else now


def _if_old(path: Path, text: str, manager: systemd.Manager | None) -> Iterator[OldFile]:
    """An edited file keeps its seal, which tells what it was. An edit of an option is in `text` too."""
    seal, *lines = text.split("\n")
    stored, edited = path.read_text(), owned.state(path) == "edited"
    if seal not in stored and not (edited and set(lines) <= set(stored.split("\n"))):
        yield OldFile(path, stored, text, edited, manager)


def _is_mine(unit: unit_files.Unit) -> bool:
    """A system unit may be that of another user's installation."""
    if not unit.account or os.geteuid() == 0:
        return True
    with suppress(KeyError):
        if unit.account.user == pwd.getpwuid(os.geteuid()).pw_name:
            return True
    return Path(unit.command[0]).parent == Path(sys.executable).parent


def installed_units() -> Iterator[tuple[systemd.Manager, unit_files.Unit]]:
    """Gives each unit that onebit wrote, as this onebit would write it."""
    for manager in map(systemd.find_manager, (False, True)):
        for path in filter(owned.has_seal, sorted(manager.folder.glob("*.service"))):
            with suppress(OSError, ValueError):
                files = filter(owned.has_seal, (path, path.with_suffix(".socket")))
                unit = unit_files.parse(path.stem, "\n".join(each.read_text() for each in files))
                command = _with_this_onebit(unit.command)
                reload = [*command[:4], "reload", "--pid"] if command[4:5] == ["serve"] else []
                if _is_mine(unit):
                    yield manager, replace(unit, command=command, reload_command=reload)


def _files() -> Iterator[OldFile]:
    for manager, unit in installed_units():
        with suppress(OnebitError, OSError):
            for name, text in unit_files.render(unit).items():
                yield from _if_old(manager.folder / name, text, manager)
    for path in filter(owned.has_seal, launcher.entry_paths()):
        with suppress(OnebitError, ValueError):
            entry = launcher.parse(path.read_text())
            text = launcher.render(replace(entry, command=_with_this_onebit(entry.command)))
            yield from _if_old(path, text, None)


def find() -> Outdated:
    """What cannot be read is passed over: `doctor` has other checks for damage."""
    engines = []
    with suppress(OnebitError, OSError):
        current = store.current_names().values()
        engines = [each for each in store.list_engines() if each.name in current and is_old(each)]
    servers = [
        each for each in instances.running() if not each.trial and each.code != instances.installed_code()
    ]
    return Outdated(engines, list(_files()), servers)
