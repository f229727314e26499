"""The placements next to a plan's own, for `tune` to try."""

from collections.abc import Iterator
from typing import Any

from onebit.plan.values import Plan
from onebit.planning.argv import flags_of

Change = dict[str, Any]


def neighbouring_placements(plan: Plan) -> Iterator[Change]:
    """Changes of settings, likeliest gain first. One may not fit, which planning it then shows.

    Each holds the slots and the context as they are, so that only the placement differs.
    """
    same_sizes = {"parallel": plan.limits.slots, "ctx_size": plan.limits.ctx_size}
    for change in (*_experts(plan), *_gpus(plan), *_splits(plan)):
        yield same_sizes | change


def _experts(plan: Plan) -> Iterator[Change]:
    """Fewer in RAM use the memory that the plan left spare. Unmapped, those in RAM reach the GPU faster."""
    flags = flags_of(plan.argv)
    in_ram = flags.number("-ncmoe", 0)
    for count in (in_ram - 1, in_ram - 2):
        if count >= 0:
            yield {"args": ("--n-cpu-moe", str(count))}
    if in_ram and not flags.get("--load-mode"):
        yield {"args": ("--load-mode", "none")}


def _gpus(plan: Plan) -> Iterator[Change]:
    choices = plan.placement.gpu_choices if plan.placement else ()
    used = [each.address for each in plan.accelerators if not each.worker]
    if len(choices) > len(used):
        yield {"gpu": "all"}
    if len(choices) > 1:
        yield from ({"gpu": each} for each in choices if [each] != used)


def _splits(plan: Plan) -> Iterator[Change]:
    """An eighth of the layers more on the first device or on the last, since one may be the faster."""
    placement = plan.placement
    if not placement or len(placement.split) < 2 or placement.by_engine:
        return
    step = max(placement.layers // 8, 1)
    devices = ",".join(each.id for each in plan.accelerators if not each.worker)
    for moved in (step, -step):
        first, *middle, last = placement.split
        if min(first + moved, last - moved) > 0:
            shares = ",".join(map(str, (first + moved, *middle, last - moved)))
            yield {"args": ("-ts", shares)} | ({"gpu": devices} if devices else {})
