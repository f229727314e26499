"""`onebit bench`: measuring one setup, on batches of streams or on agents' conversations."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import zip_longest
from typing import Any

from onebit import __version__
from onebit.bench import agents, lanes
from onebit.bench.agents import AgentOptions, choose_shapes, run_agents
from onebit.bench.contention import LoadWatch
from onebit.bench.lanes import LaneOptions, choose_lanes, compared, spare_tokens
from onebit.bench.provenance import describe_setup
from onebit.config.files import FORMAT
from onebit.config.layers import Stack
from onebit.engines.generation import Prompt
from onebit.engines.registry import make_plan
from onebit.errors import OnebitError
from onebit.verify.private_server import need_chat, started, without_draft
from onebit.verify.suite import Progress
from onebit.verify.target import Target
from onebit.verify.timing import Lane, LaneResult, Meter
from onebit.wire import Json


@dataclass(frozen=True)
class _Bench:
    """One run. Its seed gives a setup and its control the same prompts."""

    repeats: int
    progress: Progress
    watch: LoadWatch
    started_by_onebit: bool
    seed: int = field(default_factory=lambda: random.randrange(2**31))

    def time_lanes(self, target: Target, chosen: Sequence[Lane]) -> list[LaneResult]:
        meter = Meter(target.client, self.seed)
        self.progress("Warming up")
        meter.warm_up(chosen)
        results = []
        for number, lane in enumerate(chosen, 1):
            self.progress(f"Lane {number} of {len(chosen)}: {lane.label}")
            with self.watch.over(gpu=target.device != "cpu"):
                batches = tuple(meter.batch(lane, repeat) for repeat in range(self.repeats))
            results.append(meter.result(lane, batches, has_draft=target.has_draft))
        return results

    def lanes_report(self, target: Target, results: list[LaneResult], control: list[LaneResult]) -> Json:
        figures = [compared(*pair) for pair in zip_longest(results, control)]
        return self._report(target, lanes.notes_on(target, results, control), lanes=figures)

    def agents_report(self, target: Target, options: AgentOptions) -> Json:
        shapes = choose_shapes(options, target.ctx_per_slot)
        self.progress("Warming up")
        target.client.ask(Prompt("Hello."), 2)  # A model must be loaded before its counter is first read.
        figures, all_runs = [], []
        for number, shape in enumerate(shapes, 1):
            self.progress(f"Work {number} of {len(shapes)}: {shape.label}")
            with self.watch.over(gpu=target.device != "cpu"):
                runs = [
                    run_agents(target.client, shape, f"{self.seed} {number} {n}") for n in range(self.repeats)
                ]
            figures.append(agents.shape_json(shape, runs))
            all_runs += runs
        workload = "shared" if shapes[0].has_person else "agents"
        return self._report(target, agents.notes_on(all_runs), workload=workload, shapes=figures)

    def _report(self, target: Target, notes: list[str], **figures: Any) -> Json:
        unseen = ["The server is on another machine, whose load cannot be seen."] if self.watch.remote else []
        return {
            "format": FORMAT,
            "version": __version__,
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "seed": self.seed,
            "repeats": self.repeats,
            **self.watch.to_json(),
            "notes": notes + unseen,
            "setup": describe_setup(target, started_by_onebit=self.started_by_onebit),
            **figures,
        }


def bench_running(target: Target, options: AgentOptions | LaneOptions, progress: Progress) -> Json:
    """Measures a server that is running, and gives the report."""
    need_chat(target.mode, "bench")
    watch = LoadWatch.for_server(target.client.http.base_url)
    bench = _Bench(options.repeats, progress, watch, started_by_onebit=False)
    if isinstance(options, AgentOptions):
        return bench.agents_report(target, options)
    chosen = choose_lanes(options, target.slots, target.ctx_per_slot, spare_tokens(target))
    return bench.lanes_report(target, bench.time_lanes(target, chosen), control=[])


def bench_setup(stack: Stack, options: AgentOptions | LaneOptions, progress: Progress) -> Json:
    """Starts the setup, measures it, and gives the report. Lanes with a draft are timed again without it."""
    plan = make_plan(stack)
    need_chat(plan.mode, "bench")
    if isinstance(options, AgentOptions):  # Work that does not fit is refused before the model is loaded.
        choose_shapes(options, plan.limits.ctx_per_slot)
    else:
        choose_lanes(options, plan.limits.slots, plan.limits.ctx_per_slot)
    bench = _Bench(options.repeats, progress, LoadWatch(), started_by_onebit=True)
    progress(f"Starting {plan.name} on {plan.device}")
    with started(stack) as (_, target):
        if isinstance(options, AgentOptions):
            return bench.agents_report(target, options)
        chosen = choose_lanes(options, target.slots, target.ctx_per_slot, spare_tokens(target))
        results = bench.time_lanes(target, chosen)
    control = []
    if plan.speculation:
        progress("Starting it again without the draft, for the same prompts")
        try:
            with started(without_draft(stack, plan)) as (_, plain):
                control = bench.time_lanes(plain, chosen)
        except OnebitError as error:
            progress(error.message)
    progress("Hashing the engine and the model")
    return bench.lanes_report(target, results, control)
