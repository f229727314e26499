"""The turns of a conversation, as the chat API writes them. Other APIs differ in a few methods."""

from collections.abc import Callable, Iterable, Mapping
from enum import Enum, auto
from functools import partial
from itertools import groupby
from typing import Any, TypeVar, cast

from onebit.gateway.apis.request_editor import Json, map_list

T = TypeVar("T")
Content = Any
"""A text, or a list of parts."""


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


def type_of(value: Any) -> str:
    """The `type` of a part, an item or a tool. Empty if it has none."""
    named = value.get("type") if isinstance(value, dict) else None
    return named if isinstance(named, str) else ""


def parts_at(holders: list[Any], key: str) -> list[Any]:
    """Gathers the lists that these objects hold under a key."""
    return [
        part
        for holder in holders
        if isinstance(holder, dict) and isinstance(parts := holder.get(key), list)
        for part in parts
    ]


def types_in(values: list[Any]) -> set[str]:
    return {
        type_name
        for each in values
        if isinstance(each, dict) and isinstance(type_name := each.get("type"), str)
    }


class Turns:
    key = "messages"
    instruction_key: str | None = None
    """The request's field for an instruction that comes before every message."""
    text_type = "text"
    keeps_plain_text = True
    """False where the engine makes a list of parts of every text."""
    media: Mapping[str, str] = {
        "image_url": "image",
        "input_audio": "audio",
        "input_video": "video",
        "video_url": "video",
        "file": "file",
    }
    """What each type of part holds, if not text."""

    def role(self, item: Any) -> Role:
        named = item.get("role") if isinstance(item, dict) else None
        role = _ROLES.get(named, OTHER) if isinstance(named, str) else OTHER
        return CALL if role is ASSISTANT and item.get("tool_calls") else role

    def part_types(self, items: list[Any]) -> set[str]:
        """Finds which types of part there are in one quick pass, so that most requests need no other."""
        return types_in(parts_at(items, "content"))

    def count_calls(self, item: Json) -> int:
        calls = item.get("tool_calls")
        return len(calls) if isinstance(calls, list) else 0

    def map_content(self, item: Json, change: Callable[[Content], Content]) -> Json:
        """Changes each content of an item. Gives the very same item if none changed."""
        return changed_at(item, "content", change)

    def map_call_ids(self, item: Json, change: Callable[[Any], Any]) -> Json:
        """Changes the ids in a call or a result."""
        calls = partial(map_list, change=partial(changed_at, key="id", change=change))
        return changed_at(changed_at(item, "tool_calls", calls), "tool_call_id", change)

    def map_arguments(self, item: Json, change: Callable[[Any], Any]) -> Json:
        """Changes the arguments of each call, where the API writes them as a text."""
        in_function = partial(changed_at, key="arguments", change=change)
        in_call = partial(changed_at, key="function", change=in_function)
        return changed_at(item, "tool_calls", partial(map_list, change=in_call))

    def extend(self, item: Json, more: list[Content]) -> Json:
        """Adds to the end of an instruction, a user's message or a tool's result."""
        return self.map_content(item, lambda content: self.join([content, *more]))

    def split_result(self, item: Json) -> tuple[Json, Json | None]:
        """Takes a tool's result apart from what the user says in the same message."""
        return item, None

    def text_part(self, text: str) -> Json:
        return {"type": self.text_type, "text": text}

    def _text_of(self, part: Any) -> str | None:
        text = part.get("text") if type_of(part) == self.text_type else part
        return text if isinstance(text, str) else None

    def join(self, contents: Iterable[Content], gap: str = "\n\n") -> Content:
        """Makes one content of several. It is a plain text unless one of them holds something else."""
        parts = [part for each in contents for part in (each if isinstance(each, list) else [each]) if part]
        texts = [part if isinstance(part, str) else self._text_of(part) for part in parts]
        if None not in texts:
            return gap.join(cast(list[str], texts))
        joined: list[Any] = []
        for is_text, run in groupby(parts, lambda part: self._text_of(part) is not None):
            alike = list(run)
            joined += [gap.join(self._text_of(part) or "" for part in alike)] if is_text else alike
        return [self.text_part(each) if isinstance(each, str) else each for each in joined]


def changed_at(holder: T, key: str, change: Callable[[Any], Any]) -> T:
    """Changes one value of an object. Gives the very same holder if the value stayed, or if it is no object."""
    if not isinstance(holder, dict):
        return holder
    old = holder.get(key)
    new = change(old)
    return holder if new is old else cast(T, holder | {key: new})
