"""When a process that failed is started again, and when onebit gives up. Engines and workers share this."""

import time

from onebit.kinds.faults import Failure

_STEADY_SECONDS = 60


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
