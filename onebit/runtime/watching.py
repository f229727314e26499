"""Keeping an eye on an engine while something else goes on. A fault comes out as an EngineFaultError."""

import asyncio
import time
from collections.abc import Awaitable

from onebit.errors import OnebitError
from onebit.host.machine import read_machine
from onebit.kinds.faults import EngineFaultError
from onebit.plan.values import Plan
from onebit.runtime.engine import Engine
from onebit.runtime.log import Log
from onebit.runtime.tasks import as_onebit_error, first_of
from onebit.runtime.watchdog import Watchdog
from onebit.runtime.work import Work

_OWN_PROMPT_TOKENS = 256


async def while_alive(engine: Engine, work: Awaitable[None], served: bool) -> None:
    """Runs `work`, unless the engine exits first."""
    exited = engine.child.exited
    await first_of(asyncio.wait([exited]), work)
    if exited.done():
        on_gpu = engine.plan.device != "cpu"
        failure = engine.kind.explain_exit(exited.result(), engine.child.tail, served, on_gpu)
        raise EngineFaultError(engine.condemned_for or failure)


async def watch(engine: Engine, log: Log) -> None:
    """Ends only with the engine's fault. An error of onebit's own must not cost an engine."""
    reported = None
    while True:
        try:
            await Watchdog(engine).watch()
        except EngineFaultError:
            raise
        except Exception as error:
            if (message := as_onebit_error(error).message) != reported:
                log.error(f"[{engine.plan.name}] onebit could not check on the engine. {message}")
            reported = message
            await asyncio.sleep(1)


async def watched(engine: Engine, requests: Awaitable[None], log: Log) -> None:
    """Runs onebit's own requests, while the watchdog judges the engine as it would during a client's."""
    long_prompt = engine.plan.limits.ubatch_size if engine.plan.long_prompt_rule else 0
    engine.requests.add(work := Work(slots=1, unread_tokens=_OWN_PROMPT_TOKENS + long_prompt))
    engine.progressed_at = time.monotonic()
    try:
        await first_of(requests, watch(engine, log))
    except OnebitError:
        await asyncio.sleep(0.5)  # If the process has died, its exit tells more.
        raise
    finally:
        engine.requests.discard(work)


def gpu_memory_used(plan: Plan) -> int:
    """Gives what all processes together hold on the plan's GPUs."""
    cards = {each.gpu.card for each in plan.accelerators if each.gpu}
    return sum(gpu.memory_used for gpu in read_machine().gpus if gpu.card in cards) if cards else 0
