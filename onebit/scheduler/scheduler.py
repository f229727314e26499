"""One engine's queue and slots. It keeps the state, and carries out what the pure functions decide."""

import asyncio
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from onebit.engines.capabilities import Patch
from onebit.engines.running import UnservableError
from onebit.engines.slots import SlotAction
from onebit.runtime.engine import ActiveRequest, Engine
from onebit.runtime.log import Log
from onebit.runtime.tasks import Tasks
from onebit.scheduler.copier import SlotCopier
from onebit.scheduler.explain import explain
from onebit.scheduler.fingerprint import UNREADABLE
from onebit.scheduler.order import next_to_start
from onebit.scheduler.parked import ParkedCaches, ParkedFile
from onebit.scheduler.slot_choice import Choice, reading_seconds, worth_keeping
from onebit.scheduler.state import BYTES_A_TOKEN, EMPTY, Cached, Costs, Party, Slot, SlotRequest, State

_LOOK_AGAIN_SECONDS = 0.1


@dataclass(eq=False, slots=True)
class Grant:
    """A request's right to its slots, until it is released."""

    request: SlotRequest
    choice: Choice
    explanation: str = ""
    source: ParkedFile | None = None
    pending: list[Cached] = field(default_factory=list)
    """What it has put into the state's `pending_caches`."""
    copying: "asyncio.Task[Any] | None" = None
    unfinished: bool = False
    """Whether the engine may still be computing for it."""


