"""Judging a running engine by its progress. Neither silence nor a healthy /health says anything about that."""

import asyncio
import time
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from onebit.engines.faults import EngineFaultError, Failure
from onebit.errors import OnebitError, is_own_shortage
from onebit.host.machine import read_machine
from onebit.plan.values import Plan
from onebit.runtime.engine import ActiveRequest, Engine
from onebit.runtime.log import Log
from onebit.runtime.progress import BySlots, ByStreams, Round
from onebit.runtime.tasks import as_onebit_error, first_of
from onebit.runtime.worker_links import check_workers
from onebit.wire import error_message

_RAISE = "If the model is merely slow, raise --stall-timeout."
_OWN_PROMPT_TOKENS = 256
_NOTABLE_SECONDS = 5
_SLOWEST_SOUND = 4
"""No engine shows progress on sound, so it gets this many seconds for each second of it."""


class Watch:
    """Counts the seconds in which onebit was able to watch an engine. Only those may count against it.

    Left out is every round in which onebit lacked a descriptor or memory, and every gap in which it did not run.
    """

    def __init__(self, engine: Engine, longest_round: float) -> None:
        self._engine, self._longest_round = engine, longest_round
        self._round_began = time.monotonic()
        self.seconds = 0.0
        self.saw_output = False
        """Whether the engine sent a client anything during the last round."""

    def end_round(self) -> float:
        now = time.monotonic()
        if self._engine.not_asked_at < self._round_began:
            self.seconds += min(now - self._round_began, self._longest_round)
        self.saw_output = self._engine.progressed_at >= self._round_began
        self._round_began = now
        return self.seconds


def _interval(engine: Engine) -> float:
    return min(1.0, engine.plan.settings.stall_timeout / 4)


async def _shows_life(engine: Engine, timeout: float) -> bool:
    responsive = await engine.kind.is_responsive(engine, timeout)
    return not engine.child.is_stopped() if responsive is None else responsive


def _check_not_frozen(engine: Engine, silent: float) -> None:
    if silent > engine.plan.settings.stall_timeout:
        message = f"The engine is frozen: it has answered nothing for {silent:.0f} s"
        raise EngineFaultError(Failure("frozen", message, "See `dmesg`."))


@contextmanager
def excusing_shortage(engine: Engine) -> Iterator[None]:
    """Looking at a process takes descriptors too."""
    try:
        yield
    except OSError as error:
        if not is_own_shortage(error):
            raise
        engine.note_shortage(error)


async def watch_for_freeze(engine: Engine) -> NoReturn:
    """For a time when slow progress is no fault, as while shaders are compiled."""
    interval = _interval(engine)
    watch, alive_at = Watch(engine, 2 * interval), 0.0
    while True:
        await asyncio.sleep(interval)
        alive = False
        with excusing_shortage(engine):
            alive = await _shows_life(engine, interval)
        now = watch.end_round()
        if alive:
            alive_at = now
        _check_not_frozen(engine, now - alive_at)


class Watchdog:
    """Its times are seconds on a `Watch`."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._progress = (BySlots if engine.capabilities.reports_progress else ByStreams)(engine)

    @property
    def _stall(self) -> float:
        return self._engine.plan.settings.stall_timeout

    async def watch(self) -> NoReturn:
        engine = self._engine
        # A round is a pause and at most two questions.
        watch, alive_at, sound = Watch(engine, longest_round=3 * _interval(engine)), 0.0, 0.0
        while True:
            interval, slots, alive = _interval(engine), None, False
            with suppress(TimeoutError):
                await asyncio.wait_for(engine.suspect.wait(), interval)
            if engine.suspect.is_set():
                await self._try_own_request()
            with excusing_shortage(engine):
                await check_workers(engine.child, engine.workers)
                # Older engines report their slots only between batches, but show life at any time.
                slots = await engine.kind.progress(engine, interval)
                alive = slots is not None or await _shows_life(engine, interval)
            now = watch.end_round()
            if alive or watch.saw_output:
                alive_at = now
            _check_not_frozen(engine, now - alive_at)
            silence = self._progress.silence_after(Round(now, watch.saw_output, slots))
            # The engine may finish the sound of a client that has left, so only output lowers the sum.
            sound = max(0 if watch.saw_output else sound, sum(work.sound_seconds for work in engine.requests))
            unexplained = silence.seconds - silence.explained - sound * _SLOWEST_SOUND
            if unexplained > self._stall:
                message = f"The engine made no progress for {silence.seconds:.0f} s"
                raise EngineFaultError(Failure("stalled", message, _RAISE))
            engine.stall_detail = self._describe_stall(max(now - alive_at, unexplained))

    def _describe_stall(self, seconds: float) -> str:
        if seconds < _NOTABLE_SECONDS:
            return ""
        return f"The engine has stood still for {seconds:.0f} s. It is replaced after {self._stall:g} s."

    async def _try_own_request(self) -> None:
        """An error's text may echo a prompt, so only the failure of a request of our own counts."""
        engine = self._engine
        engine.suspect.clear()
        status, answer = await engine.kind.try_request(engine, min(self._stall / 2, 5))
        if status >= 500:
            text = error_message(answer)
            raise EngineFaultError(
                engine.kind.failure_in_log([text])
                or Failure("decode-failed", "Every request fails", line=text)
            )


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
    engine.requests.add(work := ActiveRequest(slots=1, unread_tokens=_OWN_PROMPT_TOKENS + long_prompt))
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
