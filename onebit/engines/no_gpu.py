"""Why an engine lists no GPU, in its own words or those of its driver."""

import re
from collections.abc import Mapping
from pathlib import Path

from onebit.engines import packages, probe
from onebit.errors import OnebitError

# llama.cpp is silent when Vulkan does not start, so the loader is asked to speak.
_VERBOSE = {"vulkan": {"VK_LOADER_DEBUG": "error"}}
_SUBJECTS = {
    "hip": r"ROCm|ggml[-_]cuda|ggml-hip|\bhip|\bhsa",
    "vulkan": r"vulkan|\bvk|radv|DRIVER",
    "hrx": r"hrx|iree|\bhsa|amdgpu",
}
_COMPLAINT = r"error|fail|cannot|could not|unable|invalid|required|unavailable|not found|\bno\b"
_LOG_PREFIX = re.compile(r"^[\d.]+ [DIWE] ")
_HIDING = {
    "hip": ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
    "vulkan": ("GGML_VK_VISIBLE_DEVICES", "VK_DRIVER_FILES", "VK_ICD_FILENAMES"),
    "hrx": ("ROCR_VISIBLE_DEVICES",),
}


def complaint_in(output: str, device: str) -> str | None:
    """The first line that complains about this back end. A build with several complains about each."""
    for line in output.splitlines():
        if re.search(_SUBJECTS[device], line, re.IGNORECASE) and re.search(_COMPLAINT, line, re.IGNORECASE):
            return " ".join(_LOG_PREFIX.sub("", line).split())[:300]
    return None


def explain(binary: Path, device: str, env: Mapping[str, str]) -> tuple[str, str]:
    """Returns a message and advice for an engine whose list of devices has none of this back end."""
    try:
        reason = complaint_in(
            probe.ask(binary, "--list-devices", {**env, **_VERBOSE.get(device, {})}), device
        )
    except OnebitError as error:
        reason = error.message
    message = f"The engine lists no {device} GPU." + (f' It says: "{reason}".' if reason else "")
    if hiding := [name for name in _HIDING[device] if name in env]:
        return message, f"{hiding[0]} is set, and may hide the GPU."
    if device == "vulkan":
        return message, f"Vulkan needs a driver: {packages.from_distribution('the Vulkan driver').fix}"
    return message, f"{device} needs an AMD GPU, the amdgpu driver and access to /dev/kfd."
