"""Planning a whole server: one model, several profiles, or everything."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from onebit.app.prepare import make_plan
from onebit.config import keys, profiles
from onebit.config.layers import Layer, Stack
from onebit.config.schema import OPTIONS, Settings, option_name
from onebit.config.values import is_loopback, show_bytes
from onebit.errors import NotNowError, OnebitError, RefusedError, UsageError, did_you_mean
from onebit.models import library
from onebit.planning.facts import Plan
from onebit.runtime.residency import fit_together

_SERVER_KEYS = [key for key, option in OPTIONS.items() if option.scope == "server"]


@dataclass(frozen=True)
class Setup:
    name: str
    stack: Stack
    plan: Plan


@dataclass(frozen=True)
class Server:
    settings: Settings
    setups: tuple[Setup, ...]
    keys: tuple[str, ...] = ()
    skipped: Mapping[str, OnebitError] = field(default_factory=dict)
    """With --all, why each model that cannot be served was left out."""
    on_demand: bool = False

    @property
    def plans(self) -> list[Plan]:
        return [setup.plan for setup in self.setups]

    def lacks(self) -> str | None:
        """A GPU or worker that this plan does without, and that may yet come up."""
        late = [error.message for error in self.skipped.values() if isinstance(error, NotNowError)]
        late += [each.message for plan in self.plans for each in plan.warnings if each.id == "gpu-not-up"]
        return next(iter(late), None)


def _everything(layer: Layer, skipped: dict[str, OnebitError]) -> Iterator[Stack]:
    """Profiles that name a model, then the library's models that no profile stands for."""
    covered = set()
    base = profiles.stack(None, layer)
    for name in profiles.available():
        try:
            if any(each.values.get("model") for each in profiles.chain(name)):
                stack = profiles.stack(name, layer)
                covered.add(library.locate(str(stack.settings.model), stack.settings.model_dirs)[1].resolve())
                yield stack
        except OnebitError as error:
            skipped[name] = error
    for entry in library.scan(base.settings.model_dirs):
        if entry.role in library.SERVABLE and entry.path.resolve() not in covered:
            yield base.over("library", model=str(entry.path), alias=(entry.name,))


def _agreed(stacks: Sequence[Stack], layer: Layer) -> Settings:
    """A profile's server option holds for all, unless another profile says otherwise."""
    agreed: dict[str, tuple[object, str]] = {}
    for stack in stacks:
        for key in _SERVER_KEYS:
            value, source = stack.given.get(key, (None, ""))
            if source.startswith("profile") and agreed.setdefault(key, (value, source))[0] != value:
                raise UsageError(
                    f"{agreed[key][1].capitalize()} and {source} disagree on {key}, and one server cannot do both.",
                    f"Make them agree, or give {option_name(key)}.",
                )
    return (
        profiles.stack(None, layer)
        .over("profiles", **{key: value for key, (value, _) in agreed.items()})
        .settings
    )


def _named_after_profile(stack: Stack) -> Stack:
    return (
        stack.over("profile name", alias=(stack.profile,))
        if stack.profile and not stack.settings.alias
        else stack
    )


def checked_keys(settings: Settings) -> tuple[str, ...]:
    found = keys.load(settings.api_key_file)
    if not (found or is_loopback(settings.host) or settings.allow_unauthenticated):
        raise UsageError(
            f"On {settings.host}, anyone who can reach this machine could use the server, and no key is set.",
            "Give --api-key-file or set ONEBIT_API_KEY; or say that you mean it, with --allow-unauthenticated.",
        )
    return found


def plan_one(stack: Stack, planner: Callable[[Stack], Plan] = make_plan, keyless: bool = False) -> Server:
    found, plan = () if keyless else checked_keys(stack.settings), planner(stack)
    return _checked(Server(stack.settings, (Setup(plan.name, stack, plan),), found))


def plan_server(
    names: Sequence[str],
    everything: bool,
    layer: Layer,
    planner: Callable[[Stack], Plan] = make_plan,
    keyless: bool = False,
) -> Server:
    if len(names) <= 1 and not everything:
        return plan_one(profiles.stack(names[0] if names else None, layer), planner, keyless)
    if given := [key for key in layer.values if OPTIONS[key].scope != "server"]:
        typed = {"model": "MODEL", "args": "What follows `--`"}.get(given[0], option_name(given[0]))
        raise UsageError(f"{typed} is for one model, and several are to be served.", "Put it in a profile.")

    skipped: dict[str, OnebitError] = {}
    named = [profiles.stack(name, layer) for name in names]
    asked = {stack.profile for stack in named}
    others = [s for s in _everything(layer, skipped) if s.profile not in asked] if everything else []
    settings = _agreed([*named, *others], layer)
    found, setups = () if keyless else checked_keys(settings), []
    for stack in map(_named_after_profile, [*named, *others]):
        try:
            plan = planner(stack)
            _check_budget(plan, settings)
            setups.append(Setup(plan.name, stack, plan))
        except OnebitError as error:
            if stack.profile in asked:
                error.message = f"Profile {stack.profile}: {error.message}"
                raise
            skipped[stack.profile or stack.settings.alias[0]] = error
    if not setups:
        kind = NotNowError if any(isinstance(each, NotNowError) for each in skipped.values()) else UsageError
        reasons = (f"{name}: {error.message}" for name, error in skipped.items())
        raise kind(" ".join(["There is no model to serve.", *reasons]), "See `onebit models`.")
    return _checked(Server(settings, tuple(setups), found, skipped, on_demand=True))


def _check_budget(plan: Plan, settings: Settings) -> None:
    needed, budget = plan.memory.demand.total, settings.memory_budget
    if budget is not None and needed > budget << 20:
        raise RefusedError(
            f"{plan.name} needs {show_bytes(needed)}, and the memory budget is {show_bytes(budget << 20)}.",
            "Raise --memory-budget, or lower its context or --cache-ram.",
        )


def _checked(server: Server) -> Server:
    settings, owners = server.settings, dict[str, Plan]()
    for plan in server.plans:
        _check_budget(plan, settings)
        for alias in plan.aliases:
            if owners.setdefault(alias.lower(), plan) is not plan:
                raise UsageError(f"Two models are both named {alias}.", "Give one of them another `alias`.")
    fallback = settings.fallback_model
    known = [*owners, *(setup.stack.profile.lower() for setup in server.setups if setup.stack.profile)]
    if fallback and len(server.setups) > 1 and fallback.lower() not in known:
        raise UsageError(
            f"fallback_model {fallback} is not being served.",
            did_you_mean(fallback, known) + f"There are: {', '.join(owners)}.",
        )
    kept = [setup.plan for setup in server.setups if setup.stack.settings.keep_loaded]
    budget = None if settings.memory_budget is None else settings.memory_budget << 20
    if kept and not fit_together(
        [plan.memory.demand for plan in kept], kept[0].facts.machine.ram_total, budget
    ):
        names = ", ".join(plan.name for plan in kept)
        raise RefusedError(f"{names} do not fit in memory together.", "Remove keep_loaded from one of them.")
    return server
