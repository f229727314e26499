"""From the name in a request to the model that answers it."""

from onebit.gateway.errors import ApiError
from onebit.plan.values import Plan
from onebit.runtime.fleet import Fleet
from onebit.runtime.member import Member

LATEST = ":latest"
"""Ollama's clients add this tag to a name that has none."""


def _spellings(name: str) -> tuple[str, ...]:
    """The name in lower case, and then with the tag taken off or put on."""
    name = name.lower()
    return name, name.removesuffix(LATEST) if name.endswith(LATEST) else name + LATEST


def served_names(plan: Plan) -> list[str]:
    """The names under which a model is listed: its aliases, then its presets."""
    aliases = {alias.lower() for alias in plan.aliases}
    return [*plan.aliases, *(name for name in plan.settings.presets or () if name.lower() not in aliases)]


def preset_named(plan: Plan, asked: str | None) -> str | None:
    """The preset that a request's model name stands for, as the profile spells it.

    One that has the model's own name holds for every name that is no other preset's.
    """
    presets = {name.lower(): name for name in plan.settings.presets or ()}
    own_names = map(str.lower, (*plan.aliases, plan.profile or plan.name))
    names = dict.fromkeys(own_names, presets.get(plan.name.lower())) | presets
    tried = (
        *_spellings(asked or plan.name),
        *_spellings(plan.settings.fallback_model or plan.name),
        plan.name.lower(),
    )
    return next((names[each] for each in tried if each in names), None)


def member_named(fleet: Fleet, name: str) -> Member | None:
    """The model that has this name, in any letter case. It takes no other name for it."""
    for spelling in _spellings(name):
        for member in fleet.members.values():
            if member.answers_to(spelling) or spelling in map(str.lower, member.settings.presets or ()):
                return member
    return None


def find_member(fleet: Fleet, name: str | None, fall_back: bool = True) -> Member:
    """A server with one model answers to any name."""
    members = fleet.members
    if fleet.takes_any_name or (len(members) == 1 and not name):
        return next(iter(members.values()))
    if name in members:
        return members[name]
    for wanted in (name, fleet.server.fallback_model if fall_back else None):
        if wanted and (member := member_named(fleet, wanted)):
            return member
    choices = [
        each for member in members.values() for each in (member.name, *(member.settings.presets or ()))
    ]
    problem = f"There is no model {name[:200]!r}" if name else "The request names no model"
    raise ApiError(
        404 if name else 400,
        f"{problem}. The choices: {', '.join(dict.fromkeys(choices))}.",
        code="model_not_found",
    )
