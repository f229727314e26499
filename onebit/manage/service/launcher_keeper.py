"""The parent of a server that a click started. With no terminal to print on, it reports the end itself."""

import signal
import subprocess
import sys
from collections import deque
from contextlib import suppress
from pathlib import Path

from onebit.config.files import write_atomic
from onebit.errors import OnebitError
from onebit.manage.service import desktop
from onebit.manage.service.environment import onebit_command
from onebit.server.background import read_failure

_KEPT_LINES = 2000
_LONGEST_LINE = 4096
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def failure_of(status: int, failure_file: Path) -> OnebitError | None:
    """Why a server ended with this status. None if it was only stopped."""
    if status == 0 or -status in _STOP_SIGNALS or status - 128 in _STOP_SIGNALS:
        return None
    how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
    unexplained = OnebitError(f"The server {how}.", 'The launcher\'s "Show the log" has its last lines.')
    return read_failure(failure_file) or unexplained


def keep(profile: str, title: str, log: Path, failure_file: Path) -> int:
    """Runs the server to its end, saves its last lines, and shows a failure on the desktop."""
    failure_file.unlink(missing_ok=True)
    command = onebit_command("serve", "--failure-file", str(failure_file), "--profile", profile)
    server = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: server.terminate())
    assert server.stdout
    pipe = server.stdout
    printed = b"".join(deque(iter(lambda: pipe.readline(_LONGEST_LINE), b""), _KEPT_LINES))
    status = server.wait()
    with suppress(OSError):
        write_atomic(log, printed, 0o600)
    if not (error := failure_of(status, failure_file)):
        return 0
    desktop.notify(f"{title} failed", f"{error.message}\n{error.hint}", urgent=True)
    return error.exit_code


if __name__ == "__main__":
    sys.exit(keep(sys.argv[1], sys.argv[2], Path(sys.argv[3]), Path(sys.argv[4])))
