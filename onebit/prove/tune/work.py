"""The work that tune times: batches of streams, or agents' conversations."""

from dataclasses import dataclass
from typing import Protocol

from onebit.checks.agents.script import AgentShape
from onebit.checks.agents.work import run_agents
from onebit.checks.client import Client
from onebit.checks.measure import Lane, Meter
from onebit.plan.values import Plan
from onebit.prove.bench import agents, lanes


@dataclass(frozen=True)
class Sample:
    speed: float
    """Completion tokens over the wall time."""
    seconds: float
    prefill: float | None = None
    looping: bool = False


class Workload(Protocol):
    @property
    def label(self) -> str: ...

    @property
    def concurrency(self) -> int:
        """How many clients could each use a slot."""

    def check_fit(self, plan: Plan) -> None:
        """Raises UsageError if the plan's slots are too small."""

    def warm_up(self, client: Client, seed: int) -> None: ...

    def sample(self, client: Client, seed: int, repeat: int) -> Sample: ...


@dataclass(frozen=True)
class _Streams:
    lane: Lane

    @property
    def label(self) -> str:
        return f"{self.lane.workload} at {self.lane.label}"

    @property
    def concurrency(self) -> int:
        return self.lane.concurrency

    def check_fit(self, plan: Plan) -> None:
        lanes.check_fit(self.lane.depth, self.lane.tokens, plan.limits.ctx_per_slot)

    def warm_up(self, client: Client, seed: int) -> None:
        Meter(client, seed).warm_up([self.lane])

    def sample(self, client: Client, seed: int, repeat: int) -> Sample:
        batch = Meter(client, seed).batch(self.lane, repeat)
        return Sample(batch.aggregate, batch.seconds, batch.prefill, batch.looping)


@dataclass(frozen=True)
class _Conversations:
    shape: AgentShape

    @property
    def label(self) -> str:
        return f"{self.shape.label}, with a unit of {self.shape.unit} tokens"

    @property
    def concurrency(self) -> int:
        return self.shape.agents * (1 + self.shape.helpers)

    def check_fit(self, plan: Plan) -> None:
        agents.check_shape_fits(self.shape, plan.limits.ctx_per_slot)

    def warm_up(self, client: Client, seed: int) -> None:
        streams = self.shape.agents if self.shape.order == "at-once" else 1
        Meter(client, seed).warm_up([Lane(streams, self.shape.unit * 2, self.shape.tokens)])

    def sample(self, client: Client, seed: int, repeat: int) -> Sample:
        run = run_agents(client, self.shape, f"{seed} {repeat}")
        return Sample(run.aggregate, run.seconds, run.computed and run.computed / run.seconds)


def work_for(asked: Lane | agents.AgentOptions, start: Plan) -> Workload:
    """Sizes the work once, by the starting point, so that every setup is timed on the same work."""
    if isinstance(asked, Lane):
        work = _Streams(asked)
        work.check_fit(start)
        return work
    return _Conversations(agents.choose_shapes(asked, start.limits.ctx_per_slot)[0])
