"""What the scheduler is told about a request, and what it reports back. None of it is HTTP."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from onebit.config.keys import OWNER, Key, Role
from onebit.engines.usage import Usage


class Caller(NamedTuple):
    role: Role = Role.ANONYMOUS
    key: Key | None = None
    key_number: int | None = None
    """From 1, in the order in which the server came to know its keys."""
    user: str | None = None
    """The end user whom the client names. It may be an address, so it stays out of logs and records."""

    @property
    def key_id(self) -> str:
        return self.key.id if self.key else OWNER

    def may_see(self, key_id: str) -> bool:
        """Whether another key's records and usage are open to it."""
        return self.role >= Role.ADMIN or key_id == self.key_id


class Task(Enum):
    """What a request has the model do. Each takes a slot."""

    GENERATE = auto()
    EMBED = auto()
    SCORE = auto()
    AUDIO = auto()


@dataclass(slots=True, eq=False)
class RequestStats:
    """The scheduler's part of a request's record."""

    caller: Caller = field(default_factory=Caller)
    usage: Usage = field(default_factory=Usage)
    load_seconds: float = 0.0
    """Spent waiting for the model to load or restart."""
    queue_seconds: float = 0.0
    """Spent waiting for a slot, and for the slot's cache to be made ready."""
    slot: int | None = None
    conversation: str | None = None
    """The short name under which the status lists it among the slots."""
    cache: str | None = None
    """Where its cached tokens came from, or why it had few, in a few words."""
    computed_ahead: int = 0
    """Tokens of its shared prefix that onebit had computed just before. The engine reports them as reused."""
