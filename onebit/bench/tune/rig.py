"""Starting, timing and verifying a setup. The search decides only from what this gives it."""

import time
from dataclasses import dataclass, replace

from onebit.bench import agents, lanes
from onebit.bench.contention import LoadWatch
from onebit.config.layers import Stack
from onebit.plan.values import Plan
from onebit.verify.agent_script import AgentShape
from onebit.verify.client import ANSWER_SECONDS, Client
from onebit.verify.private_server import started
from onebit.verify.probes.ability import measure_ability
from onebit.verify.suite import verify_setup
from onebit.verify.timing import Lane, Meter


@dataclass(frozen=True)
class Sample:
    speed: float
    """Completion tokens over the wall time."""
    seconds: float
    prefill: float | None = None
    looping: bool = False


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
        run = agents.run_agents(client, self.shape, f"{seed} {repeat}")
        return Sample(run.aggregate, run.seconds, run.computed and run.computed / run.seconds)


Workload = _Streams | _Conversations
"""What tune times. Its `concurrency` is how many clients could each use a slot."""


def work_for(asked: Lane | agents.AgentOptions, start: Plan) -> Workload:
    """Sizes the work once, by the starting point, so that every setup is timed on the same work."""
    if isinstance(asked, Lane):
        work = _Streams(asked)
        work.check_fit(start)
        return work
    return _Conversations(agents.choose_shapes(asked, start.limits.ctx_per_slot)[0])


class TuneRig:
    verify = staticmethod(verify_setup)

    def __init__(self) -> None:
        self.watch = LoadWatch()
        self._began = time.monotonic()
        self._able: bool | None = None

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._began

    @property
    def model_is_able(self) -> bool:
        """Whether the model wrote sense at its first start."""
        return bool(self._able)

    def measure(
        self,
        stack: Stack,
        work: Workload,
        seed: int,
        repeats: int,
        timeout: float = ANSWER_SECONDS,
        floor: float = 0,
    ) -> list[Sample]:
        """Starts a new process, whose caches are empty. A first sample slower than `floor` is the only one."""
        with started(stack) as (_, target):
            client = replace(target.client, timeout=timeout)
            work.warm_up(client, seed)
            with self.watch.over(gpu=target.device != "cpu"):
                samples = [work.sample(client, seed, 0)]
                if samples[0].speed >= floor:
                    samples += [work.sample(client, seed, repeat) for repeat in range(1, repeats)]
            if self._able is None:
                self._able = measure_ability(target.client).able
        return samples
