"""From a started process to an engine that has answered a real request. What is asked is in its `kind.py`."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

import psutil

from onebit.config.values import is_loopback
from onebit.engines.faults import EngineFaultError, Failure
from onebit.engines.running import NO_ANSWER, NOT_ASKED, NoAnswerError, Port
from onebit.errors import NotNowError
from onebit.plan.purposes import AUDIO_PURPOSES
from onebit.plan.values import Notice
from onebit.runtime.engine import Engine
from onebit.runtime.tasks import first_of
from onebit.runtime.watchdog import Watch, excusing_shortage, watch_for_freeze
from onebit.runtime.worker_links import find_workers, set_keepalive
from onebit.wire import dig, error_message

T = TypeVar("T")

# Uploads to a GPU and shader compilation show no progress from outside, so a load gets this much more.
_SILENT_LOAD_FACTOR = 10
_LEAST_WARM_UP_TOKENS = 8
_SLOWEST_BYTES_A_SECOND = 100e6


def silent_load_seconds(engine: Engine) -> float:
    stall = engine.plan.settings.stall_timeout
    return _SILENT_LOAD_FACTOR * stall + engine.plan.memory.total_bytes / _SLOWEST_BYTES_A_SECOND


async def await_load(engine: Engine, on_progress: Callable[[float], None]) -> None:
    child, stall = engine.child, engine.plan.settings.stall_timeout
    size = max(engine.plan.model.size - engine.plan.memory.paged, 1)
    watch = Watch(engine, longest_round=2)
    progressed_at = running_at = 0.0
    signs = (0, 0)
    while not await engine.kind.is_loaded(engine):
        now = watch.end_round()
        with excusing_shortage(engine):
            taken = child.bytes_taken_in()
            on_progress(min(taken / size, 0.99))
            if (child.bytes_printed, taken >> 22) != signs:
                signs, progressed_at = (child.bytes_printed, taken >> 22), now
            if not child.is_stopped():
                running_at = now
        if now - running_at > stall or now - progressed_at > silent_load_seconds(engine):
            message = f"The load made no progress for {now - progressed_at:.0f} s"
            raise EngineFaultError(Failure("load-stalled", message, "See `dmesg`, or raise --stall-timeout."))
        await asyncio.sleep(0.02 if now < 2 else 0.2)


async def _first_answer(engine: Engine) -> tuple[int, Any]:
    status, answer = await engine.kind.try_request(engine, silent_load_seconds(engine))
    if status == NOT_ASKED:
        raise NotNowError(answer)
    if status == NO_ANSWER:
        raise NoAnswerError
    return status, answer


async def _ask_patiently(engine: Engine, ask: Callable[[Engine], Awaitable[T]]) -> T:
    """Retries while onebit itself is short of descriptors or memory. The engine may be slow, but not frozen."""
    deadline = time.monotonic() + silent_load_seconds(engine)
    while True:
        try:
            await first_of(watch_for_freeze(engine), asking := asyncio.ensure_future(ask(engine)))
            return asking.result()
        except NotNowError:
            if time.monotonic() > deadline:
                raise
            await asyncio.sleep(0.2)
        except NoAnswerError:
            await asyncio.sleep(0.5)  # If the process has died, its exit tells more.
            raise EngineFaultError(
                Failure("stalled", "The engine did not answer its warm-up request")
            ) from None


def _check_is_private(engine: Engine) -> None:
    """A server that other machines can reach would let them past onebit's keys."""
    if not isinstance(port := engine.address, Port) or engine.plan.settings.allow_unauthenticated:
        return
    with excusing_shortage(engine), suppress(psutil.Error):
        for each in psutil.net_connections("tcp"):
            listens = each.status == psutil.CONN_LISTEN and each.laddr and each.laddr.port == port.number
            if listens and each.laddr and not is_loopback(each.laddr.ip.removeprefix("::ffff:")):
                message = (
                    f"The engine listens on {each.laddr.ip}, where other machines can use it with no key"
                )
                hint = "Pass {host} in its command, or say that you mean it, with --allow-unauthenticated."
                raise EngineFaultError(Failure("exposed", message, hint, retryable=False))


async def warm_up(engine: Engine) -> list[Notice]:
    """Sends a first request, learns the capabilities and speeds, and gives warnings. The self-check follows."""
    _check_is_private(engine)
    on_gpu = engine.plan.device != "cpu"
    engine.child.read()
    if absent := engine.kind.missing_gpu(engine.plan, engine.child.tail):
        raise EngineFaultError(absent)
    # Before the first request, so that a lost worker either is being watched or fails that request.
    with excusing_shortage(engine):
        engine.workers = await find_workers(engine.child, engine.plan.settings.rpc)
    if engine.workers:
        with suppress(OSError):  # A silent loss is then noticed at the next request.
            set_keepalive(engine.child, engine.plan.settings.stall_timeout)
    status, answer = await _ask_patiently(engine, _first_answer)
    if status != 200:
        text = error_message(answer)
        unknown = Failure(
            "warm-up-failed", "The engine failed its warm-up request", "See `onebit plan`.", text, False
        )
        raise EngineFaultError(engine.kind.failure_in_log([text], on_gpu) or unknown)
    engine.capabilities = await _ask_patiently(engine, engine.kind.learn_capabilities)
    if engine.plan.mode not in AUDIO_PURPOSES:
        await _measure_speeds(engine, answer)
    engine.child.read()
    return engine.kind.load_warnings(engine.plan, engine.child.tail)


async def _measure_speeds(engine: Engine, answer: Any) -> None:
    """Gives the watchdog its first speeds. For those that did not show, a second request's whole time stands in."""
    tokens, seconds = (
        dig(answer, "timings", "prompt_n") or 0,
        (dig(answer, "timings", "prompt_ms") or 0) / 1000,
    )
    if not engine.capabilities.reports_progress and not (seconds and engine.token_gaps):
        began = time.monotonic()
        await _ask_patiently(engine, _first_answer)
        took = time.monotonic() - began
        if not seconds:
            tokens, seconds = max(tokens, _LEAST_WARM_UP_TOKENS), took
        if not engine.token_gaps:  # As when the first tokens open the model's thinking, and are not sent.
            engine.token_gaps.append(took / 2)
    engine.saw_prefill(tokens, seconds)
