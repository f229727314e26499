"""The one way to run work in the background, so that no exception is lost."""

import asyncio
import traceback
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from onebit.errors import OnebitError, from_os_error

T = TypeVar("T")


def describe_bug(error: BaseException) -> str:
    """Names an exception and where it was raised. Its message is left out, since it may quote a prompt."""
    frames = traceback.extract_tb(error.__traceback__)
    ours = [each for each in frames if "/onebit/" in each.filename] or frames
    place = f" at {ours[-1].filename.rpartition('/onebit/')[2]}:{ours[-1].lineno}" if ours else ""
    return f"Unexpected {type(error).__name__}{place}. This is a bug in onebit."


def as_onebit_error(error: Exception) -> OnebitError:
    """Gives what to tell the user about any exception."""
    if isinstance(error, OnebitError):
        return error
    if isinstance(error, OSError) and error.errno:
        return from_os_error(error)
    return OnebitError(describe_bug(error))


def now() -> float:
    """By the clock that the loop's timeouts use."""
    return asyncio.get_running_loop().time()


async def first_of(*works: Awaitable[Any]) -> None:
    """Runs them until one ends, and cancels the rest. Of those that ended together, the first named counts."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
            task.add_done_callback(lambda done: done.cancelled() or done.exception())


class Changes:
    """Wakes whoever waits for an object's next change. A change that nobody waits for costs nothing."""

    def __init__(self) -> None:
        self._next: asyncio.Future[None] | None = None

    def next(self) -> "asyncio.Future[None]":
        """All waiters share it, so pass it to `asyncio.wait`, which never cancels it."""
        self._next = self._next or asyncio.get_running_loop().create_future()
        return self._next

    async def wait(self) -> None:
        await asyncio.wait([self.next()])

    def notify(self) -> None:
        if self._next:
            self._next.set_result(None)
            self._next = None


class Tasks:
    """Keeps its tasks alive, and reports each one that ends in anything but an OnebitError.

    An OnebitError is an answer for whoever awaits the task, and is logged where it arises.
    """

    def __init__(self, report: Callable[[str], None]) -> None:
        self._report = report
        self._running: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._ended)
        return task

    def repeat(self, seconds: float, step: Callable[[], object]) -> None:
        """Runs `step` after every pause of `seconds`, whatever it raises. A lasting error is reported once."""

        async def run() -> None:
            reported = None
            while True:
                await asyncio.sleep(seconds)
                try:
                    if isinstance(pending := step(), Awaitable):
                        await pending
                    reported = None
                except Exception as error:
                    message = as_onebit_error(error).message
                    if message != reported:
                        self._report(message)
                    reported = message

        self.spawn(run())

    def _ended(self, task: "asyncio.Task[Any]") -> None:
        self._running.discard(task)
        error = None if task.cancelled() else task.exception()
        if isinstance(error, Exception) and not isinstance(error, OnebitError):
            self._report(as_onebit_error(error).message)

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()
