"""The models on this machine, and whether each fits."""

from typing import Any

from onebit.config import profiles
from onebit.config.devices import device_profile
from onebit.config.layers import DEFAULT, ONEBIT, Stack
from onebit.config.listings import shared_listings
from onebit.engines.llama.gather import plan_from_headers
from onebit.engines.llama.planning.facts import EngineFacts, Facts
from onebit.engines.llama.planning.flags import Flags, flag
from onebit.engines.llama.planning.memory import Estimator
from onebit.errors import OnebitError
from onebit.host.machine import Machine, read_machine
from onebit.models import library
from onebit.models.facts import SERVABLE, ModelFacts, read_model
from onebit.plan.gpus import gpus_from_sysfs

_FIT_CONTEXT = 4096


def _fits_whole(model: ModelFacts, machine: Machine) -> bool | None:
    """Whole, with one short slot, on the best GPU; or in RAM on a machine without one."""
    device = device_profile("vulkan")
    best = tuple(each for each in gpus_from_sysfs(device, machine)[:1] if each.capacity)
    if not best and machine.ram_total is None:
        return None
    facts = Facts("", Stack(()), device, "", EngineFacts(model.path), machine, model, best)
    flags = Flags([flag("-c", min(model.training_context or _FIT_CONTEXT, _FIT_CONTEXT), DEFAULT, "")])
    return Estimator(facts, flags).estimate(flags).fits


def _fits(entry: library.LibraryEntry, stack: Stack, machine: Machine) -> bool | None:
    """A quick estimate settles most models. The others are planned: they may fit several GPUs, or experts in RAM."""
    if entry.outline is None or entry.role not in SERVABLE:
        return None
    whole = _fits_whole(entry.outline, machine)
    if whole is not False or not machine.gpus:
        return whole
    context = min(entry.outline.training_context or _FIT_CONTEXT, _FIT_CONTEXT)
    short = stack.over(ONEBIT, parallel=1, ctx_size=context, memory_check=True, spec="none")
    try:
        plan_from_headers(short, entry.name, read_model(entry.path))
    except OnebitError:
        return False
    return True


@shared_listings()
def catalogue() -> list[dict[str, Any]]:
    machine, stack = read_machine(), profiles.stack()
    return [
        {
            "name": entry.name,
            "path": str(entry.path),
            "source": entry.source,
            "role": entry.role,
            "size_bytes": model.size if (model := entry.outline) else None,
            "quant": model.quant if model else None,
            "architecture": model.architecture if model else None,
            "context_length": model.training_context if model else None,
            "fits": _fits(entry, stack, machine),
            "problem": entry.problem,
        }
        for entry in library.scan(stack.settings.model_dirs)
    ]
