"""What a kind of engine must say about itself, and what it is given to say it with."""

import json
import socket
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import orjson

from onebit.builds.store import EngineRecord
from onebit.config.layers import Stack
from onebit.engines.capabilities import TemplateAbility
from onebit.engines.faults import Failure, Refusal
from onebit.engines.slots import SlotAbility
from onebit.errors import OnebitError
from onebit.models.chosen import Chooser
from onebit.plan.values import Notice, Plan

LOOPBACK = "127.0.0.1"
_MOST_TRIES = 100
NO_ANSWER = 0
"""In place of an HTTP status: the engine did not answer."""
NOT_ASKED = -1
"""In place of an HTTP status: onebit lacked a descriptor or memory. That says nothing about the engine."""


@dataclass(frozen=True)
class Port:
    number: int

    def __str__(self) -> str:
        return f"{LOOPBACK}:{self.number}"


Address = Path | Port
_given_out: deque[int] = deque(maxlen=256)


def free_port() -> Port:
    """Finds a port that is free now, and that no other engine of ours, which may still be loading, was given."""
    for _ in range(_MOST_TRIES):
        if (number := _unused_number()) not in _given_out:
            break
    _given_out.append(number)
    return Port(number)


def _unused_number() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


class NoAnswerError(Exception):
    """The engine did not answer one of onebit's own requests."""


class UnservableError(OnebitError):
    """A request that this kind of engine cannot serve. The client gets the status, the message and the fields."""

    def __init__(self, status: int, message: str, **fields: Any) -> None:
        super().__init__(message)
        self.status, self.fields = status, fields


class RunningEngine(Protocol):
    """A running engine, as far as its kind may use it."""

    plan: Plan

    async def call(self, path: str, body: Any = None, *, timeout: float) -> tuple[int, Any]:
        """Sends onebit's own request. Gives the status, and the JSON or text. See also NO_ANSWER and NOT_ASKED."""

    async def ask(self, path: str, document: dict[str, Any], *, timeout: float) -> tuple[int, Any]:
        """Like `call`, but fitted to the kind and translated, as a client's request would be."""


@dataclass
class EngineAnswer:
    status: int
    headers: list[tuple[str, str]]
    body: AsyncIterator[bytes]


class Exchange(Protocol):
    """One request at an engine, as far as its translator may use it."""

    def note_progress(self) -> None:
        """Says that the engine has written a token."""

    async def send_again(self, body: bytes) -> EngineAnswer:
        """Sends the request once more, with another body, after the engine has refused it."""


class Translator(Protocol):
    """Turns one answer into the form that the gateway reads, before the gateway sees it.

    In that form a stream's events end with a blank line, and a whole stream with its API's last event. Its first
    event comes only once the prompt has been read, and it has no comments. What a request cost is in `timings`.
    """

    @property
    def silent_tokens(self) -> int:
        """The most tokens that the engine may write without sending anything."""

    async def translate(self, answer: EngineAnswer, exchange: Exchange) -> EngineAnswer:
        """It, and the body that it gives, raise NoAnswerError if the engine's answer is not whole."""


@dataclass(slots=True, weakref_slot=True)
class EngineRequest:
    """A request as the engine will get it. The dialect makes it; the kind and the scheduler may change it."""

    path: str
    """With its query string."""
    document: dict[str, Any]
    encoded: bytes | None
    """The document's bytes, while it is still as the client sent it."""
    translator: Translator | None = None

    @property
    def route(self) -> str:
        return self.path.partition("?")[0]

    def update(self, fields: dict[str, Any]) -> None:
        self.replace(self.document | fields)

    def replace(self, document: dict[str, Any]) -> None:
        self.document, self.encoded = document, None

    @property
    def body(self) -> bytes:
        if self.encoded is None:
            try:
                self.encoded = orjson.dumps(self.document)
            except TypeError:  # orjson writes less nesting than it reads.
                self.encoded = json.dumps(self.document).encode()
        return self.encoded


@dataclass(frozen=True)
class SlotProgress:
    """How far the request in one busy slot has come."""

    task: object
    read: int
    decoded: int


