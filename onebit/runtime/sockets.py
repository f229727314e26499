"""The files of private sockets, which must stay reachable when their folder is removed, as at a logout."""

import itertools
import os
import re
from contextlib import suppress
from pathlib import Path

from onebit.config import folders
from onebit.host import instances

_numbers = itertools.count()


class SocketFile:
    """A listening socket cannot be given a new file. But a descriptor of the old file outlives its removal,
    and a link to that descriptor under /proc leads to the same socket."""

    def __init__(self) -> None:
        self._name = f"{os.getpid()}-{next(_numbers)}.sock"
        self._descriptor: int | None = None
        self.path = folders.socket_dir() / self._name

    def prepare(self) -> Path:
        """Gives a free path to listen on, in a folder that exists."""
        self.remove()
        self.path = folders.socket_dir() / self._name
        self.path.unlink(missing_ok=True)
        return self.path

    def keep_reachable(self) -> bool:
        """Call it often while something listens. True when the file was gone, and `path` leads there again."""
        if self._descriptor is None:
            with suppress(OSError):
                self._descriptor = os.open(self.path, os.O_PATH)
            return False
        if os.path.lexists(self.path):
            return False
        path = folders.socket_dir() / self._name
        path.symlink_to(f"/proc/{os.getpid()}/fd/{self._descriptor}")
        self.path = path
        return True

    def remove(self) -> None:
        with suppress(OSError):
            self.path.unlink()
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


def remove_stale_sockets() -> None:
    """Removes the sockets, records and links that a killed onebit left behind."""
    for path in folders.socket_dir().iterdir():
        found = re.fullmatch(r"(\d+)-\w+\.(sock|json|link)", path.name)
        if found and not instances.start_mark(int(found[1])):
            path.unlink(missing_ok=True)
