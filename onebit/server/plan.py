"""Planning a whole server: one model, several profiles, or everything."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from onebit.config import profiles, secrets
from onebit.config.layers import DEFAULT, Layer, Origin, Source, Stack, derived
from onebit.config.listings import shared_listings
from onebit.config.presets import check_fields
from onebit.config.schema import OPTIONS, Settings, option_name
from onebit.config.values import MIB, is_loopback, show_bytes
from onebit.engines.registry import make_plan
from onebit.errors import NotNowError, OnebitError, RefusedError, UsageError, did_you_mean
from onebit.models import library
from onebit.models.facts import SERVABLE
from onebit.plan.pools import fit_together
from onebit.plan.values import Plan, public_names

_SERVER_KEYS = [key for key, option in OPTIONS.items() if option.scope == "server"]
_FOR_ONE_MODEL = ("model", "alias", "draft", "mmproj")


@dataclass(frozen=True)
class ServerPlan:
    settings: Settings
    plans: list[Plan]
    keys: tuple[str, ...] = ()
    skipped: Mapping[str, OnebitError] = field(default_factory=dict)
    """With --all, why each model that cannot be served was left out."""
    on_demand: bool = False

    def lacks(self) -> str | None:
        """A GPU or worker that this plan does without, and that may yet come up."""
        late = [error.message for error in self.skipped.values() if isinstance(error, NotNowError)]
        late += [each.message for plan in self.plans for each in plan.warnings if each.id == "gpu-not-up"]
        return next(iter(late), None)


@dataclass(frozen=True)
class ToServe:
    """What is to be served, before anything is planned."""

    settings: Settings
    stacks: tuple[Stack, ...]
    """One for each model. Those that were named come first."""
    skipped: Mapping[str, OnebitError] = field(default_factory=dict)
    on_demand: bool = False


def _profiles_with_a_model(layer: Layer, skipped: dict[str, OnebitError]) -> Iterator[Stack]:
    for name in profiles.available():
        try:
            if any(each.values.get("model") for each in profiles.chain(name)):
                yield profiles.stack(name, layer)
        except OnebitError as error:
            skipped[name] = error


def _rest_of_library(layer: Layer, others: Sequence[Stack]) -> Iterator[Stack]:
    """Gives the library's models that none of `others` stands for, by its file or by its name."""
    files, names = set(), {name.lower() for each in others for name in each.settings.alias}
    for stack in others:
        with suppress(OnebitError):
            files.add(library.locate(str(stack.settings.model), stack.settings.model_dirs)[1].resolve())
    base = profiles.stack(None, layer)
    for entry in library.scan(base.settings.model_dirs):
        if entry.role in SERVABLE and entry.path.resolve() not in files:
            aliases = public_names(entry.name)
            if not names.isdisjoint(map(str.lower, aliases)):
                aliases = public_names(f"{entry.path.parent.name}/{entry.name}")
            names.update(map(str.lower, aliases))
            yield base.over(derived("library"), model=str(entry.path), alias=aliases)


def _refuse_options_for_one(layer: Layer) -> None:
    for key in _FOR_ONE_MODEL:
        if layer.values.get(key) not in (None, "none"):
            typed = "MODEL" if key == "model" else option_name(key)
            raise UsageError(
                f"{typed} is for one model, and several are to be served.", "Put it in a profile."
            )


def choose(names: Sequence[str], everything: bool, layer: Layer, library: bool = True) -> ToServe:
    """Resolves --profile and --all. The command line's options apply to every model."""
    if len(names) <= 1 and not everything:
        stack = profiles.stack(names[0] if names else None, layer)
        return ToServe(stack.settings, (stack,))
    _refuse_options_for_one(layer)
    skipped: dict[str, OnebitError] = {}
    with shared_listings():
        found = [profiles.stack(name, layer) for name in names]
        if everything:
            found += _profiles_with_a_model(layer, skipped)
        by_profile: dict[str | None, Stack] = {}
        for stack in found:
            by_profile.setdefault(stack.profile, _named_after_profile(stack))
        stacks = list(by_profile.values())
        if everything and library:
            stacks += _rest_of_library(layer, tuple(stacks))
        return ToServe(_server_settings(stacks, layer), tuple(stacks), skipped, on_demand=True)


def _server_settings(stacks: Sequence[Stack], layer: Layer) -> Settings:
    """A profile's server option holds for all, unless another profile says otherwise."""
    agreed: dict[str, tuple[object, Source]] = {}
    for stack in stacks:
        for key in _SERVER_KEYS:
            value, source = stack.given.get(key, (None, DEFAULT))
            if source.origin is Origin.PROFILE and agreed.setdefault(key, (value, source))[0] != value:
                raise UsageError(
                    f"Profile {agreed[key][1].name} and {source} disagree on {key}, "
                    "and one server cannot do both.",
                    f"Make them agree, or give {option_name(key)}.",
                )
    values = {key: value for key, (value, _) in agreed.items()}
    return profiles.stack(None, layer).over(derived("profiles"), **values).settings


def _named_after_profile(stack: Stack) -> Stack:
    if stack.profile and not stack.settings.alias:
        return stack.over(derived("profile name"), alias=public_names(stack.profile))
    return stack


