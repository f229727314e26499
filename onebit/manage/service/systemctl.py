"""A systemd manager: where its units lie, and what onebit asks of it when it is running."""

import os
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

from onebit.errors import OnebitError
from onebit.manage.service.owned import xdg_folder

_DEADLINE = 600
_NOT_LOADED = 5
"""What `systemctl stop` exits with for a unit that is too broken to be running."""


@dataclass(frozen=True)
class Manager:
    system: bool
    folder: Path
    running: bool

    def _argv(self, *args: str, program: str = "systemctl") -> list[str]:
        return [program, *(() if self.system else ("--user",)), *args]

    def as_typed(self, *args: str, program: str = "systemctl") -> str:
        """A command for the user to type."""
        return ("sudo " if self.system else "") + shlex.join(self._argv(*args, program=program))

    def run(self, *args: str) -> None:
        """Runs systemctl. Does nothing without a running manager, as in an image that is being built."""
        if not self.running:
            return
        words = self._argv(*args)
        try:
            done = subprocess.run(
                words, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=_DEADLINE
            )
            failed = done.returncode not in (0, _NOT_LOADED)
            problem = failed and (done.stderr.strip() or f"status {done.returncode}")
        except (OSError, subprocess.TimeoutExpired) as error:
            problem = str(error)
        if problem:
            raise OnebitError(f"`{shlex.join(words)}` failed: {problem}", "Mend that, and run this again.")

    def links_to(self, unit: Path) -> list[Path]:
        """What `systemctl enable` made."""
        links = self.folder.glob(f"*.wants/{unit.name}")
        return [link for link in links if link.is_symlink() and link.resolve() == unit.resolve()]


def find_manager(system: bool) -> Manager:
    if system:
        return Manager(True, Path("/etc/systemd/system"), os.path.isdir("/run/systemd/system"))
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    running = bool(runtime) and os.path.exists(f"{runtime}/systemd/private")
    return Manager(False, xdg_folder("XDG_CONFIG_HOME", ".config") / "systemd/user", running)
