"""What the scheduler keeps about one model, from one engine to the next."""

import time
from typing import TYPE_CHECKING, Any

from onebit.runtime.engine import Engine
from onebit.runtime.launch import CacheHook
from onebit.runtime.log import Log
from onebit.runtime.tasks import Tasks
from onebit.scheduler.parked import Parked
from onebit.scheduler.scheduler import Scheduler
from onebit.scheduler.state import Cached, Costs

if TYPE_CHECKING:
    from onebit.scheduler.ticket import Ticket

_MOST_LISTED = 64


def _described(cached: Cached, used_at: float) -> dict[str, Any]:
    return {
        "conversation": cached.content.name,
        "turns": cached.content.turns,
        "tokens": cached.tokens,
        "idle_seconds": round(time.monotonic() - used_at, 1) if cached.tokens else None,
    }


class ModelQueue:
    def __init__(self, log: Log) -> None:
        self._log, self._tasks = log, Tasks(log.error)
        self.tickets: set[Ticket] = set()
        """The requests for a slot, from their arrival to their end."""
        self.awaiting_token_count: set[int] = set()
        """The numbers of those that hold the model, and are not in the queue yet."""
        self.arrivals = 0
        self.needed_at = time.monotonic()
        self.scheduler: Scheduler | None = None

    @property
    def waiting(self) -> int:
        return sum(not ticket.work.at_engine for ticket in self.tickets)

    def scheduler_for(self, engine: Engine, hook: CacheHook) -> Scheduler:
        """A new engine starts with empty slots. What is parked, and the speeds, carry over if they still fit."""
        plan, old = engine.plan, self.scheduler
        if old and old.engine is engine:
            old.parked.plan = plan
            return old
        if old and (old.parked.key, old.parked.plan.kept_cache_dir) == (hook.key, plan.kept_cache_dir):
            parked, costs = old.parked, old.state.costs
            parked.plan, costs.sizes = plan, plan.parking
            parked.forget_missing_files()
        else:
            self.free_memory("evicted, when the model or its settings changed")
            parked = Parked(hook.key, plan, lambda text: self._log.warning(f"[{plan.name}] {text}"))
            costs = Costs(plan.parking)
        self.scheduler = Scheduler(engine, parked, costs, lambda: self.awaiting_token_count, self._log)
        hook.save = self.scheduler.park_all
        return self.scheduler

    def free_memory(self, fate: str) -> None:
        if self.scheduler and self.scheduler.parked.holds_memory:
            self._tasks.spawn(self.scheduler.parked.free_memory(fate))

    def describe(self) -> dict[str, Any]:
        """The scheduler's part of a model's status."""
        scheduler = self.scheduler
        if scheduler is None:
            return {"busy": 0, "queued": self.waiting, "cache": None}
        slots = [] if scheduler.engine.ended.done() else scheduler.state.slots
        files = sorted(scheduler.parked.files.items(), key=lambda each: -each[1].used_at)
        copying = scheduler.copier.seconds if scheduler.copier else 0
        cache = {
            "slots": [
                {"slot": slot.id, "busy": bool(slot.user), **_described(slot.cached, slot.cached.used_at)}
                for slot in slots
            ],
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
            "busy": sum(bool(slot.user) for slot in slots),
            "queued": self.waiting,
            "cache": cache if scheduler.copier else None,
        }
