"""The way of a request to a model: find the model, adapt the request, wait for a slot, relay."""

import time
from collections import Counter
from contextlib import suppress
from typing import Any

from aiohttp import web

from onebit.engines.running import EngineRequest, NoAnswerError
from onebit.gateway.batches import Batch
from onebit.gateway.body import check_engine_headers
from onebit.gateway.call import Call
from onebit.gateway.errors import ApiError, EngineGoneError
from onebit.gateway.limits import check_prompt_length, check_size
from onebit.gateway.model_names import find_model
from onebit.gateway.relay import Relay
from onebit.gateway.reply import Reply, json_response
from onebit.gateway.websocket import relay_websocket
from onebit.plan.values import Plan
from onebit.runtime.fleet import Fleet
from onebit.runtime.log import Log
from onebit.runtime.served_model import ServedModel
from onebit.scheduler.model_queue import ModelQueue
from onebit.scheduler.request import Task
from onebit.scheduler.reservation import reserve
from onebit.scheduler.scheduler import Scheduler
from onebit.scheduler.slot_setup import SlotSetup
from onebit.scheduler.ticket import Ticket

ADAPTED_HEADER = "X-Onebit-Adapted"
CAP_HEADER = "X-Onebit-Max-Tokens"
MAX_HELD_BYTES = 2 << 30
_SURE_SHARE = 16
"""However much the others hold, a key may hold this fraction of that."""
_UNREACHABLE_TRIES = 5
_UNLOADED_SECONDS = 1
"""A model that is being restarted is unloaded for a moment too, and keeps what it has parked."""


def _purpose(call: Call) -> str | None:
    """A completion with text after the cursor is an editor's."""
    return "editor" if call.purpose == "chat" and call.document.get("suffix") else call.purpose


def _prepare(call: Call, plan: Plan) -> None:
    """Translates the request, and refuses what can be refused without an engine."""
    if call.task is Task.GENERATE and not plan.writes_text:
        raise ApiError(
            400, f"{plan.name} is served for {plan.mode}, and writes no text. Ask a chat model, or serve one."
        )
    call.translate(plan)
    if call.is_translated:
        check_size(call.translated.document, "messages")
        call.held_bytes *= 2
    check_prompt_length(call.translated.document, len(call.body), plan.limits.longest_context)


