"""Choosing a card for each of a server's models."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from onebit.config.layers import derived
from onebit.errors import OnebitError
from onebit.plan.purposes import CONVERSING_PURPOSES
from onebit.plan.values import Plan, Planner


def spread_over_gpus(plans: Sequence[Plan], planner: Planner) -> list[Plan]:
    """Moves each model that may use any card to the emptiest one that serves it as well. The order is kept.

    Models with the fewest cards to choose from choose first. Among equals, those that are kept loaded do.
    """
    if len(plans) < 2:
        return list(plans)
    has_rivals = sum(plan.purpose in CONVERSING_PURPOSES and bool(plan.accelerators) for plan in plans) > 1
    options = [_equally_good(plan, planner, has_rivals) for plan in plans]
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


def _equally_good(plan: Plan, planner: Planner, has_rivals: bool) -> list[Plan]:
    """The plan on each card that gives it as much context, with as little in RAM.

    A second card that a model took only for slots is not idle where other chat models are served.
    """
    placement = plan.placement
    if (
        not placement
        or not placement.gpus
        or (placement.gpus > 1 and not has_rivals)
        or len(placement.gpu_choices) < 2
    ):
        return [plan]
    found = []
    for gpu in placement.gpu_choices:
        if [gpu] == [each.address for each in plan.accelerators]:
            found.append(plan)
            continue
        with suppress(OnebitError):
            other = planner(plan.stack.over(derived("spread over the GPUs"), gpu=gpu))
            keeps_context = other.limits.ctx_per_slot >= plan.limits.ctx_per_slot
            keeps_speed = other.placement and other.placement.ram_share <= placement.ram_share
            if keeps_context and keeps_speed and other.memory.fits and other.device == plan.device:
                found.append(other)
    return found or [plan]
