"""Applying a preset and a Modelfile to a chat or a completion."""

from collections.abc import Iterator, Mapping
from typing import Any

from onebit.config.presets import TEMPLATE_ARGUMENTS
from onebit.engines.running import LIMIT_KEYS
from onebit.gateway.apis.request_editor import RequestEditor
from onebit.gateway.model_names import preset_named
from onebit.models.modelfile import as_chat_fields
from onebit.plan.values import Plan
from onebit.wire import Json, dig

Place = tuple[str, ...]
"""The keys that lead to a value."""

THINKING_SWITCH: Place = (TEMPLATE_ARGUMENTS, "enable_thinking")
EFFORT: Place = ("reasoning_effort",)
_SYNONYMS: Mapping[Place, tuple[Place, ...]] = {
    ("max_tokens",): tuple((key,) for key in LIMIT_KEYS),
    EFFORT: (EFFORT, (TEMPLATE_ARGUMENTS, *EFFORT)),
    ("reasoning_budget_tokens",): (("reasoning_budget_tokens",), ("thinking_budget_tokens",)),
}
"""Every place from which the engine would take a field, strongest first."""


def with_value(document: Json, place: Place, value: Any) -> Json:
    """A copy with the value in its place. None takes it out."""
    key, deeper = place[0], place[1:]
    if deeper:
        inner = document.get(key)
        value = with_value(inner if isinstance(inner, dict) else {}, deeper, value) or None
    if value is None:
        return {name: each for name, each in document.items() if name != key}
    return document | {key: value}


def read_field(document: Json, field: Place) -> Any:
    for place in _SYNONYMS.get(field, (field,)):
        if (value := dig(document, *place)) is not None:
            return value
    return None


def write_field(editor: RequestEditor, field: Place, value: Any) -> None:
    """Replaces the field, under whichever names the client gave it. None takes it out."""
    for place in _SYNONYMS.get(field, ()):
        editor.document = with_value(editor.document, place, None)
    editor.document = with_value(editor.document, field, value)


def _entries(given: Mapping[str, Any]) -> Iterator[tuple[Place, Any]]:
    """Each argument of the chat template counts as a field of its own."""
    for key, value in given.items():
        if key == TEMPLATE_ARGUMENTS and value is not None:
            yield from (((key, name), each) for name, each in value.items())
        else:
            yield (key,), value


def apply_defaults(editor: RequestEditor, plan: Plan) -> None:
    """What a preset forces wins over the client, the client over its defaults, and those over a Modelfile."""
    presets, modelfile = plan.settings.presets, plan.modelfile
    if not (presets or modelfile):
        return
    name = preset_named(plan, editor.asked_model) if presets else None
    preset = presets[name] if presets and name else {}
    from_modelfile = as_chat_fields(modelfile.options, plan.limits.longest_context) if modelfile else {}
    for defaults in (preset.get("defaults", {}), from_modelfile):
        for field, value in _entries(defaults):
            if read_field(editor.document, field) is None:
                write_field(editor, field, value)
    for field, value in _entries(preset.get("force", {})):
        # The engine lets an effort of "none" overrule the switch.
        if field == THINKING_SWITCH and value is True and read_field(editor.document, EFFORT) == "none":
            write_field(editor, EFFORT, None)
        write_field(editor, field, value)
    if name:
        editor.note("preset", name)
    if modelfile:
        editor.note("modelfile")
        if messages := editor.list_at("messages"):
            editor.set("messages", modelfile.opening(dig(messages, 0, "role")) + messages)
