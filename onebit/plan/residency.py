"""Which models must leave so that another fits. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass

from onebit.plan.pools import Demand, fill_pools


@dataclass(frozen=True)
class Resident:
    name: str
    demand: Demand
    last_used: float
    busy: bool = False
    pinned: bool = False


def fit_together(demands: Sequence[Demand], ram_total: int | None, budget: int | None) -> bool:
    if budget is not None and sum(demand.total for demand in demands) > budget:
        return False
    # A worker serves one engine at a time, however much memory it has.
    workers = [each for d in demands for each in {device.worker for device, _ in d.devices if device.worker}]
    if len(workers) != len(set(workers)):
        return False
    return len(demands) < 2 or all(pool.fits for pool in fill_pools(demands, ram_total))


def victims(
    residents: Sequence[Resident], wanted: Demand, ram_total: int | None, budget: int | None
) -> list[str] | None:
    """Idle before busy, then least recently used first; none that need not go. None if it can never fit."""

    def fits_without(leaving: Sequence[Resident]) -> bool:
        return fit_together([wanted, *(r.demand for r in residents if r not in leaving)], ram_total, budget)

    leaving = sorted((r for r in residents if not r.pinned), key=lambda r: (r.busy, r.last_used))
    if not fits_without(leaving):
        return None
    for spared in reversed(leaving.copy()):
        if fits_without(fewer := [each for each in leaving if each is not spared]):
            leaving = fewer
    return [each.name for each in leaving]


def share_a_device(one: Demand, other: Demand) -> bool:
    """Unloading a model frees GPU memory only for those that share a card with it."""
    ours, theirs = ({device.identity for device, _ in each.devices} for each in (one, other))
    return not ours.isdisjoint(theirs)
