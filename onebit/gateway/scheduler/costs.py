"""What computing and copying take on this machine, in seconds."""

from collections import deque
from dataclasses import dataclass, field

from onebit.plan.parking import Parking

_UNMEASURED_PREFILL = 500.0
_UNMEASURED_COPY = 1.5e9
# Below these, the time is mostly the request's own overhead.
_LEAST_TIMED_TOKENS = 128
_LEAST_TIMED_BYTES = 16 << 20
_CALL_SECONDS = 0.001
_CHECKPOINTS_A_TURN = 3


@dataclass(slots=True)
class Speed:
    """The best of the recent samples: the slower ones shared the engine with other requests."""

    unmeasured: float
    least_amount: int
    _samples: deque[float] = field(default_factory=lambda: deque(maxlen=16))
    per_second: float = field(init=False)

    def __post_init__(self) -> None:
        self.per_second = self.unmeasured

    def saw(self, amount: int, seconds: float) -> None:
        if amount >= self.least_amount and seconds > 0:
            self._samples.append(amount / seconds)
            self.per_second = max(self._samples)


@dataclass(slots=True)
class Costs:
    sizes: Parking
    prefill: Speed = field(default_factory=lambda: Speed(_UNMEASURED_PREFILL, _LEAST_TIMED_TOKENS))
    saving: Speed = field(default_factory=lambda: Speed(_UNMEASURED_COPY, _LEAST_TIMED_BYTES))
    restoring: Speed = field(default_factory=lambda: Speed(_UNMEASURED_COPY, _LEAST_TIMED_BYTES))

    def file_bytes(self, tokens: int, turns: int) -> int:
        sizes = self.sizes
        checkpoints = min(sizes.checkpoint_bytes, _CHECKPOINTS_A_TURN * max(turns, 1) * sizes.fixed_bytes)
        return sizes.fixed_bytes + checkpoints + sizes.token_bytes * tokens

    def compute(self, tokens: int) -> float:
        return tokens / self.prefill.per_second

    def save(self, tokens: int, turns: int) -> float:
        return _CALL_SECONDS + self.file_bytes(tokens, turns) / self.saving.per_second

    def restore(self, tokens: int, turns: int) -> float:
        return _CALL_SECONDS + self.file_bytes(tokens, turns) / self.restoring.per_second
