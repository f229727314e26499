"""What a launcher entry and its actions do. Nobody sees their output, so failures become notifications.

Run as a program, this module is the keeper: the parent of a server that a click started, which reports its end.
"""

import signal
import subprocess
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from onebit.config import folders
from onebit.config.files import PRIVATE, locked, write_atomic
from onebit.errors import OnebitError, UsageError
from onebit.host import instances
from onebit.manage.service import desktop
from onebit.manage.service.owned import slug
from onebit.manage.service.setups import absolute_reference, short_name
from onebit.server.background import onebit_command, read_failure, spawn, wait_for

_PORT_SECONDS = 300
_READY_SECONDS = 4
"""A start that takes longer is shown on the dashboard while it loads."""
_KEPT_LINES = 2000
_LONGEST_LINE = 4096
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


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


def _failure_of(status: int, failure_file: Path) -> OnebitError | None:
    """Why a server ended with this status. None if it was only stopped."""
    if status == 0 or -status in _STOP_SIGNALS or status - 128 in _STOP_SIGNALS:
        return None
    how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
    unexplained = OnebitError(f"The server {how}.", 'The launcher\'s "Show the log" has its last lines.')
    return read_failure(failure_file) or unexplained


def _keep(reference: str, title: str, log: Path, failure_file: Path) -> int:
    """Runs the server to its end, saves its last lines, and shows a failure on the desktop."""
    failure_file.unlink(missing_ok=True)
    command = onebit_command("serve", "--failure-file", str(failure_file), "--profile", reference)
    server = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: server.terminate())
    assert server.stdout
    pipe = server.stdout
    printed = b"".join(deque(iter(lambda: pipe.readline(_LONGEST_LINE), b""), _KEPT_LINES))
    status = server.wait()
    with suppress(OSError):
        write_atomic(log, printed, PRIVATE)
    if not (error := _failure_of(status, failure_file)):
        return 0
    desktop.notify(f"{title} failed", f"{error.message}\n{error.hint}", urgent=True)
    return error.exit_code


def _start_keeper(profile: str) -> tuple[subprocess.Popen[bytes], instances.Instance | None]:
    """Waits until the server has its port. There is no instance if it ended before that."""
    files = (str(_file(profile, kind)) for kind in ("log", "failure"))
    command = onebit_command(absolute_reference(profile), _title(profile), *files, module=__spec__.name)
    keeper = spawn(command, cwd="/")
    instance = wait_for(keeper, lambda: _serving(profile), _PORT_SECONDS)
    if not instance and keeper.poll() is None:
        keeper.terminate()
        raise OnebitError(
            f"The server opened no port in {_PORT_SECONDS} s.", "Try `onebit serve` in a terminal."
        )
    return keeper, instance


def open_dashboard(profile: str) -> str:
    """Start the profile unless it runs, and show its dashboard, whose address is returned."""
    # The lock is held until the new server can be found, so a second click finds it.
    with _reported(profile), locked(_file(profile, "lock")):
        keeper = None
        if not (instance := _serving(profile)):
            keeper, instance = _start_keeper(profile)
    if keeper and instance:
        wait_for(keeper, instance.is_ready, _READY_SECONDS)
    if keeper and keeper.returncode is not None:
        # The keeper has shown a failure on the desktop already.
        stopped = OnebitError("The server was stopped before it was ready.", "Start it again.")
        raise _failure_of(keeper.returncode, _file(profile, "failure")) or stopped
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


if __name__ == "__main__":
    sys.exit(_keep(sys.argv[1], sys.argv[2], Path(sys.argv[3]), Path(sys.argv[4])))
