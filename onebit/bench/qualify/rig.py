"""Starting, trying and timing one engine. The gates judge only what this gives them."""

import os
import signal
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any

import psutil

from onebit.bench.contention import LoadWatch
from onebit.bench.long_prompt import BesideLongPrompt, beside_long_prompt
from onebit.bench.provenance import describe_setup
from onebit.bench.qualify.pause import require_answer
from onebit.config.layers import Stack
from onebit.engines.generation import Prompt
from onebit.errors import OnebitError
from onebit.host.machine import read_machine
from onebit.verify.client import ServerError
from onebit.verify.private_server import Trial, started
from onebit.verify.results import Check
from onebit.verify.suite import verify_setup
from onebit.verify.target import Target
from onebit.verify.timing import Batch, Lane, Meter

_RECOVERY_SECONDS = 120


@dataclass(frozen=True)
class Timing:
    """What one start of an engine showed."""

    batches: Mapping[str, Batch]
    memory_bytes: int | None
    beside_long_prompt: BesideLongPrompt | None = None


def _gpu_memory() -> int:
    return sum(gpu.memory_used for gpu in read_machine().gpus)


def _recovery(running: Trial, target: Target) -> Check:
    """Hangs up in mid-answer, then kills the engine, and asks for an answer after each."""
    client = target.client
    request = client.request(Prompt("Once upon a time"), target.longest_prompt(64, 32))
    try:
        with closing(client.events(*request)) as events:
            next(events, None)
        require_answer(client, "chat")
    except ServerError as error:
        return Check("fail", f"After a client hung up, the next request failed: {error.message}")
    killed = running.status()["engine_pid"]
    with suppress(psutil.Error):
        if any(child.pid == killed for child in psutil.Process(running.instance.pid).children()):
            os.kill(killed, signal.SIGKILL)
    deadline, problem = time.monotonic() + _RECOVERY_SECONDS, "it was not replaced"
    with suppress(OnebitError):  # A server that has given up on its engine ends, and has no status.
        while time.monotonic() < deadline and (status := running.status())["state"] != "failed":
            if status["engine_pid"] not in (None, killed):
                try:
                    require_answer(client, "chat")
                    return Check(
                        "pass", "It answers after a hang-up, and again after being killed and replaced."
                    )
                except ServerError as error:
                    problem = error.message
            time.sleep(0.2)
    return Check("fail", f"It did not answer again after being killed: {problem}")


@dataclass
class QualifyRig:
    watch: LoadWatch = field(default_factory=LoadWatch)
    verify = staticmethod(verify_setup)

    def load(self, stack: Stack) -> tuple[dict[str, Any], Check]:
        """Gives the description of the setup and its recovery check. Raises if it does not answer."""
        with started(stack) as (running, target):
            require_answer(target.client, "chat")
            return describe_setup(target, started_by_onebit=True), _recovery(running, target).named(
                "recovery"
            )

    def time(self, stack: Stack, lanes: Mapping[str, Lane], seed: int) -> Timing:
        before, memory = _gpu_memory(), None
        with started(stack) as (running, target):
            meter, on_gpu = Meter(target.client, seed), target.device != "cpu"
            meter.warm_up(list(lanes.values()))
            with self.watch.over(gpu=on_gpu):
                batches = {name: meter.batch(lane, 0) for name, lane in lanes.items()}
                is_shared = "concurrent" in lanes
                shared = beside_long_prompt(target.client, lanes["deep"].depth, seed) if is_shared else None
            with suppress(psutil.Error, TypeError):
                memory = psutil.Process(int(running.status()["engine_pid"])).memory_info().rss
                memory += max(_gpu_memory() - before, 0) if on_gpu else 0
        return Timing(batches, memory, shared)
