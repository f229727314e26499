"""The models behind one port: loaded on demand, swapped by bytes, unloaded when idle, changed by a reload.

A request holds a lease on its model from its arrival to its end. A model that must leave takes no new
leases and goes once the last has ended. Changes of residency take turns in order of arrival, so nobody starves.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from onebit.config.schema import Settings
from onebit.errors import NotNowError, OnebitError, RefusedError, error_for_exit
from onebit.planning.facts import Plan
from onebit.runtime import residency
from onebit.runtime.log import Log
from onebit.runtime.supervisor import State, Supervisor

T = TypeVar("T")


@dataclass(eq=False)
class Member:
    supervisor: Supervisor
    open: bool = False
    """Whether it takes leases: it is resident or loading, and not about to leave."""
    leases: int = 0
    last_used: float = 0.0
    arrival: "asyncio.Task[None] | None" = None
    waiting: int = 0
    slotless: int = 0
    """Leases of requests that are at the engine without a slot, such as WebSockets. They may last for ever."""

    @property
    def plan(self) -> Plan:
        return self.supervisor.plan

    @property
    def name(self) -> str:
        return self.plan.name

    @property
    def settings(self) -> Settings:
        return self.plan.facts.stack.settings

    @property
    def resident(self) -> bool:
        return self.supervisor.state not in (State.UNLOADED, State.FAILED)

    @property
    def in_use(self) -> bool:
        """Those who waited for an arrival count from the moment that it opens, before they have woken."""
        return bool(self.leases or (self.waiting and self.arrival is None))

    def answers_to(self, name: str) -> bool:
        return name.lower() in map(
            str.lower, (*self.plan.aliases, self.plan.facts.stack.profile or self.name)
        )

    def release(self) -> None:
        self.leases -= 1
        self.last_used = time.monotonic()


def needs_restart(old: Plan, new: Plan) -> bool:
    def launch(plan: Plan) -> tuple[Any, ...]:
        return (
            plan.argv,
            plan.env,
            plan.facts.engine.identity,
            plan.facts.model.tensors,
            plan.facts.model.metadata,
        )

    return launch(old) != launch(new)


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
        self._has_room_now = has_room_now
        self.members = {plan.name: Member(supervise(plan)) for plan in plans}
        self.refusal: OnebitError | None = None
        """Set while paused or stopping: what requests are told."""
        self.started = False
        """Set once what must be loaded at the start has been."""
        self._turn = asyncio.Lock()
        self._tasks: set[asyncio.Task[Any]] = set()

    def _spawn(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        """A change of residency runs to its end even if whoever asked for it hangs up."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return task

    async def _in_turn(self, change: Callable[[], Awaitable[T]]) -> T:
        async def work() -> T:
            async with self._turn:
                if self.refusal:
                    raise self.refusal
                return await change()

        await asyncio.wait([task := self._spawn(work())])
        if task.cancelled() and self.refusal:
            raise self.refusal
        return task.result()

    async def lease(self, member: Member) -> None:
        """Pair with `member.release()`."""
        if self.refusal:
            raise self.refusal
        if not (member.open and member.resident):
            member.arrival = member.arrival or self._spawn(self._arrive(member))
            member.waiting += 1
            try:
                arrival = member.arrival
                await asyncio.wait([arrival])
            finally:
                member.waiting -= 1
            if self.refusal:
                raise self.refusal
            arrival.result()
        member.leases += 1

    async def load(self, member: Member) -> None:
        await self.lease(member)
        try:
            await member.supervisor.ready()
        finally:
            member.release()

    async def _arrive(self, member: Member) -> None:
        try:
            async with self._turn:
                if self.refusal or self.members.get(member.name) is not member:
                    raise self.refusal or NotNowError(f"{member.name} is no longer served.")
                if member.waiting:
                    await self._make_room(member)
                    member.supervisor.start()
                    member.open, member.last_used = True, time.monotonic()
        finally:
            member.arrival = None

    async def _make_room(self, member: Member) -> None:
        residents = [
            residency.Resident(name, m.plan.memory.demand, m.last_used, m.in_use, m.settings.keep_loaded)
            for name, m in self.members.items()
            if m.resident and m is not member
        ]
        budget = None if self.server.memory_budget is None else self.server.memory_budget << 20
        names = residency.victims(
            residents, member.plan.memory.demand, member.plan.facts.machine.ram_total, budget
        )
        if names is None:
            raise RefusedError(
                f"{member.name} does not fit beside the models that are kept loaded.",
                "Remove keep_loaded from one, or raise --memory-budget.",
            )
        for name in names:
            self._log.info(f"[{name}] Unloading to make room for {member.name}.")
            self.members[name].open = False
        for name in names:
            await self._retire(self.members[name])
        # The sums are of total memory, and other programs may hold some of it.
        for other in sorted(residents, key=lambda each: (each.busy, each.last_used)):
            if not (other.pinned or other.name in names or self._has_room_now(member.plan)):
                self._log.info(f"[{other.name}] Unloading, since free memory is short for {member.name}.")
                await self._retire(self.members[other.name])

    async def _retire(self, member: Member) -> None:
        """The watchdog bounds this wait: every request for a slot ends in an answer or a failure."""
        member.open = False
        while member.in_use and not 0 < member.leases == member.slotless:
            await asyncio.sleep(0.02)
        await member.supervisor.stop(self.server.drain_timeout or 1)

    async def unload(self, member: Member, if_idle: bool = False) -> None:
        async def work() -> None:
            if member.resident and (not if_idle or self._is_idle(member)):
                await self._retire(member)

        await self._in_turn(work)

    def _is_idle(self, member: Member) -> bool:
        limit = 0 if member.settings.keep_loaded else member.settings.idle_unload
        unused = member.supervisor.state is State.READY and not member.in_use
        return bool(limit and unused and time.monotonic() - member.last_used >= limit)

    def unload_idle(self) -> None:
        for member in self.members.values():
            if self._is_idle(member) and not self._turn.locked():
                self._spawn(self.unload(member, if_idle=True))

    async def restart(self, member: Member) -> None:
        async def work() -> None:
            if member.resident:
                await self._swap(member, member.plan)

        await self._in_turn(work)
        await self.load(member)

    async def _swap(self, member: Member, plan: Plan) -> None:
        """Requests that have not reached the engine are held, and go to whichever plan ends up running."""
        supervisor, old = member.supervisor, member.plan
        await supervisor.stop(self.server.drain_timeout)
        try:
            supervisor.plan = plan
            await self._make_room(member)
            await supervisor.start_on_trial()
        except OnebitError as error:
            self._log.error(
                f"[{old.name}] The new plan did not start, so the old one returns. {error.message}"
            )
            supervisor.plan = old
            supervisor.start()
            with suppress(OnebitError):
                await supervisor.ready()
            message = f"{error.message} onebit went back to the previous plan."
            raise error_for_exit(error.exit_code)(message, error.hint) from None

    async def apply(self, plans: Sequence[Plan], server: Settings) -> dict[str, list[str]]:
        """Restart only what changed. Gives the names that were restarted, added and removed."""

        async def work() -> dict[str, list[str]]:
            self.server = server
            new = {plan.name: plan for plan in plans}
            # A lone model is the same model under another name, so that requests for it are held too.
            pairs = dict(zip(self.members, new, strict=True)) if len(new) == len(self.members) == 1 else {}
            pairs = pairs or {name: name for name in self.members if name in new}
            changes = {
                "restarted": [],
                "added": [name for name in new if name not in pairs.values()],
                "removed": [name for name in self.members if name not in pairs],
            }
            for name in changes["removed"]:
                await self._retire(self.members[name])
                del self.members[name]
            for old_name, name in pairs.items():
                member = self.members[old_name]
                if member.resident and needs_restart(member.plan, new[name]):
                    await self._swap(member, new[name])
                    changes["restarted"].append(name)
                else:
                    member.supervisor.adopt(new[name])
                self.members[name] = self.members.pop(old_name)
            self.members = {
                name: self.members.get(name) or Member(self._supervise(new[name])) for name in new
            }
            return changes

        return await self._in_turn(work)

    async def pause(self, refusal: OnebitError) -> list[Member]:
        """Unload everything and refuse requests. Gives what was resident."""
        self.refusal = refusal
        async with self._turn:
            resident = [member for member in self.members.values() if member.resident]
            await self._stop_all(self.server.drain_timeout)
        return resident

    async def close(self, drain: float, refusal: OnebitError) -> None:
        self.refusal = refusal
        for task in self._tasks:
            task.cancel()
        await self._stop_all(drain)

    async def _stop_all(self, drain: float) -> None:
        for member in self.members.values():
            member.open = False
        await asyncio.gather(
            *(member.supervisor.stop(drain, self.refusal) for member in self.members.values())
        )
