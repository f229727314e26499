"""The chunks of OpenAI's streams: what they cost, and turning a stream into a whole answer and back."""

import re
from typing import Any

Document = dict[str, Any]
# Servers repeat these in every chunk. Any other text is a piece of a longer one.
_SAID_ONCE = ("role", "id", "type", "name", "finish_reason", "stop_reason")
_ABOUT_THE_CACHE = re.compile("cache|timings|prompt_tokens_details")


def choices_of(chunk: Document) -> list[Document]:
    choices = chunk.get("choices")
    return [each for each in choices if isinstance(each, dict)] if isinstance(choices, list) else []


def has_output(chunk: Document) -> bool:
    """Whether the model wrote something for it. Many servers announce the role before they read the prompt."""
    for choice in choices_of(chunk):
        delta = choice.get("delta")
        if choice.get("text") or (
            isinstance(delta, dict) and any(delta[key] for key in delta.keys() - {"role"})
        ):
            return True
    return False


def is_finishing(chunk: Document) -> bool:
    return any(choice.get("finish_reason") for choice in choices_of(chunk))


def number_at(document: Any, *keys: str) -> float | None:
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document if isinstance(document, int | float) else None


def timings_from(usage: Any) -> Document:
    """Puts OpenAI's `usage` in the terms that the gateway reads. What the server does not state is left out."""
    prompt = number_at(usage, "prompt_tokens")
    cached = number_at(usage, "prompt_tokens_details", "cached_tokens")
    if cached is None:
        cached = number_at(usage, "timings", "cached_prefix_tokens")
    figures = {
        "cache_n": cached,
        "prompt_n": None if prompt is None else max(prompt - (cached or 0), 0),
        "prompt_ms": number_at(usage, "timings", "prefill_ms"),
        "predicted_n": number_at(usage, "completion_tokens"),
        "predicted_ms": number_at(usage, "timings", "decode_ms"),
    }
    return {name: value for name, value in figures.items() if value is not None}


def hide_cache(chunk: Document) -> None:
    chunk.pop("timings", None)
    if isinstance(usage := chunk.get("usage"), dict):
        chunk["usage"] = {name: each for name, each in usage.items() if not _ABOUT_THE_CACHE.search(name)}


class _Text(list[str]):
    """The pieces of one text. Joining them once keeps the cost linear."""


def _add(whole: Document, part: Document) -> None:
    for key, value in part.items():
        held = whole.get(key)
        if isinstance(value, str) and key not in _SAID_ONCE:
            if not isinstance(held, _Text):
                held = whole[key] = _Text()
            held.append(value)
        elif isinstance(value, dict):
            if not isinstance(held, dict):
                held = whole[key] = {}
            _add(held, value)
        elif isinstance(value, list):
            if type(held) is not list:
                held = whole[key] = []
            if key in ("choices", "tool_calls"):
                _add_by_index(held, value)
            else:
                held.extend(value)
        elif value or held is None:
            whole[key] = value


def _add_by_index(wholes: list[Any], parts: list[Any]) -> None:
    """A part with an id of its own starts a new entry, since some servers give every tool call the index 0."""
    for part in (each for each in parts if isinstance(each, dict)):
        index, own_id = part.get("index") or 0, part.get("id")
        whole = next((each for each in reversed(wholes) if (each.get("index") or 0) == index), None)
        if whole is None or (own_id and whole.get("id") and own_id != whole["id"]):
            wholes.append(whole := {})
        _add(whole, part)


def _joined(value: Any) -> Any:
    if isinstance(value, _Text):
        return "".join(value)
    if isinstance(value, list):
        return [_joined(each) for each in value]
    return {key: _joined(each) for key, each in value.items()} if isinstance(value, dict) else value


class Assembly:
    """Gathers a stream's chunks into the answer that the same request would have got unstreamed."""

    def __init__(self) -> None:
        self._fields: Document = {}
        self._choices: list[Any] = []

    def add(self, chunk: Document) -> None:
        self._fields |= {key: value for key, value in chunk.items() if value is not None}
        _add_by_index(self._choices, choices_of(chunk))

    def whole(self) -> Document:
        choices = _joined(self._choices)
        for choice in choices:
            if isinstance(choice.get("delta"), dict):
                choice["message"] = message = {"role": "assistant", "content": ""} | choice.pop("delta")
                for call in message["tool_calls"] if isinstance(message.get("tool_calls"), list) else ():
                    call.pop("index", None)
        is_chat = any("message" in choice for choice in choices)
        return self._fields | {
            "object": "chat.completion" if is_chat else "text_completion",
            "choices": choices,
        }


def as_one_chunk(whole: Document) -> Document:
    """For a server that answers a request for a stream all at once."""
    for choice in choices_of(whole):
        if isinstance(choice.get("message"), dict):
            choice["delta"], whole["object"] = choice.pop("message"), "chat.completion.chunk"
            calls = choice["delta"].get("tool_calls")
            for index, call in enumerate(calls if isinstance(calls, list) else ()):
                if isinstance(call, dict):
                    call["index"] = index
    return whole
