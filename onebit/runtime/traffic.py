"""What its requests have shown of one engine's flags. A patched engine adapts by itself; another needs a restart."""

from collections import deque
from dataclasses import dataclass, field
from statistics import median
from typing import Any, NamedTuple

from onebit.engines.usage import Usage
from onebit.plan.values import Limits, Notice

_ENOUGH_ANSWERS, _ENOUGH_TOKENS = 4, 1024
_USELESS_SHARE = 0.1
"""Of the tokens written. A draft costs more time than it saves with so few."""
_ENOUGH_PROMPTS = 3
_TOLERATED_PAUSES = 1.5


class Correction(NamedTuple):
    settings: dict[str, Any]
    notice: Notice


@dataclass
class Traffic:
    _answers: deque[tuple[float, float, float]] = field(default_factory=lambda: deque(maxlen=32))
    """Tokens written, drafted and accepted."""
    _prefill_speeds: deque[float] = field(default_factory=lambda: deque(maxlen=8))
    _has_paused_a_stream: bool = False

    def add(self, usage: Usage, limits: Limits, beside_others: bool) -> None:
        if usage.completion_tokens > 1:
            self._answers.append(
                (usage.completion_tokens, usage.figure("draft_n"), usage.figure("draft_n_accepted"))
            )
        if usage.computed_tokens >= limits.batch_size and (seconds := usage.prefill_seconds):
            self._prefill_speeds.append(usage.computed_tokens / seconds)
            self._has_paused_a_stream |= beside_others

    def useless_draft(self) -> Correction | None:
        written, drafted, accepted = (sum(each[at] for each in self._answers) for at in range(3))
        if len(self._answers) < _ENOUGH_ANSWERS or written < _ENOUGH_TOKENS:
            return None
        costs_little = 2 * drafted < written  # As an n-gram lookup that finds nothing does.
        if costs_little or accepted >= _USELESS_SHARE * written:
            return None
        message = (
            f"The engine was restarted without its draft, which gave only {accepted:.0f} of the last "
            f"{written:.0f} tokens and so slowed every answer."
        )
        hint = "`onebit reload` brings the draft back. To leave it out for good, use --spec none."
        return Correction({"spec": "none"}, Notice("draft-dropped", message, hint))

    def long_pauses(self, limits: Limits, max_pause: float) -> Correction | None:
        if (
            not (limits.least_batch_size and self._has_paused_a_stream)
            or len(self._prefill_speeds) < _ENOUGH_PROMPTS
        ):
            return None
        speed = median(self._prefill_speeds)
        power_of_two = 1 << (max(int(speed * max_pause), 1).bit_length() - 1)
        batch = max(power_of_two, limits.least_batch_size)
        if batch >= limits.batch_size or limits.batch_size / speed <= _TOLERATED_PAUSES * max_pause:
            return None
        message = (
            f"The engine was restarted with a batch of {batch} tokens, since one of {limits.batch_size} "
            f"paused streams for {limits.batch_size / speed:.1f} s."
        )
        hint = f"To start that way, use --batch-size {batch}. To keep the larger batch, raise --max-pause."
        return Correction({"batch_size": batch}, Notice("batch-lowered", message, hint))
