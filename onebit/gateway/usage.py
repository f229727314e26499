"""What one request cost, read from the figures in the engine's answer. No text is kept."""

import re
import time

_FIGURES = re.compile(
    rb'"(cache_n|prompt_n|prompt_ms|predicted_n|predicted_ms|draft_n|draft_n_accepted'
    rb'|cache_read_input_tokens|input_tokens|output_tokens)": ?(\d{1,12}(?:\.\d+)?)'
)
# Events that some APIs send before the prompt has been read.
_PREAMBLES = (b'"prompt_progress"', b"event: response.created", b"event: response.in_progress")


class Usage:
    __slots__ = ("_figures", "arrived_at", "first_token_at", "sent_at", "succeeded")

    def __init__(self) -> None:
        self.arrived_at = self.sent_at = time.monotonic()
        self.first_token_at: float | None = None
        self.succeeded = False
        self._figures: dict[bytes, bytes] = {}

    def read(self, data: bytes) -> None:
        """Quotes inside a JSON string are escaped, so a model's text cannot pass for a figure."""
        self._figures.update(_FIGURES.findall(data))

    def read_event(self, data: bytes, now: float) -> None:
        if self.first_token_at is None and (b"delta" in data or not any(each in data for each in _PREAMBLES)):
            self.first_token_at = now
        self.read(data[-4096:])

    def figure(self, *names: bytes) -> float:
        for name in names:
            if name in self._figures:
                return float(self._figures[name])
        return 0.0

    @property
    def cached_tokens(self) -> int:
        return int(self.figure(b"cache_n", b"cache_read_input_tokens"))

    @property
    def prompt_tokens(self) -> int:
        return int(self.figure(b"prompt_n", b"input_tokens")) + self.cached_tokens

    @property
    def completion_tokens(self) -> int:
        return int(self.figure(b"predicted_n", b"output_tokens"))

    @property
    def ttft_seconds(self) -> float | None:
        """From arrival, so queueing counts. Without a stream, the engine's own prefill time stands in."""
        if self.first_token_at is not None:
            return self.first_token_at - self.arrived_at
        return (
            self.sent_at - self.arrived_at + prefill / 1000
            if (prefill := self.figure(b"prompt_ms"))
            else None
        )

    def tokens_per_second(self, now: float) -> float | None:
        seconds = self.figure(b"predicted_ms") / 1000 or now - (self.first_token_at or now)
        return (self.completion_tokens - 1) / seconds if self.completion_tokens > 1 and seconds > 0 else None
