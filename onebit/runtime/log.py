"""The instance's log: a rotated file and stderr, each behind its own thread, so no reader can block serving."""

import os
import queue
import re
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from logging import makeLogRecord
from logging.handlers import RotatingFileHandler
from pathlib import Path

MAX_BYTES = 8 << 20
BACKUPS = 3
_BACKLOG = 10000
_CONTROL = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0a-\x1f\x7f-\x9f\ud800-\udfff]")
_INFO, _WARNING, _ERROR = 6, 4, 3


class _Sink:
    """Drops lines rather than wait, and says how many."""

    def __init__(self, write: Callable[[str], object]) -> None:
        self._write = write
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._dropped = 0
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def put(self, line: str) -> None:
        if self._lines.qsize() >= _BACKLOG:
            self._dropped += 1
            return
        if self._dropped:
            self._lines.put(f"({self._dropped} lines were dropped, because they were not read in time)")
            self._dropped = 0
        self._lines.put(line)

    def _run(self) -> None:
        closed = False
        while not closed:
            batch = [self._lines.get()]
            batch += [self._lines.get() for _ in range(min(self._lines.qsize(), 500))]
            closed = None in batch
            if lines := [line for line in batch if line is not None]:
                with suppress(OSError):
                    self._write("\n".join(lines))

    def close(self) -> None:
        self._lines.put(None)
        self._thread.join(1)


class _PrivateFile(RotatingFileHandler):
    def _open(self):  # type: ignore[no-untyped-def]
        return open(
            self.baseFilename, "a", encoding="utf-8", opener=lambda path, flags: os.open(path, flags, 0o600)
        )

    def handleError(self, record: object) -> None:
        """A full disk must not stop the server, or fill stderr with tracebacks."""


def _stderr_is_journal() -> bool:
    try:
        found = os.fstat(2)
    except OSError:
        return False
    return os.environ.get("JOURNAL_STREAM") == f"{found.st_dev}:{found.st_ino}"


class Log:
    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path = path
        self.recent: deque[str] = deque(maxlen=1000)
        file = _PrivateFile(path, maxBytes=MAX_BYTES, backupCount=BACKUPS)
        self._file = _Sink(lambda line: file.emit(makeLogRecord({"msg": line})))
        self._stderr = _Sink(lambda line: os.write(2, f"{line}\n".encode()))
        self._stdout = _Sink(lambda line: os.write(1, f"{line}\n".encode()))
        self._journal = _stderr_is_journal()

    def _write(self, text: str, priority: int | None) -> None:
        text = _CONTROL.sub(" ", text).rstrip()
        now = time.strftime("%Y-%m-%d %H:%M:%S")
        self.recent.append(f"{now} {text}")
        self._file.put(self.recent[-1])
        if priority:
            self._stderr.put(f"<{priority}>{text}" if self._journal else f"{now[11:]} {text}")

    def info(self, text: str) -> None:
        self._write(text, _INFO)

    def warning(self, text: str) -> None:
        self._write(f"warning: {text}", _WARNING)

    def error(self, text: str) -> None:
        self._write(f"failure: {text}", _ERROR)

    def detail(self, text: str) -> None:
        """For the file alone: the engine's own lines, and commands."""
        self._write(text, None)

    def announce(self, text: str) -> None:
        """Lines for the user, on stdout."""
        self._stdout.put("\n".join(_CONTROL.sub(" ", line) for line in text.split("\n")))

    def close(self) -> None:
        self._stdout.close()
        self._file.close()
        self._stderr.close()
