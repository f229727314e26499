"""The library as `onebit models` shows it: with whether each model fits this machine."""

from typing import Any

from onebit.app.gpus import supposed
from onebit.config import profiles
from onebit.config.devices import device_profile
from onebit.config.layers import Stack
from onebit.host.machine import Machine, read_machine
from onebit.models import library
from onebit.models.facts import ModelFacts
from onebit.planning.facts import EngineFacts, Facts
from onebit.planning.flags import Flags, flag
from onebit.planning.memory import Estimator

FIT_CONTEXT = 4096


def _fits(model: ModelFacts, machine: Machine) -> bool | None:
    """Whole, with one short slot, on the best GPU; or in RAM on a machine without one."""
    device = device_profile("vulkan")
    best = tuple(each for each in supposed(device, machine)[:1] if each.capacity)
    if not best and machine.ram_total is None:
        return None
    facts = Facts("", Stack(()), device, "", EngineFacts(model.path), machine, model, best)
    flags = Flags([flag("-c", min(model.training_context or FIT_CONTEXT, FIT_CONTEXT), "", "")])
    return Estimator(facts, flags).estimate(flags).fits


def catalogue() -> list[dict[str, Any]]:
    machine = read_machine()
    return [
        {
            "name": entry.name,
            "path": str(entry.path),
            "role": entry.role,
            "size_bytes": model.size if (model := entry.outline) else None,
            "quant": model.quant if model else None,
            "architecture": model.architecture if model else None,
            "context_length": model.training_context if model else None,
            "fits": _fits(model, machine) if model and entry.role in library.SERVABLE else None,
            "problem": entry.problem,
        }
        for entry in library.scan(profiles.stack().settings.model_dirs)
    ]
