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

from onebit.host import journal
from onebit.host.journal import Priority

MAX_BYTES = 8 << 20
BACKUPS = 3
_BACKLOG = 10000
_CONTROL = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0a-\x1f\x7f-\x9f\ud800-\udfff]")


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
    """Opens its file again after any trouble, so that the log goes on once a full disk has room."""

    def __init__(self, path: Path, on_trouble: Callable[[str], None]) -> None:
        self._on_trouble, self._has_failed = on_trouble, False
        super().__init__(path, maxBytes=MAX_BYTES, backupCount=BACKUPS, delay=True)

    def _open(self):  # type: ignore[no-untyped-def]
        os.makedirs(os.path.dirname(self.baseFilename), exist_ok=True)
        return open(
            self.baseFilename, "a", encoding="utf-8", opener=lambda path, flags: os.open(path, flags, 0o600)
        )

    def append(self, text: str) -> None:
        if self.stream and not os.path.exists(self.baseFilename):
            self._drop_stream()
        try:
            self.emit(makeLogRecord({"msg": text}))
            self._has_failed = False
        except OSError as error:
            self._drop_stream()
            if not self._has_failed:
                self._on_trouble(f"The log loses lines. {self.baseFilename}: {error.strerror}.")
            self._has_failed = True

    def _drop_stream(self) -> None:
        stream, self.stream = self.stream, None
        if stream:
            with suppress(OSError):
                stream.close()

    def handleError(self, record: object) -> None:
        raise  # logging calls this from its own `except`.


class Log:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.recent: deque[str] = deque(maxlen=1000)
        self._journal = journal.reads_stderr()
        self._stderr = _Sink(lambda line: os.write(2, f"{line}\n".encode()))
        self._stdout = _Sink(lambda line: os.write(1, f"{line}\n".encode()))
        self._file = _Sink(_PrivateFile(path, self._warn_on_stderr).append)

    def _to_stderr(self, text: str, priority: Priority) -> None:
        self._stderr.put(f"<{priority:d}>{text}" if self._journal else f"{time.strftime('%H:%M:%S')} {text}")

    def _warn_on_stderr(self, text: str) -> None:
        self._to_stderr(f"warning: {_CONTROL.sub(' ', text)}", Priority.WARNING)

    def _write(self, text: str, priority: Priority | None) -> None:
        text = _CONTROL.sub(" ", text).rstrip()
        self.recent.append(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}")
        self._file.put(self.recent[-1])
        if priority:
            self._to_stderr(text, priority)

    def info(self, text: str) -> None:
        self._write(text, Priority.INFO)

    def warning(self, text: str) -> None:
        self._write(f"warning: {text}", Priority.WARNING)

    def error(self, text: str) -> None:
        self._write(f"failure: {text}", Priority.ERROR)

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
