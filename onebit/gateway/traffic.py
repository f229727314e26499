"""The way of a request to a model: route, queue, admit, relay, account."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from aiohttp import web

from onebit.gateway.admission import Admission, Cost
from onebit.gateway.apis import ApiError
from onebit.gateway.call import Call
from onebit.gateway.history import History
from onebit.gateway.metrics import Metrics
from onebit.gateway.relay import Relay
from onebit.gateway.reply import Reply
from onebit.gateway.reservation import EngineGoneError, reserve
from onebit.gateway.usage import Usage
from onebit.gateway.websocket import relay_websocket
from onebit.runtime.engine import Engine, Work
from onebit.runtime.fleet import Fleet, Member
from onebit.runtime.log import Log

CAP_HEADER = "X-Onebit-Max-Tokens"
MAX_HELD_BYTES = 2 << 30
_UNREACHABLE_TRIES = 5


@dataclass
class Lane:
    """What the gateway keeps about one model."""

    history: History = field(default_factory=History)
    accepted: int = 0
    """Requests for a slot that have arrived and not ended."""
    running: int = 0
    layout: tuple[int, int, int, bool] | None = None
    admission: Admission = field(default_factory=lambda: Admission(1, 0))

    def admission_for(self, engine: Engine) -> Admission:
        plan = engine.plan
        layout = (plan.slots, plan.ctx_size, plan.ctx_per_slot, plan.kv_unified)
        if layout != self.layout:
            self.layout, self.admission = layout, Admission(plan.slots, plan.ctx_size)
        return self.admission


class Traffic:
    def __init__(self, fleet: Fleet, log: Log) -> None:
        self._fleet, self._log, self._log_path = fleet, log, str(log.path)
        self.metrics = Metrics()
        self._lanes: WeakKeyDictionary[Member, Lane] = WeakKeyDictionary()
        self._replies: set[Reply] = set()
        self._lingering: set[asyncio.Task[None]] = set()
        self._held_bytes = 0

    def lane(self, member: Member) -> Lane:
        return self._lanes.get(member) or self._lanes.setdefault(member, Lane())

    def find(self, name: str | None, fall_back: bool = True) -> Member:
        members = self._fleet.members
        if len(members) == 1:
            return next(iter(members.values()))
        if name in members:
            return members[name]
        for wanted in (name, self._fleet.server.fallback_model if fall_back else None):
            if wanted and (member := next((m for m in members.values() if m.answers_to(wanted)), None)):
                return member
        problem = f"There is no model {name[:200]!r}" if name else "The request names no model"
        raise ApiError(
            404 if name else 400, f"{problem}. The choices: {', '.join(members)}.", code="model_not_found"
        )

    async def tend(self) -> None:
        now = time.monotonic()
        for reply in [each for each in self._replies if now - each.sent_at > 1]:
            with suppress(ConnectionError):
                await reply.tend(now)

    async def serve(self, call: Call, reply: Reply) -> web.StreamResponse:
        members = self._fleet.members
        member = self.find(call.model if len(members) > 1 else None)
        lane, usage, counted = self.lane(member), Usage(), call.route.uses_slot
        too_many = lane.accepted >= member.plan.slots + self._fleet.server.max_queue
        if (counted and too_many) or self._held_bytes > MAX_HELD_BYTES:
            self.metrics.requests.labels(member.name, "rejected").inc()
            raise ApiError(
                429, f"The queue is full, with {lane.accepted - lane.running} requests waiting.", 2
            )
        reply.is_events = call.streams
        self._replies.add(reply)
        self._held_bytes += len(call.body)
        lane.accepted += counted
        outcome = "failed"
        try:
            await self._fleet.lease(member)
            try:
                return await self._until_sent(call, reply, member, lane, usage)
            finally:
                member.release()
        except (asyncio.CancelledError, ConnectionError):
            outcome = "abandoned"
            raise
        finally:
            self._replies.discard(reply)
            self._held_bytes -= len(call.body)
            lane.accepted -= counted
            if counted:
                # After the answer has gone out, so that the client does not wait for the bookkeeping.
                asyncio.get_running_loop().call_soon(self._account, member.name, lane, usage, outcome)

    async def _until_sent(
        self, call: Call, reply: Reply, member: Member, lane: Lane, usage: Usage
    ) -> web.StreamResponse:
        """Tries again only while the request is known not to have reached an engine."""
        tries = 0
        while True:
            engine = await member.supervisor.ready()
            try:
                if call.route.uses_slot:
                    response = await self._through_admission(call, reply, member, lane, usage, engine)
                else:
                    response = await self._directly(call, reply, member, engine, usage)
                if response is not None:
                    return response
            except EngineGoneError:
                await engine.why_broken()
                tries += not engine.ended.done()
                if tries >= _UNREACHABLE_TRIES or not (call.route.uses_slot or member.open):
                    raise ApiError(
                        502, f"The engine takes no connection. The log is {self._log_path}."
                    ) from None

    async def _directly(
        self, call: Call, reply: Reply, member: Member, engine: Engine, usage: Usage
    ) -> web.StreamResponse:
        engine.open_requests += 1
        member.slotless += 1
        try:
            if call.request.headers.get("Upgrade", "").lower() == "websocket":
                return await relay_websocket(
                    call.request, engine, self._fleet.server.max_body << 20, self._log_path
                )
            return await Relay(call, reply, engine, Work(0), usage, self._log_path).run(call.body)
        finally:
            engine.open_requests -= 1
            member.slotless -= 1

    async def _through_admission(
        self, call: Call, reply: Reply, member: Member, lane: Lane, usage: Usage, engine: Engine
    ) -> web.StreamResponse | None:
        """None when a reload changed the layout while the request waited, so that it must be sized anew."""
        admission = lane.admission_for(engine)
        reserved = await reserve(call, engine)
        await admission.enter(reserved.cost)
        relay = None
        try:
            engine = await member.supervisor.ready()
            if lane.admission_for(engine) is not admission:
                return None
            if reserved.capped_at is not None:
                note = f"{reserved.capped_at}; a slot's share of the shared context allows no more"
                reply.headers[CAP_HEADER] = note
                if reply.stream is not None:
                    await reply.send(f": {CAP_HEADER}: {note}\n\n".encode())
            relay = Relay(
                call, reply, engine, Work(reserved.prompt_bound, reserved.cost.slots), usage, self._log_path
            )
            engine.work.add(relay.work)
            engine.open_requests += 1
            lane.running += 1
            usage.sent_at = time.monotonic()
            return await relay.run(reserved.body)
        finally:
            if relay:
                engine.open_requests -= 1
                lane.running -= 1
                engine.work.discard(relay.work)
                if usage.succeeded:
                    engine.answered += 1
                    engine.progressed_at = time.monotonic()
                    engine.saw_prefill(usage.figure(b"prompt_n"), usage.figure(b"prompt_ms") / 1000)
            if relay and not relay.whole and not engine.ended.done():
                task = asyncio.create_task(_leave_when_idle(engine, admission, reserved.cost, relay.work))
                self._lingering.add(task)
                task.add_done_callback(self._lingering.discard)
            else:
                admission.leave(reserved.cost)

    def _account(self, name: str, lane: Lane, usage: Usage, outcome: str) -> None:
        lane.history.requests += 1
        self.metrics.requests.labels(name, "ok" if usage.succeeded else outcome).inc()
        if usage.succeeded and usage.prompt_tokens:
            figures, warnings = lane.history.add(usage)
            self.metrics.observe(name, figures, usage)
            for notice in warnings:
                self._log.warning(f"[{name}] {notice.message} {notice.hint}")


async def _leave_when_idle(engine: Engine, admission: Admission, cost: Cost, work: Work) -> None:
    """After a hang-up the engine holds the slot until its batch ends, and the room stays reserved until then.

    Requests cannot be matched with slots, so it waits until no slot is busy that an open request does not explain.
    """
    engine.abandoned.add(work)
    try:
        confirmed = 0
        while confirmed < 2 and not engine.ended.done():
            await asyncio.sleep(0.1)
            before = set(engine.work)
            busy = await engine.busy_slots(timeout=5)
            explained = sum(each.slots for each in before & engine.work)
            confirmed = confirmed + 1 if busy is not None and len(busy) <= explained else 0
    finally:
        engine.abandoned.discard(work)
        admission.leave(cost)
