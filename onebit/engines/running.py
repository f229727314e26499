"""What a kind of engine is given to work with: an address, a running engine, and a request for it."""

import socket
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from onebit.errors import NotNowError, OnebitError
from onebit.plan.values import Plan
from onebit.wire import dumps

LOOPBACK = "127.0.0.1"
LIMIT_KEYS = ("n_predict", "max_completion_tokens", "max_tokens")
"""The fields that limit an answer, strongest first."""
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


@dataclass(frozen=True)
class Upload:
    """The body of a request that is a form with one file."""

    file_name: str
    content: bytes
    fields: dict[str, Any]


class NoAnswerError(Exception):
    """The engine did not answer one of onebit's own requests."""


class UnservableError(OnebitError):
    """A request that this engine cannot serve. The client gets the status, the message and the fields."""

    def __init__(self, status: int, message: str, **fields: Any) -> None:
        super().__init__(message)
        self.status, self.fields = status, fields


def context_exceeded(tokens: int, context: int, at_least: bool = False) -> UnservableError:
    """In llama-server's own words and fields, which clients look for."""
    size = f"at least {tokens}" if at_least else tokens
    message = f"request ({size} tokens) exceeds the available context size ({context} tokens)"
    return UnservableError(
        400, message, type="exceed_context_size_error", n_prompt_tokens=tokens, n_ctx=context
    )


class RunningEngine(Protocol):
    """A running engine, as far as its kind may use it."""

    plan: Plan

    async def call(self, path: str, body: Any = None, *, timeout: float) -> tuple[int, Any]:
        """Sends onebit's own request. Gives the status, and the JSON or text. See also NO_ANSWER and NOT_ASKED."""

    async def ask(self, path: str, document: dict[str, Any], *, timeout: float) -> tuple[int, Any]:
        """Like `call`, but fitted to the kind and translated, as a client's request would be."""


async def ask_json(engine: RunningEngine, path: str, body: Any = None, *, timeout: float) -> dict[str, Any]:
    """Empty when the engine lacks the route or rejects the request. Raises NoAnswerError and NotNowError."""
    status, answer = await engine.call(path, body, timeout=timeout)
    if status == NO_ANSWER:
        raise NoAnswerError
    if status == NOT_ASKED:
        raise NotNowError(answer)
    return answer if status == 200 and isinstance(answer, dict) else {}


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
    """A request as the engine will get it. The API makes it; the kind and the scheduler may change it."""

    path: str
    """With its query string."""
    document: dict[str, Any]
    encoded: bytes | None
    """The document's bytes, while it is still as the client sent it."""
    translator: Translator | None = None
    content_type: str = ""
    key_id: str | None = None
    """Of a key other than the owner's, for a kind whose server keeps its own prompt cache."""

    @property
    def route(self) -> str:
        return self.path.partition("?")[0]

    @property
    def is_chat(self) -> bool:
        """Whether its prompt is made by the chat template."""
        return self.route.endswith("/chat/completions")

    def update(self, fields: dict[str, Any]) -> None:
        self.replace(self.document | fields)

    def replace(self, document: dict[str, Any]) -> None:
        self.document, self.encoded = document, None

    @property
    def body(self) -> bytes:
        if self.encoded is None:
            self.encoded = dumps(self.document)
        return self.encoded


def prompts_in(document: dict[str, Any]) -> list[Any]:
    """A completion may carry several prompts. A list with a number in it is one prompt of token ids."""
    prompt = document.get("prompt")
    is_batch = isinstance(prompt, list) and prompt and not any(isinstance(each, int) for each in prompt)
    return list(document["prompt"]) if is_batch else [prompt]


@dataclass(frozen=True)
class SlotProgress:
    """How far the request in one busy slot has come."""

    task: object
    read: int
    decoded: int
