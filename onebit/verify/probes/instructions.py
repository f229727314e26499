"""Each message of a request must reach the model, or the client must be told why not.

A chat template can drop a message without a word. No API shows the prompt that it made, but each says how
long that was. So one message at a time is lengthened: if the prompt does not grow, the message is not in it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from onebit.engines.generation import CHAT, first_count
from onebit.verify.client import Client, ServerError
from onebit.verify.probes.tools import EXAMPLE_ARGUMENTS, EXAMPLE_CALL, TOOL
from onebit.verify.results import Check
from onebit.verify.target import Target
from onebit.wire import Json, dig

Texts = Mapping[str, str]

_FIRST, _SECOND, _LATE = (
    "the first system message",
    "a second system message",
    "a system message after the first turn",
)
_TASK, _RESULT, _LAST = "the first user message", "a tool's result", "the last user message"
_TEXTS = {
    _FIRST: "You answer questions about the weather.",
    _SECOND: "Be brief.",
    _TASK: "What is the weather in Tokyo?",
    _RESULT: "Rain.",
    _LATE: "From now on, answer in French.",
    _LAST: "And tomorrow?",
}
_PADDING = " Mind the old mill, the green river, the cold tower and the busy harbour."
_LEAST_GROWTH = 8
_CONTEXT_NEEDED, _CONTEXT_WITH_TOOL = 256, 640
_FUNCTION, _CALL_ID = TOOL["function"], EXAMPLE_CALL["id"]
_SAID = "It rains."
_HINT = (
    "The chat template cannot take such a request. onebit adapts it for llama-server, unless --no-adapt is "
    "given. Otherwise give the engine another template."
)


def _message(role: str, content: Any) -> Json:
    return {"role": role, "content": content}


def _chat(texts: Texts) -> Json:
    messages = [
        _message("system", texts[_FIRST]),
        _message("system", texts[_SECOND]),
        _message("user", texts[_TASK]),
    ]
    body: Json = {"messages": messages, "max_tokens": 1}
    if _RESULT in texts:
        messages.append(_message("assistant", "") | {"tool_calls": [EXAMPLE_CALL]})
        messages.append(_message("tool", texts[_RESULT]) | {"tool_call_id": _CALL_ID})
        body["tools"] = [TOOL]
    messages += [
        _message("assistant", _SAID),
        _message("system", texts[_LATE]),
        _message("user", texts[_LAST]),
    ]
    return body


def _anthropic(texts: Texts) -> Json:
    messages = [_message("user", texts[_TASK])]
    system = [{"type": "text", "text": texts[place]} for place in (_FIRST, _SECOND)]
    body: Json = {"system": system, "messages": messages, "max_tokens": 1}
    if _RESULT in texts:
        call = {"type": "tool_use", "id": _CALL_ID, "name": _FUNCTION["name"], "input": EXAMPLE_ARGUMENTS}
        result = {"type": "tool_result", "tool_use_id": _CALL_ID, "content": texts[_RESULT]}
        messages += [_message("assistant", [call]), _message("user", [result])]
        named = {key: _FUNCTION[key] for key in ("name", "description")}
        body["tools"] = [named | {"input_schema": _FUNCTION["parameters"]}]
    messages += [
        _message("assistant", _SAID),
        _message("system", texts[_LATE]),
        _message("user", texts[_LAST]),
    ]
    return body


def _responses(texts: Texts) -> Json:
    def item(role: str, text: str) -> Json:
        part = {"type": "output_text" if role == "assistant" else "input_text", "text": text}
        return {"type": "message", **_message(role, [part])}

    items = [item("developer", texts[_SECOND]), item("user", texts[_TASK])]
    body: Json = {"instructions": texts[_FIRST], "input": items, "max_output_tokens": 1}
    if _RESULT in texts:
        items.append({"type": "function_call", "call_id": _CALL_ID, **EXAMPLE_CALL["function"]})
        items.append({"type": "function_call_output", "call_id": _CALL_ID, "output": texts[_RESULT]})
        body["tools"] = [{"type": "function", **_FUNCTION}]
    items += [item("assistant", _SAID), item("developer", texts[_LATE]), item("user", texts[_LAST])]
    return body


@dataclass(frozen=True)
class _Api:
    name: str
    path: str
    counter: str
    """The route that counts a prompt without computing it."""
    body: Callable[[Texts], Json]


_APIS = (
    _Api("chat", CHAT, f"{CHAT}/input_tokens", _chat),
    _Api("Responses", "/v1/responses", "/v1/responses/input_tokens", _responses),
    _Api("Anthropic", "/v1/messages", "/v1/messages/count_tokens", _anthropic),
)


def _prompt_size(client: Client, path: str, body: Json) -> int | None:
    answer = client.post(path, body)
    usage = dig(answer, "usage") or answer
    size = first_count(dig(usage, "prompt_tokens"), dig(usage, "input_tokens"))
    # Anthropic's API counts what came from the cache apart.
    return None if size is None else size + (first_count(dig(usage, "cache_read_input_tokens")) or 0)


def _lost(client: Client, api: _Api, texts: Texts) -> list[str] | None:
    """Names the messages that are not in the prompt. None if the server's counts cannot show that."""
    try:
        counted = _prompt_size(client, api.counter, api.body(texts))
    except ServerError:
        counted = None
    try:
        size = _prompt_size(client, api.path, api.body(texts))
    except ServerError as error:
        if not error.unparsed:
            raise
        size = counted
    if size is None:
        return None
    path = api.counter if counted == size else api.path
    lost = []
    for place, text in texts.items():
        longer = _prompt_size(client, path, api.body({**texts, place: text + _PADDING}))
        if (longer or 0) < size + _LEAST_GROWTH:
            lost.append(place)
    return None if _LAST in lost else lost


def check_instructions(target: Target) -> Check:
    with_tool = bool(target.tools) and target.has_room_for(_CONTEXT_WITH_TOOL)
    if not target.has_room_for(_CONTEXT_NEEDED):
        return Check("skip", f"A slot's {target.ctx_per_slot} tokens leave no room for a conversation.")
    texts = {place: text for place, text in _TEXTS.items() if with_tool or place != _RESULT}
    intact, refusals, faults = [], [], []
    for api in _APIS:
        try:
            lost = _lost(target.client, api, texts)
        except ServerError as error:
            if error.status is None:
                raise
            if error.refused:
                refusals.append(f"The {api.name} API refuses it, and says why: {error.message}")
            elif not error.unsupported:
                faults.append(f"The {api.name} API fails on a request such as agents send: {error.message}")
            continue
        if lost:
            faults.append(f"On the {api.name} API the model never sees {', or '.join(lost)}.")
        elif lost is not None:
            intact.append(api.name)
    if faults:
        return Check("fail", " ".join(faults), _HINT)
    if not intact and not refusals:
        return Check("skip", "The server's token counts do not show what reaches the model.")
    reached = f"All {len(texts)} messages of an agent's request reach the model ({', '.join(intact)})."
    return Check("pass", " ".join([reached, *refusals] if intact else refusals))
