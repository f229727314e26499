"""The parent of a server that a click started. With no terminal to print on, it reports the end itself."""

import json
import os
import signal
import subprocess
import sys
from collections import deque
from contextlib import suppress
from pathlib import Path

from onebit.config.files import write_atomic
from onebit.desktop import session
from onebit.desktop.environment import onebit_command
from onebit.errors import OnebitError, error_for_exit

_KEPT_LINES = 2000
_LONGEST_LINE = 4096
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def _failure(status: int, printed: str) -> OnebitError:
    _, found, last = ("\n" + printed).rpartition("\nerror: ")
    if found and status > 0:
        message, _, hint = last.strip().partition("\n")
        return error_for_exit(status)(message, hint)
    how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
    return OnebitError(f"The server {how}.", 'The launcher\'s "Show the log" has its last lines.')


def keep(profile: str, title: str, log: Path) -> int:
    """Lasts as long as the server. A failure goes to the desktop, and to stdout for the click that waits."""
    server = subprocess.Popen(
        onebit_command("serve", "--profile", profile), stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: server.terminate())
    assert server.stdout
    pipe = server.stdout
    printed = b"".join(deque(iter(lambda: pipe.readline(_LONGEST_LINE), b""), _KEPT_LINES))
    status = server.wait()
    with suppress(OSError):
        write_atomic(log, printed, 0o600)
    if status == 0 or -status in _STOP_SIGNALS or status - 128 in _STOP_SIGNALS:
        return 0
    error = _failure(status, printed.decode(errors="replace"))
    session.notify(f"{title} failed", f"{error.message}\n{error.hint}", urgent=True)
    os.write(1, json.dumps(error.to_json()).encode())
    return error.exit_code


if __name__ == "__main__":
    sys.exit(keep(sys.argv[1], sys.argv[2], Path(sys.argv[3])))
