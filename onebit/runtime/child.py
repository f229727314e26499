"""One child process, in its own process group, that cannot outlive onebit; and when one is started again."""

import asyncio
import ctypes
import errno
import fcntl
import os
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import psutil

from onebit.engines.faults import Failure
from onebit.errors import EngineError, NotNowError, is_own_shortage
from onebit.host.process_memory import family_of

_PR_SET_PDEATHSIG = 1
_LONGEST_LINE = 2000
_KILL_SECONDS = 10
_PIPE_BYTES = 1 << 20
_READ_SECONDS = 0.1
_STEADY_SECONDS = 60


def die_with_parent() -> Callable[[], None]:
    """A `preexec_fn`. The kernel watches the thread that starts the child, so use the main one."""
    prctl, parent = ctypes.CDLL(None).prctl, os.getpid()

    def arrange() -> None:
        prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
        if os.getppid() != parent:
            os._exit(1)

    return arrange


def _bytes_taken_in(pid: int) -> int:
    taken = 0
    with suppress(psutil.Error, OSError, ValueError, AttributeError):
        process = psutil.Process(pid)
        taken = process.memory_info().rss
        counters = process.io_counters()
        taken = max(taken, counters.read_bytes, counters.read_chars)
    return taken


class Child:
    def __init__(
        self,
        argv: Sequence[str],
        env: Mapping[str, str],
        on_line: Callable[[str], None],
        log_filter: Callable[[str], str | None],
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._on_line = on_line
        self._partial = b""
        self._log_filter = log_filter
        self.tail: deque[str] = deque(maxlen=200)
        self.bytes_printed = 0
        """Not lines: a progress bar, as of a download, ends none."""
        self.exited: asyncio.Future[int] = self._loop.create_future()
        """The exit status, negative for a signal. By then all its output has been read."""
        try:
            self._process = subprocess.Popen(
                argv,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                umask=0o077,
                preexec_fn=die_with_parent(),
            )
        except OSError as error:
            message = f"Cannot run {argv[0]}: {error.strerror}."
            if is_own_shortage(error) or error.errno == errno.ETXTBSY:
                raise NotNowError(message, "See `ulimit -a`, and the machine's free memory.") from None
            raise EngineError(message, "Run `onebit doctor`.") from None
        self.pid = self._process.pid
        assert self._process.stdout
        self._pipe = self._process.stdout
        os.set_blocking(self._pipe.fileno(), False)
        with suppress(OSError):
            fcntl.fcntl(self._pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        try:
            threading.Thread(target=self._await_exit, daemon=True).start()
        except RuntimeError:
            self.send(signal.SIGKILL)
            self._pipe.close()
            raise NotNowError(
                f"Cannot watch {argv[0]}: no thread can be started.", "See `ulimit -a`."
            ) from None
        self._timer = self._loop.call_later(_READ_SECONDS, self._poll)

    def _poll(self) -> None:
        """The engine prints ten lines a request. Waking for each would show in every request's latency."""
        self._timer = self._loop.call_later(_READ_SECONDS, self._poll)
        self.read()

    def read(self) -> bool:
        try:
            data = b"" if self._pipe.closed else os.read(self._pipe.fileno(), _PIPE_BYTES)
        except BlockingIOError:
            return False
        self.bytes_printed += len(data)
        *lines, partial = (self._partial + (data or b"\n")).split(b"\n")
        self._partial = partial[:_LONGEST_LINE]
        for line in filter(None, lines):
            if text := self._log_filter(line[:_LONGEST_LINE].decode(errors="replace")):
                self.tail.append(text)
                self._on_line(text)
        return bool(data)

    def _await_exit(self) -> None:
        # Not reaping yet keeps the id ours, so that signalling its group can hit no bystander.
        with suppress(ChildProcessError):
            os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._reap)

    def _reap(self) -> None:
        self.send(signal.SIGKILL)
        for _ in range(64):
            if not self.read():
                break
        self._timer.cancel()
        self._pipe.close()
        self.exited.set_result(self._process.wait())

    def send(self, number: signal.Signals) -> None:
        if not self.exited.done():
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, number)

    async def stop(self, grace: float) -> bool:
        """False if it survives SIGKILL, as a task that is stuck in a GPU driver does."""
        try:
            if grace and not self.is_stopped():
                self.send(signal.SIGTERM)
                await asyncio.wait([self.exited], timeout=grace)
        finally:
            self.send(signal.SIGKILL)
        await asyncio.wait([self.exited], timeout=_KILL_SECONDS)
        return self.exited.done()

    def _family(self) -> list[int]:
        try:
            return family_of(self.pid)
        except OSError:
            return [self.pid]

    def is_stopped(self) -> bool:
        """Whether it, or a process that it started, has been stopped by a signal."""
        for pid in self._family():
            with suppress(psutil.Error, OSError):
                if psutil.Process(pid).status() == psutil.STATUS_STOPPED:
                    return True
        return False

    def bytes_taken_in(self) -> int:
        """What it and its descendants have read or mapped: the only sign of progress during a silent load."""
        return sum(map(_bytes_taken_in, self._family()))

    def connections(self) -> list[Any]:
        try:
            return psutil.Process(self.pid).net_connections("tcp4")
        except psutil.Error:
            return []

    def peers(self) -> set[tuple[str, int]]:
        """The TCP peers to which it has an open connection."""
        return {tuple(each.raddr) for each in self.connections() if each.status == psutil.CONN_ESTABLISHED}

    def listens_on(self, port: int) -> bool:
        return any(
            each.status == psutil.CONN_LISTEN and each.laddr.port == port for each in self.connections()
        )


class Restarts:
    """Counts failures in a row. A process that did some work, or ran for a while, begins a new row."""

    def __init__(self, steady_seconds: float = _STEADY_SECONDS) -> None:
        self._steady_seconds = steady_seconds
        self._started_at = time.monotonic()
        self.in_a_row = 0

    def started(self) -> None:
        self._started_at = time.monotonic()

    def allows(self, failure: Failure, most: int, did_work: bool = False) -> bool:
        """Counts this failure, and says whether to start again."""
        was_steady = did_work or time.monotonic() - self._started_at > self._steady_seconds
        self.in_a_row = 1 if was_steady else self.in_a_row + 1
        return failure.retryable and self.in_a_row <= most

    def describe(self, failure: Failure, most: int) -> str:
        return f"{failure.text} Restart {self.in_a_row} of at most {most}."

    @property
    def pause_seconds(self) -> float:
        return min(0.25 * 2.0 ** min(self.in_a_row, 16), 30.0)
