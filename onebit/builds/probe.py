"""Asking a llama-server binary what it supports, which devices it sees, and why it sees none."""

import hashlib
import os
import re
import signal
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from onebit.builds import packages
from onebit.config import folders
from onebit.config.files import read_cache, stamp_of, write_cache
from onebit.config.listings import listing
from onebit.config.values import MIB
from onebit.errors import EngineError, NotNowError, OnebitError, from_os_error, is_own_shortage

_DEADLINE = 20
_DEVICE = re.compile(r"^\s+([\w.\[\]:-]+): (.*) \((\d+) MiB, (\d+) MiB free\)\s*$", re.MULTILINE)
_VULKAN_LOG = re.compile(r"ggml_vulkan: (\d+) = .* \| uma: ([01])")
_HIP_LOG = re.compile(r"Device (\d+): .*, (gfx[0-9a-f]+)")
_SOFTWARE = re.compile(r"llvmpipe|lavapipe|swiftshader", re.IGNORECASE)
_BACKENDS = ("vulkan", "hip", "hrx")

# llama.cpp is silent when Vulkan does not start, so the loader is asked to speak.
_DEBUG_VARIABLES = {"vulkan": {"VK_LOADER_DEBUG": "error"}}
_BACKEND_WORDS = {
    "hip": r"ROCm|ggml[-_]cuda|ggml-hip|\bhip|\bhsa",
    "vulkan": r"vulkan|\bvk|radv|DRIVER",
    "hrx": r"hrx|iree|\bhsa|amdgpu",
}
_COMPLAINT = r"error|fail|cannot|could not|unable|invalid|required|unavailable|not found|\bno\b"
_LOG_PREFIX = re.compile(r"^[\d.]+ [DIWE] ")
_VISIBILITY_VARIABLES = {
    "hip": ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
    "vulkan": ("GGML_VK_VISIBLE_DEVICES", "VK_DRIVER_FILES", "VK_ICD_FILENAMES"),
    "hrx": ("ROCR_VISIBLE_DEVICES",),
}


@dataclass(frozen=True)
class ListedDevice:
    id: str
    description: str
    total: int
    free: int
    integrated: bool | None = None
    """As Vulkan reports it."""
    gfx: str | None = None
    """The chip, as HIP reports it."""

    @property
    def software(self) -> bool:
        return bool(_SOFTWARE.search(self.description))


@listing
def ask(binary: Path, flag: str, env: Mapping[str, str] | None, verbose: bool = False) -> str:
    """Returns all that the binary prints for a flag that makes it exit. `flag` may be several words.

    A stray LLAMA_ARG_* variable could make the binary fail, or contact a worker, so none is passed.
    """
    clean = {k: v for k, v in (os.environ if env is None else env).items() if not k.startswith("LLAMA_ARG_")}
    if verbose:
        clean["LLAMA_ARG_LOG_VERBOSITY"] = "5"
    try:
        process = subprocess.Popen(
            [binary, *flag.split()],
            env=clean,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    except OSError as error:
        if is_own_shortage(error):
            raise from_os_error(error) from None
        raise EngineError(
            f"Cannot run {binary}: {error.strerror}.", "Name a llama-server binary, or run `onebit build`."
        ) from None
    try:
        output = process.communicate(timeout=_DEADLINE)[0].decode(errors="replace")
    except subprocess.TimeoutExpired:
        raise NotNowError(
            f"`{binary} {flag}` gave no answer in {_DEADLINE} s.", "The GPU driver may hang: see `dmesg`."
        ) from None
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    if process.returncode:
        last = output.strip().rpartition("\n")[2][:300]
        raise EngineError(
            f"`{binary} {flag}` failed with status {process.returncode}: {last}",
            "A llama-server needs its libraries beside it. `onebit build` makes a whole one.",
        )
    return output


def _libraries(binary: Path) -> list[Path]:
    folder = binary.resolve().parent
    near = (folder, folder.parent / "lib")
    return sorted(path for each in near for name in ("libllama*", "libggml*") for path in each.glob(name))


@listing
def identity(binary: Path) -> str | None:
    """Changes when the binary or its libraries do. None for a script, which could start anything."""
    try:
        with binary.open("rb") as file:
            if file.read(4) != b"\x7fELF":
                return None
        files = [binary.resolve(), *_libraries(binary)]
    except OSError:
        return None
    marks = []
    for path in files:
        if not (stamp := stamp_of(path)):
            return None
        marks.append((str(path), *stamp.without_ctime))
    return hashlib.sha256(repr((marks, os.environ.get("LD_LIBRARY_PATH"))).encode()).hexdigest()[:32]


@listing
def help_text(binary: Path, env: Mapping[str, str] | None = None) -> str:
    key = identity(binary)
    path = folders.cache_dir() / "help" / f"{key}.json"
    if key and isinstance(cached := read_cache(path).get("help"), str):
        return cached
    text = ask(binary, "--help", env)
    if key:
        write_cache(path, {"help": text})
    return text


def list_devices(binary: Path, env: Mapping[str, str] | None = None) -> tuple[ListedDevice, ...]:
    """Never stored: GPUs come up late, change order, and depend on the environment."""
    text = ask(binary, "--list-devices", env, verbose=True)
    integrated = {f"Vulkan{number}": uma == "1" for number, uma in _VULKAN_LOG.findall(text)}
    # Under an override, HIP reports the chip that it was told to pretend to.
    overridden = "HSA_OVERRIDE_GFX_VERSION" in (os.environ if env is None else env)
    chips = {} if overridden else {f"ROCm{number}": gfx for number, gfx in _HIP_LOG.findall(text)}
    return tuple(
        ListedDevice(
            name, description, int(total) * MIB, int(free) * MIB, integrated.get(name), chips.get(name)
        )
        for name, description, total, free in _DEVICE.findall(text.rpartition("Available devices:")[2])
    )


@listing
def backends_beside(binary: Path) -> tuple[str, ...] | None:
    """The GPU back ends among the binary's libraries; None when it has no libraries to tell by."""
    names = [path.name for path in _libraries(binary)]
    if not any(name.startswith("libggml") for name in names):
        return None
    return tuple(device for device in _BACKENDS if any(f"ggml-{device}" in name for name in names))


def version(binary: Path) -> str | None:
    found = re.search(r"^version: (.+)$", ask(binary, "--version", None), re.MULTILINE)
    return found[1].strip() if found else None


def complaint_in(output: str, device: str) -> str | None:
    """The first line that complains about this back end. A build with several complains about each."""
    for line in output.splitlines():
        if re.search(_BACKEND_WORDS[device], line, re.IGNORECASE) and re.search(
            _COMPLAINT, line, re.IGNORECASE
        ):
            return " ".join(_LOG_PREFIX.sub("", line).split())[:300]
    return None


def explain(binary: Path, device: str, env: Mapping[str, str]) -> tuple[str, str]:
    """Returns a message and advice for an engine whose list of devices has none of this back end."""
    try:
        reason = complaint_in(
            ask(binary, "--list-devices", {**env, **_DEBUG_VARIABLES.get(device, {})}), device
        )
    except OnebitError as error:
        reason = error.message
    message = f"The engine lists no {device} GPU." + (f' It says: "{reason}".' if reason else "")
    if hiding := [name for name in _VISIBILITY_VARIABLES[device] if name in env]:
        return message, f"{hiding[0]} is set, and may hide the GPU."
    if device == "vulkan":
        return message, f"Vulkan needs a driver: {packages.from_distribution('the Vulkan driver').fix}"
    return message, f"{device} needs an AMD GPU, the amdgpu driver and access to /dev/kfd."
