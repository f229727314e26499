"""One model of a fleet: its supervisor, and the requests that hold it or wait for it."""

import asyncio
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from onebit.config.schema import Settings
from onebit.errors import OnebitError
from onebit.plan.values import Notice, Plan
from onebit.runtime.engine import ActiveRequest, Engine
from onebit.runtime.leaks import LeakWatch
from onebit.runtime.supervisor import Supervisor
from onebit.runtime.tasks import now

TURN_SECONDS = 30
"""How long a loaded model may go on starting requests while another waits for its memory."""
_MOST_LINGER_SECONDS = 2


@dataclass(eq=False)
class ServedModel:
    supervisor: Supervisor
    keep_loaded: bool = False
    keep_alive: float | None = None
    """The idle time that a client asked for. It replaces `idle_unload` until the model is unloaded."""
    leases: set[ActiveRequest] = field(default_factory=set)
    waiting: "dict[ActiveRequest, asyncio.Future[OnebitError | None]]" = field(default_factory=dict)
    """Requests that get their lease when there is room for the model."""
    last_used: float = 0.0
    last_answered: float = 0.0
    """When a request for a slot last ended."""
    swapped_out: bool = False
    """Whether it left only to make room, and so is likely to return."""
    arrival: "asyncio.Task[None] | None" = None
    departure: "asyncio.Task[None] | None" = None
    plan_before_trial: Plan | None = None
    """While a reload tries a new plan, clients still see this one."""
    leaks: LeakWatch = field(default_factory=LeakWatch)
    corrections: list[Notice] = field(default_factory=list)
    """What onebit has changed in its plan since the last reload."""

    @property
    def plan(self) -> Plan:
        return self.plan_before_trial or self.supervisor.plan

    @property
    def name(self) -> str:
        return self.plan.name

    @property
    def settings(self) -> Settings:
        return self.plan.settings

    @property
    def resident(self) -> bool:
        """Whether it has an engine, or is getting one."""
        return self.supervisor.active

    @property
    def staying(self) -> bool:
        return self.resident and not self.departure

    @property
    def open(self) -> bool:
        """Whether a request gets its lease at once."""
        return self.staying or self.supervisor.held

    @property
    def wanted(self) -> bool:
        """Whether some request has yet to reach an engine."""
        return bool(self.waiting) or any(not work.at_engine for work in self.leases)

    @property
    def unfinished(self) -> int:
        """Counts the requests that will end by themselves. One without a slot, such as a WebSocket, may not."""
        return sum(bool(work.slots) or not work.at_engine for work in self.leases)

    @property
    def idle_deadline(self) -> float | None:
        """When it is unloaded if no request comes, on the monotonic clock."""
        seconds = (self.settings.idle_unload or math.inf) if self.keep_alive is None else self.keep_alive
        if self.keep_loaded or seconds == math.inf:
            return None
        return (time.monotonic() if self.leases else self.last_used) + seconds

    def turn_ends_at(self, wanted_since: float) -> float:
        """When it gives way to a model that has wanted its memory since then.

        That is once it has been idle for as long as a load takes, since its clients often come straight back.
        """
        supervisor = self.supervisor
        if not supervisor.first_ready_at:
            return math.inf if self.unfinished and not supervisor.has_served else 0.0
        linger = min(supervisor.first_ready_at - supervisor.started_at, _MOST_LINGER_SECONDS)
        latest = max(wanted_since, supervisor.first_ready_at) + TURN_SECONDS
        return latest if self.unfinished else min(self.last_answered + linger, latest)

    def answers_to(self, name: str) -> bool:
        return name.lower() in map(str.lower, (*self.plan.aliases, self.plan.profile or self.name))

    def release(self, work: ActiveRequest) -> None:
        self.leases.discard(work)
        self.last_used = time.monotonic()
        if work.slots:
            self.last_answered = now()
        self.supervisor.changes.notify()

    @contextmanager
    def at_engine(self, engine: Engine, work: ActiveRequest) -> Iterator[None]:
        """Counts a request that holds a lease as one that the engine is working on."""
        engine.requests.add(work)
        work.at_engine = True
        self.supervisor.changes.notify()
        try:
            yield
        finally:
            engine.requests.discard(work)
            work.at_engine = False
            self.supervisor.changes.notify()

    def end_waiting(self, refusal: OnebitError | None = None) -> None:
        """Gives every waiting request its lease, in order of arrival, or else the refusal."""
        waiting, self.waiting = self.waiting, {}
        for work, answer in waiting.items():
            if not answer.done():
                answer.set_result(refusal)
                if not refusal:
                    self.leases.add(work)
