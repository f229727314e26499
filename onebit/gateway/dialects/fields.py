"""Where each API keeps a request's sampling and limits. Fields are named as in the chat API."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from onebit.config.presets import TEMPLATE_ARGUMENTS
from onebit.gateway.dialects.draft import Draft, Json

Place = tuple[str, ...]
"""The keys that lead to a value."""

EXTRA = "extra_params"
"""llama-server lays this object over the chat request that it makes of a Responses or Messages request."""
THINKING_SWITCH: Place = (TEMPLATE_ARGUMENTS, "enable_thinking")
CHAT_LIMIT_KEYS = ("n_predict", "max_completion_tokens", "max_tokens")
_CHAT_SYNONYMS: Mapping[str, tuple[Place, ...]] = {
    "max_tokens": tuple((key,) for key in CHAT_LIMIT_KEYS),
    "reasoning_effort": (("reasoning_effort",), ("chat_template_kwargs", "reasoning_effort")),
    "reasoning_budget_tokens": (("reasoning_budget_tokens",), ("thinking_budget_tokens",)),
}
_READ_BY_THE_SCHEDULER = ("n_cmpl", "n", "id_slot")


def value_at(document: Json, place: Place) -> Any:
    value: Any = document
    for key in place:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def with_value(document: Json, place: Place, value: Any) -> Json:
    """A copy with the value in its place. None takes it out."""
    key, deeper = place[0], place[1:]
    if deeper:
        inner = document.get(key)
        value = with_value(inner if isinstance(inner, dict) else {}, deeper, value) or None
    if value is None:
        return {name: each for name, each in document.items() if name != key}
    return document | {key: value}


@dataclass(frozen=True)
class Fields:
    own_places: Mapping[str, Place]
    """The API's own place for each field that it names differently."""
    has_extra: bool = False
    read_at_top: frozenset[str] | None = None
    """The only chat fields that the engine reads from the request itself. None if it reads them all."""
    also_read: Mapping[str, Place] = dataclasses.field(default_factory=dict)
    """Where a client may give a field in a form of the API's own, which onebit does not write."""

    def _is_read_at_top(self, key: str) -> bool:
        return self.read_at_top is None or key in self.read_at_top

    def places(self, field: Place) -> list[Place]:
        """Every place from which the engine would take this field, strongest first."""
        in_chat = _CHAT_SYNONYMS.get(field[0], (field,))
        own = [table[field[0]] for table in (self.own_places, self.also_read) if field[0] in table]
        extra = [(EXTRA, *place) for place in in_chat] if self.has_extra else []
        return [*extra, *own, *(place for place in in_chat if self._is_read_at_top(place[0]))]

    def read(self, document: Json, field: Place) -> Any:
        found = (value_at(document, place) for place in self.places(field))
        return next((value for value in found if value is not None), None)

    def write(self, draft: Draft, field: Place, value: Any) -> None:
        """Replaces the field, under whichever names the client gave it. None takes it out."""
        for place in self.places(field):
            if value_at(draft.document, place) is not None:
                draft.document = with_value(draft.document, place, None)
        if value is not None:
            # An object among the extra fields replaces the one at the top, whole.
            is_hidden = self.has_extra and value_at(draft.document, (EXTRA, field[0])) is not None
            otherwise = field if self._is_read_at_top(field[0]) and not is_hidden else (EXTRA, *field)
            draft.document = with_value(draft.document, self.own_places.get(field[0], otherwise), value)

    def lift_limits(self, draft: Draft) -> None:
        """Moves what decides a request's size out of `extra_params`, to where the scheduler looks for it."""
        extra = draft.document.get(EXTRA)
        if not self.has_extra or not isinstance(extra, dict):
            return
        if any(extra.get(key) is not None for key in CHAT_LIMIT_KEYS):
            self.write(draft, ("max_tokens",), self._strongest_limit(draft.document))
            draft.note("limit-lifted")
        for key in _READ_BY_THE_SCHEDULER:
            if extra.get(key) is not None:
                draft.set(key, extra[key])
                if self._is_read_at_top(key):
                    draft.document = with_value(draft.document, (EXTRA, key), None)
                draft.note("limit-lifted")

    def _strongest_limit(self, document: Json) -> Any:
        """The engine merges the extra fields first, and only then chooses among the names of the limit."""
        at_top = {key: document.get(key) for key in CHAT_LIMIT_KEYS if self._is_read_at_top(key)}
        merged = at_top | {key: value for key, value in document[EXTRA].items() if value is not None}
        return next(merged[key] for key in CHAT_LIMIT_KEYS if merged.get(key) is not None)
