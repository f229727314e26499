"""The flags that tell the engine where to put the model."""

from dataclasses import replace
from math import inf

from onebit.config.layers import ONEBIT, Origin, Source, derived
from onebit.engines.llama.planning.facts import Facts
from onebit.engines.llama.planning.flags import Flags, flag, parse
from onebit.engines.llama.planning.layout import Layout, placed_by_engine
from onebit.engines.llama.planning.memory import LAZY_ABOVE, Estimator, maps_the_model
from onebit.engines.llama.planning.weights import lookup_table_bytes
from onebit.plan.pools import Accelerator


def add_device_defaults(facts: Facts, flags: Flags) -> None:
    """Those that do not depend on the layout."""
    stack, by_engine = facts.stack, placed_by_engine(flags, facts.accelerators)
    if stack.settings.rpc:
        flags.set(flag("--rpc", ",".join(stack.settings.rpc), stack.source("rpc"), "The workers."))
    if by_engine:
        flags.default(flag("-fit", "on", ONEBIT, "The engine places the layers, as asked."))
    elif facts.accelerators and (stack.settings.rpc or facts.model.layers >= 99):
        why = "Puts every layer on the devices."
        flags.default(flag("-ngl", max(99, facts.model.layers + 1), ONEBIT, why))
    for each in parse(facts.device.args, Source(Origin.DEVICE_PROFILE), None):
        if not (by_engine and each.key == "-ngl"):
            flags.default(replace(each, why=facts.device.why[each.key], optional=not each.values))
    why = "The sizes are planned, so the engine must not change them."
    flags.default(flag("-fit", "off", ONEBIT, why, optional=True))
    if lookup_table_bytes(facts.model) > LAZY_ABOVE:
        why = "Reads the per-layer embeddings from disk as needed. On an integrated GPU the engine would load them."
        flags.default(flag("--lazy-mode", "on", ONEBIT, why, optional=True))


def add_layout(estimator: Estimator, flags: Flags) -> None:
    facts, layout = estimator.facts, estimator.layout
    _name_devices(facts, flags, layout)
    _keep_cpu_weights_out_of_gtt(estimator, flags)
    if placed_by_engine(flags, facts.accelerators):
        return
    if len(layout.devices) > 1 and all(each.capacity for each in layout.devices):
        why = "The layers on each device, shared out by what each can hold."
        flags.default(flag("-ts", ",".join(map(str, layout.split)), ONEBIT, why))
    if layout.n_cpu_moe:
        placement = estimator.placement
        why = (
            f"The experts of {placement.expert_layers_in_ram} of {placement.expert_layers} layers stay in RAM: "
            "the fewest that leave the GPU room for this context."
        )
        flags.default(flag("--n-cpu-moe", layout.n_cpu_moe, ONEBIT, why))


def _keep_cpu_weights_out_of_gtt(estimator: Estimator, flags: Flags) -> None:
    """Unless the model is mapped, the engine pins the CPU's weights, and pinned memory is GTT.

    amdgpu grants more than GTT holds, and then loses the device (llama.cpp issue 27360). An integrated GPU's GTT
    is planned for its own layers, and for those of other models.
    """
    layout = estimator.layout
    if not layout.in_use or maps_the_model(flags, layout) or flags.get("--no-host"):
        return
    demand = estimator.estimate(flags).demand
    has_layers_in_ram = bool(estimator.placement.ram_share)
    overflows = any(_gtt_left(device, size) < demand.host for device, size in demand.devices)
    if overflows or (layout.has_integrated_gpu and has_layers_in_ram):
        why = "The weights in RAM would otherwise be pinned, and overfill the GPU's GTT."
        flags.set(flag("--no-host", None, ONEBIT, why, optional=True))
        why = "Weights that are rearranged for the CPU could not be lent to the GPU for long prompts."
        flags.default(flag("--no-repack", None, ONEBIT, why, optional=True))


def _gtt_left(device: Accelerator, placed: int) -> float:
    if not (device.gpu and device.gpu.gtt_total):
        return inf
    in_gtt = max(placed - (device.usable_vram or 0), 0) if device.integrated else 0
    return device.gpu.gtt_total - in_gtt


def _name_devices(facts: Facts, flags: Flags, layout: Layout) -> None:
    stack, devices = facts.stack, layout.devices
    # -mg counts along --device, so that list stays whole.
    if len(devices) < len(facts.accelerators) and (flags.get("-mg") or flags.text("-sm") == "none"):
        devices = facts.accelerators
        flags.default(flag("-sm", "none", ONEBIT, "The model fits on the GPU that -mg names."))
        if facts.projector and flags.is_on("--mmproj-offload", True):
            why = "The projector runs with its model."
            flags.default(flag("--mmproj-device", layout.devices[0].id, ONEBIT, why, optional=True))
    why = facts.device_why
    if devices:
        why += " Named, so that a missing GPU is an error and not a slow run."
    if facts.may_choose_gpus and sum(not each.worker for each in layout.devices) > 1 and not flags.get("-ts"):
        why += " One GPU alone would not hold the model with this context."
    source = derived("auto") if stack.settings.device == "auto" else stack.source("device")
    flags.default(flag("--device", ",".join(each.id for each in devices) or "none", source, why))
    if flags.get("-md"):
        device = layout.devices[layout.draft_device].id if layout.in_use else "none"
        flags.default(flag("--spec-draft-device", device, ONEBIT, "The draft runs with its target."))
