"""A copy of the files that `machine` reads, for bug reports. It holds no serial number or user name."""

from contextlib import suppress
from pathlib import Path

from onebit.config.files import write_atomic
from onebit.errors import UsageError
from onebit.host.machine import KFD_NODES, TTM_LIMITS, pci_address, read_machine, sysroot

_DEVICE_FILES = (
    "vendor",
    "device",
    "product_name",
    "gpu_busy_percent",
    "mem_info_*_total",
    "mem_info_*_used",
)
_PATTERNS = (
    "proc/meminfo",
    "proc/sys/kernel/osrelease",
    f"{KFD_NODES}/*/properties",
    *TTM_LIMITS,
    *(f"sys/class/drm/*/device/{name}" for name in _DEVICE_FILES),
)


def save_snapshot(target: Path) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UsageError(
            f"{target} exists and is not an empty folder.", "Name a new folder for the snapshot."
        )
    root = sysroot()
    target.mkdir(parents=True, exist_ok=True)
    for path in (found for pattern in _PATTERNS for found in root.glob(pattern)):
        lines = []
        with suppress(OSError):
            lines = path.read_text(errors="replace").splitlines(keepends=True)
        write_atomic(
            target / path.relative_to(root), "".join(x for x in lines if not x.startswith("unique_id"))
        )
    for device in root.glob("sys/class/drm/*/device"):
        if address := pci_address(device):
            write_atomic(target / device.relative_to(root) / "uevent", f"PCI_SLOT_NAME={address}\n")
    machine = read_machine()
    nodes = {"/dev/kfd": machine.kfd_access} | {gpu.render_node: gpu.render_access for gpu in machine.gpus}
    for node, access in nodes.items():
        if node and access is not None:
            write_atomic(target / node.lstrip("/"), "", 0o644 if access else 0o444)