class Proxy:
    def __init__(self, fleet: Fleet, log: Log) -> None:
        self._fleet, self._log, self._log_path = fleet, log, str(log.path)
        self._queues: dict[ServedModel, ModelQueue] = {}
        self._replies: set[Reply] = set()
        self._held_bytes: Counter[str] = Counter()
        """By key id."""

    def _queue(self, model: ServedModel) -> ModelQueue:
        return self._queues.get(model) or self._queues.setdefault(model, ModelQueue(self._log))

    def describe(self, model: ServedModel) -> dict[str, Any]:
        """The scheduler's part of a model's status."""
        queue = self._queue(model)
        if engine := model.supervisor.serving:
            queue.scheduler_for(engine)
        return queue.describe()

    async def tick(self) -> None:
        now, arbiter, kept_bytes = time.monotonic(), self._fleet.arbiter, 0
        for model, queue in sorted(self._queues.items(), key=lambda each: -each[0].last_used):
            if self._fleet.may_keep_cache(model):
                room = max(arbiter.spare_host_bytes(model.plan) - kept_bytes, 0)
                kept_bytes += queue.free_memory("evicted, when the model was swapped out", room)
            elif queue.requests or model.resident:
                queue.needed_at = now
            elif now - queue.needed_at > _UNLOADED_SECONDS:
                queue.free_memory("evicted, when the model was unloaded")
                if model not in self._fleet.models.values():
                    del self._queues[model]
        for reply in [each for each in self._replies if now - each.sent_at > 1]:
            with suppress(ConnectionError):
                await reply.tick(now)

    async def serve(self, call: Call, model: ServedModel | None = None) -> web.StreamResponse:
        check_engine_headers(call.request)
        fleet, key_id = self._fleet, call.caller.key_id
        model = model or find_model(fleet, call.caller, call.model, _purpose(call))
        assert call.loads_model or model.resident
        if call.is_poll and not (model.open or fleet.arbiter.fit(fleet.models.values())):
            raise ApiError(
                503, f"{model.name} is not loaded, and a GET swaps no model. Ask it something, or load it.", 5
            )
        queue, reply = self._queue(model), call.reply
        reply.is_events, reply.keep_alive = call.streams, call.api.keep_alive(call.document)
        _prepare(call, model.plan)
        call.record.model = model.name
        self._check_room(call, queue, model.plan.limits.slots + fleet.server.max_queue)
        self._replies.add(reply)
        self._held_bytes[key_id] += call.held_bytes
        try:
            async with Ticket(self._fleet, model, queue, call.record, call.task) as ticket:
                return await self._until_sent(call, ticket)
        finally:
            self._replies.discard(reply)
            self._held_bytes[key_id] -= call.held_bytes

    def _check_room(self, call: Call, queue: ModelQueue, most_requests: int) -> None:
        """The limits are each key's own, so that one who floods the server gets the 429 alone."""
        key_id = call.caller.key_id
        own = [work for work, of_key in queue.requests.items() if of_key == key_id]
        held = self._held_bytes[key_id]
        room = max(MAX_HELD_BYTES - (self._held_bytes.total() - held), MAX_HELD_BYTES // _SURE_SHARE)
        if (call.task and len(own) >= most_requests) or (held and held + call.held_bytes > room):
            waiting = sum(not work.at_engine for work in own)
            raise ApiError(429, f"The queue is full, with {waiting} requests waiting.", 2)

    async def _until_sent(self, call: Call, ticket: Ticket) -> web.StreamResponse:
        """Tries again only while the request is known not to have reached an engine."""
        tries, batches = 0, dict[str, Batch | None]()
        while True:
            scheduler = await ticket.scheduler()
            engine = scheduler.engine
            try:
                request = await call.adapted_for(engine)
                if adaptations := call.record.adaptations:
                    await call.reply.annotate(ADAPTED_HEADER, ", ".join(adaptations))
                if call.task is None and call.is_translated:  # It asks for a count.
                    if (tokens := await engine.count_tokens(request)) is not None:
                        return json_response(call.api.count_document(tokens))
                    request, call.rewriters = EngineRequest(call.request.path, call.document, call.body), ()
                if call.task is None:
                    return await self._without_a_slot(call, request, ticket, scheduler)
                if engine.cache_key not in batches:
                    batches[engine.cache_key] = Batch.of(request, call.task, engine.plan)
                if batch := batches[engine.cache_key]:
                    response = await self._in_parts(call, call.task, batch, ticket, scheduler)
                else:
                    response = await self._in_a_slot(call, call.task, request, ticket, scheduler)
                if response is not None:
                    return response
            except (EngineGoneError, NoAnswerError):
                await engine.why_broken()
                if not engine.ended.done():
                    tries += 1
                if tries >= _UNREACHABLE_TRIES or not (call.task or ticket.model.open):
                    raise ApiError(
                        502, f"The engine takes no connection. The log is {self._log_path}."
                    ) from None

    async def _without_a_slot(
        self, call: Call, request: EngineRequest, ticket: Ticket, scheduler: Scheduler
    ) -> web.StreamResponse:
        engine = scheduler.engine
        engine.kind.fit_request(engine.plan, request)
        method, path, slot_api = call.request.method, call.request.path, engine.capabilities.slots
        if slot_api and (asked := slot_api.action_in(method, path, call.request.query)):
            scheduler.note_slot_action(asked, call.caller.key_id)
        sets_scales = bool(slot_api and slot_api.adapters(engine.plan) and slot_api.sets_scales(method, path))
        with ticket.at(engine):
            if call.request.headers.get("Upgrade", "").lower() == "websocket":
                return await relay_websocket(
                    call.request, engine, self._fleet.server.max_body << 20, self._log_path
                )
            if sets_scales:
                engine.scale_changes += 1
            response = await Relay(call, engine, ticket.work, self._log_path).run(request)
        if sets_scales and response.status == 200:
            ticket.model.supervisor.scales.remember(engine, request)
        elif sets_scales:
            engine.scale_changes -= 1
        return response

    async def _in_parts(
        self, call: Call, task: Task, batch: Batch, ticket: Ticket, scheduler: Scheduler
    ) -> web.StreamResponse | None:
        usage = call.record.usage
        while part := batch.next_part():
            response = await self._in_a_slot(call, task, part, ticket, scheduler, is_part=True)
            if not (isinstance(response, web.Response) and response.status == 200):
                return response
            assert isinstance(response.body, bytes)
            batch.add(response.body, time.monotonic() - usage.sent_at)
        usage.sent_at = time.monotonic() - batch.engine_seconds
        relay = Relay(call, scheduler.engine, ticket.work, self._log_path)
        return await relay.relay_body(200, [("Content-Type", "application/json")], batch.whole_answer())

    async def _in_a_slot(
        self,
        call: Call,
        task: Task,
        request: EngineRequest,
        ticket: Ticket,
        scheduler: Scheduler,
        is_part: bool = False,
    ) -> web.StreamResponse | None:
        """None when the engine ended while the request waited."""
        engine = scheduler.engine
        engine.kind.fit_request(engine.plan, request)
        reserved = await reserve(request, task, engine)
        if (grant := await ticket.wait_for_turn(scheduler, request, reserved)) is None:
            return None
        setup, relay = SlotSetup(scheduler, grant, call.record), None
        try:
            with ticket.at(engine):
                await setup.prepare(request, ticket.conversation)
                if reserved.capped_at is not None:
                    note = f"{reserved.capped_at}; a slot's share of the shared context allows no more"
                    await call.reply.annotate(CAP_HEADER, note)
                relay = Relay(call, engine, ticket.work, self._log_path, is_part)
                return await relay.run(request)
        finally:
            if relay:
                setup.finish(relay.engine_finished, call.record.usage.succeeded)
            scheduler.release(grant, ticket.work)
