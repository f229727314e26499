"""Ollama's requests, rewritten for the engine. Each function raises ApiError for what it cannot pass on."""

import base64
import binascii
import math
import re
from collections import deque
from contextlib import suppress
from typing import Any

from onebit.engines.capabilities import EFFORTS
from onebit.gateway.apis.messages import image_part, text_part, tool_call
from onebit.gateway.apis.ollama import context
from onebit.gateway.apis.request_editor import object_at, objects_at, typed
from onebit.gateway.apis.verdicts import VERDICTS
from onebit.gateway.errors import ApiError
from onebit.models.modelfile import SAMPLING_OPTIONS, as_chat_fields
from onebit.wire import Json

MAX_TOP_LOGPROBS = 20
_TABLE = VERDICTS["ollama"]
_MAY_BE_NULL = ("const", "default")
_DEEPEST_SCHEMA = 64
_UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_DURATION_TERM = re.compile(
    rf"(\d{{1,20}}(?:\.\d{{0,20}})?|\.\d{{1,20}})({'|'.join(_UNIT_SECONDS)})", re.ASCII
)
_DURATION = re.compile(rf"[+-]?(?:{_DURATION_TERM.pattern}){{1,8}}", re.ASCII)
_WHOLE_SECONDS = re.compile(r"[+-]?\d{1,20}", re.ASCII)
_FOR_EVER_SECONDS = 1e9
_MEDIA_TYPES = {
    "image/png": re.compile(rb"\x89PNG"),
    "image/gif": re.compile(rb"GIF8"),
    "image/bmp": re.compile(rb"BM"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
    "audio/wav": re.compile(rb"RIFF....WAVE", re.DOTALL),
    "audio/mp3": re.compile(rb"ID3|\xff[\xe2-\xfb]"),
    "audio/flac": re.compile(rb"fLaC"),
}


def asked_name(document: Json) -> str:
    if name := typed(document, "model", "") or typed(document, "name", ""):
        return name
    raise ApiError(400, "The body must be a JSON object that names a `model`.")


def keep_alive(document: Json) -> float | None:
    """In seconds: infinite for ever, and None if the request does not say."""
    given = document.get("keep_alive")
    if given is None:
        return None
    if type(given) in (int, float) or (isinstance(given, str) and _WHOLE_SECONDS.fullmatch(given)):
        seconds = float(given)
    elif isinstance(given, str) and _DURATION.fullmatch(given):
        seconds = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in _DURATION_TERM.findall(given))
        seconds = -seconds if given.startswith("-") else seconds
    else:
        raise ApiError(
            400, '`keep_alive` must be a number of seconds, or a duration such as "5m" or "1h30m".'
        )
    return seconds if 0 <= seconds < _FOR_EVER_SECONDS else math.inf


def _format(document: Json) -> Json:
    form = document.get("format")
    if form in (None, ""):
        return {}
    if form == "json":
        return {"response_format": {"type": "json_object"}}
    if isinstance(form, dict):
        return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": form}}}
    raise ApiError(400, '`format` must be "json" or a JSON schema.')


def _thinking(document: Json) -> Json:
    think = document.get("think")
    if think is None:
        return {}
    if isinstance(think, bool):
        return {"chat_template_kwargs": {"enable_thinking": think}}
    if think in EFFORTS:
        return {"chat_template_kwargs": {"enable_thinking": True}, "reasoning_effort": think}
    raise ApiError(400, f"`think` must be true, false, or one of {', '.join(EFFORTS)}.")


def top_logprobs(document: Json) -> int | None:
    """How many alternatives to give with each token. None if no probabilities are asked for."""
    count = typed(document, "top_logprobs", 0)
    if not 0 <= count <= MAX_TOP_LOGPROBS:
        raise ApiError(400, f"`top_logprobs` must be from 0 to {MAX_TOP_LOGPROBS}.")
    return count if typed(document, "logprobs", False) else None


def common(document: Json, context_size: int) -> Json:
    options = _TABLE.passed_on(object_at(document, "options"), SAMPLING_OPTIONS, within="options.")
    own = {"model": asked_name(document), "stream": typed(document, "stream", True)}
    return _TABLE.passed_on(document) | as_chat_fields(options, context_size) | own


def _media_part(encoded: Any) -> Json:
    """Ollama's `images` are bare base64, and may be sounds."""
    if not isinstance(encoded, str):
        raise ApiError(400, "Each of `images` must be a string of base64.")
    # Some encoders wrap their lines. Ollama reads on past a line's end, and the engine stops there.
    encoded, start = encoded.replace("\r", "").replace("\n", ""), b""
    with suppress(binascii.Error, ValueError):
        start = base64.b64decode(encoded[:16], validate=True)
    if not start:
        raise ApiError(400, "Each of `images` must be bare base64, and not a path or a URL.")
    media_type = next((name for name, magic in _MEDIA_TYPES.items() if magic.match(start)), "image/jpeg")
    if media_type.startswith("audio/"):
        return {
            "type": "input_audio",
            "input_audio": {"data": encoded, "format": media_type.partition("/")[2]},
        }
    return image_part(f"data:{media_type};base64,{encoded}")


