"""What a process and its children really hold: RAM from /proc, and GPU memory from DRM's and KFD's figures."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from onebit.host.machine import sysroot

_UNITS = {"": 1, "kB": 1 << 10, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
_FIELD = re.compile(r"^([\w-]+):[ \t]*(\d{1,20})[ \t]*(kB|KiB|MiB|GiB)?[ \t]*$", re.MULTILINE)
_MOST_PROCESSES = 256


@dataclass(frozen=True)
class HeldMemory:
    resident: int
    """All its pages in RAM, mapped files included."""
    unreclaimable: int
    """What the kernel cannot take back by dropping cached files, in RAM or in swap."""
    gpu: int | None
    """VRAM and GTT. None where the kernel gives no figures."""


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return ""


def sizes_in(text: str) -> dict[str, int]:
    """Reads lines such as `VmRSS: 12 kB` into bytes."""
    return {name: int(number) * _UNITS[unit] for name, number, unit in _FIELD.findall(text)}


def family_of(pid: int) -> list[int]:
    """Gives a process and its descendants: some servers compute in processes of their own."""
    found = [pid]
    for each in found:
        if len(found) < _MOST_PROCESSES:
            with suppress(FileNotFoundError, ProcessLookupError):
                for thread in Path(f"/proc/{each}/task").iterdir():
                    found += map(int, _read(thread / "children").split())
    return found


def _drm_clients(root: Path, pid: int) -> dict[tuple[str, int], int]:
    """Gives the memory of each DRM client. Several descriptors, even in several processes, may be one client."""
    clients = {}
    with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
        for link in (root / f"proc/{pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                if os.readlink(link).startswith("/dev/dri/"):
                    text = _read(root / f"proc/{pid}/fdinfo" / link.name)
                    device, sizes = re.search(r"^drm-pdev:\s*(\S+)", text, re.MULTILINE), sizes_in(text)
                    if (size := _drm_bytes(sizes)) is not None:
                        clients[device[1] if device else "", sizes.get("drm-client-id", 0)] = size
    return clients


def _drm_bytes(sizes: dict[str, int]) -> int | None:
    """`drm-memory` is the older name of `drm-resident`, and newer kernels print both."""
    for prefix in ("drm-resident", "drm-memory"):
        found = [sizes[key] for key in (f"{prefix}-vram", f"{prefix}-gtt") if key in sizes]
        if found:
            return sum(found)
    return None


def _kfd_sizes(root: Path, pid: int) -> list[int]:
    texts = [_read(path).strip() for path in root.glob(f"sys/class/kfd/kfd/proc/{pid}/vram_*")]
    return [int(text) for text in texts if text.isdecimal()]


def held_by(pid: int) -> HeldMemory | None:
    """None once the process has ended. The GPU driver may make this wait, so call it in a thread."""
    root, family = sysroot(), family_of(pid)
    statuses = [sizes_in(_read(Path(f"/proc/{each}/status"))) for each in family]
    if "VmRSS" not in statuses[0]:
        return None
    drm = {client: size for each in family for client, size in _drm_clients(root, each).items()}
    kfd = [size for each in family for size in _kfd_sizes(root, each)]
    return HeldMemory(
        resident=sum(status.get("VmRSS", 0) for status in statuses),
        unreclaimable=sum(each.get(key, 0) for each in statuses for key in ("RssAnon", "RssShmem", "VmSwap")),
        # What ROCm allocates may show in both, so they are not added.
        gpu=max(sum(drm.values()), sum(kfd)) if drm or kfd else None,
    )
