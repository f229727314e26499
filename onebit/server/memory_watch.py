"""Watching memory while serving: the floor under the machine's, and what each engine holds."""

import asyncio
import time

from onebit.config.values import GIB, MIB, show_bytes
from onebit.errors import NotNowError
from onebit.host.machine import memory, read_machine
from onebit.host.process_memory import held_by
from onebit.runtime.fleet import Fleet
from onebit.runtime.leaks import Situation
from onebit.runtime.log import Log
from onebit.runtime.served_model import ServedModel
from onebit.runtime.tasks import Tasks

_RAM_RESERVE = 2 * GIB
_GPU_RESERVE = 512 * MIB
_FINISH_SECONDS = 600
"""How long answers may go on before an engine that leaks is replaced."""


def _floor(fleet: Fleet) -> int:
    running = [model for model in fleet.arbiter.residents if model.supervisor.engine]
    return max((model.settings.memory_floor for model in running), default=0) * MIB


def below_floor(fleet: Fleet) -> NotNowError | None:
    if (floor := _floor(fleet)) and (available := memory()[1]) is not None and available < floor:
        return NotNowError(
            f"Available memory fell to {show_bytes(available)}, below the floor of {show_bytes(floor)}.",
            "Free some memory, or lower the context or --memory-floor.",
        )
    return None


def _memory_is_short(fleet: Fleet, model: ServedModel) -> bool:
    """Whether the floor, the kernel or the GPU's driver will soon step in."""
    machine = read_machine()
    if machine.ram_available is not None and machine.ram_available < _floor(fleet) + _RAM_RESERVE:
        return True
    cards = {device.gpu.card for device in model.plan.accelerators if device.gpu}
    for gpu in machine.gpus:
        if gpu.card in cards and gpu.vram_total:
            free = gpu.vram_total - (gpu.vram_used or 0)
            if gpu.unified:
                free += (gpu.gtt_total or 0) - (gpu.gtt_used or 0)
            if free < _GPU_RESERVE:
                return True
    return False


async def check_engines(fleet: Fleet, tasks: Tasks, log: Log) -> None:
    """Takes a reading of each engine, warns about one that has outgrown its plan, and has it replaced."""
    for model in list(fleet.models.values()):
        if not model.supervisor.engine:
            model.leaks.forget_engine()
        elif engine := model.supervisor.serving:
            held = await asyncio.to_thread(held_by, engine.child.pid)
            if not held or engine is not model.supervisor.serving:
                continue
            now = time.monotonic()
            if warning := model.leaks.observe(engine.child.pid, engine.plan, held, now):
                log.warning(f"[{model.name}] {warning.message} {warning.hint}")
            if model.leaks.warning and model.staying and not fleet.is_changing:
                idle_seconds = 0 if model.leases else now - model.last_used
                situation = Situation(now, idle_seconds, engine.answered, _memory_is_short(fleet, model))
                if model.leaks.wants_replacement(situation):
                    model.leaks.replaced(now)
                    tasks.spawn(
                        fleet.restart(model, "to get back the memory that it leaked", _FINISH_SECONDS)
                    )
