"""The way of a request to a model: route, adapt, queue, relay, account."""

import time
from contextlib import suppress
from typing import Any

from aiohttp import web

from onebit.engines.base import EngineRequest, NoAnswerError
from onebit.gateway.call import Call
from onebit.gateway.errors import ApiError, EngineGoneError
from onebit.gateway.limits import check_prompt_length
from onebit.gateway.model_names import find_member
from onebit.gateway.relay import Relay
from onebit.gateway.reply import Reply
from onebit.gateway.websocket import relay_websocket
from onebit.runtime.fleet import Fleet
from onebit.runtime.log import Log
from onebit.runtime.served_model import ServedModel
from onebit.scheduler.model_queue import ModelQueue
from onebit.scheduler.reservation import reserve
from onebit.scheduler.scheduler import Scheduler
from onebit.scheduler.staging import Staging
from onebit.scheduler.ticket import Ticket

CAP_HEADER = "X-Onebit-Max-Tokens"
MAX_HELD_BYTES = 2 << 30
_UNREACHABLE_TRIES = 5
_UNLOADED_SECONDS = 1
"""A model that is being restarted is unloaded for a moment too, and keeps what it has parked."""


class Traffic:
    def __init__(self, fleet: Fleet, log: Log) -> None:
        self._fleet, self._log, self._log_path = fleet, log, str(log.path)
        self._lines: dict[ServedModel, ModelQueue] = {}
        self._replies: set[Reply] = set()
        self._held_bytes = 0

    def _line(self, member: ServedModel) -> ModelQueue:
        return self._lines.get(member) or self._lines.setdefault(member, ModelQueue(self._log))

    def describe(self, member: ServedModel) -> dict[str, Any]:
        """The scheduler's part of a model's status."""
        line, supervisor = self._line(member), member.supervisor
        if engine := supervisor.serving:
            line.scheduler_for(engine, supervisor.cache)
        return line.describe()

    async def tend(self) -> None:
        now = time.monotonic()
        for member, line in list(self._lines.items()):
            if line.tickets or member.resident:
                line.needed_at = now
            elif now - line.needed_at > _UNLOADED_SECONDS:
                line.free_memory("evicted, when the model was unloaded")
                if member not in self._fleet.members.values():
                    del self._lines[member]
        for reply in [each for each in self._replies if now - each.sent_at > 1]:
            with suppress(ConnectionError):
                await reply.tend(now)

    async def serve(self, call: Call, reply: Reply) -> web.StreamResponse:
        member = find_member(self._fleet, call.model, for_vectors=call.route.gives_vectors)
        line, uses_slot = self._line(member), call.route.uses_slot
        check_prompt_length(call, member.plan.limits.longest_context)
        call.record.model = member.name
        full = uses_slot and len(line.tickets) >= member.plan.limits.slots + self._fleet.server.max_queue
        if full or (self._held_bytes and self._held_bytes + call.held_bytes > MAX_HELD_BYTES):
            raise ApiError(429, f"The queue is full, with {line.waiting} requests waiting.", 2)
        reply.is_events = call.streams
        self._replies.add(reply)
        self._held_bytes += call.held_bytes
        try:
            async with Ticket(self._fleet, member, line, call.record, uses_slot) as ticket:
                return await self._until_sent(call, reply, ticket)
        finally:
            self._replies.discard(reply)
            self._held_bytes -= call.held_bytes

    async def _until_sent(self, call: Call, reply: Reply, ticket: Ticket) -> web.StreamResponse:
        """Tries again only while the request is known not to have reached an engine."""
        tries = 0
        while True:
            scheduler = await ticket.scheduler()
            engine = scheduler.engine
            try:
                request = await call.route.dialect.adapt(call, engine)
                engine.kind.fit_request(engine.plan, request)
                if not call.route.uses_slot:
                    return await self._directly(call, reply, request, ticket, scheduler)
                response = await self._in_a_slot(call, reply, request, ticket, scheduler)
                if response is not None:
                    return response
            except (EngineGoneError, NoAnswerError):
                await engine.why_broken()
                tries += not engine.ended.done()
                if tries >= _UNREACHABLE_TRIES or not (call.route.uses_slot or ticket.member.open):
                    raise ApiError(
                        502, f"The engine takes no connection. The log is {self._log_path}."
                    ) from None

    async def _directly(
        self, call: Call, reply: Reply, request: EngineRequest, ticket: Ticket, scheduler: Scheduler
    ) -> web.StreamResponse:
        engine = scheduler.engine
        method, path, ability = call.request.method, call.request.path, engine.kind.slots
        scheduler.let_through(method, path, call.request.query)
        sets_scales = bool(ability and ability.adapters(engine.plan) and ability.sets_scales(method, path))
        with ticket.at(engine):
            if call.request.headers.get("Upgrade", "").lower() == "websocket":
                return await relay_websocket(
                    call.request, engine, self._fleet.server.max_body << 20, self._log_path
                )
            engine.scale_changes += sets_scales
            response = await Relay(call, reply, engine, ticket.work, self._log_path).run(request)
        if sets_scales and response.status == 200:
            ticket.member.supervisor.scales.remember(engine, request)
        elif sets_scales:
            engine.scale_changes -= 1
        return response

    async def _in_a_slot(
        self, call: Call, reply: Reply, request: EngineRequest, ticket: Ticket, scheduler: Scheduler
    ) -> web.StreamResponse | None:
        """None when the engine ended while the request waited."""
        engine = scheduler.engine
        reserved = await reserve(call.route, request, engine)
        if (grant := await ticket.wait_for_turn(scheduler, request, reserved)) is None:
            return None
        staging, relay = Staging(scheduler, grant, call.record), None
        try:
            with ticket.at(engine):
                await staging.prepare(request, ticket.conversation)
                if reserved.capped_at is not None:
                    note = f"{reserved.capped_at}; a slot's share of the shared context allows no more"
                    await reply.annotate(CAP_HEADER, note)
                relay = Relay(call, reply, engine, ticket.work, self._log_path)
                return await relay.run(request)
        finally:
            if relay:
                staging.finish(relay.whole, call.record.usage.succeeded)
            scheduler.release(grant, ticket.work)
