"""Why an engine failed, in the same terms for every kind."""

import re
import signal
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from onebit.errors import EngineError, NotNowError, OnebitError

_GPU_CAUSES = ("device-lost", "gpu-fault", "no-gpu")


@dataclass(frozen=True)
class Failure:
    cause: str
    message: str
    hint: str = ""
    line: str | None = None
    retryable: bool = True

    def at_restart(self) -> "Failure":
        """A launch that has served can work, so a failure with no known cause is worth another try."""
        return replace(self, retryable=True) if self.cause in ("load-failed", "warm-up-failed") else self

    @property
    def text(self) -> str:
        return f"{self.message} ({self.cause}){f': {self.line}' if self.line else '.'}"

    def as_error(self, log: Path) -> OnebitError:
        return (NotNowError if self.retryable else EngineError)(
            self.text, f"{self.hint} The log is {log}.".strip()
        )


@dataclass(frozen=True)
class Sign:
    """A failure, and the patterns of the lines that show it."""

    cause: str
    patterns: tuple[str, ...]
    message: str
    hint: str
    retryable: bool = False
    load_only: bool = False
    """For a line that only says which file failed to load. The first error before it says why."""


@dataclass(frozen=True)
class Refusal:
    """Why the engine will never serve a request, although it answered with a server error."""

    message: str
    cause: str
    """The same for the record: it quotes nothing of the request."""


class EngineFaultError(Exception):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.text)
        self.failure = failure


KILLED = Failure(
    "killed",
    "The engine was killed by SIGKILL",
    "If you did not kill it, the kernel may have, for want of memory: see `dmesg`, and --memory-floor.",
)


def first_match(pattern: str, lines: Iterable[str]) -> str | None:
    return next((line.strip()[:400] for line in lines if re.search(pattern, line)), None)


def how_it_ended(status: int) -> str:
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


def worker_lost(endpoints: list[str]) -> Failure:
    return Failure(
        "worker-lost",
        f"The connection to worker {' and '.join(endpoints)} is lost",
        "Check the network, and that `onebit worker` runs there.",
    )


def needs_gpu_to_drain(failure: Failure) -> bool:
    return failure.cause in _GPU_CAUSES
