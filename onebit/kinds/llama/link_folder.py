"""The one folder in which an engine may open slot files, when its plan names none."""

import os
from functools import cache
from pathlib import Path

from onebit.config import folders
from onebit.plan.values import Plan


@cache
def _descriptor() -> int:
    return os.open("/", os.O_PATH)


def link_folder() -> Path:
    """Gives a path that never changes, and makes it lead to the sockets' folder as that is now.

    An engine is told the path once, at its start. A logout removes the folder, and a login may bring it back.
    """
    ours = _descriptor()
    current = os.open(folders.socket_dir(), os.O_PATH)
    os.dup2(current, ours, inheritable=False)
    os.close(current)
    return Path(f"/proc/{os.getpid()}/fd/{ours}")


def launch_flags(plan: Plan) -> list[str]:
    """The engine saves slots only within one folder. Unless the plan names one, it is this one."""
    parking = plan.parking
    return ["--slot-save-path", str(link_folder())] if parking.possible and not parking.folder else []
