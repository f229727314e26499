"""Ollama's requests, rewritten for the engine. Each function raises ApiError for what it cannot pass on."""

import base64
import binascii
import math
import re
from collections import deque
from contextlib import suppress
from typing import Any, TypeVar

from onebit.gateway.apis.request_editor import Json
from onebit.gateway.errors import ApiError
from onebit.wire import dumps

T = TypeVar("T")

MAX_TOP_LOGPROBS = 20
_SAMPLING_OPTIONS = (
    "temperature top_k top_p min_p typical_p seed stop repeat_penalty repeat_last_n presence_penalty "
    "frequency_penalty mirostat mirostat_tau mirostat_eta"
)
_OPTIONS = {"num_predict": "n_predict", "num_keep": "n_keep"} | {
    key: key for key in _SAMPLING_OPTIONS.split()
}
_MAY_BE_NULL = ("const", "default")
_DEEPEST_SCHEMA = 64
_EFFORTS = ("low", "medium", "high", "max")
_TYPE_NAMES = {
    str: "a string",
    list: "a list",
    dict: "an object",
    bool: "true or false",
    int: "a whole number",
}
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


def typed(holder: Json, key: str, default: T) -> T:
    """Reads an optional field, which must have the type of its default."""
    value = holder.get(key)
    if value is None:
        return default
    if not isinstance(value, type(default)):
        raise ApiError(400, f"`{key}` must be {_TYPE_NAMES[type(default)]}.")
    return value


def _objects(holder: Json, key: str) -> list[Json]:
    items: list[Any] = typed(holder, key, [])
    if not all(isinstance(item, dict) for item in items):
        raise ApiError(400, f"Each of `{key}` must be an object.")
    return items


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


def ignored_options(document: Json) -> list[str]:
    """Names the options that the engine does not get. Most are for loading, which onebit's plan decides."""
    options: Json = typed(document, "options", {})
    return [key for key, value in options.items() if key not in _OPTIONS and value is not None]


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
    if think in _EFFORTS:
        return {"chat_template_kwargs": {"enable_thinking": True, "reasoning_effort": think}}
    raise ApiError(400, f"`think` must be true, false, or one of {', '.join(_EFFORTS)}.")


def top_logprobs(document: Json) -> int | None:
    """How many alternatives to give with each token. None if no probabilities are asked for."""
    count = typed(document, "top_logprobs", 0)
    if not 0 <= count <= MAX_TOP_LOGPROBS:
        raise ApiError(400, f"`top_logprobs` must be from 0 to {MAX_TOP_LOGPROBS}.")
    return count if typed(document, "logprobs", False) else None


def _common(document: Json) -> Json:
    options: Json = typed(document, "options", {})
    fields = {_OPTIONS[key]: value for key, value in options.items() if key in _OPTIONS and value is not None}
    if isinstance(limit := fields.get("n_predict"), int | float) and limit <= 0:
        fields["n_predict"] = -1  # Ollama takes 0 and -2, like -1, for no limit.
    return {"model": document.get("model"), "stream": typed(document, "stream", True), **fields}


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
    return {"type": "image_url", "image_url": {"url": f"data:{media_type};base64,{encoded}"}}


def _content(text: str, images: list[Any]) -> Any:
    return [{"type": "text", "text": text}, *map(_media_part, images)] if images else text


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
        if calls := _objects(given, "tool_calls"):
            self._unanswered, self._by_name = {}, {"": deque()}
            message["tool_calls"] = [self._call(each) for each in calls]
        if role == "tool":
            message |= self._answered(typed(given, "tool_call_id", ""), typed(given, "tool_name", ""))
        return message

    def _call(self, given: Json) -> Json:
        function: Json = typed(given, "function", {})
        self._calls += 1
        call_id, name = typed(given, "id", "") or f"call{self._calls:05}", typed(function, "name", "")
        self._unanswered[call_id] = name
        for key in {"", name}:
            self._by_name.setdefault(key, deque()).append(call_id)
        arguments = function.get("arguments") or {}
        text = arguments if isinstance(arguments, str) else dumps(arguments).decode()
        return {"id": call_id, "type": "function", "function": {"name": name, "arguments": text}}

    def _answered(self, call_id: str, name: str) -> Json:
        """Pairs a result with its call: by id, else with the first open call of its name, else of any name."""
        for key in (name, ""):
            candidates = self._by_name.get(key)
            while candidates and not call_id:
                call_id = first if (first := candidates.popleft()) in self._unanswered else ""
        name = self._unanswered.pop(call_id, "") or name
        return {key: value for key, value in (("tool_call_id", call_id), ("name", name)) if value}


def _templated(document: Json, messages: list[Json]) -> Json:
    fields = _common(document) | _format(document) | _thinking(document)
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
    fields = _templated(document, list(map(_History().message, _objects(document, "messages"))))
    if tools := _objects(document, "tools"):
        fields["tools"] = [{"type": "function"} | _without_unset(tool) for tool in tools]
    return fields


def generate(document: Json) -> tuple[str, Json]:
    """Gives the engine's route, and the request for it."""
    if document.get("template"):
        raise ApiError(
            400, "onebit uses the model's own chat template. Leave `template` out, or send `raw: true`."
        )
    if document.get("context"):
        raise ApiError(400, "onebit takes no `context`. Send the conversation to /api/chat.")
    prompt, system = typed(document, "prompt", ""), typed(document, "system", "")
    suffix, images = typed(document, "suffix", ""), typed(document, "images", list[Any]())
    if not suffix and not typed(document, "raw", False):
        messages = [{"role": "system", "content": system}] if system else []
        messages.append({"role": "user", "content": _content(prompt, images)})
        return "/v1/chat/completions", _templated(document, messages)
    if system or images:
        raise ApiError(
            400, "`system` and `images` need the chat template, which `raw` and `suffix` leave out."
        )
    fields = _common(document)
    if form := _format(document).get("response_format"):
        fields["json_schema"] = form.get("json_schema", {}).get("schema") or {"type": "object"}
    if (count := top_logprobs(document)) is not None:
        fields["n_probs"] = max(count, 1)
    if suffix:
        return "/infill", fields | {"input_prefix": prompt, "input_suffix": suffix}
    return "/v1/completions", fields | {"prompt": prompt}


def texts_to_embed(document: Json) -> list[str]:
    given = document.get("input") or []
    texts = [given] if isinstance(given, str) else given
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise ApiError(400, "`input` must be a string or a list of strings.")
    return texts
