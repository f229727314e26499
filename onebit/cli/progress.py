"""Showing long work on stderr: a bar on a terminal, and elsewhere a line at every tenth."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from onebit.cli import output
from onebit.config.values import show_bytes

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID


class _Bars:
    """The bars on the terminal. Rich allows one live display at a time, so all work shares this one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._live: Progress | None = None
        self._tasks: dict[str, TaskID] = {}

    def show(self, label: str, done: int, total: int, figures: str) -> None:
        from rich import progress

        with self._lock:
            if not self._live:
                self._live = progress.Progress(
                    "{task.description}",
                    progress.BarColumn(),
                    "{task.fields[figures]}",
                    progress.TimeRemainingColumn(),
                    console=output.console(stderr=True),
                    transient=True,
                    redirect_stdout=False,
                )
                self._live.start()
            if label not in self._tasks:
                self._tasks[label] = self._live.add_task(label, completed=done, total=total, figures=figures)
            self._live.update(self._tasks[label], completed=done, total=total, figures=figures)

    def remove(self, label: str) -> None:
        with self._lock:
            if self._live and label in self._tasks:
                self._live.remove_task(self._tasks.pop(label))
                if not self._tasks:
                    self._live.stop()
                    self._live = None


_BARS = _Bars()


class Display:
    """The progress of one piece of work. Several may run at once, each in its thread."""

    def __init__(self, label: str, show_amount: Callable[[int], str] = str) -> None:
        self._label, self._show_amount = label, show_amount
        self._tenth = 0
        self._is_closed = False

    def step(self, text: str) -> None:
        self._clear()
        output.note(text)

    def warn(self, text: str) -> None:
        self.step(f"warning: {text}")

    def progress(self, done: int, total: int) -> None:
        if self._is_closed:  # By the main thread, which is the only one that gets Ctrl-C.
            raise KeyboardInterrupt
        figures = f"{self._show_amount(done)} of {self._show_amount(total)}"
        if sys.stderr.isatty():
            _BARS.show(self._label, done, total, figures)
        elif total and (tenth := done * 10 // total) > self._tenth:
            self._tenth = tenth
            output.note(f"  {self._label} {done * 100 // total}% ({figures})")

    def _clear(self) -> None:
        _BARS.remove(self._label)
        self._tenth = 0

    def close(self) -> None:
        self._is_closed = True
        self._clear()


def of_download() -> Display:
    return Display("download", show_bytes)


@contextmanager
def resumable(display: Display | None = None) -> Iterator[Display]:
    """TERM and HUP unwind as Ctrl-C does, so that no compiler is left running. By default it shows a build."""
    main = threading.current_thread() is threading.main_thread()
    fatal = [n for n in (signal.SIGTERM, signal.SIGHUP) if main and signal.getsignal(n) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, signal.default_int_handler)
    display = display or Display("build")
    try:
        yield display
    except KeyboardInterrupt:
        display.step("Stopped. The same command resumes.")
        raise
    finally:
        display.close()
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
