"""One engine's queue and slots. It keeps the state, and carries out what the pure functions decide."""

import asyncio
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from onebit.gateway.errors import ApiError
from onebit.runtime.engine import Engine, Work
from onebit.runtime.log import Log
from onebit.runtime.tasks import Tasks
from onebit.scheduler.copier import Copier
from onebit.scheduler.explain import explain
from onebit.scheduler.fingerprint import UNREADABLE
from onebit.scheduler.order import next_to_start
from onebit.scheduler.parked import Parked, ParkedFile
from onebit.scheduler.slot_choice import Choice, worth_keeping
from onebit.scheduler.state import BYTES_A_TOKEN, EMPTY, Cached, Costs, Slot, SlotRequest, State

_LOOK_AGAIN_SECONDS = 0.1


@dataclass(eq=False, slots=True)
class Grant:
    """A request's right to its slots, until it is released."""

    need: SlotRequest
    choice: Choice
    explanation: str = ""
    source: ParkedFile | None = None
    promised: list[Cached] = field(default_factory=list)
    """What it has put into the state's `coming`."""
    copying: "asyncio.Task[Any] | None" = None
    unfinished: bool = False
    """Whether the engine may still be computing for it."""


class Scheduler:
    def __init__(
        self,
        engine: Engine,
        parked: Parked,
        costs: Costs,
        awaiting_token_count: Callable[[], Collection[int]],
        log: Log,
    ) -> None:
        """`unsized` gives the numbers of the requests that are on their way to the queue."""
        limits, ability = engine.plan.limits, engine.kind.slots
        self.engine, self.parked, self._awaiting_token_count, self._log = (
            engine,
            parked,
            awaiting_token_count,
            log,
        )
        slots = [Slot(number) for number in range(limits.slots)]
        self.state = State(slots, limits.ctx_size if limits.shares_a_pool else None, costs, lost=parked.lost)
        self.copier = Copier(ability, engine, self.state, parked, log) if ability else None
        self.steerable_routes: dict[str, bool] = {}
        self.clients_manage_slots = False
        """Once a client has saved or restored a slot, nothing is copied over a slot that a request names."""
        self.tasks = Tasks(log.error)
        self.reused_tokens = 0
        self._waiting: dict[SlotRequest, asyncio.Future[Grant | None]] = {}
        self._timer: asyncio.TimerHandle | None = None
        engine.ended.add_done_callback(lambda _: self._engine_ended())

    def _engine_ended(self) -> None:
        for slot in self.state.slots:
            self.parked.note_lost(slot.cached, "evicted, when the engine stopped")
        for turn in self._waiting.values():
            if not turn.done():
                turn.set_result(None)
        self._waiting.clear()

    def others_wait_for(self, start: Cached) -> bool:
        return any(need.content.extends(start.content) for need in self._waiting)

    async def wait_for_turn(self, need: SlotRequest) -> Grant | None:
        """None when the engine has ended meanwhile. The request then keeps its number for the next one."""
        if self.engine.ended.done():
            return None
        if not self._waiting and (picked := self._next_of([need])):
            return self._grant(*picked)
        turn: asyncio.Future[Grant | None] = asyncio.get_running_loop().create_future()
        self._waiting[need] = turn
        try:
            self.dispatch()
            return await turn
        except asyncio.CancelledError:
            if turn.done() and not turn.cancelled() and (grant := turn.result()):
                self.release(grant)
            raise
        finally:
            if self._waiting.pop(need, None):
                self.dispatch()

    def _refresh(self) -> None:
        copies = self.copier is not None and self.copier.works
        self.state.parked = list(self.parked.files) if copies else ()
        self.state.most_parked_bytes = self.parked.largest_file if copies else 0

    def _next_of(self, waiting: list[SlotRequest]) -> tuple[SlotRequest, Choice] | None:
        self._refresh()
        return next_to_start(self.state, waiting, self._awaiting_token_count(), time.monotonic())

    def dispatch(self) -> None:
        """Starts every request that may start now."""
        if self._timer:
            self._timer.cancel()
            self._timer = None
        while self._waiting and self.state.idle:
            picked = self._next_of([need for need, turn in self._waiting.items() if not turn.done()])
            if picked is None:
                # Someone may be waiting for a better slot, which it does only for a time.
                seconds = 1 if self.state.pending_caches else _LOOK_AGAIN_SECONDS
                self._timer = asyncio.get_running_loop().call_later(seconds, self.dispatch)
                return
            self._waiting.pop(picked[0]).set_result(self._grant(*picked))

    def _grant(self, need: SlotRequest, choice: Choice) -> Grant:
        state, grant = self.state, Grant(need, choice)
        for slot in (choice.slot, *choice.also, *choice.clear):
            slot.user = need
        if choice.source:
            grant.source = self.parked.files[choice.source]
            grant.source.readers += 1
        grant.promised = [slot.cached for slot in choice.park]
        if choice.share_start:
            grant.promised.append(Cached(need.content.start(), need.content.start_size // BYTES_A_TOKEN))
        state.pending_caches += grant.promised
        if need.content.marks:
            place = grant.source.place if grant.source else ""
            grant.explanation = explain(state, need.content, choice, place)
        return grant

    def fulfil(self, grant: Grant, promised: Collection[Cached]) -> None:
        """Lets those go on who waited for these, whether they have come or not."""
        for cached in [each for each in grant.promised if each in promised]:
            grant.promised.remove(cached)
            self.state.pending_caches.remove(cached)
        self.dispatch()

    def release(self, grant: Grant, work: Work | None = None) -> None:
        if grant.copying and not grant.copying.done():
            grant.copying.add_done_callback(lambda _: self.release(grant, work))
        elif grant.unfinished and work and not self.engine.ended.done():
            grant.choice.slot.winding_down = True
            self.tasks.spawn(self._release_when_idle(grant, work))
        else:
            for slot in self.state.slots:
                if slot.user is grant.need:
                    slot.user, slot.winding_down = None, False
            if grant.source:
                grant.source.readers -= 1
            self.fulfil(grant, list(grant.promised))

    async def _release_when_idle(self, grant: Grant, work: Work) -> None:
        """After a hang-up the engine holds the slot until its batch ends, and the room stays taken until then."""
        try:
            await self.engine.await_cancellation(work)
        finally:
            self.release(grant)

    def let_through(self, method: str, path: str, query: Mapping[str, str]) -> None:
        """Notes what a client's request for no slot does to the slots, or refuses it."""
        ability, parking = self.engine.kind.slots, self.engine.plan.parking
        if not ability or not self.copier:
            return
        if asked := ability.action_in(method, path, query):
            if parking.possible and not parking.folder:
                raise ApiError(
                    501,
                    "Clients may save and restore slots only with --keep-cache, or `-- --slot-save-path DIR`.",
                    type="not_supported_error",
                )
            self.clients_manage_slots = True
            slot = self.state.slots[asked.slot % len(self.state.slots)]
            if asked.action == "erase":
                slot.cached = EMPTY
            elif asked.action == "restore":
                guess = self.engine.plan.limits.ctx_per_slot // 2
                slot.cached, slot.copyable = Cached(UNREADABLE, guess, used_at=time.monotonic()), False

    async def park_all(self, returning: bool) -> None:
        """Before a planned stop, the latest first. Memory is of use only to an engine that starts again at once."""
        if not self.copier or not (returning or self.parked.kept):
            return
        at_engine = any(work.slots for work in self.engine.requests)
        outcomes: dict[int, Cached | None] = {}
        room = self.parked.largest_file
        for slot in sorted(self.state.slots, key=lambda each: -each.cached.used_at):
            self._refresh()
            if (slot.user and (at_engine or slot.winding_down)) or not worth_keeping(self.state, slot):
                continue
            fits = self.state.costs.file_bytes(slot.cached.tokens, slot.cached.content.turns) <= room
            stored = outcomes[slot.id] = await self.copier.park(slot, memory_too=returning) if fits else None
            if stored in self.parked.files:
                room -= self.parked.files[stored].size
        if not self.engine.ended.done():
            self._report(outcomes)

    def _report(self, outcomes: dict[int, Cached | None]) -> None:
        """Comes last, since a later file may have pushed an earlier one out."""
        name = self.engine.plan.name
        for slot, stored in outcomes.items():
            if stored and (file := self.parked.files.get(stored)):
                place = "in memory" if file.in_memory else "on disk"
                self._log.info(f"[{name}] Kept {stored.tokens} cached tokens of slot {slot} {place}.")
            else:
                limit = "--keep-cache-limit" if self.parked.kept else "--park-ram"
                self._log.warning(
                    f"[{name}] Slot {slot} was not kept: there was no room for it. See {limit}."
                )
