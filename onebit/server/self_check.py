"""Running the self-check on an engine that has just started."""

from functools import partial

from onebit.runtime.engine import Engine

_STALLS_TO_WAIT = 5
_LEAST_SECONDS = 300.0


async def run_self_check(engine: Engine) -> None:
    """The watchdog runs beside this and ends a frozen engine. The deadline here is for one that only crawls."""
    plan = engine.plan
    if plan.limits.slots < 2 or plan.mode != "chat" or not plan.settings.self_check:
        return
    from onebit.checks.self_check import self_check  # It imports httpx, which serving does not need.

    seconds = max(_LEAST_SECONDS, _STALLS_TO_WAIT * plan.settings.stall_timeout)
    copy = partial(engine.kind.slots.copy, engine) if engine.kind.slots else None
    await self_check(partial(engine.ask, timeout=seconds), plan.limits.slots, plan.limits.ctx_per_slot, copy)
