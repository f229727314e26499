"""What a measurement was made on: engine, patches, hashes, driver and command."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from onebit.bench.contention import listening_pid
from onebit.builds import store
from onebit.builds.steps import output_of
from onebit.config import folders
from onebit.config.files import read_cache, sha256_file, stamp_of, write_cache
from onebit.config.secrets import hide_secrets
from onebit.config.values import is_loopback
from onebit.host.machine import read_machine, sysroot
from onebit.verify.target import Target

_LIBRARIES = ("llama", "ggml", "mtmd", "hrx")
_DRIVER_FILES = {
    "amdgpu": "sys/module/amdgpu/version",
    "nvidia": "sys/module/nvidia/version",
    "rocm": "opt/rocm/.info/version",
}


def _sha256(path: Path) -> str | None:
    """Hashes a file. The hash is remembered until the file changes, since a model can take minutes to read."""
    cache = folders.cache_dir() / "hashes.json"
    if (stamp := stamp_of(path)) is None:
        return None
    key, known = str(path.resolve()), read_cache(cache)
    entry = known.get(key)
    if not isinstance(entry, list) or entry[:-1] != list(stamp):
        try:
            entry = [*stamp, sha256_file(path)]
        except OSError:
            return None
        write_cache(cache, known | {key: entry})
    return str(entry[-1])


def describe_engine(binary: Path) -> dict[str, Any]:
    """The hashes are those of the files as they are now, whatever was recorded at the build."""
    record, real = store.engine_with_binary(binary), binary.resolve()
    near = [real.parent]
    if not any(real.parent.glob("libllama*")):
        near.append(real.parent.parent / "lib")
    libraries = {
        path.resolve() for each in near for kind in _LIBRARIES for path in each.glob(f"lib{kind}*.so*")
    }
    libraries |= {(real.parent / name).resolve() for name in (record.hashes if record else ())}
    return {
        "name": record and record.name,
        "path": str(binary),
        "pin": record and record.pin,
        "commit": record and record.commit,
        "patches": [dict(patch) for patch in record.patches] if record and record.recipe else None,
        "hashes": {path.name: _sha256(path) for path in (real, *sorted(libraries - {real}))},
    }


def _first_match(path: Path, pattern: str = r"(.+)") -> str | None:
    try:
        found = re.search(pattern, path.read_text(errors="replace"))
    except OSError:
        return None
    return found[1].strip() if found else None


def _describe_machine(device: str | None) -> dict[str, Any]:
    machine = read_machine()
    drivers = {"kernel": machine.kernel}
    if device != "cpu":
        drivers |= {name: _first_match(sysroot() / path) for name, path in _DRIVER_FILES.items()}
        drivers["nvidia"] = drivers["nvidia"] or _first_match(sysroot() / "proc/driver/nvidia/version")
    if device in ("vulkan", None):
        listed = re.findall(
            r"driverName\s*= (.+)\n\s*driverInfo\s*= (.+)", output_of("vulkaninfo", "--summary") or ""
        )
        drivers["vulkan"] = "; ".join(dict.fromkeys(" ".join(each) for each in listed))
    return {
        "cpu": _first_match(Path("/proc/cpuinfo"), r"model name\s*: (.+)"),
        "ram_bytes": machine.ram_total,
        "gpus": [gpu.name for gpu in machine.gpus],
        "drivers": {name: text for name, text in drivers.items() if text},
    }


def _command_of(pid: int | None) -> tuple[list[str] | None, str | None]:
    """Gives a bare llama-server's arguments, less its keys, and its binary. A proxy before one gives nothing."""
    with suppress(psutil.Error):
        if pid and "llama" in Path(binary := psutil.Process(pid).exe()).name:
            return hide_secrets(psutil.Process(pid).cmdline()), binary
    return None, None


def describe_setup(target: Target, *, started_by_onebit: bool) -> dict[str, Any]:
    """Files and drivers are read only when the server is on this machine."""
    plan: Mapping[str, Any] = target.plan or {}
    address = target.client.http.base_url
    local = is_loopback(address.host)
    engine, files = dict(plan.get("engine") or {}), [target.model_path] if target.model_path else []
    if plan:
        files = [*plan["model"]["files"], *filter(None, (plan["draft"], plan["mmproj"]))]
    argv, binary = plan.get("argv"), engine.get("path")
    if local and not plan and target.client.native:
        argv, binary = _command_of(listening_pid(address))
    if local and binary:
        engine = describe_engine(Path(binary))
    readable = [
        path for path in map(Path, files) if local and path.suffix.lower() == ".gguf" and path.is_file()
    ]
    return {
        "url": "started by onebit" if started_by_onebit else str(address).rstrip("/"),
        "engine": engine | {"build": target.build},
        "model": {
            "name": target.client.model,
            "hashes": {str(path): _sha256(path) for path in readable} or None,
        },
        "device": target.device,
        "gpu": plan.get("gpu"),
        "slots": target.slots,
        "ctx_per_slot": target.ctx_per_slot,
        "speculation": target.speculation,
        "argv": argv,
        "env": plan.get("env"),
        "machine": _describe_machine(target.device) if local else None,
    }
