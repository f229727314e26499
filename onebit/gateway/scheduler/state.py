"""The small state that the scheduler decides on: what each slot holds, and what is parked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from onebit.gateway.scheduler.costs import Costs
from onebit.gateway.scheduler.fingerprint import UNKNOWN, Fingerprint

BYTES_A_TOKEN = 4
"""A guess, for text that the engine has not counted yet."""


@dataclass(frozen=True, slots=True, eq=False)
class Cached:
    """Text that has been computed, in a slot or parked."""

    content: Fingerprint = UNKNOWN
    tokens: int = 0
    used: int = 0
    """The number of the request that last used it."""
    used_at: float = 0.0

    @property
    def is_start(self) -> bool:
        """Whether it is tools and a system prompt alone, with nobody's turns."""
        return bool(self.content.marks) and not self.content.turns

    def reusable(self, wanted: Fingerprint, rewinds: bool) -> int:
        """How many of its tokens would spare computing `wanted`."""
        own = self.content
        if wanted.extends(own):
            return self.tokens
        shared = own.shared_marks(wanted)
        if not rewinds:
            # It can go back only to a checkpoint, and only that before its last message is sure to be there.
            before_last = own.turn_marks[-2] if own.turns > 1 else len(own.marks)
            shared = before_last if shared >= before_last else 0
        return self.tokens * own.bytes_in(shared) // own.size if shared else 0


EMPTY = Cached()


@dataclass(frozen=True, slots=True)
class Loss:
    """What became of a conversation that is no longer anywhere."""

    fate: str
    used: int


@dataclass(frozen=True, slots=True, eq=False)
class Need:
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
    steerable: bool = True
    """False when the engine will choose the slot, by its own rule."""
    copyable: bool = True
    """False when its cache must neither come from a file nor go to one."""


@dataclass(eq=False, slots=True)
class Slot:
    id: int
    cached: Cached = EMPTY
    copyable: bool = True
    scales: int | None = 0
    """After how many changes of the adapters' scales its cache was computed. None if with a request's own."""
    user: Need | None = None
    """The request that has it now."""
    winding_down: bool = False
    """Its client has left, and the engine is finishing a batch."""


@dataclass(slots=True)
class State:
    slots: list[Slot]
    pool: int | None
    """The tokens of a pool that the slots share. None when each has its own."""
    costs: Costs
    parked: Sequence[Cached] = ()
    coming: list[Cached] = field(default_factory=list)
    """Being parked, or computed to be shared."""
    lost: Mapping[bytes, Loss] = field(default_factory=dict)
    """By each conversation's last mark."""
    most_parked_bytes: int = 0
    """The largest file that there is room for. 0 when nothing can be parked."""

    @property
    def idle(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.user is None]

    @property
    def running(self) -> set[Need]:
        return {slot.user for slot in self.slots if slot.user}

    def loss_of(self, content: Fingerprint) -> Loss | None:
        """Finds the latest turn of this conversation that was lost."""
        ends = (content.marks[count - 1] for count in reversed(content.turn_marks) if count)
        return next((self.lost[mark] for mark in ends if mark in self.lost), None)
