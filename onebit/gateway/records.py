"""What happened to one request. It holds no text of the prompt or the answer, and no key."""

import itertools
import re
import secrets
import time
from dataclasses import dataclass, field
from typing import Any

from onebit.gateway.errors import ApiError
from onebit.scheduler.request import RequestStats

ID_HEADER = "X-Request-Id"
HUNG_UP = 499
"""The status of a request whose client left, as nginx logs it."""
_RUN = secrets.token_hex(2)
"""Keeps this run's ids apart from earlier ones in the same log."""
_ARRIVALS = itertools.count(1)
_LONGEST_TEXT = 120
_LONGEST_CAUSE = 400
_TOKEN_WORDS = {f"{word}_tokens": word for word in ("computed", "reused", "written")}
_STAGE_WORDS = {
    f"{word}_seconds": word for word in ("total", "prepare", "load", "queue", "prefill", "decode")
}
_BEFORE_ANY_QUOTE = re.compile(r"""(?:Field '\w{1,40}')?[^:'"`{\n]*""")


@dataclass(slots=True, eq=False)
class Record(RequestStats):
    """Each stage of the gateway fills in its own part."""

    method: str = "POST"
    path: str = ""
    client: str = ""
    program: str = ""
    """The client's User-Agent."""
    id: str = field(default_factory=lambda: f"{_RUN}-{next(_ARRIVALS)}")
    streams: bool = False
    asked_model: str | None = None
    model: str | None = None
    """The served model that it was routed to."""
    status: int | None = None
    """For a stream that failed after it had begun, that of the error."""
    outcome: str = "running"
    """At its end: ok, failed, abandoned or rejected."""
    cause: str | None = None
    """Why it did not succeed. Whoever knows better than the error's message may set it first."""
    adaptations: tuple[str, ...] = ()
    ended_at: float | None = None

    def succeed(self, status: int) -> None:
        self.status, self.outcome = status, "ok"

    def fail(self, error: ApiError) -> None:
        """It counts as rejected when onebit turned it away before it could wait for a model."""
        turned_away = error.status == 429 or (error.status < 500 and self.model is None)
        self.status, self.outcome = error.status, "rejected" if turned_away else "failed"
        self.cause = self.cause or _cause_of(error)

    def abandon(self) -> None:
        """A client may leave as soon as it has the last event, and an error that came first stands."""
        if self.outcome == "running" and self.usage.succeeded:
            self.succeed(200)
        elif self.outcome == "running":
            self.status, self.outcome = HUNG_UP, "abandoned"
            self.cause = self.cause or f"The connection closed during {self._stage}."

    @property
    def _stage(self) -> str:
        if self.usage.first_token_at is not None:
            return "decode"
        if self.usage.reached_engine:
            return "prefill" if self.streams else "prefill or decode"
        return "the wait for the engine" if self.model else "the request"

    def _split(self, engine_seconds: float) -> tuple[float | None, float | None]:
        """Divides the time at the engine into prefill and decode, where the answer allows."""
        usage = self.usage
        if usage.first_token_at is not None:
            prefill = usage.first_token_at - usage.sent_at
            return prefill, engine_seconds - prefill
        if decode := min(usage.figure("predicted_ms") / 1000, engine_seconds):
            return engine_seconds - decode, decode
        wrote_nothing = usage.prompt_tokens and usage.completion_tokens <= 1
        if self.streams or wrote_nothing or not usage.reached_engine:
            return engine_seconds, 0.0
        return None, None

    @property
    def reused_tokens(self) -> int:
        """Less the shared prefix that was computed for this very request."""
        return self.usage.cached_tokens - self.computed_ahead

    @property
    def ttft_seconds(self) -> float | None:
        """From arrival. Without a stream it is all the time but that of decoding, where the engine tells that."""
        usage = self.usage
        if usage.first_token_at is None and not usage.completion_tokens:
            return None
        prefill, _ = self._split((self.ended_at or time.monotonic()) - usage.sent_at)
        return None if prefill is None else usage.sent_at - usage.arrived_at + prefill

    def to_json(self) -> dict[str, Any]:
        usage, now = self.usage, time.monotonic()
        end = self.ended_at or now
        engine_seconds = end - usage.sent_at if usage.reached_engine else 0.0
        prefill, decode = self._split(engine_seconds)
        counted = usage.prompt_tokens > 0
        total = end - usage.arrived_at
        seconds = {
            "total_seconds": total,
            "prepare_seconds": max(total - self.load_seconds - self.queue_seconds - engine_seconds, 0.0),
            "load_seconds": self.load_seconds,
            "queue_seconds": self.queue_seconds,
            "engine_seconds": engine_seconds,
            "prefill_seconds": prefill,
            "decode_seconds": decode,
        }
        return {
            "id": self.id,
            "time": round(time.time() - (now - usage.arrived_at), 3),
            "client": self.client,
            "program": self.program or None,
            "key": self.caller.key_number,
            "key_name": self.caller.key and self.caller.key.name,
            "method": self.method,
            "route": self.path,
            "stream": self.streams,
            "model": self.model,
            "asked_model": self.asked_model,
            "status": self.status,
            "outcome": self.outcome,
            "cause": self.cause,
            "computed_tokens": usage.computed_tokens + self.computed_ahead if counted else None,
            "reused_tokens": self.reused_tokens if usage.tells_of_cache else None,
            "written_tokens": usage.completion_tokens if counted and usage.succeeded else None,
            **{name: None if value is None else round(value, 4) for name, value in seconds.items()},
            "slot": self.slot,
            "conversation": self.conversation,
            "cache": self.cache,
            "adaptations": list(self.adaptations),
        }


def clipped(text: str, longest: int = _LONGEST_TEXT) -> str:
    """Cuts a client's text to a bounded length, and replaces what UTF-8 cannot hold."""
    return text[:longest].encode(errors="replace").decode()


def _cause_of(error: ApiError) -> str:
    """An engine's message may go on to quote the request, so only its opening words are kept."""
    if not error.from_the_engine:
        return clipped(error.message, _LONGEST_CAUSE)
    opening = _BEFORE_ANY_QUOTE.match(error.message.lstrip())
    return clipped(opening[0].strip() if opening else "") or error.type


def log_line(entry: dict[str, Any]) -> str:
    """Writes a record's JSON as one line, less what is not known."""
    model = f"[{entry['model']}] " if entry["model"] else ""
    who = f"from {entry['client']}" + (f" with key {entry['key_name']}" if entry["key"] else "")
    tokens = [f"{entry[key]} {word}" for key, word in _TOKEN_WORDS.items() if entry[key] is not None]
    stages = [
        f"{word} {entry[key]:.3f} s" for key, word in _STAGE_WORDS.items() if (entry[key] or 0) >= 0.0005
    ]
    parts = [
        f"{model}request {entry['id']}: {entry['status']} {entry['outcome']}, {entry['method']} {entry['route']}",
        f"{who}, {entry['program']}" if entry["program"] else who,
        ", ".join(tokens),
        ", ".join(stages),
        ", ".join(f"{key} {entry[key]}" for key in ("slot", "conversation") if entry[key] is not None),
        entry["cache"] and f"cache: {entry['cache']}",
        entry["adaptations"] and f"adapted: {', '.join(entry['adaptations'])}",
        entry["cause"],
    ]
    return "; ".join(filter(None, parts))
