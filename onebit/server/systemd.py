"""Talking to systemd: sd_notify messages, and a socket that it has opened for us."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from onebit.errors import OnebitError, UsageError
from onebit.runtime.tasks import as_onebit_error

_FIRST_PASSED_DESCRIPTOR = 3
_LONGEST_STATUS = 900
"""systemd drops a message of over 4096 bytes."""


def _meant_for_us(variable: str) -> bool:
    return os.environ.pop(variable, str(os.getpid())) == str(os.getpid())


def activated_socket() -> socket.socket | None:
    count = os.environ.pop("LISTEN_FDS", "0")
    os.environ.pop("LISTEN_FDNAMES", None)
    if not _meant_for_us("LISTEN_PID") or count == "0":
        return None
    listener = socket.socket(fileno=_FIRST_PASSED_DESCRIPTOR)
    listener.set_inheritable(False)
    if count != "1" or listener.family not in (socket.AF_INET, socket.AF_INET6):
        raise UsageError(
            "onebit takes one TCP socket from systemd.", "Keep a single ListenStream= with a port."
        )
    return listener


class Notifier:
    """Does nothing outside systemd. It takes its variables out of the environment, so no child inherits them."""

    def __init__(self) -> None:
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        microseconds = os.environ.pop("WATCHDOG_USEC", "")
        self._watched = _meant_for_us("WATCHDOG_PID") and microseconds.isdecimal()
        self.beat_seconds = min(1.0, int(microseconds) / 3e6) if self._watched else 1.0
        self._status = ""
        # Opened now: were onebit short of descriptors later, systemd would take it for hung.
        self._link = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) if address else None

    def _send(self, message: str) -> bool:
        if self._link:
            with suppress(OSError):
                self._link.sendto(message.encode(errors="replace"), socket.MSG_DONTWAIT, self._address)
                return True
        return False

    def ready(self) -> None:
        self._send("READY=1")

    def status(self, text: str) -> None:
        if text != self._status and self._send("STATUS=" + " ".join(text.split())[:_LONGEST_STATUS]):
            self._status = text

    def reloading(self) -> None:
        self._send(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")

    @contextmanager
    def reporting_failure(self) -> Iterator[None]:
        """Leaves the reason for an exit in the unit's status line."""
        try:
            yield
        except (OnebitError, OSError) as caught:
            error = as_onebit_error(caught)
            self.status(f"Failed: {error.message} {error.hint}")
            raise error from None

    def stopping(self) -> None:
        self._send("STOPPING=1")

    def beat(self, busy: bool) -> None:
        """While a start, reload or stop is under way, onebit's own deadlines apply, so systemd's is put off."""
        if self._watched:
            self._send("WATCHDOG=1")
        if busy:
            self._send("EXTEND_TIMEOUT_USEC=30000000")
