"""One request's claims on its model, its engine and a slot, which all end when the ticket does."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from onebit.engines.base import EngineRequest
from onebit.gateway.records import Record
from onebit.runtime.engine import Engine, Work
from onebit.runtime.fleet import Fleet
from onebit.runtime.served_model import ServedModel
from onebit.scheduler.fingerprint import UNKNOWN, Conversation, fingerprint, read_conversation
from onebit.scheduler.model_queue import ModelQueue
from onebit.scheduler.reservation import Reservation
from onebit.scheduler.scheduler import Grant, Scheduler
from onebit.scheduler.state import SlotRequest


class Ticket:
    """`async with` it holds the model in memory, loading it if need be."""

    def __init__(
        self, fleet: Fleet, member: ServedModel, line: ModelQueue, record: Record, uses_slot: bool
    ) -> None:
        self._fleet, self.member, self._line, self._record = fleet, member, line, record
        self.work = Work(slots=int(uses_slot))
        self.conversation: Conversation | None = None
        line.arrivals += uses_slot
        self._number = line.arrivals if uses_slot else None

    async def __aenter__(self) -> Self:
        began = time.monotonic()
        if self._number:
            self._line.tickets.add(self)
        try:
            await self._fleet.lease(self.member, self.work)
        except BaseException:
            self._line.tickets.discard(self)
            raise
        finally:
            self._record.load_seconds += time.monotonic() - began
        return self

    async def __aexit__(self, *_: object) -> None:
        line = self._line
        line.tickets.discard(self)
        self.member.release(self.work)
        if self._number in line.awaiting_token_count:
            line.awaiting_token_count.discard(self._number)
            if line.scheduler:
                line.scheduler.dispatch()

    async def scheduler(self) -> Scheduler:
        """Waits through a load or a restart, and keeps the request's place meanwhile."""
        began, supervisor = time.monotonic(), self.member.supervisor
        if self._number:
            self._line.awaiting_token_count.add(self._number)
        try:
            return self._line.scheduler_for(await supervisor.ready(), supervisor.cache)
        finally:
            self._record.load_seconds += time.monotonic() - began

    async def _need(self, scheduler: Scheduler, request: EngineRequest, reserved: Reservation) -> SlotRequest:
        assert self._number
        engine, ability = scheduler.engine, scheduler.engine.kind.slots
        number, arrived_at = self._number, self._record.usage.arrived_at
        self.conversation = read_conversation(request.path, request.document)
        if ability is None:
            return SlotRequest(
                number, arrived_at, UNKNOWN, reserved.slots, reserved.tokens, None, False, False
            )
        wishes, route = ability.wishes(request), request.route
        asked_slot = None if wishes.slot is None else wishes.slot % engine.plan.limits.slots
        if self.conversation is None:
            return SlotRequest(
                number, arrived_at, UNKNOWN, reserved.slots, reserved.tokens, asked_slot, False, False
            )
        if route not in scheduler.steerable_routes:
            scheduler.steerable_routes[route] = await ability.takes_slot_number(engine, route)
        content = fingerprint(self.conversation)
        managed = wishes.slot is not None and scheduler.clients_manage_slots
        copyable = wishes.copyable and wishes.reuses and not managed
        return SlotRequest(
            number,
            arrived_at,
            content,
            reserved.slots,
            reserved.tokens,
            asked_slot,
            steerable=wishes.slot is None
            and engine.plan.settings.adapt
            and scheduler.steerable_routes[route],
            copyable=copyable,
        )

    async def wait_for_turn(
        self, scheduler: Scheduler, request: EngineRequest, reserved: Reservation
    ) -> Grant | None:
        """None when the engine is ending, so that the request must be sized anew for the next."""
        need = await self._need(scheduler, request, reserved)
        self._line.awaiting_token_count.discard(need.number)
        self.work.slots, self.work.unread_tokens = reserved.slots, reserved.prompt_bound
        began = time.monotonic()
        try:
            grant = await scheduler.wait_for_turn(need)
        finally:
            self._record.queue_seconds += time.monotonic() - began
        if grant and self.member.supervisor.serving is not scheduler.engine:
            scheduler.release(grant)
            return None
        return grant

    @contextmanager
    def at(self, engine: Engine) -> Iterator[None]:
        """Counts the request as one that the engine is working on."""
        usage = self._record.usage
        engine.requests.add(self.work)
        self.work.at_engine, usage.sent_at = True, time.monotonic()
        try:
            yield
        finally:
            engine.requests.discard(self.work)
            self.work.at_engine = False
            if usage.succeeded and self.work.slots:
                engine.answered += 1
                engine.progressed_at = time.monotonic()
                engine.saw_prefill(usage.figure("prompt_n"), usage.figure("prompt_ms") / 1000)
