"""Choosing a GPU by identity: the engine's list of devices, matched with what sysfs says of each."""

import re
from collections.abc import Sequence

from onebit.config.devices import DeviceProfile
from onebit.engines.probe import ListedDevice
from onebit.errors import EngineError, NotNowError, UsageError
from onebit.host.machine import AMD, Gpu, Machine
from onebit.planning.pools import Accelerator

_CHIP_WORDS = {
    "gfx1151": r"strix.halo|80[456]0S",
    "gfx1150": r"strix1|8[89]0M",
    "gfx1201": r"R9700|9070|navi48",
    "gfx1200": r"9060|navi44",
    "gfx1100": r"7900|navi31",
}
_INTEGRATED = re.compile(r"(Intel|Radeon).*Graphics")


class GpuNotUpError(NotNowError):
    """At boot, the driver may still be loading."""


def _distance(listed: ListedDevice, gpu: Gpu) -> float | None:
    """How unlike the two are; None when they cannot be one GPU."""
    named = next(
        (gfx for gfx, words in _CHIP_WORDS.items() if re.search(f"{gfx}|{words}", listed.description, re.I)),
        None,
    )
    if listed.software or gpu.vendor != AMD or re.search("NVIDIA|Intel", listed.description):
        return None
    if named and gpu.gfx:
        return 0 if named == gpu.gfx else None
    vram, gtt = gpu.vram_total or 0, gpu.gtt_total or 0
    sizes = (vram, gtt, vram + gtt) if gpu.unified else (vram,)
    return 1 + min(abs(size - listed.total) for size in sizes) / max(listed.total, 1)


def _from_sysfs(device_id: str, description: str, gpu: Gpu) -> Accelerator:
    return Accelerator(
        device_id, description, gpu.vram_total, (gpu.gtt_total or 0) if gpu.unified else None, gpu
    )


def matched(listed: Sequence[ListedDevice], machine: Machine) -> list[Accelerator]:
    """Best first: real before software, discrete before integrated, then by memory.

    Cards of one model cannot be told apart in the engine's list, and are paired in PCI order.
    """
    gpus = sorted(machine.gpus, key=lambda gpu: gpu.pci or "")
    pairs = [
        (distance, at, index)
        for at, device in enumerate(listed)
        for index, gpu in enumerate(gpus)
        if (distance := _distance(device, gpu)) is not None
    ]
    partner: dict[int, int] = {}
    for _, at, index in sorted(pairs):
        if at not in partner and index not in partner.values():
            partner[at] = index

    def accelerator(at: int, device: ListedDevice) -> Accelerator:
        gpu = gpus[partner[at]] if at in partner else None
        if gpu and gpu.vram_total is not None:
            return _from_sysfs(device.id, device.description, gpu)
        if device.software or _INTEGRATED.search(device.description):
            return Accelerator(device.id, device.description, 0, device.total, gpu)
        return Accelerator(device.id, device.description, device.total or None, None, gpu)

    found = [(device.software, accelerator(at, device)) for at, device in enumerate(listed)]
    found.sort(key=lambda each: (each[0], each[1].gtt is not None, -(each[1].capacity or 0)))
    return [each for _, each in found]


def supposed(profile: DeviceProfile, machine: Machine) -> list[Accelerator]:
    """For a plan that no engine can confirm: the GPUs in sysfs, best first, numbered in PCI order."""
    gpus = [gpu for gpu in machine.gpus if gpu.vendor == AMD or "kfd" not in profile.nodes]
    order = sorted(gpus, key=lambda gpu: gpu.pci or gpu.card)
    return [_from_sysfs(f"{profile.prefix}{order.index(gpu)}", gpu.name, gpu) for gpu in gpus]


def pick(found: Sequence[Accelerator], wanted: str | None) -> Accelerator:
    if not wanted:
        return found[0]
    text = wanted.lower()

    def names(each: Accelerator) -> str:
        return f"{each.description} {each.gpu.name if each.gpu else ''} {each.gpu.gfx if each.gpu else ''}".lower()

    exact = [e for e in found if text == e.id.lower() or (e.gpu and e.gpu.pci in (text, f"0000:{text}"))]
    matches = exact or [each for each in found if text in names(each)]
    if len(matches) == 1:
        return matches[0]
    choices = "; ".join(f"{e.description} ({(e.gpu and e.gpu.pci) or e.id})" for e in matches or found)
    if matches:
        raise UsageError(f"--gpu {wanted} could mean several GPUs.", f"Give the address of one: {choices}.")
    raise GpuNotUpError(f"No GPU here matches --gpu {wanted}.", f"There are: {choices}.")


def check_access(profile: DeviceProfile, machine: Machine, gpu: Gpu | None) -> None:
    closed = [gpu.render_node] if gpu and gpu.render_access is False else []
    if "kfd" in profile.nodes and machine.kfd_access is False:
        closed.append("/dev/kfd")
    if closed:
        raise EngineError(
            f"{profile.name} needs to read and write {' and '.join(map(str, closed))}, and this user may not.",
            "Run `sudo usermod -aG render,video $USER`, then log in again.",
        )