def _content(text: str, images: list[Any]) -> Any:
    return [text_part(text), *map(_media_part, images)] if images else text


class _History:
    """Rewrites messages in order. Ids that clients leave out are numbered, and so are the same on every turn."""

    def __init__(self) -> None:
        self._calls = 0
        self._unanswered: dict[str, str] = {}
        """The name of each call of the latest assistant message that has no result yet, by id."""
        self._by_name: dict[str, deque[str]] = {}

    def message(self, given: Json) -> Json:
        role = typed(given, "role", "user").lower()
        message = {"role": role, "content": _content(typed(given, "content", ""), typed(given, "images", []))}
        if thinking := typed(given, "thinking", ""):
            message["reasoning_content"] = thinking
        if calls := objects_at(given, "tool_calls"):
            self._unanswered, self._by_name = {}, {"": deque()}
            message["tool_calls"] = [self._call(each) for each in calls]
        if role == "tool":
            message |= self._answered(typed(given, "tool_call_id", ""), typed(given, "tool_name", ""))
        return message

    def _call(self, given: Json) -> Json:
        function = object_at(given, "function")
        self._calls += 1
        call_id, name = typed(given, "id", "") or f"call{self._calls:05}", typed(function, "name", "")
        self._unanswered[call_id] = name
        for key in {"", name}:
            self._by_name.setdefault(key, deque()).append(call_id)
        return tool_call(call_id, name, function.get("arguments") or {})

    def _answered(self, call_id: str, name: str) -> Json:
        """Pairs a result with its call: by id, else with the first open call of its name, else of any name."""
        for key in (name, ""):
            candidates = self._by_name.get(key)
            while candidates and not call_id:
                call_id = first if (first := candidates.popleft()) in self._unanswered else ""
        name = self._unanswered.pop(call_id, "") or name
        return {key: value for key, value in (("tool_call_id", call_id), ("name", name)) if value}


def _templated(document: Json, messages: list[Json]) -> Json:
    fields = _format(document) | _thinking(document)
    if (count := top_logprobs(document)) is not None:
        fields |= {"logprobs": True, "top_logprobs": max(count, 1)}
    return fields | {"messages": messages}


def _without_unset(schema: Any, depth: int = 0) -> Any:
    """Clients in Go write a tool's unset keywords as null, and its unset type as "". The engine refuses both."""
    if not isinstance(schema, dict) or depth > _DEEPEST_SCHEMA:
        return schema
    kept = {
        key: value
        for key, value in schema.items()
        if (value is not None or key in _MAY_BE_NULL) and (key, value) != ("type", "")
    }
    for key, value in kept.items():
        if key in ("function", "parameters", "items"):
            kept[key] = _without_unset(value, depth + 1)
        elif key in ("properties", "$defs") and isinstance(value, dict):
            kept[key] = {name: _without_unset(each, depth + 1) for name, each in value.items()}
        elif key == "anyOf" and isinstance(value, list):
            kept[key] = [_without_unset(each, depth + 1) for each in value]
    return kept


def chat(document: Json) -> Json:
    fields = _templated(document, list(map(_History().message, objects_at(document, "messages"))))
    if tools := objects_at(document, "tools"):
        fields["tools"] = [{"type": "function"} | _without_unset(tool) for tool in tools]
    return fields


def generate(document: Json) -> Json:
    """A chat request, or else a completion, which has no `messages`."""
    prompt, system = typed(document, "prompt", ""), typed(document, "system", "")
    suffix, images = typed(document, "suffix", ""), typed(document, "images", list[Any]())
    numbers = typed(document, "context", list[Any]())
    if not suffix and not typed(document, "raw", False):
        messages = [{"role": "system", "content": system}] if system else []
        messages += context.unpack(numbers) if numbers else []
        return _templated(document, [*messages, {"role": "user", "content": _content(prompt, images)}])
    if system or images or numbers:
        raise ApiError(
            400,
            "`system`, `images` and `context` need the chat template, which `raw` and `suffix` leave out.",
        )
    fields: Json = {"prompt": prompt} | ({"suffix": suffix} if suffix else {})
    if form := _format(document).get("response_format"):
        fields["json_schema"] = form.get("json_schema", {}).get("schema") or {"type": "object"}
    if (count := top_logprobs(document)) is not None:
        fields["n_probs"] = max(count, 1)
    return fields


def turns_to_remember(document: Json, chat: Json) -> list[Json]:
    """What the next `context` holds before the answer. As in Ollama, an image is not in it."""
    earlier = chat["messages"][1 if document.get("system") else 0 : -1]
    return [*earlier, {"role": "user", "content": typed(document, "prompt", "")}]
