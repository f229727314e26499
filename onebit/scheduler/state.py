"""The small state that the scheduler decides on: what each slot holds, and what is parked."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

from onebit.plan.values import Parking
from onebit.scheduler.fingerprint import UNKNOWN, Fingerprint
from onebit.scheduler.request import Caller

_UNMEASURED_PREFILL = 500.0
_UNMEASURED_COPY = 1.5e9
# Below these, the time is mostly the request's own overhead.
_LEAST_TIMED_TOKENS = 128
_LEAST_TIMED_BYTES = 16 << 20
_CALL_SECONDS = 0.001
_CHECKPOINTS_A_TURN = 3
SECOND_TURN_PROBABILITY = 0.5
"""That a first turn gets a second, or a shared prefix a second conversation. Titles and one-off questions do not."""
HALF_LIFE_SECONDS = 300
"""Of the chance that a silent conversation goes on."""
BYTES_A_TOKEN = 4
"""A guess, for text that the engine has not counted yet."""
Party = str | tuple[str, str | None]
"""Who takes turns with others."""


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
        elif amount >= self.least_amount // 4 and seconds > 0 and not self._samples:
            self.per_second = min(amount / seconds, self.unmeasured)  # Rough, but better than the guess.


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


@dataclass(frozen=True, slots=True, eq=False)
class Cached:
    """Text that has been computed, in a slot or parked."""

    content: Fingerprint = UNKNOWN
    tokens: int = 0
    used: int = 0
    """The number of the request that last used it."""
    used_at: float = 0.0

    @property
    def is_shared_prefix(self) -> bool:
        """Whether it is tools and a system prompt alone, with nobody's turns."""
        return bool(self.content.marks) and not self.content.turns

    @property
    def return_probability(self) -> float:
        return 1.0 if self.content.turns > 1 else SECOND_TURN_PROBABILITY

    def reusable(self, wanted: Fingerprint, sizes: Parking) -> int:
        """How many of its tokens would spare computing `wanted`."""
        own = self.content
        if wanted.extends(own):
            return self.tokens
        if not (shared := own.shared_marks(wanted)):
            return 0

        def tokens_in(marks: int) -> int:
            return self.tokens * own.bytes_in(min(marks, len(own.marks))) // own.size

        if sizes.rewinds:
            return tokens_in(shared)
        # It can go back only to a checkpoint. Two are sure to be there: before its last message, and near its end.
        before_last = own.turn_marks[-2] if own.turns > 1 else own.prefix_marks
        near_end = self.tokens - sizes.checkpoint_before_end
        if (
            shared > before_last and tokens_in(shared + 1) >= near_end
        ):  # They part somewhere within the next mark.
            return max(near_end, tokens_in(before_last))
        return tokens_in(before_last) if own.turns > 1 and shared >= before_last else 0


EMPTY = Cached()


@dataclass(frozen=True, slots=True)
class Eviction:
    """What became of a conversation that is no longer anywhere."""

    reason: str
    used: int


@dataclass(frozen=True, slots=True, eq=False)
class SlotRequest:
    """What a request asks of the scheduler."""

    number: int
    """Its place in the order of arrival."""
    arrived_at: float = 0.0
    content: Fingerprint = UNKNOWN
    slots: int = 1
    tokens: int = 0
    """Room in a shared pool, for its prompt and its longest answer."""
    asked_slot: int | None = None
    """The client's own choice."""
    can_pin_slot: bool = True
    """False when the engine will choose the slot, by its own rule."""
    copyable: bool = True
    """False when its cache must neither come from a file nor go to one."""
    caller: Caller = field(default_factory=Caller)
    may_take_any_slot: bool = False
    """True when onebit cannot be sure which slots the engine gives it, and another key's prompt may lie there."""

    @property
    def parties(self) -> tuple[Party, Party]:
        """Its key, and its end user within that key."""
        return self.caller.key_id, (self.caller.key_id, self.caller.user)


@dataclass(eq=False, slots=True)
class Slot:
    id: int
    cached: Cached = EMPTY
    copyable: bool = True
    scales: int | None = 0
    """After how many changes of the adapters' scales its cache was computed. None if with a request's own."""
    request: SlotRequest | None = None
    """The one that is running in it."""
    winding_down: bool = False
    """Its client has left, and the engine is finishing a batch."""
    reads_until: float = 0.0
    """When its request's prompt should have been computed."""
    key_ids: set[str] = field(default_factory=set)
    """The keys whose tokens may be in it. There are two until the engine is known to have replaced them."""


@dataclass(slots=True)
class State:
    slots: list[Slot]
    pool: int | None
    """The tokens of a pool that the slots share. None when each has its own."""
    costs: Costs
    parked: Sequence[Cached] = ()
    pending_caches: list[Cached] = field(default_factory=list)
    """Caches that will soon be at hand: being parked, or being computed as a shared prefix."""
    evicted: Mapping[bytes, Eviction] = field(default_factory=dict)
    """By each conversation's last mark."""
    most_parked_bytes: int = 0
    """The largest file that there is room for. 0 when nothing can be parked."""
    unused_prefixes: int = 0
    """Shared prefixes that were parked lately, and that no second conversation has used."""
    long_prompt_seconds: float | None = None
    """On an engine that fills its batches from the lowest slot up, a prompt of this long holds others up."""
    last_start: dict[Party, float] = field(default_factory=dict)
    """When each of those who wait last got a slot."""
    now: float = 0.0

    @property
    def idle(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.request is None]

    @property
    def running(self) -> set[SlotRequest]:
        return {slot.request for slot in self.slots if slot.request}

    def has_room_to_park(self, slot: Slot) -> bool:
        size = self.costs.file_bytes(slot.cached.tokens, slot.cached.content.turns)
        return slot.copyable and slot.scales == 0 and len(slot.key_ids) < 2 and size <= self.most_parked_bytes

    def has_seen(self, prefix: Fingerprint, but_in: SlotRequest) -> bool:
        """Whether another conversation has begun with it."""
        running = (each.content for each in self.running if each is not but_in)
        held = (each.content for each in chain((slot.cached for slot in self.slots), self.parked))
        return any(content.extends(prefix) for content in chain(running, held))

    def eviction_of(self, content: Fingerprint) -> Eviction | None:
        """Finds the latest turn of this conversation that was lost."""
        ends = (content.marks[count - 1] for count in reversed(content.turn_marks) if count)
        return next((self.evicted[mark] for mark in ends if mark in self.evicted), None)
