"""The options given with `--cmake`, and which back ends a set of options builds."""

import os
import re
from collections.abc import Iterable, Mapping

from onebit.errors import UsageError

_GPU_BACKENDS = ("hrx", "hip", "vulkan")
_OPTION = re.compile(r"(?:-D\s*)?([A-Za-z_][\w.+-]*)(?::[A-Za-z]+)?\s*=(.*)", re.ASCII)
_NOT_THE_USERS = {
    "CMAKE_MAKE_PROGRAM": "onebit builds with the Ninja that it finds on PATH, or with its own.",
    "GPU_TARGETS": "Name the targets with --gfx.",
    "AMDGPU_TARGETS": "Name the targets with --gfx.",
    "GGML_HRX_HIP_TARGETS": "Name the targets with --gfx.",
    "HRX_SOURCE_DIR": "Name a commit of hrx-system with --runtime-commit.",
    "IREE_ROCM_PATH": "It makes hrx-system look for headers that TheRock lacks. Use --rocm-path.",
}


def parse(given: Iterable[str], device: str) -> dict[str, str]:
    """Reads NAME=VALUE, also as CMake's own -DNAME:TYPE=VALUE. The last value of a name counts."""
    options = {}
    for text in given:
        found = _OPTION.fullmatch(text.strip())
        if not found or not found[2].isprintable():
            raise UsageError(f"--cmake is {text!r}.", "Give NAME=VALUE, as in --cmake GGML_NATIVE=OFF.")
        name, value = found[1], found[2].strip()
        if name in _NOT_THE_USERS:
            raise UsageError(f"--cmake cannot set {name}.", _NOT_THE_USERS[name])
        options[name] = os.path.expanduser(value) if value.startswith("~/") else value
    _check_backends(options, device)
    return options


def _is_on(value: str) -> bool:
    """As CMake's if() reads a constant."""
    false = ("", "0", "OFF", "NO", "FALSE", "N", "IGNORE", "NOTFOUND")
    return value.upper() not in false and not value.upper().endswith("-NOTFOUND")


def _check_backends(options: Mapping[str, str], device: str) -> None:
    """Vulkan may join or leave any build. HIP and HRX need their own recipes."""
    for backend in _GPU_BACKENDS:
        name = f"GGML_{backend.upper()}"
        if name not in options:
            continue
        if backend == device and not _is_on(options[name]):
            raise UsageError(
                f"{name}={options[name]} leaves no {device} back end.", "Choose another --device."
            )
        if backend not in (device, "vulkan") and _is_on(options[name]):
            raise UsageError(f"{name} needs a toolchain of its own.", f"Use --device {backend} instead.")


def backends(options: Mapping[str, str], device: str) -> tuple[str, ...]:
    """The devices that such a build can serve, the one that it is made for first."""
    built = [each for each in _GPU_BACKENDS if _is_on(options.get(f"GGML_{each.upper()}", ""))]
    return tuple(dict.fromkeys([device, *built, "cpu"]))
