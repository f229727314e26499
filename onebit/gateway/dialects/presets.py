"""Applying a preset's fields to a request, in whichever API it came."""

from collections.abc import Iterator, Mapping
from typing import Any

from onebit.config.presets import TEMPLATE_ARGUMENTS
from onebit.gateway.dialects.draft import Draft
from onebit.gateway.dialects.fields import THINKING_SWITCH, Fields, Place
from onebit.gateway.routing import preset_named
from onebit.plan.values import Plan

_EFFORT, _BUDGET = ("reasoning_effort",), ("reasoning_budget_tokens",)


def _entries(given: Mapping[str, Any]) -> Iterator[tuple[Place, Any]]:
    """Each argument of the chat template counts as a field of its own."""
    for key, value in given.items():
        if key == TEMPLATE_ARGUMENTS and value is not None:
            yield from (((key, name), each) for name, each in value.items())
        else:
            yield (key,), value


def apply(draft: Draft, fields: Fields, plan: Plan, asked: str | None) -> None:
    name = preset_named(plan, asked) if plan.settings.presets else None
    if name is None:
        return
    preset = (plan.settings.presets or {})[name]
    sent = draft.document
    for field, value in _entries(preset.get("defaults", {})):
        # A budget is how the Messages API asks for thinking.
        asks_to_think = field == THINKING_SWITCH and value is False and fields.read(sent, _BUDGET)
        if fields.read(sent, field) is None and not asks_to_think:
            fields.write(draft, field, value)
    for field, value in _entries(preset.get("force", {})):
        # The engine lets an effort of "none" overrule the switch.
        if field == THINKING_SWITCH and value is True and fields.read(draft.document, _EFFORT) == "none":
            fields.write(draft, _EFFORT, None)
        fields.write(draft, field, value)
    draft.note("preset", name)
