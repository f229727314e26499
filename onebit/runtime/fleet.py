"""The models behind one port: loaded on demand, unloaded when idle, and replaced when they leak.

A request holds a lease on its model from its arrival to its end. A model that must leave takes no new leases
and goes once the last has ended. A model that is *held* keeps taking leases, but hands out no engine, so that
its engine can be changed under requests that have not reached it.
"""

import asyncio
import math
import time
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from onebit.config.schema import Settings
from onebit.errors import NotNowError, OnebitError
from onebit.plan.values import Plan
from onebit.runtime.engine import ActiveRequest
from onebit.runtime.log import Log
from onebit.runtime.memory_arbiter import MemoryArbiter
from onebit.runtime.served_model import ServedModel
from onebit.runtime.supervisor import ModelState, Supervisor
from onebit.runtime.tasks import Tasks, as_onebit_error

T = TypeVar("T")


class Fleet:
    def __init__(
        self,
        plans: Sequence[Plan],
        server: Settings,
        supervise: Callable[[Plan], Supervisor],
        has_room_now: Callable[[Plan], bool],
        log: Log,
        serves_everything: bool = False,
    ) -> None:
        self.server, self._supervise, self._log = server, supervise, log
        self.models = {plan.name: self.new_model(plan) for plan in plans}
        self.serves_everything = serves_everything
        self.has_served_several = len(plans) > 1
        self.refusal: OnebitError | None = None
        """Set while paused or stopping: what requests are told."""
        self.started = asyncio.Event()
        """Set once what must be loaded at the start has been."""
        self._changing = asyncio.Lock()
        self._tasks = Tasks(log.error)
        self.arbiter = MemoryArbiter(server, has_room_now, self._bring_back, self._tasks, log)

    def new_model(self, plan: Plan) -> ServedModel:
        return ServedModel(self._supervise(plan), keep_loaded=plan.settings.keep_loaded)

    @property
    def takes_any_name(self) -> bool:
        """True for a lone model. But it must not answer for others that a reload has removed, or would add."""
        return len(self.models) == 1 and not (self.has_served_several or self.serves_everything)

    @property
    def is_changing(self) -> bool:
        return self._changing.locked()

    async def lease(self, model: ServedModel, work: ActiveRequest) -> None:
        """Pair with `model.release`."""
        if self.refusal:
            raise self.refusal
        if model.open:
            model.leases.add(work)
            return
        answer = model.waiting[work] = asyncio.get_running_loop().create_future()
        self._start_loading(model)
        try:
            refusal = await answer
        except asyncio.CancelledError:
            model.waiting.pop(work, None)
            model.leases.discard(work)
            model.supervisor.changes.notify()
            raise
        if refusal:
            raise refusal

    def _start_loading(self, model: ServedModel) -> None:
        if not model.arrival or model.arrival.done():
            if not model.departure:  # Else its last requests have yet to be told, and it waits for them.
                model.supervisor.error = None
            model.arrival = self._tasks.spawn(self._arrive(model))

    def _bring_back(self, model: ServedModel) -> None:
        """Loads a model that has requests and no engine. If it is no longer served, they are told."""
        if self.refusal or model.staying or model.supervisor.held or not model.wanted:
            return
        if model in self.models.values():
            self._start_loading(model)
        else:
            model.supervisor.refuse(
                model.supervisor.error or NotNowError(f"{model.name} is no longer served.")
            )

    def may_keep_cache(self, model: ServedModel) -> bool:
        """Whether a model without an engine keeps what it has parked, as far as memory is spare."""
        is_due = model in self.models.values() and time.monotonic() < (model.idle_deadline or math.inf)
        return model.swapped_out and is_due and not (model.resident or self.refusal)

    async def _arrive(self, model: ServedModel) -> None:
        if model.departure:
            await asyncio.wait([model.departure])
        try:
            if model.wanted and not model.resident:
                await self.arbiter.admit(model)
        except Exception as error:
            self._log.error(f"[{model.name}] {(refusal := as_onebit_error(error)).message}")
            model.supervisor.refuse(refusal)
            model.end_waiting(refusal)
        else:
            model.last_used = time.monotonic()
            model.end_waiting()

    def turn_away(self, model: ServedModel, refusal: OnebitError | None) -> None:
        """Ends the model's wait for room. Its waiting requests get the refusal, or without one their leases."""
        if model.arrival:
            model.arrival.cancel()
        model.arrival = None
        model.end_waiting(refusal)

    async def load(self, model: ServedModel) -> None:
        await self.lease(model, work := ActiveRequest(slots=0))
        try:
            await model.supervisor.ready()
        finally:
            model.release(work)

    async def unload(self, model: ServedModel) -> None:
        """During a restart or a reload, it unloads the engine that comes of it."""
        while model.supervisor.held and not self.refusal:
            await model.supervisor.changes.wait()
            if model.arrival:
                await asyncio.wait([model.arrival])
        if self.refusal:
            raise self.refusal
        if model.resident:
            await asyncio.wait([self.arbiter.retire(model, "on request")])
        model.swapped_out = False

    def unload_idle(self) -> None:
        for model in self.arbiter.residents:
            deadline, supervisor = model.idle_deadline, model.supervisor
            unused = supervisor.state is ModelState.READY and not (model.leases or supervisor.held)
            if unused and deadline is not None and time.monotonic() >= deadline and not self.refusal:
                self.arbiter.retire(model, "since it is idle")

    async def change(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Runs one change of engines at a time, and to its end even if whoever asked for it hangs up."""

        async def in_turn() -> T:
            async with self._changing:
                if self.refusal:
                    raise self.refusal
                return await work()

        await asyncio.wait([task := self._tasks.spawn(in_turn())])
        if task.cancelled() and self.refusal:
            raise self.refusal
        return task.result()

    @contextmanager
    def holding(self, models: Iterable[ServedModel]) -> Iterator[None]:
        """For use inside `change`. Afterwards, a model that has requests and no engine is loaded."""
        models = list(models)
        for model in models:
            model.supervisor.hold(True)
            self.turn_away(model, None)
        try:
            yield
        finally:
            for model in models:
                model.supervisor.hold(False)
                self._bring_back(model)

    async def restart(
        self,
        model: ServedModel,
        why: str = "to restart it",
        unload_drain_seconds: float | None = None,
        plan: Plan | None = None,
    ) -> None:
        async def work() -> None:
            if not model.staying:
                return
            with self.holding([model]):
                await asyncio.wait([self.arbiter.retire(model, why, unload_drain_seconds)])
                model.supervisor.adopt(plan or model.supervisor.plan)
                model.supervisor.resume_at_next_start()
                # With a lease, it is loading as the hold ends, and so an unload that waited will find it.
                model.leases.add(lease := ActiveRequest(slots=0))
                self._tasks.spawn(self.load(model)).add_done_callback(lambda _: model.release(lease))

        await self.change(work)
        if model in self.models.values():
            await self.load(model)

    async def pause(self, refusal: OnebitError) -> list[ServedModel]:
        """Unload everything and refuse requests. Gives what was resident."""

        async def work() -> list[ServedModel]:
            resident = [model for model in self.models.values() if model.staying]
            await self._stop_all(self.server.drain_timeout, refusal, True, self.server.unload_drain_seconds)
            return resident

        return await self.change(work)

    def resume(self) -> None:
        self.refusal = None

    async def close(self, drain: float, refusal: OnebitError, saves: bool = True) -> None:
        self._tasks.cancel()
        await self._stop_all(drain, refusal, saves, unload_drain_seconds=0)

    async def _stop_all(
        self, drain: float, refusal: OnebitError, saves: bool, unload_drain_seconds: float
    ) -> None:
        self.refusal = refusal
        everyone = {*self.models.values(), *self.arbiter.residents}
        for model in everyone:
            self.turn_away(model, refusal)
            if model.departure:
                model.departure.cancel()
                model.departure = None
        await asyncio.gather(
            *(model.supervisor.stop(drain, refusal, saves, unload_drain_seconds) for model in everyone)
        )
