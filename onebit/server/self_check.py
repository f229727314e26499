"""Running the self-check on an engine that has just started."""

from functools import partial

from onebit.errors import RefusedError
from onebit.runtime.engine import Engine
from onebit.runtime.progress import prefill_allowance

_STALLS_TO_WAIT = 5
_LEAST_SECONDS = 300.0


async def run_self_check(engine: Engine) -> None:
    """The watchdog runs beside this and ends a frozen engine. The deadline here is for one that only crawls."""
    plan, limits, rule = engine.plan, engine.plan.limits, engine.plan.long_prompt_rule
    if (limits.slots < 2 and not rule) or plan.mode != "chat" or not plan.settings.self_check:
        return
    from onebit.checks import self_check  # It imports httpx, which serving does not need.

    seconds = max(_LEAST_SECONDS, _STALLS_TO_WAIT * plan.settings.stall_timeout)
    copy = partial(engine.kind.slots.copy, engine) if engine.kind.slots else None
    await self_check.self_check(partial(engine.ask, timeout=seconds), limits.slots, limits.ctx_per_slot, copy)
    if rule:
        post = partial(engine.ask, timeout=seconds + prefill_allowance(limits.ubatch_size, ()))
        if fault := await self_check.long_prompt_fault(post, limits.ubatch_size, limits.longest_context):
            raise RefusedError(
                f"Refused by rule {rule.id}. {rule.why} {fault}",
                f"{rule.hint} If this engine has the fix too, add --ignore-rule {rule.id}.",
            )
