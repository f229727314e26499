"""From a started process to an engine that has answered a real request."""

import asyncio
import time
from collections.abc import Callable

from onebit.runtime.engine import Engine, error_text
from onebit.runtime.failures import EngineFaultError, Failure, recognise

# Uploads to a GPU and shader compilation show no progress from outside, so a load gets this much more.
_SILENT_LOAD_FACTOR = 10
_SLOWEST_BYTES_A_SECOND = 100e6


def silent_load_seconds(engine: Engine) -> float:
    stall = engine.plan.facts.stack.settings.stall_timeout
    return _SILENT_LOAD_FACTOR * stall + engine.plan.memory.total_bytes / _SLOWEST_BYTES_A_SECOND


async def await_load(engine: Engine, on_progress: Callable[[float], None]) -> None:
    child, stall = engine.child, engine.plan.facts.stack.settings.stall_timeout
    size = max(engine.plan.facts.model.size - engine.plan.memory.paged, 1)
    began = progressed = running = time.monotonic()
    signs = (0, 0)
    while (await engine.call("/health", timeout=1))[0] != 200:
        now, taken = time.monotonic(), child.bytes_taken_in()
        on_progress(min(taken / size, 0.99))
        if (child.line_count, taken >> 22) != signs:
            signs, progressed = (child.line_count, taken >> 22), now
        if not child.is_stopped():
            running = now
        if now - running > stall or now - progressed > silent_load_seconds(engine):
            message = f"The load made no progress for {now - progressed:.0f} s"
            raise EngineFaultError(Failure("load-stalled", message, "See `dmesg`, or raise --stall-timeout."))
        await asyncio.sleep(0.02 if now - began < 2 else 0.2)


async def warm_up(engine: Engine) -> None:
    on_gpu = engine.plan.device != "cpu"
    engine.child.read()
    if on_gpu and (absent := recognise(engine.child.tail)) and absent.cause == "no-gpu":
        local = [each.id for each in engine.plan.facts.accelerators if not each.worker]
        # A build with several back ends complains about those that it is not using.
        if "no usable GPU" in str(absent.line) or ("vulkan" in str(absent.line)) == local[0].startswith(
            "Vulkan"
        ):
            raise EngineFaultError(absent)
    status, answer = await engine.try_request(silent_load_seconds(engine))
    if status == 0:
        await asyncio.sleep(0.5)  # If the process has died, its exit tells more.
        raise EngineFaultError(Failure("stalled", "The engine did not answer its warm-up request"))
    if status != 200:
        text = error_text(answer)
        unknown = Failure(
            "warm-up-failed", "The engine failed its warm-up request", "See `onebit plan`.", text, False
        )
        raise EngineFaultError(recognise([text], on_gpu) or unknown)
    if isinstance(answer, dict) and isinstance(timings := answer.get("timings"), dict):
        engine.saw_prefill(timings.get("prompt_n", 0), timings.get("prompt_ms", 0) / 1000)
