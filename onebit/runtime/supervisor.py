"""The one owner of a model's engine: it starts it, watches it, and replaces it when it fails."""

import asyncio
import os
import signal
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from onebit.errors import NotNowError, OnebitError
from onebit.host.machine import read_machine
from onebit.planning.environment import applied
from onebit.planning.facts import Plan
from onebit.runtime import failures, startup
from onebit.runtime.child import Child
from onebit.runtime.engine import Engine
from onebit.runtime.failures import EngineFaultError, Failure
from onebit.runtime.keptcache import KeptCache
from onebit.runtime.log import Log
from onebit.runtime.watchdog import Watchdog

GATE_SECONDS = 10
"""How long a first start waits for a GPU, a worker or memory."""
_DRAIN_GPU_SECONDS = 120
_DRAINED_SLACK = 512 << 20
_STEADY_SECONDS = 300
_TERM_SECONDS = 5
_STOPPED = Failure("stopped", "The engine was stopped before this request ended")


class State(StrEnum):
    UNLOADED = "unloaded"
    WAITING = "waiting"
    LOADING = "loading"
    WARMING = "warming"
    READY = "ready"
    DRAINING = "draining"
    STOPPING = "stopping"
    BACKING_OFF = "backing-off"
    FAILED = "failed"


@dataclass(frozen=True)
class Hooks:
    """What the layers above do at each start. Both may raise OnebitError."""

    clear: Callable[[Plan, bool], Awaitable[Plan]]
    """Checks that a start, or a restart, can happen now, and gives its plan: a GPU's number may have changed."""
    self_check: Callable[[Engine], Awaitable[None]]


def backoff_seconds(failures_in_a_row: int) -> float:
    return min(0.25 * 2.0 ** min(failures_in_a_row, 16), 30.0)


