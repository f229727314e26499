"""Warnings about a whole server's plan: models that will have to swap, and profiles that could be presets."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from onebit.config.values import MIB, show_bytes
from onebit.engines.llama.planning.flag_table import BUILT_IN
from onebit.engines.llama.planning.settings_table import FIELD_LIKE_FLAG, FIELD_OF_FLAG
from onebit.plan.pools import fill_pools
from onebit.plan.values import Notice, Plan

_SMALLER = (
    "Each swap costs a load. onebit lowers no size that you set, "
    "and no context below what a model's `purpose` needs."
)
_FIELDS = FIELD_OF_FLAG | FIELD_LIKE_FLAG
_NAMING_FLAGS = ("-a", "--alias", "--slot-save-path")
_MOST_NAMES = 6


def swap_notices(plans: Sequence[Plan], budget_mib: int | None) -> Iterator[Notice]:
    """One for each pool, worker or budget that is too small for all of the models that use it."""
    if len(plans) < 2:
        return
    demands = [plan.memory.demand for plan in plans]
    users: dict[object, list[str]] = defaultdict(list)
    on_worker: dict[str, list[str]] = defaultdict(list)
    for plan in plans:
        users[None].append(plan.name)
        for device, _ in plan.memory.demand.devices:
            users[device.identity].append(plan.name)
        for worker in sorted({device.worker for device, _ in plan.memory.demand.devices if device.worker}):
            on_worker[worker].append(plan.name)

    said = set()
    for pool in fill_pools(demands, plans[0].ram_total):
        names = tuple(users[pool.device])
        if not pool.fits and len(names) > 1 and names not in said:
            said.add(names)
            what = "RAM" if pool.device is None else pool.name
            sizes = (
                f"{show_bytes(pool.needed_bytes)} of {what}, which has {show_bytes(pool.capacity_bytes or 0)}"
            )
            yield _will_swap(names, f"together they need {sizes}", _SMALLER)
    for worker, sharing in on_worker.items():
        if len(sharing) > 1:
            yield _will_swap(
                sharing, f"worker {worker} serves one model at a time", "Each swap costs a load."
            )
    total = sum(demand.total for demand in demands)
    if budget_mib is not None and total > budget_mib * MIB:
        sizes = f"{show_bytes(total)}, and the memory budget is {show_bytes(budget_mib * MIB)}"
        yield _will_swap(users[None], f"together they need {sizes}", _SMALLER)


def _listed(names: Collection[str]) -> str:
    shown = list(names)[:_MOST_NAMES]
    if len(names) > _MOST_NAMES:
        shown.append(f"{len(names) - _MOST_NAMES} more")
    return f"{', '.join(shown[:-1])} and {shown[-1]}"


def _will_swap(names: Collection[str], why: str, hint: str) -> Notice:
    return Notice("will-swap", f"{_listed(names)} will have to swap: {why}.", hint)


def _engine_and_fields(plan: Plan) -> tuple[tuple[object, ...], dict[str, str]]:
    """Gives what shapes the engine, and the request fields that its other flags stand for."""
    shaping, fields, words = [], {}, iter(plan.argv)
    for word in words:
        spec = BUILT_IN.find(word)
        if field := _FIELDS.get(spec.names[0] if spec else word):
            fields[field] = next(words, "")
        elif word in _NAMING_FLAGS:
            next(words, "")
        else:
            shaping.append(word)
    return (plan.model.path, frozenset(plan.env.items()), *shaping), fields


def twin_notices(plans: Sequence[Plan]) -> Iterator[Notice]:
    """One for each group of models whose engines differ only in flags that a request could give."""
    groups: dict[tuple[object, ...], dict[str, dict[str, str]]] = defaultdict(dict)
    for plan in plans:
        engine, fields = _engine_and_fields(plan)
        groups[engine][plan.name] = fields
    for twins in groups.values():
        if len(twins) < 2:
            continue
        keys = sorted({key for fields in twins.values() for key in fields})
        differing = [key for key in keys if len({fields.get(key) for fields in twins.values()}) > 1]
        yield Notice(
            "could-be-presets",
            f"{_listed(twins)} differ only in {', '.join(differing) or 'name'}, "
            "yet each loads the model for itself.",
            "Keep one profile, and list the others under its `presets`. They then share one engine.",
        )
