"""`onebit doctor`: what is wrong with this machine's set-up, each finding with its fix, and a snapshot."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from onebit.builds import packages, probe, store
from onebit.builds.toolchain import missing_tools
from onebit.builds.trees import changed_files
from onebit.config import profiles
from onebit.config.devices import device_profile
from onebit.config.files import write_atomic
from onebit.config.layers import Stack, derived
from onebit.config.schema import DEVICES, Settings
from onebit.config.values import show_bytes
from onebit.engines.llama.gather import system_config, user_config
from onebit.errors import OnebitError, UsageError
from onebit.host import instances, rocm
from onebit.host.machine import (
    AMD,
    KFD_NODES,
    TTM_LIMITS,
    Gpu,
    Machine,
    how_to_raise_gtt,
    pci_address,
    read_machine,
    sysroot,
)
from onebit.manage.upgrade import outdated
from onebit.plan.environment import applied
from onebit.server import start

_DEVICE_FILES = (
    "vendor",
    "device",
    "product_name",
    "gpu_busy_percent",
    "mem_info_*_total",
    "mem_info_*_used",
)
_SNAPSHOT_PATTERNS = (
    "proc/meminfo",
    "proc/sys/kernel/osrelease",
    f"{KFD_NODES}/*/properties",
    *TTM_LIMITS,
    *(f"sys/class/drm/*/device/{name}" for name in _DEVICE_FILES),
)
_JOIN_GROUPS = "Run `sudo usermod -aG render,video $USER`, then log in again."
_DROPPED = "onebit drops it, but it changes any llama-server that you start yourself."
_HARMFUL = {
    "GGML_CUDA_ENABLE_UNIFIED_MEMORY": f"It is reported to corrupt output on gfx1151. {_DROPPED}",
    "HSA_OVERRIDE_GFX_VERSION": "It makes ROCm run another chip's kernels, on every GPU.",
    "GGML_VK_VISIBLE_DEVICES": "It hides GPUs from Vulkan engines.",
    "HIP_VISIBLE_DEVICES": "It hides GPUs from HIP engines.",
    "ROCR_VISIBLE_DEVICES": "It hides GPUs from HIP and HRX engines.",
}


@dataclass(frozen=True)
class Finding:
    name: str
    result: Literal["pass", "warn", "fail", "skip"]
    detail: str
    fix: str = ""


def _settings() -> Iterator[Finding]:
    for name in (None, *profiles.own()):
        try:
            profiles.stack(name)
        except OnebitError as error:
            yield Finding(f"profile {name}" if name else "config", "fail", error.message, error.hint)
            if not name:
                return
    yield Finding("config", "pass", "config.yaml is valid or absent.")


def _gtt(gpu: Gpu, ram: int) -> Finding:
    gtt, carve_out = gpu.gtt_total or 0, gpu.vram_total or 0
    detail = f"The GPU can use {show_bytes(carve_out)} of carve-out and {show_bytes(gtt)} of {show_bytes(ram)} RAM."
    if gtt < (gpu.gtt_reported or 0):
        detail += f" The driver reports {show_bytes(gpu.gtt_reported or 0)}, but TTM's page limit is lower."
    elif gtt + carve_out >= 0.7 * (ram + carve_out):
        return Finding("gtt limit", "pass", detail)
    fix = f"For larger models, {how_to_raise_gtt(ram)}. With AMD's own driver package the module is amdttm."
    return Finding("gtt limit", "warn", detail, fix)


def _hardware(machine: Machine) -> Iterator[Finding]:
    if not machine.gpus:
        yield Finding(
            "gpu",
            "warn",
            "No GPU shows in sysfs. Unless an engine below sees one, models run on the CPU.",
            "If the machine has an AMD GPU, see `dmesg` for amdgpu.",
        )
    for gpu in machine.gpus:
        kind = {True: "integrated", False: "discrete", None: None}[gpu.unified]
        about = (gpu.name, gpu.gfx, gpu.pci, kind, gpu.vram_total and f"{show_bytes(gpu.vram_total)} VRAM")
        yield Finding("gpu", "pass", ", ".join(str(each) for each in about if each))
        if gpu.render_access:
            yield Finding("permissions", "pass", f"{gpu.render_node} can be read and written.")
        elif gpu.render_access is False:
            yield Finding(
                "permissions", "fail", f"This user may not read and write {gpu.render_node}.", _JOIN_GROUPS
            )
        else:
            yield Finding(
                "permissions", "fail", f"{gpu.name} has no render node.", "In a container, pass /dev/dri in."
            )
        if gpu.unified and gpu.gtt_total and machine.ram_total:
            yield _gtt(gpu, machine.ram_total)
        if gpu.gfx == "gfx1151" and gpu.rocm_kernel is not None:
            kernel = f"Kernel {machine.kernel or 'of unknown version'}"
            if gpu.rocm_kernel:
                yield Finding("kernel", "pass", f"{kernel} has what ROCm needs on gfx1151.")
            else:
                detail = f"{kernel} lacks the fix that hip and hrx need on gfx1151."
                yield Finding("kernel", "warn", detail, "Upgrade to 6.18.4 or later, or use --device vulkan.")
    if any(gpu.vendor == AMD for gpu in machine.gpus) and not machine.kfd_access:
        fix = (
            _JOIN_GROUPS
            if machine.kfd_access is False
            else "Load the amdgpu driver; in a container, pass /dev/kfd in."
        )
        yield Finding("permissions", "warn", "hip and hrx need to read and write /dev/kfd, and cannot.", fix)


def _usable_devices(machine: Machine) -> list[str]:
    amd = [gpu for gpu in machine.gpus if gpu.vendor == AMD]
    hrx = any(gpu.gfx in device_profile("hrx").build.gfx for gpu in amd)
    usable = {"hrx": hrx, "vulkan": bool(machine.gpus), "hip": bool(amd), "cpu": True}
    return [device for device in DEVICES if usable[device]]


def _toolchains(machine: Machine) -> Iterator[Finding]:
    """What Vulkan and HIP lack is named without a GPU too, as on a machine that builds for another."""
    usable = _usable_devices(machine)
    for device in DEVICES:
        if device == "hrx" and device not in usable:
            continue
        name, missing = f"toolchain {device}", missing_tools(device)
        if not missing:
            yield Finding(name, "pass", f"An engine for {device} can be built.")
            continue
        detail = f"To build for {device}, this lacks {', '.join(each.name for each in missing)}."
        fix = "\n".join(packages.fixes(missing))
        if device in usable:
            yield Finding(name, "warn", detail, fix)
        else:
            yield Finding(name, "skip", f"No GPU here needs it. {detail}", fix)


def _libhsa(found: str | Path | None, needed: bool) -> Finding:
    if found and os.path.exists(found):
        return Finding("libhsa", "pass", f"HRX will use {found}.")
    fix = f"Install TheRock under {rocm.USUAL_FOLDER}, or point {rocm.LIBHSA_VARIABLE} at its {rocm.LIBHSA}."
    return Finding(
        "libhsa", "fail" if needed else "warn", "HRX needs TheRock's libhsa, which is not found.", fix
    )


def _engine(device: str, record: store.EngineRecord, env: Mapping[str, str]) -> Finding:
    name, prefix = f"engine {device}", device_profile(device).prefix
    try:
        seen = [
            each.description for each in probe.list_devices(record.binary, env) if each.id.startswith(prefix)
        ]
    except OnebitError as error:
        return Finding(name, "fail", error.message, error.hint)
    if changed := changed_files(record):
        detail = f"{', '.join(changed[:3])} of {record.name} changed after it was recorded."
        return Finding(name, "warn", detail, "Build it again, or remove it and add it again.")
    if seen:
        return Finding(name, "pass", f"{record.name} runs, and sees {'; '.join(seen)}.")
    if device == "cpu":
        return Finding(name, "pass", f"{record.name} runs.")
    message, advice = probe.explain(record.binary, device, env)
    return Finding(name, "fail", f"{record.name}: {message}", f"See the findings above. {advice}")


def _engines(machine: Machine) -> Iterator[Finding]:
    current = {device: record for device in DEVICES if (record := store.current_engine(device))}
    if not current:
        yield Finding("engines", "warn", "No engine is built.", "Run `onebit build`.")
    elif machine.gpus and set(current) == {"cpu"}:
        yield Finding(
            "engines", "warn", "No engine is built for the GPU.", "Run `onebit build --device vulkan`."
        )
    libhsa = os.environ.get(rocm.LIBHSA_VARIABLE) or rocm.find_libhsa(
        current["hrx"].rocm_path if "hrx" in current else None
    )
    if "hrx" in current or "hrx" in _usable_devices(machine):
        yield _libhsa(libhsa, needed="hrx" in current)
    env = applied({rocm.LIBHSA_VARIABLE: str(libhsa)} if libhsa else {}, os.environ)
    for device, record in current.items():
        yield _engine(device, record, env)


def _environment() -> Iterator[Finding]:
    harmful = {
        name: _HARMFUL.get(name, _DROPPED)
        for name in os.environ
        if name in _HARMFUL or name.startswith("LLAMA_ARG_")
    }
    for name, why in sorted(harmful.items()):
        yield Finding(
            "environment",
            "warn",
            f"{name} is exported. {why}",
            f"Run `unset {name}`, and see your shell's profile.",
        )
    files = sorted(filter(None, {user_config(os.environ), *system_config().values()}))
    for path in files:
        yield Finding(
            "environment",
            "warn",
            f"{path} changes any llama-server that you start yourself.",
            "Move its settings into a profile.",
        )
    if not harmful and not files:
        yield Finding("environment", "pass", "No harmful variable is exported.")


def _foreign_engines() -> Iterator[Finding]:
    """A zombie holds nothing, so it does not count."""
    ours, found = {each.pid for each in instances.running()}, False
    for process in psutil.process_iter(["name", "status", "ppid"]):
        info = process.info
        live = info["status"] not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
        if info["name"] == "llama-server" and live and info["ppid"] not in ours:
            found = True
            detail = f"A llama-server that is not onebit's is running, as pid {process.pid}. It may hold GPU memory."
            yield Finding("other engines", "warn", detail, f"If it is not needed: `kill {process.pid}`.")
    if not found:
        yield Finding("other engines", "pass", "No other llama-server is running.")


def _port(settings: Settings) -> Iterator[Finding]:
    if any(each.port == settings.port for each in instances.running()):
        yield Finding("port", "pass", f"onebit is serving on port {settings.port}.")
        return
    try:
        start.bind(settings.host, settings.port).close()
        yield Finding("port", "pass", f"Port {settings.port} is free.")
    except OnebitError as error:
        yield Finding("port", "warn", error.message, error.hint)


def _upgrade() -> Iterator[Finding]:
    found = outdated.find().lines()
    for line in found:
        yield Finding("upgrade", "warn", line, "Run `onebit upgrade`.")
    if not found:
        yield Finding("upgrade", "pass", "No engine, unit, launcher or server is older than this onebit.")


def examine(port: int | None) -> list[Finding]:
    machine, findings = read_machine(), list(_settings())
    stack = profiles.stack() if findings[-1].result == "pass" else Stack(())
    settings = (stack if port is None else stack.over(derived(""), port=port)).settings
    parts = (
        _hardware(machine),
        _toolchains(machine),
        _engines(machine),
        _environment(),
        _foreign_engines(),
        _port(settings),
        _upgrade(),
    )
    for part in parts:
        try:
            findings.extend(part)
        except OnebitError as error:
            findings.append(Finding("engines", "fail", error.message, error.hint))
    return findings


def save_snapshot(target: Path) -> None:
    """Copies what onebit reads of this machine, less the GPUs' serial numbers, for use as ONEBIT_SYSROOT."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UsageError(
            f"{target} exists and is not an empty folder.", "Name a new folder for the snapshot."
        )
    root = sysroot()
    target.mkdir(parents=True, exist_ok=True)
    for path in (found for pattern in _SNAPSHOT_PATTERNS for found in root.glob(pattern)):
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
