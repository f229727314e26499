"""What one request cost, read from the figures in the engine's answer. No text is kept."""

import json
import time
from contextlib import suppress
from typing import Any

from onebit import wire

_CACHED = ("cache_n", "cached_tokens")
_USAGE_BYTES = 4096
_LARGEST_FIGURE = 1e12


def _object_at(holder: Any, key: str) -> dict[str, Any]:
    value = holder.get(key) if isinstance(holder, dict) else None
    return value if isinstance(value, dict) else {}


class Usage:
    """Times are on the monotonic clock."""

    __slots__ = ("_figures", "arrived_at", "first_token_at", "sent_at", "succeeded")

    def __init__(self) -> None:
        self.arrived_at = self.sent_at = time.monotonic()
        self.first_token_at: float | None = None
        self.succeeded = False
        self._figures: dict[str, float] = {}

    def _read(self, document: Any) -> None:
        """Reads only where the APIs put their figures. A tool's input may have keys of the same names."""
        usage = _object_at(document, "usage")
        details = (_object_at(usage, key) for key in ("prompt_tokens_details", "input_tokens_details"))
        for figures in (usage, *details, _object_at(document, "timings")):
            for name, value in figures.items():
                if isinstance(value, int | float) and 0 <= value < _LARGEST_FIGURE:
                    self._figures[name] = value

    def read_body(self, body: bytes) -> None:
        """Reads an answer that is not streamed. Of the answers to several prompts, the last counts."""
        document = wire.json_or_text(body)
        self._read(document[-1] if isinstance(document, list) and document else document)

    def read_beside_vectors(self, body: bytes) -> None:
        """For an answer in which the model writes no text, and which may be too large to parse whole."""
        if (at := body.rfind(b'"usage"')) >= 0:
            text = body[at : at + _USAGE_BYTES].partition(b":")[2].lstrip().decode(errors="replace")
            with suppress(ValueError, RecursionError):
                self._read({"usage": json.JSONDecoder().raw_decode(text)[0]})

    def read_event(self, data: bytes, now: float) -> None:
        for event in wire.split_events(data):
            if (
                self.first_token_at is None
                and b'"prompt_progress"' not in event
                and not event.startswith(b":")
            ):
                self.first_token_at = now
            if b'"usage"' in event or b'"timings"' in event:
                self._read(wire.event_payload(event))

    def figure(self, *names: str) -> float:
        """The first of these that the engine gave, or 0."""
        for name in names:
            if name in self._figures:
                return self._figures[name]
        return 0.0

    @property
    def reached_engine(self) -> bool:
        return self.sent_at > self.arrived_at

    @property
    def tells_of_cache(self) -> bool:
        """False when the answer does not say how much was reused, which is not the same as nothing."""
        return any(name in self._figures for name in _CACHED)

    @property
    def cached_tokens(self) -> int:
        return int(self.figure(*_CACHED))

    @property
    def computed_tokens(self) -> int:
        """The part of the prompt that the cache did not supply."""
        if "prompt_n" in self._figures:
            return int(self.figure("prompt_n"))
        return max(int(self.figure("prompt_tokens", "input_tokens")) - self.cached_tokens, 0)

    @property
    def prompt_tokens(self) -> int:
        return self.computed_tokens + self.cached_tokens

    @property
    def completion_tokens(self) -> int:
        return int(self.figure("predicted_n", "completion_tokens", "output_tokens"))

    @property
    def prefill_seconds(self) -> float | None:
        """The engine's own figure, or else the wait for its first token."""
        if milliseconds := self.figure("prompt_ms"):
            return milliseconds / 1000
        return None if self.first_token_at is None else self.first_token_at - self.sent_at

    def tokens_per_second(self, now: float) -> float | None:
        seconds = self.figure("predicted_ms") / 1000 or now - (self.first_token_at or now)
        return (self.completion_tokens - 1) / seconds if self.completion_tokens > 1 and seconds > 0 else None
