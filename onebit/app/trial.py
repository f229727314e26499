"""A setup served for the length of a check, by a real `onebit serve` process on a free port."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onebit.app import instances
from onebit.app.handover import write_handover
from onebit.config.layers import Stack
from onebit.errors import OnebitError, error_for_exit
from onebit.runtime.child import die_with_parent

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
def trial(stack: Stack) -> Iterator[Trial]:
    """Yields once the setup serves, and raises the error that `serve` gave if it does not.

    `serve` bounds every step of its own start, so waiting for its verdict cannot hang.
    """
    with tempfile.TemporaryDirectory(prefix="onebit-trial-") as scratch:
        handover, errors = Path(scratch, "handover.json"), Path(scratch, "stderr")
        write_handover(handover, stack)
        with errors.open("wb") as stderr:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "onebit", "serve", "--handover", str(handover)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=stderr,
                start_new_session=True,
                preexec_fn=die_with_parent(),
            )
        instance = None
        try:
            while not (instance and instance.is_ready()):
                if process.poll() is not None:
                    raise _failure(process.returncode, errors.read_text(errors="replace"))
                time.sleep(0.05)
                instance = instance or next((i for i in instances.running() if i.pid == process.pid), None)
            yield Trial(instance)
        finally:
            process.terminate()
            try:
                process.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def _failure(exit_code: int, stderr: str) -> OnebitError:
    _, found, last = ("\n" + stderr).rpartition("\nerror: ")
    if not found:
        return OnebitError(
            f"The trial server ended with status {exit_code}.", "Try the options with `onebit serve`."
        )
    message, _, hint = last.strip().partition("\n")
    return error_for_exit(exit_code)(message, hint)
