"""What a launcher entry and its actions do. Nobody sees their output, so failures become notifications."""

import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from onebit.config import folders
from onebit.config.files import locked
from onebit.errors import OnebitError, UsageError
from onebit.host import instances
from onebit.manage.service import desktop
from onebit.manage.service.environment import onebit_command
from onebit.manage.service.launcher_keeper import failure_of
from onebit.manage.service.owned import slug
from onebit.manage.service.setups import absolute_reference, short_name

_POLL_SECONDS = 0.1
_PATIENCE_SECONDS = 4
"""A start that takes longer is shown on the dashboard while it loads."""
_APPEAR_SECONDS = 300


def _title(profile: str) -> str:
    return f"{short_name(profile)} (onebit)"


def _file(profile: str, suffix: str) -> Path:
    return folders.state_dir() / "launcher" / f"{slug(short_name(profile))}.{suffix}"


@contextmanager
def _reported(profile: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        body = f"{error.message}\n{error.hint}" if isinstance(error, OnebitError) else str(error)
        desktop.notify(f"{_title(profile)} failed", body, urgent=True)
        raise


def _serving(profile: str) -> instances.Instance | None:
    """However it was started. One that serves this profile alone comes first."""
    name = short_name(profile).lower()
    found = [each for each in instances.running() if not each.trial and name in map(str.lower, each.profiles)]
    return min(found, key=lambda each: len(each.profiles), default=None)


def _dashboard(instance: instances.Instance) -> str:
    return f"{instance.url}/onebit/"


def _start(profile: str) -> subprocess.Popen[bytes]:
    words = (
        absolute_reference(profile),
        _title(profile),
        *(str(_file(profile, kind)) for kind in ("log", "failure")),
    )
    return subprocess.Popen(
        onebit_command(*words, module="onebit.manage.service.launcher_keeper"),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        start_new_session=True,
    )


def _await_record(profile: str, keeper: subprocess.Popen[bytes]) -> instances.Instance | None:
    deadline = time.monotonic() + _APPEAR_SECONDS
    while keeper.poll() is None:
        if instance := _serving(profile):
            return instance
        if time.monotonic() > deadline:
            keeper.terminate()
            raise OnebitError(
                f"The server opened no port in {_APPEAR_SECONDS} s.", "Try `onebit serve` in a terminal."
            )
        time.sleep(_POLL_SECONDS)
    return None


def _await_ready(instance: instances.Instance, keeper: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while keeper.poll() is None and not instance.is_ready() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def open_dashboard(profile: str) -> str:
    """Start the profile unless it runs, and show its dashboard, whose address is returned."""
    # The lock is held until the new server can be found, so a second click finds it.
    with _reported(profile), locked(_file(profile, "lock")):
        keeper = None
        if not (instance := _serving(profile)):
            keeper = _start(profile)
            instance = _await_record(profile, keeper)
    if keeper and instance:
        _await_ready(instance, keeper)
    if keeper and keeper.returncode is not None:
        # The keeper has shown a failure on the desktop already.
        stopped = OnebitError("The server was stopped before it was ready.", "Start it again.")
        raise failure_of(keeper.returncode, _file(profile, "failure")) or stopped
    assert instance
    with _reported(profile):
        desktop.show(_dashboard(instance))
    return _dashboard(instance)


def stop(profile: str) -> bool:
    """False when it was not running."""
    with _reported(profile):
        with locked(_file(profile, "lock")):
            instance = _serving(profile)
        if instance:
            instance.stop()
    desktop.notify(f"{_title(profile)} {'has stopped' if instance else 'is not running'}")
    return instance is not None


def show_log(profile: str) -> str:
    """The live log on the dashboard, or what the last server that a click started printed."""
    with _reported(profile):
        if instance := _serving(profile):
            target = f"{_dashboard(instance)}#log"
        elif (kept := _file(profile, "log")).exists():
            target = str(kept)
        else:
            raise UsageError(f"{short_name(profile)} is not running, and has left no log.", "Start it first.")
        desktop.show(target)
    return target