@dataclass(frozen=True)
class EngineToAdd:
    """What `onebit engine add` was given."""

    name: str
    binary: str | None = None
    command: str | None = None
    family: str | None = None


class TokenCounter(Protocol):
    async def count(self, engine: RunningEngine, request: EngineRequest) -> int | None:
        """Counts the request's longest prompt exactly. None if it cannot be counted. Raises NoAnswerError."""


class Kind(ABC):
    """Holds no state: one object serves every engine of its kind."""

    name: str
    reports_progress = False
    """Whether `progress` works. If not, the engine is judged by its streams, and is left alone while idle."""
    counter: TokenCounter | None = None
    slots: SlotAbility | None = None
    """Set where a request can be given a slot, and a slot can be saved."""
    templates: TemplateAbility | None = None
    """Set where the engine can show what its chat template makes of a conversation."""

    @abstractmethod
    def inspect(self, asked: EngineToAdd) -> EngineRecord:
        """Checks a program that the user built or installed, and makes its record."""

    @abstractmethod
    def plan(self, stack: Stack, strict: bool) -> Plan:
        """Strict is for a start. Otherwise a missing engine, GPU or worker is a warning."""

    def preview(self, stack: Stack, choose: Chooser) -> Plan | None:
        """Plans from the headers that `choose` reads on the hub. None for a kind that needs the files."""
        return None

    def replan(self, plan: Plan) -> Plan:
        """The same model on the same engine and GPU, by the numbers that the devices have now."""
        return plan

    def address(self, socket: Path) -> Address:
        """Chooses where one start is to listen. `socket` is a private path that it may use."""
        return socket

    @abstractmethod
    def command(self, plan: Plan, address: Address) -> list[str]:
        """The plan's argv, with the address to listen on."""

    def settings_to_log_placement(self, plan: Plan) -> dict[str, Any]:
        """Further settings that make the engine print what it put on the GPU."""
        return {}

    def log_filter(self) -> Callable[[str], str | None]:
        """Makes a filter for one process's output, which takes out what it quotes of requests."""
        return lambda line: line

    @abstractmethod
    async def is_loaded(self, engine: RunningEngine) -> bool: ...

    @abstractmethod
    async def try_request(self, engine: RunningEngine, timeout: float) -> tuple[int, Any]:
        """Sends the smallest request that makes the model compute."""

    async def progress(self, engine: RunningEngine, timeout: float) -> list[SlotProgress] | None:
        """The busy slots. None when the engine does not say."""
        return None

    async def is_responsive(self, engine: RunningEngine, timeout: float) -> bool | None:
        """Whether it answers a request that it would answer however busy it is. None if there is no such request."""
        return None

    async def metrics(self, engine: RunningEngine) -> str:
        """The engine's own figures, in Prometheus's text format."""
        return ""

    async def has_page(self, engine: RunningEngine) -> bool:
        """Whether the engine has a web page of its own at `/`."""
        return False

    @abstractmethod
    def recognise(self, lines: Iterable[str], on_gpu: bool = True) -> Failure | None:
        """Names the failure that these lines of output show, if any."""

    @abstractmethod
    def explain_exit(self, status: int, lines: Iterable[str], served: bool, on_gpu: bool) -> Failure: ...

    def missing_gpu(self, plan: Plan, lines: Iterable[str]) -> Failure | None:
        """For an engine that has loaded: whether its output shows that it runs without the planned GPU."""
        return None

    def load_warnings(self, plan: Plan, lines: Iterable[str]) -> list[Notice]:
        """For an engine that has loaded: what its output shows that it does otherwise than planned."""
        return []

    def refusal(self, plan: Plan, message: str) -> Refusal | None:
        """Reads the message of an answer with a status of 500 or more. None unless the request is at fault."""
        return None

    def fit_request(self, plan: Plan, request: EngineRequest) -> None:  # noqa: B027 (most kinds need nothing)
        """Changes a request, or gives it a translator, where this kind would trip. Raises UnservableError."""
