"""GPUs and memory, read from sysfs. ONEBIT_SYSROOT stands in for `/`, so a snapshot can be planned for."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from onebit.config.listings import listing
from onebit.config.values import GIB
from onebit.errors import UsageError

AMD = 0x1002
TTM_LIMITS = ("sys/module/ttm/parameters/pages_limit", "sys/module/amdttm/parameters/pages_limit")
KFD_NODES = "sys/class/kfd/kfd/topology/nodes"
_PAGE = 4096
_VENDORS = {AMD: "AMD", 0x10DE: "NVIDIA", 0x8086: "Intel"}
_CHIPS = {
    0x1586: ("gfx1151", "Strix Halo"),
    0x150E: ("gfx1150", "Strix Point"),
    0x7550: ("gfx1201", "Radeon RX 9070"),
    0x7551: ("gfx1201", "Radeon AI PRO R9700"),
    0x7590: ("gfx1200", "Radeon RX 9060"),
    0x164E: ("gfx1036", "Raphael"),
    0x13C0: ("gfx1036", "Granite Ridge"),
    0x15BF: ("gfx1103", "Phoenix"),
    0x744C: ("gfx1100", "Radeon RX 7900"),
}
_INTEGRATED = re.compile(r"gfx(902|909|90c|103[3567]|1103|115.)")
_PCI_ADDRESS = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")


@dataclass(frozen=True)
class Gpu:
    card: str
    pci: str | None
    vendor: int
    name: str
    gfx: str | None
    unified: bool | None
    vram_total: int | None
    vram_used: int | None
    gtt_reported: int | None
    gtt_total: int | None
    """What can really be had: the reported size, capped by TTM's page limit."""
    gtt_used: int | None
    busy_percent: int | None
    render_node: str | None
    render_access: bool | None
    rocm_kernel: bool | None
    """Whether the kernel exports the sizes that ROCm needs on gfx1151."""

    @property
    def memory_used(self) -> int:
        return (self.vram_used or 0) + (self.gtt_used or 0)


@dataclass(frozen=True)
class Machine:
    ram_total: int | None = None
    ram_available: int | None = None
    gpus: tuple[Gpu, ...] = ()
    kfd_access: bool | None = None
    """None when there is no /dev/kfd."""
    kernel: str | None = None


def sysroot() -> Path:
    root = Path(os.environ.get("ONEBIT_SYSROOT") or "/").expanduser()
    if not root.is_dir():
        raise UsageError(f"ONEBIT_SYSROOT is {root}, which is not a folder.", "Unset it, or name a snapshot.")
    return root


def _text(path: Path) -> str:
    try:
        with path.open(errors="replace") as file:
            return file.read(65536).strip()
    except OSError:
        return ""


def _number(path: Path) -> int | None:
    try:
        return int(_text(path), 0)
    except ValueError:
        return None


def _access(node: Path) -> bool | None:
    """Tests access itself, since ACLs grant it without any group."""
    if not node.exists():
        return None
    # A snapshot holds plain files, and records a closed node by a mode that root would ignore.
    closed = node.is_file() and node.stat().st_mode & 0o600 != 0o600
    return not closed and os.access(node, os.R_OK | os.W_OK)


def memory() -> tuple[int | None, int | None]:
    """Total and available RAM in bytes."""
    found = dict(re.findall(r"^(\w+):\s+(\d+) kB", _text(sysroot() / "proc/meminfo"), re.MULTILINE))
    total, available = (
        int(found[key]) * 1024 if key in found else None for key in ("MemTotal", "MemAvailable")
    )
    return total, available


def advised_gtt(ram_total: int) -> int:
    """What an integrated GPU may be given of RAM. The kernel's default is about half."""
    return ram_total - min(8 * GIB, ram_total // 4)


def how_to_raise_gtt(ram_total: int) -> str:
    return f"add ttm.pages_limit={advised_gtt(ram_total) // _PAGE} to the kernel's command line and reboot"


def is_integrated(gfx: str) -> bool:
    return bool(_INTEGRATED.fullmatch(gfx))


def gfx_name(version: int) -> str:
    return f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"


def _compute_nodes(root: Path) -> dict[str, dict[str, int]]:
    """KFD's properties by the name of each GPU's render node."""
    nodes = {}
    for path in sorted(root.glob(f"{KFD_NODES}/*/properties")):
        properties = {
            key: int(value) for key, value in re.findall(r"^(\w+) (\d+)", _text(path), re.MULTILINE)
        }
        if properties.get("gfx_target_version"):
            nodes[f"renderD{properties.get('drm_render_minor')}"] = properties
    return nodes


def pci_address(device: Path) -> str | None:
    found = _PCI_ADDRESS.fullmatch(device.resolve().name) or _PCI_ADDRESS.search(_text(device / "uevent"))
    return found[0] if found else None


def _identity(device: Path) -> object:
    return pci_address(device) or (_number(device / "vendor"), _number(device / "device"))


def _gpu(root: Path, card: Path, nodes: dict[str, dict[str, int]]) -> Gpu | None:
    device = card / "device"
    vendor, model = _number(device / "vendor"), _number(device / "device") or 0
    if vendor not in _VENDORS:
        return None
    renders = sorted(card.parent.glob("renderD*"))
    render = next((each.name for each in renders if _identity(each / "device") == _identity(device)), None)
    properties = nodes.get(render or "", {})
    gfx, name = _CHIPS.get(model, (None, None)) if vendor == AMD else (None, None)
    if properties:
        gfx = gfx_name(properties["gfx_target_version"])
    vram, gtt = _number(device / "mem_info_vram_total"), _number(device / "mem_info_gtt_total")
    pages = next((limit for path in TTM_LIMITS if (limit := _number(root / path))), None)
    small_carve_out = True if vram is not None and vram <= 2 * GIB else None
    return Gpu(
        card=card.name,
        pci=pci_address(device),
        vendor=vendor,
        name=f"{_VENDORS[vendor]} {name or _text(device / 'product_name') or f'GPU {model:04x}'}",
        gfx=gfx,
        unified=is_integrated(gfx) if gfx else small_carve_out,
        vram_total=vram,
        vram_used=_number(device / "mem_info_vram_used"),
        gtt_reported=gtt,
        gtt_total=min(gtt, pages * _PAGE) if gtt and pages else gtt,
        gtt_used=_number(device / "mem_info_gtt_used"),
        busy_percent=_number(device / "gpu_busy_percent"),
        render_node=f"/dev/dri/{render}" if render else None,
        render_access=_access(root / "dev/dri" / render) if render else None,
        rocm_kernel={"cwsr_size", "ctl_stack_size"} <= properties.keys() if properties else None,
    )


@listing
def read_machine() -> Machine:
    """GPUs come best first: AMD's before others, discrete before integrated, then by memory."""
    root = sysroot()
    nodes = _compute_nodes(root)
    cards = [card for card in sorted(root.glob("sys/class/drm/card*")) if re.fullmatch(r"card\d+", card.name)]
    gpus = [gpu for card in cards if (gpu := _gpu(root, card, nodes))]
    gpus.sort(key=lambda gpu: (gpu.vendor != AMD, gpu.unified is not False, -(gpu.vram_total or 0)))
    total, available = memory()
    kernel = _text(root / "proc/sys/kernel/osrelease") or None
    return Machine(total, available, tuple(gpus), _access(root / "dev/kfd"), kernel)