class Scheduler:
    def __init__(
        self,
        engine: Engine,
        parked: ParkedCaches,
        costs: Costs,
        awaiting_token_count: Mapping[int, Party],
        log: Log,
    ) -> None:
        """`awaiting_token_count` has the requests that are on their way to the queue."""
        limits, slot_api = engine.plan.limits, engine.capabilities.slots
        self.engine, self.parked, self._awaiting_token_count, self._log = (
            engine,
            parked,
            awaiting_token_count,
            log,
        )
        slots = [Slot(number) for number in range(limits.slots)]
        self.state = State(
            slots, limits.ctx_size if limits.shares_a_pool else None, costs, evicted=parked.evicted
        )
        self.copier = SlotCopier(slot_api, engine, self.state, parked, log) if slot_api else None
        self.clients_manage_slots = False
        """Once a client has saved or restored a slot, nothing is copied over a slot that a request names."""
        self.tasks = Tasks(log.error)
        self.reused_tokens = 0
        self.key_ids: set[str] = set()
        """Those that the engine has served."""
        self._waiting: dict[SlotRequest, asyncio.Future[Grant | None]] = {}
        self._timer: asyncio.TimerHandle | None = None
        engine.ended.add_done_callback(lambda _: self._engine_ended())

    def _engine_ended(self) -> None:
        for slot in self.state.slots:
            self.parked.note_evicted(slot.cached, "evicted, when the engine stopped")
        for turn in self._waiting.values():
            if not turn.done():
                turn.set_result(None)
        self._waiting.clear()

    def others_wait_for(self, prefix: Cached) -> bool:
        return any(request.content.extends(prefix.content) for request in self._waiting)

    async def wait_for_turn(self, request: SlotRequest) -> Grant | None:
        """None when the engine has ended meanwhile. The request then keeps its number for the next one."""
        if self.engine.ended.done():
            return None
        if not self._waiting and (picked := self._next_of([request])):
            return self._grant(*picked)
        turn: asyncio.Future[Grant | None] = asyncio.get_running_loop().create_future()
        self._waiting[request] = turn
        try:
            self.dispatch()
            return await turn
        except asyncio.CancelledError:
            if turn.done() and not turn.cancelled() and (grant := turn.result()):
                self.release(grant)
            raise
        finally:
            if self._waiting.pop(request, None):
                self.dispatch()

    def _refresh(self) -> None:
        copies = self.copier is not None and self.copier.works
        self.state.parked = list(self.parked.files) if copies else ()
        self.state.most_parked_bytes = self.parked.largest_file if copies else 0
        self.state.now, self.state.unused_prefixes = time.monotonic(), self.parked.unused_prefixes
        if (
            self.engine.capabilities.is_llama_server
            and Patch.PACES_PROMPTS not in self.engine.capabilities.patches
        ):
            self.state.long_prompt_seconds = self.engine.plan.settings.max_pause or None

    def _next_of(self, waiting: list[SlotRequest]) -> tuple[SlotRequest, Choice] | None:
        self._refresh()
        return next_to_start(self.state, waiting, self._awaiting_token_count)

    def dispatch(self) -> None:
        """Starts every request that may start now."""
        if self._timer:
            self._timer.cancel()
            self._timer = None
        while self._waiting and self.state.idle:
            picked = self._next_of([request for request, turn in self._waiting.items() if not turn.done()])
            if picked is None:
                # Someone may be waiting for a better slot, which it does only for a time.
                seconds = 1 if self.state.pending_caches else _LOOK_AGAIN_SECONDS
                self._timer = asyncio.get_running_loop().call_later(seconds, self.dispatch)
                return
            self._waiting.pop(picked[0]).set_result(self._grant(*picked))

    def _grant(self, request: SlotRequest, choice: Choice) -> Grant:
        state, grant = self.state, Grant(request, choice)
        for slot in (choice.slot, *choice.also, *choice.clear):
            slot.request, slot.reads_until = request, 0.0
        choice.slot.reads_until = state.now + reading_seconds(state, request, choice)
        starts = state.last_start | dict.fromkeys(request.parties, state.now)
        waiting = {party for each in self._waiting for party in each.parties}
        state.last_start = {party: starts[party] for party in waiting & starts.keys()}
        if choice.source:
            grant.source = self.parked.files[choice.source]
            grant.source.readers += 1
        grant.pending = [slot.cached for slot in choice.park]
        if choice.share_prefix:
            grant.pending.append(
                Cached(request.content.prefix(), request.content.prefix_size // BYTES_A_TOKEN)
            )
        state.pending_caches += grant.pending
        if request.content.marks:
            place = grant.source.place if grant.source else ""
            grant.explanation = explain(state, request.content, choice, place)
        return grant

    def end_pending(self, grant: Grant, caches: Collection[Cached]) -> None:
        """Removes these caches from the pending list, and wakes the queue."""
        for cached in [each for each in grant.pending if each in caches]:
            grant.pending.remove(cached)
            self.state.pending_caches.remove(cached)
        self.dispatch()

    def release(self, grant: Grant, work: ActiveRequest | None = None) -> None:
        if grant.copying and not grant.copying.done():
            grant.copying.add_done_callback(lambda _: self.release(grant, work))
        elif grant.unfinished and work and not self.engine.ended.done():
            grant.choice.slot.winding_down = True
            self.tasks.spawn(self._release_when_idle(grant, work))
        else:
            for slot in self.state.slots:
                if slot.request is grant.request:
                    slot.request, slot.winding_down = None, False
            if grant.source:
                grant.source.readers -= 1
            self.end_pending(grant, list(grant.pending))

    async def _release_when_idle(self, grant: Grant, work: ActiveRequest) -> None:
        """After a hang-up the engine holds the slot until its batch ends, and the room stays taken until then."""
        try:
            await self.engine.await_cancellation(work)
        finally:
            self.release(grant)

    def note_slot_action(self, asked: SlotAction, key_id: str) -> None:
        """Notes what a client's own save, restore or erase does to a slot, or refuses it."""
        plan = self.engine.plan
        if plan.parking.possible and not plan.parking.folder:
            message = (
                "Clients may save and restore slots only with --keep-cache, or `-- --slot-save-path DIR`."
            )
            raise UnservableError(501, message, type="not_supported_error")
        self.clients_manage_slots = True
        slot = self.state.slots[asked.slot % len(self.state.slots)]
        if asked.action == "erase":
            slot.cached = EMPTY
        elif asked.action == "restore":
            guess = plan.limits.ctx_per_slot // 2
            slot.cached, slot.copyable = Cached(UNREADABLE, guess, used_at=time.monotonic()), False
            slot.key_ids = {key_id}

    async def park_all(self, memory_bytes: int) -> None:
        """Before a planned stop, the latest first. `memory_bytes` is how much may stay in memory afterwards."""
        if not self.copier or not (memory_bytes or self.parked.kept):
            return
        at_engine = any(work.slots for work in self.engine.requests)
        outcomes: dict[int, Cached | None] = {}
        room = self.parked.largest_file if self.parked.kept else min(self.parked.largest_file, memory_bytes)
        for slot in sorted(self.state.slots, key=lambda each: -each.cached.used_at):
            self._refresh()
            if (slot.request and (at_engine or slot.winding_down)) or not worth_keeping(self.state, slot):
                continue
            fits = self.state.costs.file_bytes(slot.cached.tokens, slot.cached.content.turns) <= room
            stored = outcomes[slot.id] = (
                await self.copier.park(slot, memory_too=memory_bytes > 0) if fits else None
            )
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
