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
    running = [member for member in fleet.room.residents if member.supervisor.engine]
    return max((member.settings.memory_floor for member in running), default=0) * MIB


def below_floor(fleet: Fleet) -> NotNowError | None:
    if (floor := _floor(fleet)) and (available := memory()[1]) is not None and available < floor:
        return NotNowError(
            f"Available memory fell to {show_bytes(available)}, below the floor of {show_bytes(floor)}.",
            "Free some memory, or lower the context or --memory-floor.",
        )
    return None


def _memory_is_short(fleet: Fleet, member: ServedModel) -> bool:
    """Whether the floor, the kernel or the GPU's driver will soon step in."""
    machine = read_machine()
    if machine.ram_available is not None and machine.ram_available < _floor(fleet) + _RAM_RESERVE:
        return True
    cards = {device.gpu.card for device in member.plan.accelerators if device.gpu}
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
    for member in list(fleet.members.values()):
        if not member.supervisor.engine:
            member.leaks.forget_engine()
        elif engine := member.supervisor.serving:
            held = await asyncio.to_thread(held_by, engine.child.pid)
            if not held or engine is not member.supervisor.serving:
                continue
            now = time.monotonic()
            if warning := member.leaks.observe(engine.child.pid, engine.plan, held, now):
                log.warning(f"[{member.name}] {warning.message} {warning.hint}")
            if member.leaks.warning and member.staying and not fleet.is_changing:
                idle_seconds = 0 if member.leases else now - member.last_used
                situation = Situation(now, idle_seconds, engine.answered, _memory_is_short(fleet, member))
                if member.leaks.wants_replacement(situation):
                    member.leaks.replaced(now)
                    tasks.spawn(
                        fleet.restart(member, "to get back the memory that it leaked", _FINISH_SECONDS)
                    )
