"""Refusing, before it reaches an engine, a request that would stall it or swell it for everyone."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import orjson

from onebit.engines.running import context_exceeded
from onebit.gateway.errors import ApiError

MAX_MESSAGES = 8192
MAX_TOOLS = 1024
MAX_SCHEMA_CHOICES = 4096
MAX_SCHEMA_PROPERTIES = 1024
MAX_CHARACTERS_A_TOKEN = 64
"""Text has about 4. The rest leaves room for long runs of spaces, and for reasoning that a template drops."""
_ALWAYS_ALLOWED_CHARACTERS = 1 << 20
MAX_BATCH_CHARACTERS = 16 << 20
_SCHEMA_KEYS = ("response_format", "json_schema", "grammar")
_MEDIA_KEYS = ("data", "url", "image_url", "file_data", "multimodal_data", "speaker_ref")
_WALKED = (dict, list, str)
_BATCH_KEYS = ("input", "prompt", "content", "documents", "texts")


def _list_at(holder: Any, key: str) -> list[Any]:
    value = holder.get(key) if isinstance(holder, dict) else None
    return value if isinstance(value, list) else []


def _walk(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Gives every object, list and text with its key. A list's items count under the list's key."""
    waiting = [(key, value)]
    while waiting:
        key, value = waiting.pop()
        yield key, value
        if isinstance(value, dict):
            waiting += [each for each in value.items() if isinstance(each[1], _WALKED)]
        elif isinstance(value, list):
            waiting += [(key, each) for each in value if isinstance(each, _WALKED)]


def _check_count(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ApiError(400, f"The request has {count:,} {what}, and the limit is {limit:,}.")


def _check_schema(schema: Any) -> None:
    """The engine tries every choice on every token while all other slots wait, and properties cost their square."""
    with suppress(TypeError):
        if len(orjson.dumps(schema)) < MAX_SCHEMA_CHOICES:
            return
    choices = 0
    for key, value in _walk(schema):
        if key in ("enum", "anyOf", "oneOf") and isinstance(value, list):
            choices += len(value)
        elif key in ("pattern", "grammar") and isinstance(value, str):
            choices += value.count("|")
        elif key == "properties" and isinstance(value, dict):
            _check_count(len(value), MAX_SCHEMA_PROPERTIES, "properties in one object of a schema")
        if choices > MAX_SCHEMA_CHOICES:
            raise ApiError(
                400,
                f"A schema or grammar of the request has over {MAX_SCHEMA_CHOICES:,} enum values and alternatives, "
                "which is the limit. Take a plain string, and check it in the client.",
            )


def check_size(document: dict[str, Any], conversation_key: str | None) -> None:
    """The engine's cost grows with the square of the messages.

    A message with several parts or calls counts as that many, since it may become a message for each.
    """
    messages = _list_at(document, conversation_key or "messages")
    count = len(messages)
    if count <= MAX_MESSAGES:
        parts = (
            each.get(key) for each in messages if isinstance(each, dict) for key in ("content", "tool_calls")
        )
        count += sum(len(each) - 1 for each in parts if each and isinstance(each, list))
    _check_count(count, MAX_MESSAGES, "messages and parts of messages")
    tools = [tool for each in _list_at(document, "tools") for tool in _list_at(each, "tools") or [each]]
    _check_count(len(tools), MAX_TOOLS, "tools")
    for schema in filter(None, (*tools, {key: document[key] for key in _SCHEMA_KEYS if key in document})):
        _check_schema(schema)


def _characters(value: Any) -> int:
    """Counts text, and not an image or a sound in base64."""
    texts = ((key, each) for key, each in _walk(value) if isinstance(each, str))
    return sum(len(text) for key, text in texts if key not in _MEDIA_KEYS or " " in text)


def check_prompt_length(document: dict[str, Any], body_bytes: int, context: int) -> None:
    """The engine tokenizes all of a prompt before it finds it too long, in 45 times its size."""
    limit = max(context * MAX_CHARACTERS_A_TOKEN, _ALWAYS_ALLOWED_CHARACTERS)
    if body_bytes <= limit:
        return
    # A list with a number in it is one prompt.
    lists = [key for key in _BATCH_KEYS if _list_at(document, key) and int not in map(type, document[key])]
    batches = [] if "messages" in document else lists
    shared = _characters({key: value for key, value in document.items() if key not in batches})
    lengths = [_characters(each) for key in batches for each in document[key]]
    _check_count(sum(lengths), max(limit, MAX_BATCH_CHARACTERS), "characters in one batch")
    if (length := shared + max(lengths, default=0)) > limit:
        raise context_exceeded(math.ceil(length / MAX_CHARACTERS_A_TOKEN), context, at_least=True)
