"""`onebit bench`: measuring one setup, on batches of streams or on agents' conversations."""

from typing import Any

from onebit.bench import agents, lanes
from onebit.config.layers import Stack
from onebit.verify.suite import Progress
from onebit.verify.target import Target

BenchOptions = agents.AgentOptions | lanes.LaneOptions


def of_setup(stack: Stack, options: BenchOptions, progress: Progress) -> dict[str, Any]:
    """Starts the setup, measures it, and gives the report."""
    if isinstance(options, agents.AgentOptions):
        return agents.bench_setup(stack, options, progress)
    return lanes.bench_setup(stack, options, progress)


def of_server(target: Target, options: BenchOptions, progress: Progress) -> dict[str, Any]:
    """Measures a server that is running, and gives the report."""
    if isinstance(options, agents.AgentOptions):
        return agents.bench_running(target, options, progress)
    return lanes.bench_running(target, options, progress)
