"""What one request cost, read from the figures in the engine's answer. No text is kept."""

import re
import time

_FIGURES = re.compile(
    rb'"(cache_n|prompt_n|prompt_ms|predicted_n|predicted_ms|draft_n|draft_n_accepted'
    rb"|cache_read_input_tokens|input_tokens|output_tokens"
    rb'|cached_tokens|prompt_tokens|completion_tokens)": ?(\d{1,12}(?:\.\d+)?)'
)
_CACHED = (b"cache_n", b"cache_read_input_tokens", b"cached_tokens")
# Events that some APIs send before the prompt has been read.
_PREAMBLES = (b'"prompt_progress"', b"event: response.created", b"event: response.in_progress")
_EDGE_BYTES = 4096


class Usage:
    """Times are on the monotonic clock."""

    __slots__ = ("_figures", "arrived_at", "first_token_at", "sent_at", "succeeded")

    def __init__(self) -> None:
        self.arrived_at = self.sent_at = time.monotonic()
        self.first_token_at: float | None = None
        self.succeeded = False
        self._figures: dict[bytes, bytes] = {}

    def read(self, data: bytes) -> None:
        """Quotes inside a JSON string are escaped, so a model's text cannot pass for a figure."""
        self._figures.update(_FIGURES.findall(data))

    def read_whole(self, body: bytes) -> None:
        """Reads an answer that is not streamed. Its figures are at its end, or before a list of vectors."""
        self.read(body[-_EDGE_BYTES:])
        if not self._figures:
            self.read(body[:_EDGE_BYTES])

    def read_event(self, data: bytes, now: float) -> None:
        if self.first_token_at is None and (b"delta" in data or not any(each in data for each in _PREAMBLES)):
            self.first_token_at = now
        self.read(data[-_EDGE_BYTES:])

    def figure(self, *names: bytes) -> float:
        """The first of these that the engine gave, or 0."""
        for name in names:
            if name in self._figures:
                return float(self._figures[name])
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
        if b"prompt_n" in self._figures:
            return int(self.figure(b"prompt_n"))
        if b"cache_read_input_tokens" in self._figures:  # Anthropic's count leaves out what was cached.
            return int(self.figure(b"input_tokens"))
        return max(int(self.figure(b"prompt_tokens", b"input_tokens")) - self.cached_tokens, 0)

    @property
    def prompt_tokens(self) -> int:
        return self.computed_tokens + self.cached_tokens

    @property
    def completion_tokens(self) -> int:
        return int(self.figure(b"predicted_n", b"completion_tokens", b"output_tokens"))

    @property
    def prefill_seconds(self) -> float | None:
        """The engine's own figure, or else the wait for its first token."""
        if milliseconds := self.figure(b"prompt_ms"):
            return milliseconds / 1000
        return None if self.first_token_at is None else self.first_token_at - self.sent_at

    @property
    def ttft_seconds(self) -> float | None:
        """From arrival, so queueing counts. Without a stream, the engine's own prefill time stands in."""
        if self.first_token_at is not None:
            return self.first_token_at - self.arrived_at
        prefill = self.prefill_seconds
        return None if prefill is None else self.sent_at - self.arrived_at + prefill

    def tokens_per_second(self, now: float) -> float | None:
        seconds = self.figure(b"predicted_ms") / 1000 or now - (self.first_token_at or now)
        return (self.completion_tokens - 1) / seconds if self.completion_tokens > 1 and seconds > 0 else None
