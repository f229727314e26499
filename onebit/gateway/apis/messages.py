"""The messages of the chat API, into which every conversation is translated."""

import re
from collections.abc import Iterable
from enum import Enum, auto
from itertools import groupby, takewhile
from typing import Any

from onebit.gateway.apis.request_editor import RequestEditor, type_of
from onebit.wire import Json, dumps

Content = Any
"""A text, or a list of parts."""

_NOT_FOR_A_READER = ("type", "id", "cache_control", "signature", "encrypted_content", "fingerprint")
_ENCODED = re.compile(r'"(?:data:[\w/+.;=-]{1,100},)?[A-Za-z0-9+/=_-]{512,}"')


class Role(Enum):
    INSTRUCTION = auto()
    USER = auto()
    ASSISTANT = auto()
    CALL = auto()
    """The assistant's turn, when it calls a tool."""
    RESULT = auto()
    OTHER = auto()
    """What onebit does not understand, and leaves to the engine."""


# Looking a member up on its class is slow, and a request may hold thousands of turns.
INSTRUCTION, USER, ASSISTANT, CALL, RESULT, OTHER = Role
_ROLES = {
    "system": INSTRUCTION,
    "developer": INSTRUCTION,
    "user": USER,
    "assistant": ASSISTANT,
    "tool": RESULT,
}


def role_of(message: Any) -> Role:
    named = message.get("role") if isinstance(message, dict) else None
    role = _ROLES.get(named, OTHER) if isinstance(named, str) else OTHER
    if role is ASSISTANT and (calls := message.get("tool_calls")):
        return CALL if isinstance(calls, list) and set(map(type, calls)) == {dict} else OTHER
    return role


def add_instruction(editor: RequestEditor, text: str) -> None:
    """It goes after the client's first ones, where it stays as the conversation grows."""
    if messages := editor.list_at("messages"):
        opening = list(takewhile(lambda each: role_of(each) is INSTRUCTION, messages))
        editor.set("messages", [*opening, {"role": "system", "content": text}, *messages[len(opening) :]])


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def tool_call(call_id: str, name: str, arguments: Any) -> Json:
    text = arguments if isinstance(arguments, str) else dumps(arguments).decode()
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": text}}


def function_tool(name: str, descriptions: Iterable[str], parameters: Json) -> Json:
    function = {"name": name, "description": join(descriptions), "parameters": parameters}
    return {"type": "function", "function": function}


def _text_of(part: Any) -> str | None:
    text = part.get("text") if type_of(part) == "text" else part
    return text if isinstance(text, str) else None


def join(contents: Iterable[Content], gap: str = "\n\n") -> Content:
    """Makes one content of several. It is a plain text unless one of them holds something else."""
    parts = [part for each in contents for part in (each if isinstance(each, list) else [each]) if part]
    texts: list[Any] = [part if isinstance(part, str) else _text_of(part) for part in parts]
    if None not in texts:
        return gap.join(texts)
    joined: list[Any] = []
    for is_text, run in groupby(zip(parts, texts, strict=True), lambda pair: pair[1] is not None):
        alike, their_texts = zip(*run, strict=True)
        joined += [text_part(gap.join(their_texts))] if is_text else alike
    return joined


def tagged(tag: str, content: Content) -> Content:
    """Marks what a turn carries for another, so that the model can tell them apart."""
    return join([f"<{tag}>", content, f"</{tag}>"], gap="\n")


def as_text(value: Json) -> str:
    """Words a block or an item for which chat has no place. Encrypted or encoded data would only take room."""
    fields = {key: each for key, each in value.items() if key not in _NOT_FOR_A_READER and each is not None}
    text = _ENCODED.sub('"(not readable here)"', dumps(fields).decode()) if fields else "(not readable here)"
    return str(tagged(type_of(value), text))
