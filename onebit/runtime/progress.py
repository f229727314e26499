"""How long a working engine has shown no progress, and how much of that its work explains. It is told the time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from onebit.engines.running import SlotProgress
from onebit.runtime.engine import ActiveRequest, Engine

_SLOWDOWN = 4
_FASTEST_ASSUMED = 50.0
_UNSEEN_SPEED = 10.0
_TOKENIZED_BYTES_A_SECOND = 250_000
_UNSEEN_TOKEN_SECONDS = 0.5
_LEAST_TOKEN_SECONDS = 0.02
_LONGEST_TOKEN_SECONDS = 2.0
"""A longer gap in a stream is a tool call that was held back, or another request's prompt."""


@dataclass(frozen=True)
class Round:
    """What the watchdog saw in one round."""

    now: float
    saw_output: bool
    slots: list[SlotProgress] | None = None


@dataclass(frozen=True)
class Silence:
    seconds: float
    explained: float


def prefill_allowance(tokens: int, speeds: Sequence[float]) -> float:
    """Seconds that a prompt may take without a sign of life: at a quarter of the slowest speed seen."""
    return tokens / min(min(speeds, default=_UNSEEN_SPEED) / _SLOWDOWN, _FASTEST_ASSUMED)


def writing_allowance(tokens: int, gaps: Sequence[float]) -> float:
    """Seconds that an answer may take which shows nothing meanwhile: at half the speed of recent streams."""
    if not tokens or not gaps:
        return tokens * _UNSEEN_TOKEN_SECONDS
    usual_gap = sum(min(gap, _LONGEST_TOKEN_SECONDS) for gap in gaps) / len(gaps)
    return tokens * max(2 * usual_gap, _LEAST_TOKEN_SECONDS)


def _computing(engine: Engine) -> list[ActiveRequest]:
    return [each for each in engine.requests if each.slots and not each.waits_on_client]


class BySlots:
    """For an engine that reports its slots. They move after every batch, so the longest silence is one batch."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._positions: dict[Any, tuple[int, int]] = {}
        self._decoding: set[Any] = set()
        self._output_at = self._moved_at = 0.0
        self._unread = 0

    def _observe(self, slots: list[SlotProgress], now: float) -> None:
        positions = {slot.task: (slot.read, slot.decoded) for slot in slots}
        if positions != self._positions:
            earlier = {task: self._positions[task] for task in positions if task in self._positions}
            read = sum(positions[task][0] - before[0] for task, before in earlier.items())
            if read >= 32:
                self._engine.saw_prefill(read, now - self._moved_at)
            advanced = {task for task, before in earlier.items() if positions[task][1] > before[1]}
            self._decoding = (self._decoding & positions.keys()) | advanced
            self._positions, self._moved_at, self._unread = positions, now, 0

    def silence_after(self, seen: Round) -> Silence:
        engine, work, slots = self._engine, _computing(self._engine), seen.slots
        if seen.saw_output:
            self._output_at = seen.now
        if slots is not None:
            self._observe(slots, seen.now)
        if slots == [] and not work:
            self._moved_at, self._unread = seen.now, 0
        if slots is None or len(self._decoding) < max(len(work), len(self._positions)):
            self._unread = max(self._unread, sum(each.unread_tokens for each in (*work, *engine.abandoned)))
        batch = prefill_allowance(min(self._unread, engine.plan.limits.batch_size), engine.prefill_speeds)
        # A prompt reaches no slot until all of it is tokenized, even one that is far too long.
        tokenizing = self._unread / _TOKENIZED_BYTES_A_SECOND
        return Silence(seen.now - max(self._moved_at, self._output_at), tokenizing + batch)


class ByStreams:
    """For any other engine. A stream shows nothing until its prompt is read, perhaps after everyone else's."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._last_round_at = self._silent_since = 0.0
        self._unread = 0
        self._spent_writing = 0.0

    def _prompt_tokens(self, work: ActiveRequest) -> int:
        """A chat's prompt fits the context. A request for embeddings may hold any number of texts."""
        plan = self._engine.plan
        if plan.mode != "chat":
            return work.unread_tokens
        return min(work.unread_tokens, plan.limits.longest_context)

    def silence_after(self, seen: Round) -> Silence:
        engine = self._engine
        work = [*_computing(engine), *engine.abandoned]
        if seen.saw_output:
            engine.unanswered_seconds, self._unread = 0, 0
        elif work:
            engine.unanswered_seconds += seen.now - self._last_round_at
        if seen.saw_output or not work:
            self._silent_since, self._spent_writing = seen.now, 0
        self._last_round_at, seconds = seen.now, seen.now - self._silent_since

        # The engine may finish reading the prompt of a client that has left, so only output lowers the count.
        self._unread = max(self._unread, sum(map(self._prompt_tokens, work)))
        # Silence that an answer has explained stays explained when its client leaves.
        writing = writing_allowance(engine.silent_tokens, engine.token_gaps)
        self._spent_writing = max(self._spent_writing, min(seconds, writing))
        reading = prefill_allowance(self._unread, engine.prefill_speeds)
        return Silence(seconds, reading + max(writing, self._spent_writing))
