"""From the name in a request to the model that answers it."""

from collections.abc import Iterable

from onebit.gateway.errors import ApiError
from onebit.plan.purposes import AUDIO_PURPOSES, has_projector_for
from onebit.plan.values import Plan
from onebit.runtime.fleet import Fleet
from onebit.runtime.served_model import ServedModel
from onebit.scheduler.request import Caller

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
    """The model that has this name, in any letter case, or else the first that would have it if served alone."""
    if model := fleet.models.get(name):
        return model
    for spelling in _spellings(name):
        for model in fleet.models.values():
            if model.answers_to(spelling) or spelling in map(str.lower, model.settings.presets or ()):
                return model
    by_file = (model for model in fleet.models.values() if _is_among(model.plan.file_names, name))
    return next(by_file, None)


def _is_among(names: Iterable[str], name: str) -> bool:
    return not set(map(str.lower, names)).isdisjoint(_spellings(name))


def may_ask(fleet: Fleet, caller: Caller, model: ServedModel, name: str | None) -> bool:
    """A key that has a model has its presets too. One that has only a preset must ask for that."""
    if not (caller.key and caller.key.models):
        return True
    plan = model.plan
    names = [*plan.aliases, *plan.file_names, *filter(None, (plan.profile, preset_named(plan, name)))]
    return any(_is_among(names, each) and model_named(fleet, each) is model for each in caller.key.models)


def offered(fleet: Fleet, caller: Caller) -> list[tuple[ServedModel, str]]:
    """Each name that is listed for this caller, with its model."""
    everything = ((model, name) for model in fleet.models.values() for name in served_names(model.plan))
    return [(model, name) for model, name in everything if may_ask(fleet, caller, model, name)]


def _rank(purpose: str, plan: Plan) -> int | None:
    """Lower is better. None for a model that cannot serve it."""
    if plan.purpose == purpose:
        return 0
    if plan.mode != "chat":
        return None
    if purpose == "chat":
        return 2 if plan.purpose == "editor" else 1
    can = (
        plan.model.fills_in_the_middle if purpose == "editor" else has_projector_for(purpose, plan.projector)
    )
    return 1 if can else None


def _best_for(purpose: str, models: Iterable[ServedModel]) -> list[ServedModel]:
    """Those that suit it equally well, the smallest and so the quickest first."""
    ranked = [(rank, model) for model in models if (rank := _rank(purpose, model.plan)) is not None]
    best = min((rank for rank, _ in ranked), default=0)
    return sorted((model for rank, model in ranked if rank == best), key=lambda model: model.plan.model.size)


def _stand_in(fleet: Fleet, caller: Caller, name: str | None, purpose: str | None) -> ServedModel | None:
    """Of several models, the one for a request that names none of them."""
    fallback = model_named(fleet, fleet.server.fallback_model) if fleet.server.fallback_model else None
    if fallback and not may_ask(fleet, caller, fallback, name):
        fallback = None
    if purpose is None or (fallback and purpose == "chat"):
        return fallback
    # Clients of audio send OpenAI's names, such as whisper-1, and often cannot be told another.
    if name and not fleet.server.fallback_model and purpose not in AUDIO_PURPOSES:
        return None
    best = _best_for(purpose, (each for each in fleet.models.values() if may_ask(fleet, caller, each, name)))
    if not best or fallback in best:
        return fallback
    return best[0] if len(best) == 1 or purpose in ("editor", *AUDIO_PURPOSES) else None


def find_model(
    fleet: Fleet, caller: Caller, name: str | None, purpose: str | None = None, fall_back: bool = True
) -> ServedModel:
    """A lone model, or a stand-in, takes any name. Vectors do not: another model's would spoil an index."""
    found, advice = model_named(fleet, name) if name else None, ""
    if not found:
        if fleet.takes_any_name or (len(fleet.models) == 1 and not name):
            found = next(iter(fleet.models.values()))
        elif fall_back:
            found = _stand_in(fleet, caller, name, purpose)
        if name and (purpose or (found and found.plan.mode)) == "embedding":
            found = None
            advice = " Vectors go only by their model's own names. If this is one, serve it with --alias."
    if found and may_ask(fleet, caller, found, name):
        return found
    choices = ", ".join(each for _, each in offered(fleet, caller)) or "none"
    if found:
        raise ApiError(403, f"This key may not ask {(name or found.name)[:200]!r}. The choices: {choices}.")
    if name and fleet.serves_everything:
        advice += " A model or profile that is new on the server is served after `onebit reload` there."
    problem = f"There is no model {name[:200]!r}" if name else "The request names no model"
    if purpose and not name:
        problem += f", and no one model has the purpose `{purpose}`"
    raise ApiError(
        404 if name else 400, f"{problem}. The choices: {choices}.{advice}", code="model_not_found"
    )
