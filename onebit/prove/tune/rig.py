"""Starting, timing and verifying a setup. The search decides only from what this gives it."""

import time
from collections.abc import Collection
from dataclasses import replace

from onebit.checks.ability import measure_ability
from onebit.checks.client import ANSWER_SECONDS
from onebit.checks.contention import LoadWatch
from onebit.checks.results import Check
from onebit.checks.suite import Progress
from onebit.config.layers import Stack
from onebit.prove.subject import started
from onebit.prove.tune.work import Sample, Workload
from onebit.prove.verify import verify_setup


class TuneRig:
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

    def verify(self, stack: Stack, progress: Progress, only: Collection[str] | None = None) -> list[Check]:
        return verify_setup(stack, progress, only)
