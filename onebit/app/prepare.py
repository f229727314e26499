"""Gathering the facts for a plan, and resolving `--device auto`."""

import os
import time
from dataclasses import replace
from itertools import islice
from typing import Protocol, TypeVar

from onebit.app.placement import NotBuiltError, place
from onebit.config import folders
from onebit.config.devices import device_profile
from onebit.config.layers import Stack
from onebit.engines.store import current_engine
from onebit.errors import EngineError, NotNowError, OnebitError
from onebit.host.machine import Machine, read_machine
from onebit.models import library
from onebit.models.facts import ModelFacts, read_model
from onebit.models.projector import find_projector
from onebit.planning.facts import Facts, Notice, Plan
from onebit.planning.planner import plan
from onebit.planning.request import lift
from onebit.planning.rules import RuleRefusalError

_AUTO_ORDER = ("vulkan", "hip")
T_co = TypeVar("T_co", covariant=True)


def _companion(reference: str | None, stack: Stack) -> ModelFacts | None:
    if reference in (None, "none"):
        return None
    return read_model(library.locate(str(reference), stack.settings.model_dirs)[1])


def make_plan(stack: Stack, strict: bool = True) -> Plan:
    """Strict is for a start. Otherwise a missing engine, GPU or worker is a warning."""
    stack, machine = lift(stack), read_machine()
    settings = stack.settings
    if reference := settings.model or settings.default_model:
        name, path = library.locate(reference, settings.model_dirs)
    else:
        only = library.only_model(settings.model_dirs)
        name, path = only.name, only.path
    model = read_model(path)
    draft = None if settings.spec in ("none", "ngram") else _companion(settings.draft, stack)
    looks = settings.mmproj is None and model.role == "chat"
    projector = find_projector(model) if looks else _companion(settings.mmproj, stack)

    def on(device: str, why: str, strictly: bool, *notices: Notice) -> Plan:
        profile = device_profile(device)
        placed = place(stack, profile, machine, strictly)
        facts = Facts(
            name, stack, profile, why, placed.engine, machine, model, placed.accelerators, draft, projector
        )
        return plan(
            replace(
                facts,
                gathered_at=time.monotonic(),
                inherited=dict(os.environ),
                libhsa=placed.libhsa,
                kept_cache_dir=folders.cache_dir() / "slots" if settings.keep_cache else None,
                notices=(*notices, *placed.notices),
            )
        )

    return first_that_works(stack, machine, strict, on)


class _Attempt(Protocol[T_co]):
    def __call__(self, device: str, why: str, strict: bool, /, *notices: Notice) -> T_co: ...


def first_that_works(stack: Stack, machine: Machine, strict: bool, on: _Attempt[T_co]) -> T_co:
    """A model that does not fit the GPU is refused with what would fit; it never moves to the CPU unasked."""
    settings = stack.settings
    if settings.device != "auto":
        return on(settings.device, f"The {settings.device} device, as asked.", strict)
    obstacles: dict[str, OnebitError] = {}
    for device in _AUTO_ORDER:
        why = (
            f"{device} is the first of vulkan, hip and cpu that works here. {_passed_over(obstacles)}".strip()
        )
        try:
            return on(device, why, True)
        except (EngineError, NotNowError, RuleRefusalError) as error:
            obstacles[device] = error
    if isinstance(obstacles["vulkan"], NotBuiltError) and _worth_building(machine, stack):
        return on("vulkan", "This machine has a GPU, and vulkan is the first choice.", strict)
    if settings.gpu:
        raise next((e for e in obstacles.values() if not isinstance(e, NotBuiltError)), obstacles["vulkan"])
    plain = not machine.gpus and all(isinstance(error, NotBuiltError) for error in obstacles.values())
    why = "This machine shows no GPU." if plain else _passed_over(obstacles)
    loud = Notice(
        "cpu-only", f"RUNNING ON THE CPU. {why}", "See `onebit doctor`; --device cpu silences this."
    )
    late = (Notice("gpu-not-up", e.message, e.hint) for e in obstacles.values() if isinstance(e, NotNowError))
    return on("cpu", why, strict, *([] if settings.rpc else [loud]), *islice(late, bool(machine.gpus)))


def _passed_over(obstacles: dict[str, OnebitError]) -> str:
    return " ".join(f"Not {device}: {error.message}" for device, error in obstacles.items())


def _worth_building(machine: Machine, stack: Stack) -> bool:
    """Whether `auto` means Vulkan although it has no engine: before the first build, or for a snapshot."""
    usable = any(gpu.render_access is not False for gpu in machine.gpus)
    return usable and bool(
        not current_engine("cpu") or os.environ.get("ONEBIT_SYSROOT") or stack.settings.gpu
    )
