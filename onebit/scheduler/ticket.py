"""One request's way through the scheduler: its claims on its model, its engine and a slot."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from onebit.engines.running import EngineRequest
from onebit.runtime.engine import ActiveRequest, Engine
from onebit.runtime.fleet import Fleet
from onebit.runtime.served_model import ServedModel
from onebit.scheduler.fingerprint import UNKNOWN, Conversation, fingerprint, read_conversation
from onebit.scheduler.model_queue import ModelQueue
from onebit.scheduler.request import RequestStats, Task
from onebit.scheduler.reservation import Reservation
from onebit.scheduler.scheduler import Grant, Scheduler
from onebit.scheduler.state import SlotRequest


class Ticket:
    """`async with` it holds the model in memory, loading it if need be. Every claim ends with the block."""

    def __init__(
        self, fleet: Fleet, model: ServedModel, queue: ModelQueue, stats: RequestStats, task: Task | None
    ) -> None:
        self._fleet, self.model, self._queue, self._stats = fleet, model, queue, stats
        self.work = ActiveRequest(slots=1 if task else 0)
        self.conversation: Conversation | None = None
        self._number = next(queue.arrivals) if task else None
        self._task = task

    async def __aenter__(self) -> Self:
        began = time.monotonic()
        if self._number:
            self._queue.requests[self.work] = self._stats.caller.key_id
        try:
            await self._fleet.lease(self.model, self.work)
        except BaseException:
            self._queue.requests.pop(self.work, None)
            raise
        finally:
            self._stats.load_seconds += time.monotonic() - began
        return self

    async def __aexit__(self, *_: object) -> None:
        queue = self._queue
        queue.requests.pop(self.work, None)
        self.model.release(self.work)
        if self._number and queue.awaiting_token_count.pop(self._number, None) and queue.scheduler:
            queue.scheduler.dispatch()

    async def scheduler(self) -> Scheduler:
        """Waits through a load or a restart, and keeps the request's place meanwhile."""
        began = time.monotonic()
        if self._number:
            caller = self._stats.caller
            self._queue.awaiting_token_count[self._number] = (caller.key_id, caller.user)
        try:
            return self._queue.scheduler_for(await self.model.supervisor.ready())
        finally:
            self._stats.load_seconds += time.monotonic() - began

    def _slot_request(
        self, scheduler: Scheduler, outgoing: EngineRequest, reserved: Reservation
    ) -> SlotRequest:
        assert self._number
        plan, able, caller = scheduler.engine.plan, scheduler.engine.capabilities, self._stats.caller
        content, asked_slot = UNKNOWN, None
        can_pin_slot = copyable = may_take_any_slot = False
        if able.slots:
            options = able.slots.options(outgoing)
            if options.slot is not None:
                asked_slot = options.slot % plan.limits.slots
            if self.conversation is not None:
                content, is_free = fingerprint(self.conversation, caller.key_id), asked_slot is None
                can_pin_slot = is_free and (plan.settings.adapt or caller.key is not None)
                copyable = (
                    options.copyable and options.reuses and (is_free or not scheduler.clients_manage_slots)
                )
            is_pinned = can_pin_slot or asked_slot is not None
            is_sure = plan.limits.slots == 1 or (self.conversation and reserved.slots == 1 and is_pinned)
            may_take_any_slot = plan.mode == "chat" and not (is_sure or options.is_stateless)
        return SlotRequest(
            self._number,
            arrived_at=self._stats.usage.arrived_at,
            content=content,
            slots=reserved.slots,
            tokens=reserved.tokens,
            asked_slot=asked_slot,
            can_pin_slot=can_pin_slot,
            copyable=copyable,
            caller=caller,
            may_take_any_slot=may_take_any_slot,
        )

    async def wait_for_turn(
        self, scheduler: Scheduler, outgoing: EngineRequest, reserved: Reservation
    ) -> Grant | None:
        """None when the engine is ending, so that the request must be sized anew for the next."""
        if self._task is Task.GENERATE:
            self.conversation = read_conversation(outgoing.document, outgoing.is_chat)
        request = self._slot_request(scheduler, outgoing, reserved)
        self._stats.conversation = request.content.name
        self._queue.awaiting_token_count.pop(request.number, None)
        self.work.slots, self.work.unread_tokens = reserved.slots, reserved.prompt_bound
        self.work.sound_seconds = reserved.sound_seconds
        began = time.monotonic()
        try:
            grant = await scheduler.wait_for_turn(request)
        finally:
            self._stats.queue_seconds += time.monotonic() - began
        if grant and self.model.supervisor.serving is not scheduler.engine:
            scheduler.release(grant)
            return None
        return grant

    @contextmanager
    def at(self, engine: Engine) -> Iterator[None]:
        """Counts the request as one that the engine is working on."""
        usage = self._stats.usage
        usage.sent_at, beside_others = time.monotonic(), any(work.slots for work in engine.requests)
        try:
            with self.model.at_engine(engine, self.work):
                yield
        finally:
            if usage.succeeded and self.work.slots:
                engine.answered += 1
                engine.progressed_at = time.monotonic()
                engine.traffic.add(usage, engine.plan.limits, beside_others)
                engine.saw_prefill(usage.figure("prompt_n"), usage.figure("prompt_ms") / 1000)
