"""Keeping a ggml-rpc-server alive. It is watched from outside, since it answers only its one client."""

import asyncio
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

from onebit.config.secrets import hide_known, secrets_in
from onebit.kinds.faults import Failure
from onebit.kinds.llama import failures
from onebit.runtime.child import Child
from onebit.runtime.log import Log
from onebit.runtime.restarts import Restarts


@dataclass(frozen=True)
class WorkerLaunch:
    argv: tuple[str, ...]
    env: Mapping[str, str]
    port: int
    max_restarts: int
    stall_timeout: float


async def _watch(child: Child, launch: WorkerLaunch, on_ready: Callable[[], None]) -> tuple[Failure, bool]:
    """Gives the failure that ended it, and whether it had begun to listen."""
    listening, well_at = False, time.monotonic()
    while not child.exited.done():
        if not listening and (listening := child.listens_on(launch.port)):
            on_ready()
        if listening and not child.is_stopped():
            well_at = time.monotonic()
        if time.monotonic() - well_at > launch.stall_timeout:
            return Failure("frozen", "The worker is frozen", "See `dmesg`."), listening
        await asyncio.wait([child.exited], timeout=0.5 if listening else 0.05)
    return failures.from_exit(
        child.exited.result(), child.tail, listening, on_gpu="CPU" not in launch.argv
    ), listening


async def supervise_worker(launch: WorkerLaunch, log: Log, on_ready: Callable[[], None]) -> NoReturn:
    restarts, served = Restarts(), False
    while True:
        restarts.started()
        hide = partial(hide_known, secrets=secrets_in(launch.argv, launch.env))
        child = Child(launch.argv, launch.env, lambda line: log.detail(f"| {line}"), log_filter=hide)
        try:
            failure, listened = await _watch(child, launch, on_ready)
        finally:
            await child.stop(grace=2)
        failure = failure.at_restart() if served else failure
        served |= listened
        if not (served and restarts.allows(failure, launch.max_restarts)):
            raise failure.as_error(log.path)
        log.error(restarts.describe(failure, launch.max_restarts))
        await asyncio.sleep(restarts.pause_seconds)
