"""A prompt and what was generated for it, read from llama-server's own route or from OpenAI's chat route."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from onebit.wire import Json, dig

CHAT = "/v1/chat/completions"
NATIVE = "/completion"
_UNPARSED = ("does not match the expected", "Failed to parse input")


@dataclass(frozen=True)
class Prompt:
    """One task in two forms: text to be continued, and a question for the chat route."""

    body: str
    cue: str = ""
    question: str = ""


@dataclass(frozen=True)
class Generation:
    text: str = ""
    tokens: tuple[int, ...] = ()
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    drafted: int | None = None
    accepted: int | None = None
    acceptance: float | None = None
    top_logprobs: tuple[tuple[int, float | None], ...] = ()
    """The likeliest first tokens with their log probabilities, if asked for. None stands for NaN."""
    started: float = 0.0
    first_token: float | None = None
    ended: float = 0.0
    longest_pause: float = 0.0
    """Between two events of its stream, from the first token on."""

    @property
    def wait(self) -> float:
        """Seconds to its first token, or to its end if it had none."""
        return (self.first_token or self.ended) - self.started

    def to_json(self, start: float) -> Json:
        """Gives the counts, and the times in seconds since `start`."""
        counts = ("prompt_tokens", "cached_tokens", "completion_tokens", "drafted", "accepted", "acceptance")
        times = {"started": self.started, "first_token": self.first_token, "ended": self.ended}
        return {key: getattr(self, key) for key in counts} | {
            f"{key}_seconds": None if moment is None else round(moment - start, 6)
            for key, moment in times.items()
        }


def first_count(*values: Any) -> int | None:
    """Gives the first value that is a whole number, zero or more."""
    return next((value for value in values if type(value) is int and value >= 0), None)


def common_prefix_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Gives the number of tokens with which both start."""
    differences = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def is_unparsed(error: str) -> bool:
    """Whether the engine generated text that its own parser refused, such as invalid UTF-8."""
    return any(words in error for words in _UNPARSED)


def is_completion(document: Any) -> bool:
    return dig(document, "content") is not None or dig(document, "choices", 0, "message") is not None


def text_of(event: Any) -> str:
    message = dig(event, "choices", 0, "delta") or dig(event, "choices", 0, "message") or event
    parts = (dig(message, key) for key in ("reasoning_content", "reasoning", "content"))
    return "".join(part for part in parts if isinstance(part, str))


def generation_from(final: Json, text: str) -> Generation:
    timings, usage = final.get("timings"), final.get("usage")
    drafted, accepted = first_count(dig(timings, "draft_n")), first_count(dig(timings, "draft_n_accepted"))
    rate = accepted / drafted if drafted and accepted is not None else dig(usage, "accept_rate")
    top = dig(final, "completion_probabilities", 0, "top_logprobs") or ()
    return Generation(
        text=text,
        tokens=tuple(final.get("tokens") or ()),
        prompt_tokens=first_count(final.get("tokens_evaluated"), dig(usage, "prompt_tokens")),
        cached_tokens=first_count(
            dig(timings, "cache_n"),
            dig(usage, "prompt_tokens_details", "cached_tokens"),
            dig(usage, "timings", "cached_prefix_tokens"),
        ),
        completion_tokens=first_count(dig(usage, "completion_tokens"), dig(timings, "predicted_n")),
        drafted=drafted,
        accepted=accepted,
        acceptance=float(rate) if isinstance(rate, int | float) else None,
        top_logprobs=tuple((dig(each, "id"), dig(each, "logprob")) for each in top),
    )
