"""Measuring one setup on the work of coding agents."""

import random
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from onebit.checks.agents.script import AgentShape
from onebit.checks.agents.work import AgentRun, run_agents
from onebit.checks.client import Client
from onebit.checks.contention import LoadWatch
from onebit.checks.generation import Prompt
from onebit.checks.measure import summary
from onebit.checks.suite import Progress
from onebit.checks.target import Target
from onebit.config.layers import Stack
from onebit.errors import UsageError
from onebit.prove.bench.record import new_record, watch_for
from onebit.prove.subject import need_chat, started
from onebit.resolve.model_plan import make_plan

SHAPES = ("in-turn", "at-once", "among-helpers")
LEAST_UNIT = 16
_FIGURES = ("computed", "least", "ratio", "seconds", "wait_median", "wait_p95")


@dataclass(frozen=True)
class AgentOptions:
    """None leaves the choice to onebit."""

    shapes: tuple[str, ...] = SHAPES
    agents: int = AgentShape.agents
    unit: int | None = None
    turns: int = AgentShape.turns
    helpers: int | None = None
    titles: bool | None = None
    tokens: int = AgentShape.tokens
    repeats: int = 1


def check_shape_fits(shape: AgentShape, ctx_per_slot: int | None) -> None:
    if ctx_per_slot and shape.context_needed > ctx_per_slot:
        raise UsageError(
            f"A conversation of {shape.units} units of {shape.unit} tokens does not fit a slot of {ctx_per_slot}.",
            f"Lower --unit or --turns, or give a slot {shape.context_needed} tokens with --ctx-per-slot.",
        )


def choose_shapes(options: AgentOptions, ctx_per_slot: int | None) -> list[AgentShape]:
    """A unit that the user did not give shrinks until the longest conversation fits a slot."""
    base = AgentShape(options.agents, turns=options.turns, tokens=options.tokens)
    unit = options.unit or base.unit
    if options.unit is None and ctx_per_slot:
        room = ctx_per_slot - replace(base, unit=0).context_needed
        unit = max(min(unit, room // base.units), LEAST_UNIT)
    base = replace(base, unit=unit)
    check_shape_fits(base, ctx_per_slot)
    shapes = []
    for name in options.shapes:
        shape = base.among_helpers() if name == "among-helpers" else replace(base, order=name)
        if options.helpers is not None:
            shape = replace(shape, helpers=options.helpers)
        if options.titles is not None:
            shape = replace(shape, titles=options.titles)
        shapes.append(shape)
    return shapes


def warm_up(client: Client) -> None:
    """Loads the model, if the server does that on demand, before the counter is first read."""
    client.ask(Prompt("Hello."), 2)


def shape_json(shape: AgentShape, runs: Sequence[AgentRun]) -> dict[str, Any]:
    figures = {key: summary([getattr(run, key) for run in runs]) for key in _FIGURES}
    return {"label": shape.label, **asdict(shape), **figures, "samples": [run.to_json() for run in runs]}


def notes_on(runs: Sequence[AgentRun]) -> list[str]:
    notes = []
    if any(run.counted_by == "answers" for run in runs):
        notes.append(
            "The engine's counter could not be used, so tokens computed are added up from the answers. "
            "A bare llama-server has that counter with --metrics."
        )
    if any(run.computed is None for run in runs):
        notes.append("The server does not say how many prompt tokens it computed, so only times are given.")
    return notes


def _bench(
    target: Target, options: AgentOptions, watch: LoadWatch, progress: Progress, ours: bool
) -> dict[str, Any]:
    shapes, seed = choose_shapes(options, target.ctx_per_slot), random.randrange(2**31)
    progress("Warming up")
    warm_up(target.client)
    measured = []
    for number, shape in enumerate(shapes, 1):
        progress(f"Work {number} of {len(shapes)}: {shape.label}")
        with watch.over(gpu=target.device != "cpu"):
            runs = [run_agents(target.client, shape, f"{seed} {number} {n}") for n in range(options.repeats)]
        measured.append((shape, runs))
    notes = notes_on([run for _, runs in measured for run in runs])
    record = new_record(target, watch, seed=seed, repeats=options.repeats, notes=notes, ours=ours)
    return record | {"workload": "agents", "shapes": [shape_json(shape, runs) for shape, runs in measured]}


def bench_running(target: Target, options: AgentOptions, progress: Progress) -> dict[str, Any]:
    need_chat(target.mode, "bench")
    return _bench(target, options, watch_for(target), progress, ours=False)


def bench_setup(stack: Stack, options: AgentOptions, progress: Progress) -> dict[str, Any]:
    plan = make_plan(stack)
    need_chat(plan.mode, "bench")
    choose_shapes(options, plan.limits.ctx_per_slot)  # A refusal should not wait for a load.
    progress(f"Starting {plan.name} on {plan.device}")
    with started(stack) as (_, target):
        return _bench(target, options, LoadWatch(), progress, ours=True)
