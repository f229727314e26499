"""The one owner of a model's engine: it starts it, watches it, and replaces it when it fails."""

import asyncio
import os
import signal
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

from onebit.config.secrets import hide_known, secrets_in
from onebit.engines.faults import EngineFaultError, Failure, needs_gpu_to_drain
from onebit.engines.registry import kind_of
from onebit.errors import NotNowError, OnebitError, RefusedError
from onebit.plan.environment import applied
from onebit.plan.values import Plan
from onebit.runtime import warm_up
from onebit.runtime.adapter_scales import AdapterScales
from onebit.runtime.child import Child, Restarts
from onebit.runtime.engine import Engine
from onebit.runtime.launch import Launch, cache_key, check_files, launch_of
from onebit.runtime.log import Log
from onebit.runtime.sockets import SocketFile
from onebit.runtime.tasks import Changes, Tasks, as_onebit_error, now
from onebit.runtime.watchdog import gpu_memory_used, watch, watched, while_alive

GATE_SECONDS = 10
"""How long a first start waits for a GPU, a worker, a file or memory."""
_DRAIN_GPU_SECONDS = 120
_DRAINED_SLACK = 512 << 20
_STEADY_SECONDS = 300
_TERM_SECONDS = 5
_STOPPED = Failure("stopped", "The engine was stopped before this request ended")


class ModelState(StrEnum):
    UNLOADED = "unloaded"
    WAITING = "waiting"
    LOADING = "loading"
    WARMING = "warming"
    READY = "ready"
    RETIRING = "retiring"
    """About to be unloaded. Requests that hold a lease are still served."""
    DRAINING = "draining"
    """Being stopped. Only requests that have reached the engine may finish."""
    STOPPING = "stopping"
    BACKING_OFF = "backing-off"
    FAILED = "failed"

    def __str__(self) -> str:
        """As users see it. To them, a model that retires is draining."""
        return "draining" if self is ModelState.RETIRING else self.value


_SERVING = (ModelState.READY, ModelState.RETIRING)


@dataclass(frozen=True)
class Hooks:
    """The daemon's callbacks."""

    replan: Callable[[Plan, bool], Awaitable[Plan]]
    """Checks that a start, or a restart, can happen now, and gives its plan: a GPU's number may have changed."""
    self_check: Callable[[Engine], Awaitable[None]]
    gave_up: Callable[["Supervisor"], None] = lambda _: None


