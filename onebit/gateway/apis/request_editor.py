"""A request while it is being translated and adapted, and reading its fields."""

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from onebit.gateway.apis.answers import AnswerRewriter
from onebit.gateway.errors import ApiError
from onebit.wire import Json

T = TypeVar("T")

_MOST_ADAPTATIONS = 24
_LONGEST_DETAIL = 48
_UNSAFE_IN_HEADER = re.compile(r"[^\w.-]", re.ASCII)
_TYPE_NAMES = {
    str: "a string",
    list: "a list",
    dict: "an object",
    bool: "true or false",
    int: "a whole number",
}


def typed(holder: Json, key: str, default: T) -> T:
    """Reads an optional field, which must have the type of its default."""
    value = holder.get(key)
    if value is None:
        return default
    if not isinstance(value, type(default)):
        raise ApiError(400, f"`{key}` must be {_TYPE_NAMES[type(default)]}.")
    return value


def require(document: Json, key: str) -> None:
    if document.get(key) is None:
        raise ApiError(400, f"`{key}` is required.")


def object_at(holder: Json, key: str) -> Json:
    return typed(holder, key, {})


def objects_at(holder: Json, key: str) -> list[Json]:
    items: list[Any] = typed(holder, key, [])
    for item in items:
        if not isinstance(item, dict):
            raise ApiError(400, f"Each of `{key}` must be an object.")
    return items


def type_of(value: Any) -> str:
    """The `type` of a part, an item or a tool. Empty if it has none."""
    named = value.get("type") if isinstance(value, dict) else None
    return named if isinstance(named, str) else ""


def without_nulls(value: T) -> T:
    if not isinstance(value, dict) or None not in value.values():
        return value
    return {key: each for key, each in value.items() if each is not None}  # type: ignore[return-value]


def _item_without_nulls(item: Any) -> Any:
    """Cleans a message or a tool. A message's null content is part of the chat API, and stays."""
    item = changed_at(item, "function", without_nulls)
    if not isinstance(item, dict) or None not in item.values():
        return item
    kept = {key: each for key, each in item.items() if each is not None or key == "content"}
    return item if len(kept) == len(item) else kept


def are_the_same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def map_list(items: Any, change: Callable[[Any], Any]) -> Any:
    """Changes each item of a list. Gives the very same value if it is no list, or if no item changed."""
    if not isinstance(items, list):
        return items
    changed = list(map(change, items))
    return items if are_the_same(changed, items) else changed


def changed_at(holder: T, key: str, change: Callable[[Any], Any]) -> T:
    """Changes one value of an object. Gives the very same holder if the value stayed, or if it is no object."""
    if not isinstance(holder, dict):
        return holder
    old = holder.get(key)
    new = change(old)
    return holder if new is old else holder | {key: new}  # type: ignore[return-value]


@dataclass(slots=True)
class RequestEditor:
    """Nothing in the client's document is ever changed in place, since it may have to be adapted again."""

    document: Json
    asked_model: str | None = None
    adaptations: tuple[str, ...] = ()
    rewriters: tuple[AnswerRewriter, ...] = ()
    """What the answer passes through, in order."""
    is_translated: bool = False
    repairs: bool = True
    """False with --no-adapt, unless the request was translated."""
    llama_fields: Json = field(default_factory=dict)
    """Fields that make llama-server tell more in its answer, and that another server might refuse."""
    may_truncate: bool = False
    """Whether the client has asked for a prompt that is too long to be cut."""

    def note(self, name: str, detail: object = None) -> None:
        """Names an adaptation. The names go into a header and the log, so a client's word is made safe."""
        if detail is not None:
            name += "=" + _UNSAFE_IN_HEADER.sub("_", str(detail)[:_LONGEST_DETAIL])
        if name not in self.adaptations and len(self.adaptations) < _MOST_ADAPTATIONS:
            self.adaptations += (name,)

    def rewrite_answer(self, rewriter: AnswerRewriter) -> None:
        """The last change to a request is the first to be undone in its answer."""
        self.rewriters = (rewriter, *self.rewriters)

    def list_at(self, key: str) -> list[Any]:
        value = self.document.get(key)
        return value if isinstance(value, list) else []

    def set(self, key: str, value: Any) -> None:
        if self.document.get(key) is not value:
            self.document = self.document | {key: value}

    def remove(self, *keys: str) -> None:
        if not self.document.keys().isdisjoint(keys):
            self.document = {name: value for name, value in self.document.items() if name not in keys}

    def map(self, key: str, change: Callable[[Any], Any]) -> None:
        self.set(key, map_list(self.document.get(key), change))

    def remove_nulls(self) -> None:
        """SDKs write an absent field as null, and the engine takes that for a value of the wrong type."""
        before = self.document
        self.document = changed_at(without_nulls(before), "stream_options", without_nulls)
        self.map("messages", _item_without_nulls)
        self.map("tools", _item_without_nulls)
        if self.document is not before:
            self.note("nulls-removed")
