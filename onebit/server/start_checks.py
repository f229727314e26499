"""What must hold at the moment of a start. Free memory only gates; it never shapes a plan."""

import asyncio
import os
import time
from collections.abc import Callable
from typing import TypeVar

from onebit.builds import store
from onebit.builds.rpc import ask_worker
from onebit.config.values import MIB, show_bytes
from onebit.engines.registry import kind_of
from onebit.errors import NotNowError
from onebit.host import instances
from onebit.host.machine import Machine, read_machine
from onebit.plan.values import Plan
from onebit.runtime.supervisor import GATE_SECONDS, Hooks
from onebit.server.self_check import run_self_check

T = TypeVar("T")
_FRESH_SECONDS = 5
_FREE_IT = "Ask for less, as with --parallel 1 -c 8k, or stop what is using it (see `onebit doctor`)."


def retry_until_ready(
    attempt: Callable[[], T],
    on_wait: Callable[[str], None],
    lacks: Callable[[T], str | None] = lambda _: None,
) -> T:
    """At boot a GPU or a worker may be a few seconds late. A result that `lacks` one is taken only in the end."""
    deadline, said = time.monotonic() + GATE_SECONDS, ""
    while True:
        try:
            result = attempt()
            if not (reason := lacks(result)) or time.monotonic() > deadline:
                return result
        except NotNowError as error:
            if time.monotonic() > deadline:
                raise
            reason = error.message
        if reason != said:
            on_wait(said := reason)
        time.sleep(0.5)


def check_memory(plan: Plan, machine: Machine) -> None:
    settings = plan.settings
    now = {gpu.card: gpu for gpu in machine.gpus}
    host = plan.memory.demand.host - plan.memory.prompt_cache - plan.memory.checkpoints
    for device, size in plan.memory.demand.devices:
        gpu = now.get(device.gpu.card) if device.gpu else None
        if gpu:
            used = (gpu.gtt_used if gpu.unified else gpu.vram_used) or 0
            if settings.start_gate is not None and used > settings.start_gate * MIB:
                raise NotNowError(
                    f"{show_bytes(used)} of GPU memory is in use, and the gate is {settings.start_gate} MiB.",
                    "Stop what is using the GPU, or raise --start-gate.",
                )
        free = (device.vram or 0) - ((gpu.vram_used or 0) if gpu else 0)
        if device.gtt is not None:
            host += max(size - free, 0)
            free += device.gtt - ((gpu.gtt_used or 0) if gpu else 0)
        adapts = plan.placement is not None and plan.placement.by_engine
        if gpu and device.vram is not None and settings.memory_check and size > free and not adapts:
            raise NotNowError(
                f"{plan.name} needs {show_bytes(size)} on the GPU, and {show_bytes(free)} is free.", _FREE_IT
            )
    available = machine.ram_available
    if available is not None and available < settings.memory_floor * MIB:
        floor = show_bytes(settings.memory_floor * MIB)
        raise NotNowError(
            f"{show_bytes(available)} of memory is available, below the floor of {floor}.",
            "Free some, or lower --memory-floor.",
        )
    if available is not None and settings.memory_check and host > available:
        raise NotNowError(
            f"{plan.name} needs {show_bytes(host)} of memory, and {show_bytes(available)} is available.",
            _FREE_IT,
        )


def has_room_now(plan: Plan) -> bool:
    try:
        check_memory(plan, read_machine())
    except NotNowError:
        return False
    return True


def _check_workers(plan: Plan) -> None:
    for endpoint in plan.settings.rpc:
        for other in instances.running():
            if endpoint in other.workers and other.pid != os.getpid():
                message = f"Worker {endpoint} is attached to onebit on port {other.port}."
                raise NotNowError(
                    message, f"A worker serves one engine. Run `onebit stop --port {other.port}`."
                )
        record = store.engine_with_binary(plan.engine.path)
        ask_worker(endpoint, record.rpc_protocol if record else None)


def _replan(plan: Plan, again: bool) -> Plan:
    _check_workers(plan)
    if plan.device != "cpu" and (again or time.monotonic() - plan.gathered_at > _FRESH_SECONDS):
        plan = kind_of(plan).replan(plan)
    check_memory(plan, read_machine())
    return plan


async def _replan_in_thread(plan: Plan, again: bool) -> Plan:
    return await asyncio.to_thread(_replan, plan, again)


HOOKS = Hooks(_replan_in_thread, run_self_check)
