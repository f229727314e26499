"""Restarting an idle engine with the flags that its traffic calls for, where it cannot adapt by itself."""

import asyncio
import time
from dataclasses import replace

from onebit.config.layers import derived
from onebit.engines.capabilities import Patch
from onebit.errors import OnebitError
from onebit.runtime.engine import Engine
from onebit.runtime.fleet import Fleet
from onebit.runtime.log import Log
from onebit.runtime.served_model import ServedModel
from onebit.runtime.traffic import Correction, Traffic

IDLE_SECONDS = 30
"""Longer than an agent usually spends in a tool."""


def _called_for(engine: Engine) -> list[Correction]:
    plan, able, traffic = engine.plan, engine.capabilities, engine.traffic
    may_drop_draft = able.is_llama_server and plan.speculation and Patch.ADAPTS_DRAFTS not in able.patches
    found = (
        traffic.useless_draft() if may_drop_draft else None,
        traffic.long_pauses(plan.limits, plan.settings.max_pause),
    )
    return [each for each in found if each]


def _idle_engine(fleet: Fleet, model: ServedModel) -> Engine | None:
    is_idle = model.staying and not model.leases and time.monotonic() - model.last_used >= IDLE_SECONDS
    return model.supervisor.serving if is_idle and not fleet.is_changing else None


async def correct_engines(fleet: Fleet, log: Log) -> None:
    """The slots and the context stay as they are, since clients have been told them."""
    for model in list(fleet.models.values()):
        if not (engine := _idle_engine(fleet, model)) or not (corrections := _called_for(engine)):
            continue
        old = engine.plan
        settings = {key: value for each in corrections for key, value in each.settings.items()}
        stack = old.stack.over(
            derived("traffic"), parallel=old.limits.slots, ctx_size=old.limits.ctx_size, **settings
        )
        try:
            plan = await asyncio.to_thread(engine.kind.replan, replace(old, stack=stack))
            if _idle_engine(fleet, model) is engine and engine.plan is old:
                for each in corrections:
                    model.corrections.append(each.notice)
                    log.warning(f"[{model.name}] {each.notice.message} {each.notice.hint}")
                await fleet.restart(model, "to correct its flags", plan=plan)
        except OnebitError as error:
            engine.traffic = Traffic()
            log.warning(f"[{model.name}] Its flags could not be corrected: {error.message}")
