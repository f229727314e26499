"""The models behind one port: loaded on demand, unloaded when idle, and replaced when they leak.

A request holds a lease on its model from its arrival to its end. A model that must leave takes no new leases
and goes once the last has ended. A model that is *held* keeps taking leases, but hands out no engine, so that
its engine can be changed under requests that have not reached it.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from onebit.config.schema import Settings
from onebit.errors import OnebitError
from onebit.plan.values import Plan
from onebit.runtime.engine import Work
from onebit.runtime.log import Log
from onebit.runtime.memory_arbiter import MemoryArbiter
from onebit.runtime.served_model import ServedModel as ServedModel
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
    ) -> None:
        self.server, self._supervise, self._log = server, supervise, log
        self.members = {plan.name: self.new_member(plan) for plan in plans}
        self.has_served_several = len(plans) > 1
        self.refusal: OnebitError | None = None
        """Set while paused or stopping: what requests are told."""
        self.started = False
        """Set once what must be loaded at the start has been."""
        self._changing = asyncio.Lock()
        self._tasks = Tasks(log.error)
        self.room = MemoryArbiter(server, has_room_now, self._tasks, log)

    def new_member(self, plan: Plan) -> ServedModel:
        return ServedModel(self._supervise(plan), keep_loaded=plan.settings.keep_loaded)

    @property
    def takes_any_name(self) -> bool:
        """True for a lone model. One that a reload has left alone must not answer for those it removed."""
        return len(self.members) == 1 and not self.has_served_several

    @property
    def is_changing(self) -> bool:
        return self._changing.locked()

    async def lease(self, member: ServedModel, work: Work) -> None:
        """Pair with `member.release`."""
        if self.refusal:
            raise self.refusal
        if member.open:
            member.leases.add(work)
            return
        answer = member.waiting[work] = asyncio.get_running_loop().create_future()
        self._send_for(member)
        try:
            refusal = await answer
        except asyncio.CancelledError:
            member.waiting.pop(work, None)
            member.leases.discard(work)
            raise
        if refusal:
            raise refusal

    def _send_for(self, member: ServedModel) -> None:
        if not member.arrival or member.arrival.done():
            member.supervisor.error = None
            member.arrival = self._tasks.spawn(self._arrive(member))

    async def _arrive(self, member: ServedModel) -> None:
        if member.departure:
            await asyncio.wait([member.departure])
        try:
            if member.wanted and not member.resident:
                await self.room.admit(member)
        except Exception as error:
            self._log.error(f"[{member.name}] {(refusal := as_onebit_error(error)).message}")
            member.supervisor.refuse(refusal)
            member.end_waiting(refusal)
        else:
            member.last_used = time.monotonic()
            member.end_waiting()

    def turn_away(self, member: ServedModel, refusal: OnebitError | None) -> None:
        """Ends the model's wait for room. Its waiting requests get the refusal, or without one their leases."""
        if member.arrival:
            member.arrival.cancel()
        member.arrival = None
        member.end_waiting(refusal)

    async def load(self, member: ServedModel) -> None:
        await self.lease(member, work := Work(slots=0))
        try:
            await member.supervisor.ready()
        finally:
            member.release(work)

    async def unload(self, member: ServedModel) -> None:
        while member.supervisor.held and not self.refusal:
            await asyncio.sleep(0.02)
        if self.refusal:
            raise self.refusal
        if member.resident:
            await asyncio.wait([self.room.retire(member, "on request")])

    def unload_idle(self) -> None:
        for member in self.room.residents:
            deadline, supervisor = member.idle_deadline, member.supervisor
            unused = supervisor.state is ModelState.READY and not (member.leases or supervisor.held)
            if unused and deadline is not None and time.monotonic() >= deadline and not self.refusal:
                self.room.retire(member, "since it is idle")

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
    def holding(self, members: Iterable[ServedModel]) -> Iterator[None]:
        """For use inside `change`. Afterwards, a model that has requests and no engine is loaded."""
        members = list(members)
        for member in members:
            member.supervisor.hold(True)
            self.turn_away(member, None)
        try:
            yield
        finally:
            for member in members:
                member.supervisor.hold(False)
                if member.wanted and not (member.staying or self.refusal) and member in self.members.values():
                    self._send_for(member)

    async def restart(
        self, member: ServedModel, why: str = "to restart it", answer_seconds: float | None = None
    ) -> None:
        async def work() -> None:
            if not member.staying:
                return
            with self.holding([member]):
                await asyncio.wait([self.room.retire(member, why, answer_seconds)])
                member.supervisor.resume_at_next_start()

        await self.change(work)
        if member in self.members.values():
            await self.load(member)

    async def pause(self, refusal: OnebitError) -> list[ServedModel]:
        """Unload everything and refuse requests. Gives what was resident."""

        async def work() -> list[ServedModel]:
            resident = [member for member in self.members.values() if member.staying]
            await self._stop_all(self.server.drain_timeout, refusal, True, self.server.answer_seconds)
            return resident

        return await self.change(work)

    def resume(self) -> None:
        self.refusal = None

    async def close(self, drain: float, refusal: OnebitError, saves: bool = True) -> None:
        self._tasks.cancel()
        await self._stop_all(drain, refusal, saves, answer_seconds=0)

    async def _stop_all(self, drain: float, refusal: OnebitError, saves: bool, answer_seconds: float) -> None:
        self.refusal = refusal
        everyone = {*self.members.values(), *self.room.residents}
        for member in everyone:
            self.turn_away(member, refusal)
            if member.departure:
                member.departure.cancel()
                member.departure = None
        await asyncio.gather(
            *(member.supervisor.stop(drain, refusal, saves, answer_seconds) for member in everyone)
        )
