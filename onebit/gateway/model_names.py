"""From the name in a request to the model that answers it."""

from onebit.gateway.errors import ApiError
from onebit.plan.values import Plan
from onebit.runtime.fleet import Fleet
from onebit.runtime.served_model import ServedModel
from onebit.scheduler.request import Task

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


def model_named(fleet: Fleet, name: str) -> ServedModel | None:
    """The model that has this name, in any letter case. It takes no other name for it."""
    for spelling in _spellings(name):
        for model in fleet.models.values():
            if model.answers_to(spelling) or spelling in map(str.lower, model.settings.presets or ()):
                return model
    return None


def find_model(
    fleet: Fleet, name: str | None, fall_back: bool = True, task: Task | None = None
) -> ServedModel:
    """A lone model, or the fallback, takes any name. Vectors do not: another model's would spoil an index."""
    models, fallback = fleet.models, fleet.server.fallback_model
    if name and (model := models.get(name) or model_named(fleet, name)):
        return model
    if fleet.takes_any_name or (len(models) == 1 and not name):
        other: ServedModel | None = next(iter(models.values()))
    else:
        other = model_named(fleet, fallback) if fallback and fall_back else None
    is_for_vectors = task is Task.EMBED or (
        task is None and other is not None and other.plan.mode == "embedding"
    )
    if other and not (name and is_for_vectors):
        return other
    choices = [each for model in models.values() for each in (model.name, *(model.settings.presets or ()))]
    problem = f"There is no model {name[:200]!r}" if name else "The request names no model"
    advice = " Vectors go only by their model's own names. If this is one, serve it with --alias."
    raise ApiError(
        404 if name else 400,
        f"{problem}. The choices: {', '.join(dict.fromkeys(choices))}.{advice if name and is_for_vectors else ''}",
        code="model_not_found",
    )
