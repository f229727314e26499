"""A request while it is being adapted."""

import operator
import re
from collections.abc import Callable
from typing import Any

Json = dict[str, Any]

_MOST_ADAPTATIONS = 24
_LONGEST_DETAIL = 48
_UNSAFE_IN_HEADER = re.compile(r"[^\w.-]", re.ASCII)
_LISTS_OF_OBJECTS = ("messages", "input", "tools")
_OBJECTS_OF_OPTIONS = ("reasoning", "text", "extra_params", "stream_options")


def _without_nulls(value: Any) -> Any:
    if not isinstance(value, dict) or None not in value.values():
        return value
    return {key: each for key, each in value.items() if each is not None}


def _item_without_nulls(item: Any) -> Any:
    """Cleans a message or a tool. A message's null content is part of the chat API, and stays."""
    if not isinstance(item, dict):
        return item
    if "function" in item and (function := _without_nulls(item["function"])) is not item["function"]:
        item = item | {"function": function}
    if None not in item.values():
        return item
    kept = {
        key: each for key, each in item.items() if each is not None or (key == "content" and "role" in item)
    }
    return item if len(kept) == len(item) else kept


def are_the_same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def map_list(items: Any, change: Callable[[Any], Any]) -> Any:
    """Changes each item of a list. Gives the very same value if it is no list, or if no item changed."""
    if not isinstance(items, list):
        return items
    changed = list(map(change, items))
    return items if are_the_same(changed, items) else changed


class RequestEditor:
    """Nothing in the client's document is ever changed in place, since it may have to be adapted again."""

    __slots__ = ("adaptations", "document")

    def __init__(self, document: Json) -> None:
        self.document = document
        self.adaptations: list[str] = []

    def note(self, name: str, detail: object = None) -> None:
        """Names an adaptation. The names go into a header and the log, so a client's word is made safe."""
        if detail is not None:
            name += "=" + _UNSAFE_IN_HEADER.sub("_", str(detail)[:_LONGEST_DETAIL])
        if name not in self.adaptations and len(self.adaptations) < _MOST_ADAPTATIONS:
            self.adaptations.append(name)

    def list_at(self, key: str) -> list[Any]:
        value = self.document.get(key)
        return value if isinstance(value, list) else []

    def set(self, key: str, value: Any) -> None:
        if self.document.get(key) is not value:
            self.document = self.document | {key: value}

    def remove(self, key: str) -> None:
        if key in self.document:
            self.document = {name: value for name, value in self.document.items() if name != key}

    def map(self, key: str, change: Callable[[Any], Any]) -> None:
        self.set(key, map_list(self.document.get(key), change))

    def remove_nulls(self) -> None:
        """SDKs write an absent field as null, and the engine takes that for a value of the wrong type."""
        before = self.document
        self.document = _without_nulls(before)
        for key, value in self.document.items():
            if key in _LISTS_OF_OBJECTS:
                self.map(key, _item_without_nulls)
            elif key in _OBJECTS_OF_OPTIONS:
                self.set(key, _without_nulls(value))
        if self.document is not before:
            self.note("nulls-removed")