class Supervisor:
    """`start` and `stop` must not overlap; the fleet sees to that. Everything else only observes."""

    def __init__(self, plan: Plan, socket: Path, hooks: Hooks, log: Log) -> None:
        self.plan, self.socket, self._hooks, self._log = plan, socket, hooks, log
        self.state, self.detail = State.UNLOADED, ""
        self.load_progress: float | None = None
        self.engine: Engine | None = None
        """The engine from its start to its end. Requests get it from `ready`."""
        self.error: OnebitError | None = None
        self.last_failure: Failure | None = None
        self.restarts: Counter[str] = Counter()
        self._since = time.monotonic()
        self._changed = asyncio.Event()
        self._owner: asyncio.Task[None] | None = None
        self._kept: KeptCache | None = None
        self.has_served = self._on_trial = False
        self._checked: tuple[Any, ...] | None = None
        self._gpu_used_before = 0

    def _enter(self, state: State, detail: str = "") -> None:
        if (state, detail) == (self.state, self.detail):
            return
        if state is not self.state:
            self._since = time.monotonic()
        self.state, self.detail, self.load_progress = state, detail, None
        write = (
            self._log.detail if state in (State.WARMING, State.DRAINING, State.STOPPING) else self._log.info
        )
        write(f"[{self.plan.name}] {state}{f': {detail}' if detail else ''}")
        self._changed.set()
        self._changed = asyncio.Event()

    async def ready(self) -> Engine:
        """Waits through a load, a restart or a reload; not for ever for a GPU or worker that stays away."""
        while True:
            if self.state is State.READY and self.engine and not self.engine.child.exited.done():
                return self.engine
            if self.error and not (self._on_trial and self.state is State.FAILED):
                raise self.error
            patience = max(self.plan.facts.stack.settings.stall_timeout, 2 * GATE_SECONDS)
            if self.state is State.WAITING and time.monotonic() - self._since > patience:
                raise NotNowError(self.detail)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), 1)

    def start(self) -> None:
        if not self._owner or self._owner.done():
            self.error, self.has_served = None, False
            self._enter(State.LOADING)
            self._owner = asyncio.create_task(self._own())

    async def start_on_trial(self) -> None:
        """Start and wait. If it fails, only the caller is told: held requests wait on for the next start."""
        self._on_trial = True
        try:
            self.start()
            while self.state not in (State.READY, State.FAILED):
                await self._changed.wait()
        finally:
            self._on_trial = False
        if error := self.error:
            self.error = None
            raise error

    def adopt(self, plan: Plan) -> None:
        """Take a plan that launches the same engine, and so differs only in onebit's own settings."""
        self.plan = plan
        if self.engine:
            self.engine.plan = plan

    async def stop(self, drain: float, refusal: OnebitError | None = None) -> None:
        """Give running requests `drain` seconds. Those that wait get `refusal`, or else go on waiting."""
        self.error = refusal
        engine, owner = self.engine, self._owner
        if engine and self.state is State.READY:
            self._enter(State.DRAINING)
            deadline = time.monotonic() + drain
            while engine.open_requests and not engine.ended.done() and time.monotonic() < deadline:
                await asyncio.sleep(0.02)
            if self._kept and drain and not engine.ended.done():
                await self._kept.save(engine)
        if owner and not owner.done():
            self._enter(State.STOPPING)
            owner.cancel()
            await asyncio.wait([owner])
        if self.engine:
            await self._dispose(self.engine, _STOPPED)
        self.error = refusal
        self._enter(State.UNLOADED)

    def kill(self) -> None:
        if self.engine:
            self.engine.child.send(signal.SIGKILL)

    async def _own(self) -> None:
        in_a_row = 0
        try:
            while True:
                await self._await_clearance()
                began = time.monotonic()
                failure, answered = await self._one_life()
                if self.state is State.DRAINING:
                    return
                self.last_failure = failure = failure.at_restart() if self.has_served else failure
                in_a_row = 1 if answered or time.monotonic() - began > _STEADY_SECONDS else in_a_row + 1
                most = self.plan.facts.stack.settings.max_restarts
                if not (self.has_served and failure.may_pass and in_a_row <= most):
                    raise failure.as_error(self._log.path)
                self._log.error(f"[{self.plan.name}] {failure.text} {failure.hint}")
                self.restarts[failure.cause] += 1
                self._enter(State.BACKING_OFF, f"{failure.text} Restart {in_a_row} of at most {most}.")
                await asyncio.sleep(backoff_seconds(in_a_row))
                if failures.needs_gpu_to_drain(failure):
                    await self._await_gpu_drain()
        except Exception as error:
            self.error = error if isinstance(error, OnebitError) else OnebitError(f"Unexpected {error!r}")
            self._enter(State.FAILED, self.error.message)

    async def _await_clearance(self) -> None:
        deadline = time.monotonic() + GATE_SECONDS
        while True:
            try:
                self.plan = await self._hooks.clear(self.plan, self.has_served)
                return
            except NotNowError as error:
                if not self.has_served and time.monotonic() > deadline:
                    raise
                self._enter(State.WAITING, error.message)
            await asyncio.sleep(0.5)

    def _gpu_used(self) -> int:
        cards = {each.gpu.card for each in self.plan.facts.accelerators if each.gpu}
        return sum(gpu.memory_used for gpu in read_machine().gpus if gpu.card in cards) if cards else 0

    async def _await_gpu_drain(self) -> None:
        """After a device loss, memory comes back late, and a load before that fails again."""
        deadline = time.monotonic() + _DRAIN_GPU_SECONDS
        while self._gpu_used() > self._gpu_used_before + _DRAINED_SLACK and time.monotonic() < deadline:
            self._enter(State.BACKING_OFF, "Waiting for the GPU's memory to drain.")
            await asyncio.sleep(0.25)

    async def _one_life(self) -> tuple[Failure, int]:
        """Ends with the engine gone. Gives the cause, and how many requests it answered."""
        plan = self.plan
        folder = plan.facts.kept_cache_dir
        self._kept = KeptCache(plan, folder, self._log) if folder else None
        self._gpu_used_before = self._gpu_used()
        self.socket.unlink(missing_ok=True)
        self._enter(State.LOADING)
        self._log.detail(f"[{plan.name}] {plan.command}")
        child = Child(
            [*plan.argv, "--host", str(self.socket)],
            applied(plan.env, os.environ),
            lambda line: self._log.detail(f"[{plan.name}] | {line}"),
        )
        engine = self.engine = Engine(plan, child, self.socket)
        failure, served = _STOPPED, False
        try:
            await self._while_alive(engine, self._bring_up(engine), served)
            self.has_served = served = True
            child.read()
            child.tail.clear()
            self._enter(State.READY)
            await self._while_alive(engine, Watchdog(engine).watch(), served)
        except EngineFaultError as fault:
            failure = fault.failure
            if self.state is not State.DRAINING:
                self._enter(State.STOPPING, failure.text)
        finally:
            await self._dispose(engine, failure)
        return failure, engine.answered

    async def _dispose(self, engine: Engine, failure: Failure) -> None:
        await engine.end(failure)
        if not await engine.child.stop(_TERM_SECONDS if failure is _STOPPED else 0):
            self._log.warning(f"Process {engine.child.pid} survives SIGKILL; it is stuck in the kernel.")
        self.socket.unlink(missing_ok=True)
        self.engine = None

    async def _while_alive(self, engine: Engine, work: Coroutine[Any, Any, None], served: bool) -> None:
        task, exited = asyncio.create_task(work), engine.child.exited
        try:
            either: list[asyncio.Future[Any]] = [task, exited]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not exited.done():
                return task.result()
        finally:
            task.cancel()
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
        on_gpu = engine.plan.device != "cpu"
        raise EngineFaultError(failures.from_exit(exited.result(), engine.child.tail, served, on_gpu))

    async def _bring_up(self, engine: Engine) -> None:
        await startup.await_load(engine, lambda share: setattr(self, "load_progress", share))
        self._enter(State.WARMING)
        await startup.warm_up(engine)
        setup = (engine.plan.argv, engine.plan.env, engine.plan.facts.engine.identity)
        if setup != self._checked:
            await self._hooks.self_check(engine)
            self._checked = setup
        if self._kept:
            await self._kept.restore(engine)