def checked_keys(settings: Settings) -> tuple[str, ...]:
    found = secrets.load(settings.api_key_file)
    if not (found or is_loopback(settings.host) or settings.allow_unauthenticated):
        raise UsageError(
            f"On {settings.host}, anyone who can reach this machine could use the server, and no key is set.",
            "Give --api-key-file or set ONEBIT_API_KEY; or say that you mean it, with --allow-unauthenticated.",
        )
    return found


def plan_one(stack: Stack, planner: Callable[[Stack], Plan] = make_plan, keyless: bool = False) -> ServerPlan:
    keys = () if keyless else checked_keys(stack.settings)
    return _check_server(ServerPlan(stack.settings, [planner(stack)], keys))


def plan_server(
    names: Sequence[str],
    everything: bool,
    layer: Layer,
    planner: Callable[[Stack], Plan] = make_plan,
    keyless: bool = False,
) -> ServerPlan:
    choice = choose(names, everything, layer)
    if not choice.on_demand:
        return plan_one(choice.stacks[0], planner, keyless=keyless)
    settings, skipped, plans = choice.settings, dict(choice.skipped), []
    keys = () if keyless else checked_keys(settings)
    named = {profiles.find(name).stem for name in names}
    with shared_listings():
        for stack in choice.stacks:
            try:
                plan = planner(stack)
                _check_plan(plan, settings)
                plans.append(plan)
            except OnebitError as error:
                if stack.profile in named:
                    error.message = f"Profile {stack.profile}: {error.message}"
                    raise
                skipped[stack.profile or stack.settings.alias[0]] = error
        plans = _spread_over_gpus(plans, planner)
    if not plans:
        kind = NotNowError if any(isinstance(each, NotNowError) for each in skipped.values()) else UsageError
        reasons = (f"{name}: {error.message}" for name, error in skipped.items())
        raise kind(" ".join(["There is no model to serve.", *reasons]), "See `onebit models`.")
    return _check_server(ServerPlan(settings, plans, keys, skipped, on_demand=True))


def _check_plan(plan: Plan, settings: Settings) -> None:
    check_fields(plan.settings.presets or {}, only_known=plan.engine.pin == "upstream")
    needed, budget = plan.memory.demand.total, settings.memory_budget
    if budget is not None and needed > budget * MIB:
        raise RefusedError(
            f"{plan.name} needs {show_bytes(needed)}, and the memory budget is {show_bytes(budget * MIB)}.",
            "Raise --memory-budget, or lower its context or --cache-ram.",
        )


def _check_server(server: ServerPlan) -> ServerPlan:
    settings, owners = server.settings, dict[str, Plan]()
    for plan in server.plans:
        _check_plan(plan, settings)
        for alias in (*plan.aliases, *(plan.settings.presets or ())):
            if owners.setdefault(alias.lower(), plan) is not plan:
                raise UsageError(
                    f"Two models are both named {alias}.", "Give one of them another `alias` or preset."
                )
    fallback = settings.fallback_model
    known = [*owners, *(plan.profile.lower() for plan in server.plans if plan.profile)]
    if fallback and len(server.plans) > 1 and fallback.lower() not in known:
        raise UsageError(
            f"fallback_model {fallback} is not being served.",
            did_you_mean(fallback, known) + f"There are: {', '.join(owners)}.",
        )
    kept = [plan for plan in server.plans if plan.settings.keep_loaded]
    budget = None if settings.memory_budget is None else settings.memory_budget * MIB
    if kept and not fit_together([plan.memory.demand for plan in kept], kept[0].ram_total, budget):
        names = ", ".join(plan.name for plan in kept)
        raise RefusedError(f"{names} do not fit in memory together.", "Remove keep_loaded from one of them.")
    return server


def _spread_over_gpus(plans: Sequence[Plan], planner: Callable[[Stack], Plan]) -> list[Plan]:
    """Moves each model that may use any card to the emptiest one that serves it as well. The order is kept.

    Models with the fewest cards to choose from choose first. Among equals, those that are kept loaded do.
    """
    if len(plans) < 2:
        return list(plans)
    options = [_equally_good(plan, planner) for plan in plans]
    order = sorted(range(len(plans)), key=lambda at: (len(options[at]), not plans[at].settings.keep_loaded))
    taken: Counter[object] = Counter()
    chosen = list(plans)

    def fullness(plan: Plan) -> float:
        devices = plan.memory.demand.devices
        return max((taken[device.identity] / (device.capacity or 1) for device, _ in devices), default=0)

    for at in order:
        chosen[at] = min(options[at], key=fullness)
        for device, size in chosen[at].memory.demand.devices:
            taken[device.identity] += size
    return chosen


def _equally_good(plan: Plan, planner: Callable[[Stack], Plan]) -> list[Plan]:
    """The plan on each card that gives it as much context, with as little in RAM."""
    placement = plan.placement
    if not placement or placement.gpus != 1 or len(placement.gpu_choices) < 2:
        return [plan]
    found = []
    for gpu in placement.gpu_choices:
        if gpu == plan.accelerators[0].address:
            found.append(plan)
            continue
        with suppress(OnebitError):
            other = planner(plan.stack.over(derived("spread over the GPUs"), gpu=gpu))
            keeps_context = other.limits.ctx_per_slot >= plan.limits.ctx_per_slot
            keeps_speed = other.placement and other.placement.ram_share <= placement.ram_share
            if keeps_context and keeps_speed and other.memory.fits and other.device == plan.device:
                found.append(other)
    return found or [plan]
