"""A tool call must reach the client as a tool call, not as text."""

import json
import re
from typing import Any

from onebit.engines.generation import CHAT
from onebit.server import markers
from onebit.verify.client import NO_THINKING, ServerError
from onebit.verify.probes.ability import WEAK, Ability
from onebit.verify.results import Check
from onebit.verify.target import Target
from onebit.wire import Json, dig

_NAME = "get_weather"
_TOKENS = 96
TOOL: Json = {
    "type": "function",
    "function": {
        "name": _NAME,
        "description": "Get the weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "enum": ["Paris", "Tokyo"]}},
            "required": ["city"],
        },
    },
}
EXAMPLE_ARGUMENTS = {"city": "Tokyo"}
EXAMPLE_CALL: Json = {
    "id": "call00001",
    "type": "function",
    "function": {"name": _NAME, "arguments": json.dumps(EXAMPLE_ARGUMENTS)},
}
_AS_TEXT = re.compile(
    rf"""(<\|?tool_call|\[TOOL_CALLS\]|<function|["']name["']\s*:|to=functions).{{0,80}}{_NAME}""", re.DOTALL
)
_HINT = (
    "The chat template does not suit this engine's parser. Use a newer engine, or -- --chat-template-file."
)


def _question(city: str) -> dict[str, str]:
    return {"role": "user", "content": f"What is the weather in {city}? Use {_NAME}."}


def _call(target: Target, choice: str) -> Any:
    example = [
        _question("Tokyo"),
        {"role": "assistant", "content": "", "tool_calls": [EXAMPLE_CALL]},
        {"role": "tool", "tool_call_id": EXAMPLE_CALL["id"], "content": "Rain."},
        {"role": "assistant", "content": "It rains."},
    ]
    body = {
        "messages": [*(example if choice == "required" else ()), _question("Paris")],
        "tools": [TOOL],
        "tool_choice": choice,
        "temperature": 0,
        "max_tokens": _TOKENS,
        **NO_THINKING,
    }
    return dig(target.client.post(CHAT, body), "choices", 0)


def _well_formed(call: Any) -> bool:
    try:
        return dig(call, "name") == _NAME and isinstance(json.loads(dig(call, "arguments")), dict)
    except (TypeError, ValueError):
        return False


def check_tools(target: Target, ability: Ability) -> Check:
    if target.tools is False:
        return Check("skip", "The chat template has no tool calls.")
    if not ability.able:
        return Check("skip", WEAK)
    if not target.has_room_for(512):
        return Check("skip", f"A slot's {target.ctx_per_slot} tokens leave no room for a tool's definition.")
    as_text = None
    # Left to itself a weak model may call nothing. Then it gets an example, and the template's grammar.
    for choice in ("auto", "required"):
        try:
            answer = _call(target, choice)
        except ServerError as error:
            if error.unparsed and choice == "auto":
                continue
            too_long = error.status == 400 and "context" in error.message
            if too_long or (not target.tools and (error.unsupported or error.refused)):
                return Check("skip", f"The server does not take the request with a tool: {error.message}")
            return Check("fail", f"A request with a tool failed: {error.message}", _HINT)
        call = dig(answer, "message", "tool_calls", 0, "function")
        content = str(dig(answer, "message", "content") or "")
        if _well_formed(call):
            if as_text:
                return Check(
                    "warn",
                    f"A call is parsed only when one is required; unforced it came as text: {as_text}.",
                    _HINT,
                )
            return Check("pass", f"{_NAME} came as a tool call with JSON arguments (tool_choice {choice}).")
        if dig(answer, "finish_reason") == "length":
            continue
        if call:
            return Check("fail", f"The tool call is malformed: {str(call)[:120]}.", _HINT)
        if _AS_TEXT.search(content):
            as_text = markers.quoted(content)
            if choice == "required":
                return Check("fail", f"The tool call came as text: {as_text}.", _HINT)
    return Check("skip", f"The model finished no tool call in {_TOKENS} tokens, even when one was required.")
