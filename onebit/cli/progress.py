"""Showing long work on stderr: a bar on a terminal, and elsewhere a line at every tenth."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from onebit.cli import output
from onebit.config.values import show_bytes

if TYPE_CHECKING:
    from rich.progress import Progress


class Display:
    def __init__(self, in_bytes: bool) -> None:
        self._in_bytes = in_bytes
        self._bar: Progress | None = None
        self._tenth = 0

    def step(self, text: str) -> None:
        self.close()
        output.note(text)

    def warn(self, text: str) -> None:
        self.close()
        output.warn(text)

    def progress(self, done: int, total: int) -> None:
        if sys.stderr.isatty():
            self._bar = self._bar or self._start_bar(done, total)
            self._bar.update(self._bar.task_ids[0], completed=done, total=total)
        elif total and (tenth := done * 10 // total) > self._tenth:
            self._tenth = tenth
            amounts = map(show_bytes if self._in_bytes else str, (done, total))
            output.note(f"  {done * 100 // total}% ({' of '.join(amounts)})")

    def _start_bar(self, done: int, total: int) -> "Progress":
        from rich import progress

        figures = (
            (progress.DownloadColumn(True), progress.TransferSpeedColumn(), progress.TimeRemainingColumn())
            if self._in_bytes
            else (progress.MofNCompleteColumn(), progress.TimeElapsedColumn())
        )
        bar = progress.Progress(progress.BarColumn(), *figures, console=output.console(stderr=True))
        bar.add_task("", completed=done, total=total)
        bar.start()
        return bar

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
        self._bar, self._tenth = None, 0


@contextmanager
def resumable(in_bytes: bool = False) -> Iterator[Display]:
    """TERM and HUP unwind as Ctrl-C does, so that no compiler is left running."""
    main = threading.current_thread() is threading.main_thread()
    fatal = [n for n in (signal.SIGTERM, signal.SIGHUP) if main and signal.getsignal(n) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, signal.default_int_handler)
    display = Display(in_bytes)
    try:
        yield display
    except KeyboardInterrupt:
        display.step("Stopped. The same command resumes.")
        raise
    finally:
        display.close()
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