class Supervisor:
    """`start` and `stop` must not overlap; the fleet sees to that. Everything else only observes."""

    def __init__(self, plan: Plan, hooks: Hooks, log: Log) -> None:
        self.plan, self._hooks, self._log = plan, hooks, log
        self.socket_file = SocketFile()
        self.state, self.detail = ModelState.UNLOADED, ""
        self.load_progress: float | None = None
        self.engine: Engine | None = None
        """The engine from its start to its end. Requests get it from `ready`."""
        self.launch: Launch | None = None
        """What that engine was started from."""
        self.command = ""
        """That engine's whole command, as a line for a shell, with secrets hidden."""
        self.error: OnebitError | None = None
        """What requests are told while there is no engine."""
        self.last_failure: Failure | None = None
        self.failed_at: float | None = None
        """When that was, in seconds since the epoch."""
        self.restarts: Counter[str] = Counter()
        self.requests_cut = 0
        """How many were still running when an engine was stopped, in all."""
        self.scales = AdapterScales()
        self.held = False
        """Whether requests must wait, because the engine is being changed under them."""
        self.has_served = False
        """Whether an engine has been ready since the model was loaded."""
        self.started_at = self.first_ready_at = 0.0
        """Of the latest load."""
        self.changes = Changes()
        """Of its state, and of the requests that hold the model."""
        self._proven: Launch | None = None
        """The last launch that came up."""
        self._to_resume: Plan | None = None
        self._since = time.monotonic()
        self._tasks = Tasks(log.error)
        self._owner: asyncio.Task[None] | None = None
        self._gpu_used_before = 0

    @property
    def socket(self) -> Path:
        return self.socket_file.path

    @property
    def active(self) -> bool:
        """Whether it has an engine, or is getting one."""
        is_trying = self._owner is not None and not self._owner.done() and self.state is not ModelState.FAILED
        return self.engine is not None or is_trying

    @property
    def serving(self) -> Engine | None:
        """The engine, if a request may be sent to it now."""
        if self.state in _SERVING and not self.held and self.engine:
            return None if self.engine.child.exited.done() else self.engine
        return None

    def _enter(self, state: ModelState, detail: str = "") -> None:
        if (state, detail) == (self.state, self.detail):
            return
        if state is not self.state:
            self._since = time.monotonic()
        self.state, self.detail, self.load_progress = state, detail, None
        line = f"[{self.plan.name}] {state}: {detail}" if detail else f"[{self.plan.name}] {state}"
        if state is ModelState.FAILED:
            self._log.error(line)
        elif state in (ModelState.WARMING, ModelState.RETIRING, ModelState.DRAINING, ModelState.STOPPING):
            self._log.detail(line)
        else:
            self._log.info(line)
        self.changes.notify()

    def retire(self, detail: str) -> None:
        if self.state in _SERVING:
            self._enter(ModelState.RETIRING, detail)

    def show_waiting(self, detail: str | None) -> None:
        """Says for what a model without an engine waits, or with None that it no longer does."""
        if not self.active and (detail or self.state is ModelState.WAITING):
            self._enter(ModelState.WAITING if detail else ModelState.UNLOADED, detail or "")

    def hold(self, held: bool) -> None:
        """While held, `ready` waits, whatever becomes of the engine."""
        self.held = held
        self.changes.notify()

    def refuse(self, error: OnebitError) -> None:
        self.error = error
        self.changes.notify()

    def forget_failed_start(self) -> None:
        if not self.active:
            self.error = None
            self._enter(ModelState.UNLOADED)

    async def ready(self) -> Engine:
        """Waits through a load, a restart or a reload; not for ever for a GPU or worker that stays away."""
        while not (engine := self.serving):
            if self.error and not self.held:
                raise self.error
            patience = max(self.plan.settings.stall_timeout, 2 * GATE_SECONDS)
            if self.active and self.state is ModelState.WAITING and time.monotonic() - self._since > patience:
                raise NotNowError(self.detail)
            await self.changes.wait()
        return engine

    async def started(self) -> None:
        """Waits for the outcome of `start`, even while held."""
        while self.state not in _SERVING:
            if self.error:
                raise self.error
            await self.changes.wait()

    def start(self) -> None:
        if not self.active:
            self.has_served, self._to_resume = self._to_resume is self.plan, None
            self.error, self.started_at, self.first_ready_at = None, now(), 0.0
            self._enter(ModelState.LOADING)
            self._owner = self._tasks.spawn(self._own())

    def resume_at_next_start(self) -> None:
        """Makes that start a restart, which waits for what it lacks and is retried, unless the plan changes first."""
        self._to_resume = self.plan if self.has_served else None

    def adopt(self, plan: Plan) -> None:
        """Takes a plan for the next start, or one that differs from the running one only in onebit's settings."""
        self.plan = plan
        if self.engine:
            self.engine.plan = plan

    async def stop(
        self,
        drain: float,
        refusal: OnebitError | None = None,
        saves: bool = True,
        unload_drain_seconds: float = 0,
        spare_bytes: int = 0,
    ) -> None:
        """Gives running requests `drain` seconds, and those that are answering `unload_drain_seconds` if that is more.

        Those that wait get `refusal`, or else go on waiting. Its conversations may stay in `spare_bytes` of memory.
        """
        self.error = refusal
        if refusal:
            self.hold(False)
        engine, owner = self.engine, self._owner
        if engine and self.state in (*_SERVING, ModelState.DRAINING):
            await self._drain(engine, drain, unload_drain_seconds)
            if saves and not engine.ended.done():
                await self._save_conversations(engine, sys.maxsize if self.held else spare_bytes)
        if owner and not owner.done():
            self._enter(ModelState.STOPPING)
            owner.cancel()
            await asyncio.wait([owner])
        if self.engine:
            await self._dispose(self.engine, _STOPPED)
        self.error = refusal
        self._enter(ModelState.UNLOADED)

    async def _drain(self, engine: Engine, seconds: float, unload_drain_seconds: float) -> None:
        """The watchdog ends the wait for an answer that stands still."""
        self._enter(ModelState.DRAINING, "Its running requests may finish.")
        began = now()
        while engine.requests and not engine.ended.done():
            limit = max(seconds, unload_drain_seconds if any(work.slots for work in engine.requests) else 0)
            if (left := began + limit - now()) <= 0:
                self.requests_cut += len(engine.requests)
                self._log.warning(
                    f"[{self.plan.name}] Cutting {len(engine.requests)} running request(s), "
                    f"after {limit:g} s."
                )
                return
            events: list[asyncio.Future[Any]] = [self.changes.next(), engine.ended]
            await asyncio.wait(events, timeout=left, return_when=asyncio.FIRST_COMPLETED)

    async def _save_conversations(self, engine: Engine, spare_bytes: int) -> None:
        """A save that fails must not keep the engine from stopping."""
        try:
            if engine.park_slots:
                await engine.park_slots(spare_bytes)
        except Exception as error:
            self._log.error(f"[{self.plan.name}] Its cache was not kept. {as_onebit_error(error).message}")

    def kill(self) -> None:
        if self.engine:
            self.engine.child.send(signal.SIGKILL)

    def keep_reachable(self) -> None:
        """Call it often: it gives the engine's socket a new file when the old one has been removed."""
        if self.engine and self.engine.socket and self.socket_file.keep_reachable():
            self._log.warning(
                f"[{self.plan.name}] The engine's socket was removed, and is now {self.socket}."
            )
            self.engine.relocate(self.socket)

    async def _own(self) -> None:
        restarts = Restarts(_STEADY_SECONDS)
        try:
            while True:
                engine = await self._launch_when_possible()
                has_worked = self.launch == self._proven
                restarts.started()
                failure = await self._one_life(engine)
                if self.state is ModelState.DRAINING:
                    return
                failure = failure.at_restart() if self.has_served or has_worked else failure
                self.last_failure, self.failed_at = failure, time.time()
                most = self.plan.settings.max_restarts
                if not (self.has_served and restarts.allows(failure, most, did_work=engine.answered > 0)):
                    error = failure.as_error(self._log.path)
                    break
                self._log.error(f"[{self.plan.name}] {failure.text} {failure.hint}")
                self.restarts[failure.cause] += 1
                self._enter(ModelState.BACKING_OFF, restarts.describe(failure, most))
                await asyncio.sleep(restarts.pause_seconds)
                if needs_gpu_to_drain(failure):
                    await self._await_gpu_drain()
        except Exception as caught:
            error = as_onebit_error(caught)
            self.last_failure = Failure("not-started", error.message.removesuffix("."), error.hint)
            self.failed_at = time.time()
        self.error = error
        self._enter(ModelState.FAILED, error.message)
        self._hooks.gave_up(self)

    async def _launch_when_possible(self) -> Engine:
        """What stands in the way costs no restart. A model that has served waits for it as long as it takes."""
        deadline = time.monotonic() + GATE_SECONDS
        while True:
            try:
                check_files(planned := self.plan)
                replanned = await self._hooks.replan(planned, self.has_served)
                if self.plan is planned:  # Else a reload has brought another meanwhile.
                    self.plan = replanned
                    return self._launch()
            except (OnebitError, OSError) as caught:
                error = as_onebit_error(caught)
                may_wait = isinstance(error, NotNowError) and time.monotonic() < deadline
                if not (may_wait or (self.has_served and not isinstance(error, RefusedError))):
                    raise
                self._enter(ModelState.WAITING, error.message)
                self.changes.notify()
                await asyncio.sleep(0.5)

    async def _await_gpu_drain(self) -> None:
        """After a device loss, memory comes back late, and a load before that fails again."""
        deadline = time.monotonic() + _DRAIN_GPU_SECONDS
        while (
            gpu_memory_used(self.plan) > self._gpu_used_before + _DRAINED_SLACK
            and time.monotonic() < deadline
        ):
            self._enter(ModelState.BACKING_OFF, "Waiting for the GPU's memory to drain.")
            await asyncio.sleep(0.25)

    def _launch(self) -> Engine:
        plan, kind = self.plan, kind_of(self.plan)
        launch, address = launch_of(plan), kind.address(self.socket_file.prepare())
        key = cache_key(
            plan
        )  # Before the load, so that a file which is replaced meanwhile inherits no cache.
        if plan.kept_cache_dir:
            plan.kept_cache_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._gpu_used_before = gpu_memory_used(self.plan)
        argv, env = kind.command(plan, address), applied(plan.env, os.environ)
        without_quotes, secrets = kind.log_filter(), secrets_in(argv, env)
        child = Child(
            argv,
            env,
            lambda line: self._log.detail(f"[{plan.name}] | {line}"),
            lambda line: without_quotes(hide_known(line, secrets)),
        )
        self.engine, self.launch = Engine(plan, child, address, key), launch
        self.command = replace(plan, argv=tuple(argv)).command
        self._enter(ModelState.LOADING)
        self._log.detail(f"[{plan.name}] {self.command}")
        return self.engine

    async def _one_life(self, engine: Engine) -> Failure:
        """Ends with the engine gone, and gives the cause."""
        failure = _STOPPED
        try:
            await while_alive(engine, self._bring_up(engine), served=False)
            self.has_served, self.first_ready_at = True, self.first_ready_at or now()
            engine.child.read()
            engine.child.tail.clear()
            self._enter(ModelState.READY)
            await while_alive(engine, watch(engine, self._log), served=True)
        except EngineFaultError as fault:
            failure = fault.failure
            if self.state is not ModelState.DRAINING:
                self._enter(ModelState.STOPPING, failure.text)
        finally:
            await self._dispose(engine, failure)
        return failure

    async def _dispose(self, engine: Engine, failure: Failure) -> None:
        await engine.end(failure)
        if not await engine.child.stop(_TERM_SECONDS if failure is _STOPPED else 0):
            self._log.warning(f"Process {engine.child.pid} survives SIGKILL; it is stuck in the kernel.")
        self.socket_file.remove()
        self.engine = self.launch = None

    async def _bring_up(self, engine: Engine) -> None:
        await warm_up.await_load(engine, lambda share: setattr(self, "load_progress", share))
        self.keep_reachable()
        self._enter(ModelState.WARMING)
        engine.warnings = await warm_up.warm_up(engine)
        for notice in engine.warnings:
            self._log.warning(f"[{self.plan.name}] {notice.message} {notice.hint}")
        if self.launch != self._proven:
            await watched(engine, self._hooks.self_check(engine), self._log)
            self._proven = self.launch
        await self.scales.set_again(engine, self._log)
