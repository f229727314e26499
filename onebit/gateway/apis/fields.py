"""Where each API keeps a request's sampling and limits, and applying presets. Fields are named as in the chat API."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from onebit.config.presets import TEMPLATE_ARGUMENTS
from onebit.gateway.apis.request_editor import Json, RequestEditor
from onebit.gateway.model_names import preset_named
from onebit.plan.values import Plan
from onebit.wire import dig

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
_EFFORT, _BUDGET = ("reasoning_effort",), ("reasoning_budget_tokens",)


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
        found = (dig(document, *place) for place in self.places(field))
        return next((value for value in found if value is not None), None)

    def write(self, editor: RequestEditor, field: Place, value: Any) -> None:
        """Replaces the field, under whichever names the client gave it. None takes it out."""
        for place in self.places(field):
            if dig(editor.document, *place) is not None:
                editor.document = with_value(editor.document, place, None)
        if value is not None:
            # An object among the extra fields replaces the one at the top, whole.
            is_hidden = self.has_extra and dig(editor.document, EXTRA, field[0]) is not None
            otherwise = field if self._is_read_at_top(field[0]) and not is_hidden else (EXTRA, *field)
            editor.document = with_value(editor.document, self.own_places.get(field[0], otherwise), value)

    def lift_limits(self, editor: RequestEditor) -> None:
        """Moves what decides a request's size out of `extra_params`, to where the scheduler looks for it."""
        extra = editor.document.get(EXTRA)
        if not self.has_extra or not isinstance(extra, dict):
            return
        if any(extra.get(key) is not None for key in CHAT_LIMIT_KEYS):
            self.write(editor, ("max_tokens",), self._strongest_limit(editor.document))
            editor.note("limit-lifted")
        for key in _READ_BY_THE_SCHEDULER:
            if extra.get(key) is not None:
                editor.set(key, extra[key])
                if self._is_read_at_top(key):
                    editor.document = with_value(editor.document, (EXTRA, key), None)
                editor.note("limit-lifted")

    def _strongest_limit(self, document: Json) -> Any:
        """The engine merges the extra fields first, and only then chooses among the names of the limit."""
        at_top = {key: document.get(key) for key in CHAT_LIMIT_KEYS if self._is_read_at_top(key)}
        merged = at_top | {key: value for key, value in document[EXTRA].items() if value is not None}
        return next(merged[key] for key in CHAT_LIMIT_KEYS if merged.get(key) is not None)


def _entries(given: Mapping[str, Any]) -> Iterator[tuple[Place, Any]]:
    """Each argument of the chat template counts as a field of its own."""
    for key, value in given.items():
        if key == TEMPLATE_ARGUMENTS and value is not None:
            yield from (((key, name), each) for name, each in value.items())
        else:
            yield (key,), value


def apply_preset(editor: RequestEditor, fields: Fields, plan: Plan, asked: str | None) -> None:
    name = preset_named(plan, asked) if plan.settings.presets else None
    if name is None:
        return
    preset = (plan.settings.presets or {})[name]
    sent = editor.document
    for field, value in _entries(preset.get("defaults", {})):
        # A budget is how the Messages API asks for thinking.
        asks_to_think = field == THINKING_SWITCH and value is False and fields.read(sent, _BUDGET)
        if fields.read(sent, field) is None and not asks_to_think:
            fields.write(editor, field, value)
    for field, value in _entries(preset.get("force", {})):
        # The engine lets an effort of "none" overrule the switch.
        if field == THINKING_SWITCH and value is True and fields.read(editor.document, _EFFORT) == "none":
            fields.write(editor, _EFFORT, None)
        fields.write(editor, field, value)
    editor.note("preset", name)
