"""Planning a whole server: one model, several profiles, or everything."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from onebit.config import keys, profiles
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
from onebit.plan.values import Plan, Planner, public_names
from onebit.server.sizing_together import size_together

_SERVER_KEYS = [key for key, option in OPTIONS.items() if option.scope == "server"]
_FOR_ONE_MODEL = ("model", "alias", "draft", "mmproj")


@dataclass(frozen=True)
class ServerPlan:
    settings: Settings
    plans: list[Plan]
    asks_for_keys: bool = False
    skipped: Mapping[str, OnebitError] = field(default_factory=dict)
    """With --all, why each model that cannot be served was left out."""
    on_demand: bool = False
    everything: bool = False
    """Whether a reload adds the profiles and models that are new."""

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


def check_keys(settings: Settings) -> bool:
    """Whether the server will ask for keys."""
    asks = keys.read_keys(settings.api_key_file).checked().are_asked_for
    if not (asks or is_loopback(settings.host) or settings.allow_unauthenticated):
        raise UsageError(
            f"On {settings.host}, anyone who can reach this machine could use the server, and no key is set.",
            "Run `onebit key add NAME`; or say that you mean it, with --allow-unauthenticated.",
        )
    return asks


def _keeping_keys_apart(planner: Planner, settings: Settings) -> Planner:
    """The engine's own prompt cache would fill one key's slot from another's prompt. Parking takes its memory."""
    if not (settings.api_key_file or keys.read_keys(None).are_asked_for):
        return planner

    def plan(stack: Stack) -> Plan:
        found = planner(stack)
        if not (found.parking.engine_keeps_prompts and found.parking.possible):
            return found
        parked = found.parking.memory_bytes
        larger = max(parked, found.memory.prompt_cache - parked) // MIB
        moved = {} if found.settings.park_ram is not None else {"park_ram": larger}
        return planner(stack.over(derived("API keys"), cache_ram=0, **moved))

    return plan


def plan_one(stack: Stack, planner: Planner = make_plan, asks_for_keys: bool = False) -> ServerPlan:
    plan = planner(stack)
    _check_plan(plan, stack.settings)
    return _check_names(ServerPlan(stack.settings, [plan], asks_for_keys))


def plan_server(
    names: Sequence[str], everything: bool, layer: Layer, planner: Planner = make_plan, keyless: bool = False
) -> ServerPlan:
    """`keyless` is for a plan that will not be started, and need not be able to read the keys."""
    choice = choose(names, everything, layer)
    settings, skipped, plans = choice.settings, dict(choice.skipped), []
    asks_for_keys, planner = not keyless and check_keys(settings), _keeping_keys_apart(planner, settings)
    if not choice.on_demand:
        return plan_one(choice.stacks[0], planner, asks_for_keys)
    named = {profiles.find(name).stem for name in names}

    @contextmanager
    def skipping(stack: Stack) -> Iterator[None]:
        try:
            yield
        except OnebitError as error:
            if stack.profile in named:
                error.message = f"Profile {stack.profile}: {error.message}"
                raise
            skipped[stack.profile or stack.settings.alias[0]] = error

    with shared_listings():
        for stack in choice.stacks:
            with skipping(stack):
                plans.append(planner(stack))
        sized, plans = size_together(plans, planner, _budget(settings)), []
    kept = [plan for plan in sized if plan.settings.keep_loaded]
    _check_beside_kept(kept, settings)
    for plan in sized:
        with skipping(plan.stack):
            _check_plan(plan, settings)
            if not plan.settings.keep_loaded:
                _check_beside_kept([*kept, plan], settings)
            plans.append(plan)
    if not plans:
        kind = NotNowError if any(isinstance(each, NotNowError) for each in skipped.values()) else UsageError
        reasons = (f"{name}: {error.message}" for name, error in skipped.items())
        raise kind(" ".join(["There is no model to serve.", *reasons]), "See `onebit models`.")
    return _check_names(
        ServerPlan(settings, plans, asks_for_keys, skipped, on_demand=True, everything=everything)
    )


def _budget(settings: Settings) -> int | None:
    return None if settings.memory_budget is None else settings.memory_budget * MIB


def _check_beside_kept(plans: Sequence[Plan], settings: Settings) -> None:
    """All but the last are kept loaded, so it could never load."""
    if len(plans) > 1 and not fit_together(
        [each.memory.demand for each in plans], plans[0].ram_total, _budget(settings)
    ):
        names, kept = (", ".join(each.name for each in which) for which in (plans, plans[:-1]))
        raise RefusedError(
            f"{names} do not fit in memory together, and keep_loaded never lets {kept} leave.",
            f"Remove keep_loaded from {kept}, or take a smaller quant or context.",
        )


def _check_plan(plan: Plan, settings: Settings) -> None:
    check_fields(plan.settings.presets or {}, only_known=plan.engine.pin == "upstream")
    needed, budget = plan.memory.demand.total, _budget(settings)
    if budget is not None and needed > budget:
        raise RefusedError(
            f"{plan.name} needs {show_bytes(needed)}, and the memory budget is {show_bytes(budget)}.",
            "Raise --memory-budget, or lower its context or --cache-ram.",
        )


def _check_names(server: ServerPlan) -> ServerPlan:
    settings, owners = server.settings, dict[str, Plan]()
    for plan in server.plans:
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
    return server
