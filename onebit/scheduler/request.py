"""What the scheduler is told about a request, and what it reports back. None of it is HTTP."""

from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import NamedTuple

from onebit.engines.usage import Usage


class Role(IntEnum):
    """Each may do all that those before it may."""

    ANONYMOUS = auto()
    """Has no valid key, on a server that asks for one."""
    USER = auto()
    ADMIN = auto()
    OWNER = auto()
    """Came through the private socket."""


class Caller(NamedTuple):
    role: Role = Role.ANONYMOUS
    key: int | None = None
    """The place of its key among the server's, from 1."""
    user: str | None = None
    """The end user whom the client names. It may be an address, so it stays out of logs and records."""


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
    cache: str | None = None
    """Where its cached tokens came from, or why it had few, in a few words."""
    computed_ahead: int = 0
    """Tokens of its shared prefix that onebit had computed just before. The engine reports them as reused."""
