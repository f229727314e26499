"""A setup served for the length of a check, by a real `onebit serve` process on a free port."""

import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onebit.config.layers import Stack
from onebit.errors import OnebitError
from onebit.host import instances
from onebit.runtime.child import die_with_parent
from onebit.server.handover import read_failure, write_handover

ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_STOP_SECONDS = 30


@dataclass(frozen=True)
class Trial:
    instance: instances.Instance

    @property
    def url(self) -> str:
        """The gateway, on loopback and without a key."""
        return self.instance.url

    def status(self) -> dict[str, Any]:
        """The model's entry in `onebit status --json`: its plan, engine pid and socket, restarts and more."""
        entry: dict[str, Any] = self.instance.status()["models"][0]
        return entry

    def log(self) -> str:
        """What onebit and the engine have printed."""
        return self.instance.log.read_text(errors="replace")


@contextmanager
def _running(*words: str) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a onebit command, and stops it at the end.

    Signals wait until it has started, because Python drops a KeyboardInterrupt that comes during a fork.
    """
    tie_to_parent = die_with_parent()

    def in_child() -> None:
        tie_to_parent()
        signal.pthread_sigmask(signal.SIG_SETMASK, usual)

    with ExitStack() as cleanup:
        usual = signal.pthread_sigmask(signal.SIG_BLOCK, ENDING_SIGNALS)
        try:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "onebit", *words],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
                preexec_fn=in_child,
            )
            cleanup.callback(_stop, process)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, usual)
        yield process


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(_STOP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


@contextmanager
def trial(stack: Stack) -> Iterator[Trial]:
    """Yields once the setup serves, and raises the error that `serve` gave if it does not.

    `serve` bounds every step of its own start, so waiting for its verdict cannot hang.
    """
    with tempfile.TemporaryDirectory(prefix="onebit-trial-") as scratch:
        handover, failure = Path(scratch, "handover.json"), Path(scratch, "failure.json")
        write_handover(handover, stack)
        with _running("serve", "--handover", str(handover), "--failure-file", str(failure)) as process:
            instance = None
            while not (instance and instance.is_ready()):
                if process.poll() is not None:
                    raise read_failure(failure) or OnebitError(
                        f"The trial server ended with status {process.returncode}.",
                        "Try the options with `onebit serve`.",
                    )
                time.sleep(0.05)
                instance = instance or next((i for i in instances.running() if i.pid == process.pid), None)
            yield Trial(instance)
