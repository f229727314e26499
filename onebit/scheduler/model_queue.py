"""What the scheduler keeps about one model, from one engine to the next."""

import itertools
import time
from collections.abc import Callable
from typing import Any

from onebit.plan.values import Parking
from onebit.runtime.engine import ActiveRequest, Engine
from onebit.runtime.log import Log
from onebit.runtime.tasks import Tasks
from onebit.scheduler.parked import ParkedCaches
from onebit.scheduler.scheduler import Scheduler
from onebit.scheduler.state import Cached, Costs, Party, Slot

_MOST_LISTED = 64


def _described(cached: Cached, used_at: float) -> dict[str, Any]:
    return {
        "conversation": cached.content.name,
        "turns": cached.content.turns,
        "tokens": cached.tokens,
        "idle_seconds": round(time.monotonic() - used_at, 1) if cached.tokens else None,
    }


def _slot_described(slot: Slot) -> dict[str, Any]:
    """A working slot has its request's conversation, and as many tokens as are known to be of that."""
    held = slot.cached
    if request := slot.request:
        held = Cached(request.content, held.tokens if request.content.extends(held.content) else 0)
    used_at = time.monotonic() if request else held.used_at
    return {"slot": slot.id, "busy": bool(request), **_described(held, used_at)}


class ModelQueue:
    def __init__(self, log: Log, new_costs: Callable[[Parking], Costs] = Costs) -> None:
        self._new_costs = new_costs
        self._log, self._tasks = log, Tasks(log.error)
        self.requests: dict[ActiveRequest, str] = {}
        """The requests for a slot, from their arrival to their end, with each one's key id."""
        self.awaiting_token_count: dict[int, Party] = {}
        """The numbers and senders of those that hold the model, and are not in the queue yet."""
        self.arrivals = itertools.count(1)
        self.needed_at = time.monotonic()
        self.scheduler: Scheduler | None = None

    @property
    def waiting(self) -> int:
        return sum(not work.at_engine for work in self.requests)

    def scheduler_for(self, engine: Engine) -> Scheduler:
        """A new engine starts with empty slots. What is parked, and the speeds, carry over if they still fit."""
        plan, old = engine.plan, self.scheduler
        if old and old.engine is engine:
            old.parked.plan = plan
            return old
        if old and (old.parked.key, old.parked.plan.kept_cache_dir) == (
            engine.cache_key,
            plan.kept_cache_dir,
        ):
            parked, costs = old.parked, old.state.costs
            parked.plan, costs.sizes = plan, plan.parking
            parked.forget_missing_files()
        else:
            self.free_memory("evicted, when the model or its settings changed")
            parked = ParkedCaches(
                engine.cache_key, plan, lambda text: self._log.warning(f"[{plan.name}] {text}")
            )
            costs = self._new_costs(plan.parking)
        self.scheduler = Scheduler(engine, parked, costs, self.awaiting_token_count, self._log)
        engine.park_slots = self.scheduler.park_all
        return self.scheduler

    def free_memory(self, reason: str, keep_bytes: int = 0) -> int:
        """Gives how much stays, at most."""
        if not self.scheduler:
            return 0
        if (held := self.scheduler.parked.bytes_in_memory) > keep_bytes:
            self._tasks.spawn(self.scheduler.parked.free_memory(reason, keep_bytes))
        return min(held, keep_bytes)

    def describe(self) -> dict[str, Any]:
        """The scheduler's part of a model's status."""
        scheduler = self.scheduler
        if scheduler is None:
            return {"busy": 0, "queued": self.waiting, "cache": None}
        slots = [] if scheduler.engine.ended.done() else scheduler.state.slots
        files = sorted(scheduler.parked.files.items(), key=lambda each: -each[1].used_at)
        copying = scheduler.copier.seconds if scheduler.copier else 0
        cache = {
            "slots": [_slot_described(slot) for slot in slots],
            "parked": [
                {"shared_start": cached.is_shared_prefix, "bytes": file.size, "place": file.place}
                | _described(cached, file.used_at)
                for cached, file in files[:_MOST_LISTED]
            ],
            "parked_bytes": sum(file.size for _, file in files),
            "parked_limit_bytes": scheduler.parked.limit,
            "reused_tokens": scheduler.reused_tokens,
            "saved_seconds": round(
                max(scheduler.state.costs.compute(scheduler.reused_tokens) - copying, 0), 2
            ),
        }
        return {
            "busy": sum(bool(slot.request) for slot in slots),
            "queued": self.waiting,
            "cache": cache if scheduler.copier else None,
        }
