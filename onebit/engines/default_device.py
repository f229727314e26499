"""Choosing the device to build for."""

from collections.abc import Callable
from dataclasses import replace

from onebit.config import profiles
from onebit.engines.packages import fixes
from onebit.engines.pins import get_pin
from onebit.engines.recipe import BuildOptions, Recipe, make_recipe
from onebit.engines.toolchain import missing_tools
from onebit.host.machine import read_machine


def _devices_with_a_gpu() -> list[str]:
    machine = read_machine()
    usable = [gpu for gpu in machine.gpus if gpu.render_access]
    present = {"vulkan": usable, "hip": machine.kfd_access and any(gpu.gfx for gpu in usable)}
    return [device for device, found in present.items() if found]


def best_buildable_device() -> str:
    """The first of vulkan, hip and cpu that this machine has both the hardware and the tools for."""
    return next((device for device in _devices_with_a_gpu() if not missing_tools(device)), "cpu")


def why_not_a_gpu() -> str | None:
    """What stands between this machine's GPU, if it has one, and a build for it."""
    gpus = read_machine().gpus
    if not gpus:
        return None
    if not _devices_with_a_gpu():
        return f"Building for the CPU, because {gpus[0].name} cannot be opened. `onebit doctor` says why."
    missing = missing_tools("vulkan")
    names, steps = ", ".join(each.name for each in missing), "".join(f"\n  {fix}" for fix in fixes(missing))
    return f"Building for the CPU. To use {gpus[0].name}, get {names}, and run `onebit build` again:{steps}"


def recipe_for(request: BuildOptions, warn: Callable[[str], None]) -> Recipe:
    """With no device asked for: the pin's only one, that of config.yaml, or the best that can be built."""
    if request.device == "auto" and request.pin and len(devices := get_pin(request.pin).devices) == 1:
        return make_recipe(replace(request, device=devices[0]))
    device = request.device if request.device != "auto" else profiles.stack().settings.device
    if device == "auto":
        device = best_buildable_device()
        if device == "cpu" and (reason := why_not_a_gpu()):
            warn(reason)
    return make_recipe(replace(request, device=device))
