"""A conversation with a running server."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import httpx

from onebit import wire
from onebit.errors import NotNowError, OnebitError, UsageError

# The gateway sends keep-alive frames while a stream waits, so this much silence means that it is gone.
_TIMEOUT = httpx.Timeout(10, read=300)
_SEE_LOG = "See `onebit status` and `onebit logs`."

Listener = Callable[[str, bool], None]
"""Takes each piece of text, and whether it is reasoning."""


@dataclass(frozen=True)
class Answer:
    model: str
    content: str
    reasoning: str
    finish_reason: str | None
    prompt_tokens: int | None
    completion_tokens: int | None
    tokens_per_second: float | None
    ttft_seconds: float | None


def _failure(document: dict[str, Any] | None, status: int) -> OnebitError:
    """An error inside a stream, whose own status is 200, may name another as its code."""
    error = wire.error_fields(document)
    if status == 200 and isinstance(error.get("code"), int):
        status = error["code"]
    message, hint = error["message"] or f"The server answered {status}.", error.get("hint")
    if status in (429, 503):
        return NotNowError(message, hint or _SEE_LOG)
    if 400 <= status < 500:
        return UsageError(message, hint or "Shorten the prompt, or check the options.")
    return OnebitError(message, hint or _SEE_LOG)


def _stream_completion(client: httpx.Client, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
    body = body | {"stream": True, "stream_options": {"include_usage": True}}
    try:
        with client.stream("POST", "/v1/chat/completions", json=body, timeout=_TIMEOUT) as response:
            if response.status_code != 200:
                raise _failure(wire.json_object(response.read()), response.status_code)
            for event in chain.from_iterable(map(wire.EventReader().feed, response.iter_bytes())):
                if event.data.strip() == wire.DONE:
                    return
                chunk = wire.json_object(event.data)
                if chunk is None or "error" in chunk:
                    raise _failure(chunk, 200)
                yield chunk
    except httpx.HTTPError as error:
        raise OnebitError(f"The connection to the server broke: {error}.", _SEE_LOG) from None
    raise OnebitError("The answer broke off before its end.", _SEE_LOG)


@dataclass
class ChatSession:
    """History lives here only: nothing of it is written to disk."""

    client: httpx.Client
    model: str
    system: str | None = None
    sampling: Mapping[str, Any] = field(default_factory=dict)
    history: list[dict[str, str]] = field(default_factory=list)

    def ask(self, prompt: str, listener: Listener) -> Answer:
        """A turn that fails leaves the history as it was. One that is interrupted keeps what was said."""
        turn = {"role": "user", "content": prompt}
        opening = [{"role": "system", "content": self.system}] if self.system else []
        body = {"model": self.model, "messages": [*opening, *self.history, turn], **self.sampling}
        said = {"content": "", "reasoning_content": ""}
        started, first_token_at, finish_reason = time.monotonic(), None, None
        figures: dict[str, Any] = {}
        try:
            for chunk in _stream_completion(self.client, body):
                figures |= (chunk.get("timings") or {}) | (chunk.get("usage") or {})
                for choice in chunk.get("choices") or ():
                    finish_reason = choice.get("finish_reason") or finish_reason
                    for key in ("reasoning_content", "content"):
                        if piece := wire.dig(choice, "delta", key):
                            first_token_at = first_token_at or time.monotonic()
                            said[key] += piece
                            listener(piece, key == "reasoning_content")
        except KeyboardInterrupt:
            if said["content"]:
                self.history += [turn, {"role": "assistant", "content": said["content"]}]
            raise
        self.history += [turn, {"role": "assistant", "content": said["content"]}]
        # One token takes no time between tokens, and the engine then reports a million a second.
        speed = figures.get("predicted_per_second") if figures.get("predicted_n", 0) > 1 else None
        return Answer(
            model=self.model,
            content=said["content"],
            reasoning=said["reasoning_content"],
            finish_reason=finish_reason,
            prompt_tokens=figures.get("prompt_tokens"),
            completion_tokens=figures.get("completion_tokens"),
            tokens_per_second=speed,
            ttft_seconds=first_token_at - started if first_token_at else None,
        )
