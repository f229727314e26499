"""Knowing each GPU for what it is: the engine's list of devices, matched with what sysfs says of each."""

import re
from collections.abc import Sequence
from dataclasses import replace

from onebit.builds.probe import ListedDevice
from onebit.config.devices import DeviceProfile
from onebit.errors import EngineError
from onebit.host.machine import AMD, Gpu, Machine, is_integrated
from onebit.plan.pools import Accelerator

# What Mesa's driver calls each chip, in the brackets that end a device's name. Newer chips go by their gfx names.
_RADV_CHIPS = {
    "RAVEN": ("gfx902",),
    "RAVEN2": ("gfx909",),
    "RENOIR": ("gfx90c",),
    "VANGOGH": ("gfx1033",),
    "REMBRANDT": ("gfx1035",),
    "RAPHAEL_MENDOCINO": ("gfx1036", "gfx1037"),
    "PHOENIX": ("gfx1103",),
    "PHOENIX2": ("gfx1103",),
    "STRIX1": ("gfx1150",),
    "STRIX_HALO": ("gfx1151",),
    "KRACKAN1": ("gfx1152",),
    "NAVI21": ("gfx1030",),
    "NAVI22": ("gfx1031",),
    "NAVI23": ("gfx1032",),
    "NAVI24": ("gfx1034",),
    "NAVI31": ("gfx1100",),
    "NAVI32": ("gfx1101",),
    "NAVI33": ("gfx1102",),
    "NAVI44": ("gfx1200",),
    "NAVI48": ("gfx1201",),
}
_DRIVERS_CHIP = re.compile(r"\((?:RADV )?(\w+)\)\s*$")
_OTHER_VENDORS = re.compile(r"NVIDIA|Intel")
_NAMED_AS_INTEGRATED = re.compile(r"(Intel|Radeon).*Graphics|Ryzen")


def _chips(listed: ListedDevice) -> tuple[str, ...]:
    """What the driver says that it is. Empty if it does not say."""
    if listed.gfx:
        return (listed.gfx,)
    tag = found[1].upper() if (found := _DRIVERS_CHIP.search(listed.description)) else ""
    gfx = re.match(r"GFX[0-9A-F]{3,4}", tag)
    return (gfx[0].lower(),) if gfx else _RADV_CHIPS.get(tag, ())


def _reported_integrated(listed: ListedDevice) -> bool | None:
    if listed.integrated is not None:
        return listed.integrated
    return is_integrated(chips[0]) if (chips := _chips(listed)) else None


def _distance(listed: ListedDevice, gpu: Gpu) -> float | None:
    """How far apart their memories are; None when they cannot be one GPU."""
    if listed.software or gpu.vendor != AMD or _OTHER_VENDORS.search(listed.description):
        return None
    chips, integrated = _chips(listed), _reported_integrated(listed)
    if chips and gpu.gfx and gpu.gfx not in chips:
        return None
    if integrated is not None and gpu.unified is not None and integrated != gpu.unified:
        return None
    vram, gtt = gpu.vram_total or 0, gpu.gtt_total or 0
    sizes = (vram, gtt, vram + gtt) if gpu.unified or integrated else (vram,)
    return min(abs(size - listed.total) for size in sizes) / max(listed.total, 1)


def _partners(listed: Sequence[ListedDevice], machine: Machine) -> dict[int, Gpu]:
    """By place in the list. Cards of one model cannot be told apart there, and are paired in PCI order."""
    gpus = sorted(machine.gpus, key=lambda gpu: gpu.pci or "")
    pairs = [
        (distance, at, index)
        for at, device in enumerate(listed)
        for index, gpu in enumerate(gpus)
        if (distance := _distance(device, gpu)) is not None
    ]
    nearest: dict[int, int] = {}
    for _, at, index in sorted(pairs):
        if at not in nearest and index not in nearest.values():
            nearest[at] = index
    partners, free = {}, list(gpus)
    for at, index in sorted(nearest.items()):
        like = gpus[index]
        partners[at] = next(gpu for gpu in free if (gpu.name, gpu.vram_total) == (like.name, like.vram_total))
        free.remove(partners[at])
    return partners


def _from_sysfs(device_id: str, description: str, gpu: Gpu, integrated: bool) -> Accelerator:
    return Accelerator(
        device_id, description, gpu.vram_total, (gpu.gtt_total or 0) if integrated else None, gpu
    )


def _as_reached_by(profile: DeviceProfile, device: Accelerator) -> Accelerator:
    """Vulkan adds an integrated GPU's carve-out and GTT. ROCm's kernel driver offers only the larger."""
    if "kfd" not in profile.nodes or not (device.vram and device.gtt):
        return device
    return replace(device, vram=0) if device.gtt > device.vram else replace(device, gtt=0)


def matched(listed: Sequence[ListedDevice], machine: Machine, profile: DeviceProfile) -> list[Accelerator]:
    """Best first: real before software, discrete before integrated, then by memory."""
    partners = _partners(listed, machine)

    def accelerator(device: ListedDevice, gpu: Gpu | None) -> Accelerator:
        integrated = _reported_integrated(device)
        if gpu and gpu.vram_total is not None:
            return _from_sysfs(device.id, device.description, gpu, bool(gpu.unified or integrated))
        if integrated is None:
            integrated = bool(_NAMED_AS_INTEGRATED.search(device.description))
        if device.software or integrated:
            return Accelerator(device.id, device.description, 0, device.total, gpu)
        return Accelerator(device.id, device.description, device.total or None, None, gpu)

    found = [(device.software, accelerator(device, partners.get(at))) for at, device in enumerate(listed)]
    found.sort(key=lambda each: (each[0], each[1].integrated, -(each[1].capacity or 0)))
    return [_as_reached_by(profile, each) for _, each in found]


def gpus_from_sysfs(profile: DeviceProfile, machine: Machine) -> list[Accelerator]:
    """For a plan that no engine can confirm: the GPUs in sysfs, best first, numbered in PCI order."""
    gpus = [gpu for gpu in machine.gpus if gpu.vendor == AMD or "kfd" not in profile.nodes]
    order = sorted(gpus, key=lambda gpu: gpu.pci or gpu.card)
    found = [
        _from_sysfs(f"{profile.prefix}{order.index(gpu)}", gpu.name, gpu, bool(gpu.unified)) for gpu in gpus
    ]
    # sysfs has no sizes for other vendors' GPUs, and cannot tell which of them are integrated.
    sized = [each for each in found if each.capacity]
    return [_as_reached_by(profile, each) for each in sized or found]


def check_access(profile: DeviceProfile, machine: Machine, gpu: Gpu | None) -> None:
    closed = [gpu.render_node] if gpu and gpu.render_access is False else []
    if "kfd" in profile.nodes and machine.kfd_access is False:
        closed.append("/dev/kfd")
    if closed:
        raise EngineError(
            f"{profile.name} needs to read and write {' and '.join(map(str, closed))}, and this user may not.",
            "Run `sudo usermod -aG render,video $USER`, then log in again.",
        )
