"""Spreading several models over several cards, so that they need not swap."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress

from onebit.config.layers import Stack
from onebit.errors import OnebitError
from onebit.plan.values import Plan

SOURCE = "spread over the GPUs"


def spread_over_gpus(plans: Sequence[Plan], planner: Callable[[Stack], Plan]) -> list[Plan]:
    """The same models in the same order. One that may use any card gets the emptiest on which it loses nothing.

    Those with the fewest cards to choose from go first, and then those that are kept loaded.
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
            other = planner(plan.stack.over(SOURCE, gpu=gpu))
            keeps_context = other.limits.ctx_per_slot >= plan.limits.ctx_per_slot
            keeps_speed = other.placement and other.placement.ram_share <= placement.ram_share
            if keeps_context and keeps_speed and other.memory.fits and other.device == plan.device:
                found.append(other)
    return found or [plan]
