"""`onebit worker`: lending this machine's device to another machine's engine."""

import asyncio
import signal
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NoReturn

from onebit.config import folders
from onebit.config.devices import device_profile
from onebit.config.layers import Origin, Source, Stack, derived
from onebit.config.secrets import hide_known, secrets_in
from onebit.config.values import is_loopback
from onebit.engines.faults import Failure
from onebit.engines.llama import failures
from onebit.engines.llama.devices import find_devices
from onebit.engines.llama.gather import first_that_works
from onebit.engines.llama.planning.environment import Environment
from onebit.errors import EngineError, RefusedError, UsageError
from onebit.host import instances
from onebit.host.machine import read_machine
from onebit.plan.environment import applied
from onebit.plan.values import Notice
from onebit.runtime.child import Child, Restarts
from onebit.runtime.log import Log
from onebit.runtime.worker_links import set_keepalive
from onebit.server import start, start_checks
from onebit.server.systemd import Notifier

DEFAULT_PORT = 50052
_BINARIES = ("ggml-rpc-server", "rpc-server")


@dataclass(frozen=True)
class WorkerLaunch:
    argv: tuple[str, ...]
    env: Mapping[str, str]
    port: int
    max_restarts: int
    stall_timeout: float


async def _watch(
    child: Child, launch: WorkerLaunch, log: Log, on_ready: Callable[[], None]
) -> tuple[Failure, bool]:
    """Gives the failure that ended it, and whether it had begun to listen."""
    listening, well_at = False, time.monotonic()
    while not child.exited.done():
        if not listening and (listening := child.listens_on(launch.port)):
            try:
                set_keepalive(child, launch.stall_timeout)
            except OSError as error:
                log.warning(
                    f"TCP keepalive cannot be turned on: {error.strerror}. "
                    "If the serving machine loses power, restart this worker."
                )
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
            failure, listened = await _watch(child, launch, log, on_ready)
        finally:
            await child.stop(grace=2)
        failure = failure.at_restart() if served else failure
        served |= listened
        if not (served and restarts.allows(failure, launch.max_restarts)):
            raise failure.as_error(log.path)
        log.error(restarts.describe(failure, launch.max_restarts))
        await asyncio.sleep(restarts.pause_seconds)


@dataclass(frozen=True)
class WorkerPlan:
    launch: WorkerLaunch
    device: str
    warnings: tuple[Notice, ...]


def _address(stack: Stack) -> tuple[str, int]:
    """config.yaml's host, port and consent are about `serve`, which has keys; they do not carry over."""
    own = Stack(tuple(layer for layer in stack.layers if layer.source.origin is not Origin.CONFIG))
    host = "127.0.0.1" if own.settings.host.lower() == "localhost" else own.settings.host
    port = own.settings.port if "port" in own.given else DEFAULT_PORT
    if not port or ":" in host:
        raise UsageError(
            "A worker needs an IPv4 address and a fixed port.", f"The default is 127.0.0.1:{DEFAULT_PORT}."
        )
    if not (is_loopback(host) or own.settings.allow_unauthenticated):
        raise UsageError(
            f"RPC has no authentication: on {host}, anyone who can reach the port can run code on this machine.",
            "Use an SSH tunnel to the default address; or, on a WireGuard address, add --allow-unauthenticated.",
        )
    return host, port


def _binary(server: Path) -> Path:
    if found := next(
        (path for name in _BINARIES if (path := server.resolve().with_name(name)).exists()), None
    ):
        return found
    raise EngineError(f"There is no ggml-rpc-server beside {server}.", "Use an engine from `onebit build`.")


def plan_worker(stack: Stack) -> WorkerPlan:
    (host, port), machine = _address(stack), read_machine()
    stack = stack.over(derived("worker"), rpc=None)

    def on(device: str, why: str, strict: bool, *notices: Notice) -> WorkerPlan:
        placed = find_devices(stack, device_profile(device), machine, strict)
        names = ",".join(each.id for each in placed.accelerators) or "CPU"
        threads = ("--threads", str(stack.settings.threads)) if stack.settings.threads else ()
        argv = (
            str(_binary(placed.engine.path)),
            "--host",
            host,
            "--port",
            str(port),
            "--device",
            names,
            "--cache",
        )
        # A worker cannot know how many slots its client has, so it gets what several would need.
        environment = Environment(Stack(()), {"LLAMA_CACHE": str(folders.cache_dir()), **placed.env}, None)
        for rule in placed.engine.rules_on(device_profile(device), stack):
            on_this_gpu = not rule.when.gfx or any(
                each.gpu and each.gpu.gfx in rule.when.gfx for each in placed.accelerators
            )
            if rule.silent_fault and on_this_gpu and rule.id not in stack.settings.ignore_rule:
                raise RefusedError(
                    f"Refused by rule {rule.id}, since a worker sees no model and no answer. {rule.why}",
                    f"Use an engine of the hrx-next or upstream pin, or add --ignore-rule {rule.id}.",
                )
            for name, items in rule.merge_env.items():
                environment.merge(name, items, Source(Origin.RULE, rule.id), rule.why)
            if rule.when.several_slots and not rule.when.gfx and (rule.args or rule.verdict):
                need = f"needs {' '.join(rule.args)}" if rule.args else "must avoid such models"
                notices += (Notice(rule.id, rule.why, f"With several slots, the serving machine {need}."),)
        env = applied(environment.changes, environment.inherited)
        launch = WorkerLaunch(
            (*argv, *threads), env, port, stack.settings.max_restarts, stack.settings.stall_timeout
        )
        return WorkerPlan(launch, device, notices)

    return first_that_works(stack, machine, True, on)


def run_worker(stack: Stack) -> None:
    notifier = Notifier()
    with notifier.reporting_failure():
        _run_worker(stack, notifier)


def _run_worker(stack: Stack, notifier: Notifier) -> None:
    plan = start_checks.retry_until_ready(lambda: plan_worker(stack), notifier.status)
    host, port = _address(stack)
    start.bind(host, port).close()
    log = Log(instances.log_path(port))
    for notice in plan.warnings:
        log.warning(f"{notice.message} {notice.hint}")

    def ready() -> None:
        text = f"Worker for {plan.device} at {host}:{port}."
        log.info(f"{text} The log is {log.path}.")
        notifier.status(text)
        notifier.ready()

    async def run() -> None:
        task = asyncio.create_task(supervise_worker(plan.launch, log, ready))
        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        for number in (signal.SIGINT, signal.SIGTERM, *(() if under_nohup else (signal.SIGHUP,))):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        while not task.done():
            notifier.beat(busy=False)
            await asyncio.wait([task], timeout=notifier.beat_seconds)
        notifier.stopping()
        if not task.cancelled():
            task.result()

    try:
        asyncio.run(run())
    finally:
        log.close()
