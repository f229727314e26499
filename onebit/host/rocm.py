"""Where ROCm lies on this machine, and TheRock, AMD's build of it, whose compiler and runtime HRX needs."""

import os
import re
import shutil
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from onebit.host.machine import sysroot

LIBHSA = "libhsa-runtime64.so.1"
LIBHSA_VARIABLE = "IREE_HAL_AMDGPU_LIBHSA_PATH"
USUAL_FOLDER = "/opt/rocm-therock"
_DEEPEST = 6


def overridden_gfx(env: Mapping[str, str]) -> str | None:
    """Under HSA_OVERRIDE_GFX_VERSION=11.0.0, ROCm runs the kernels of gfx1100 on any GPU."""
    parts = re.fullmatch(r"(\d{1,2})\.(\d)\.(\d{1,2})", env.get("HSA_OVERRIDE_GFX_VERSION", "").strip())
    return f"gfx{parts[1]}{parts[2]}{int(parts[3]):x}" if parts else None


def can_run(gfx: str, kernels_of: str) -> bool:
    """A chip can run the kernels of an earlier chip of its generation: gfx1031 runs those of gfx1030."""
    return kernels_of[:-2] == gfx[:-2] and kernels_of[-2:] <= gfx[-2:]


def _newest_first(folders: Iterable[Path]) -> list[Path]:
    return sorted(folders, key=lambda each: [int(n) for n in re.findall(r"\d+", each.name)], reverse=True)


def amd_releases(top: Path) -> list[Path]:
    """The releases that AMD's amdrocm packages put side by side in a folder."""
    return _newest_first(top.glob("core-*"))


def usual_folders() -> list[Path]:
    """Where Arch's packages and AMD's older ones put ROCm."""
    return [sysroot() / "opt/rocm", *_newest_first(sysroot().glob("opt/rocm-[0-9]*"))]


def wheels_under(environment: Path) -> list[Path]:
    """The folders of TheRock's wheels in a Python environment, or in a site-packages folder."""
    return sorted(
        [*environment.glob("_rocm_sdk_*"), *environment.glob("lib/python3*/site-packages/_rocm_sdk_*")]
    )


def therock_folders(first: str | None = None) -> list[Path]:
    """Where TheRock is, likeliest first. Never the distribution's ROCm: HRX finds no GPU with it."""
    named = [Path(first)] if first else []
    named += sorted(sysroot().glob(USUAL_FOLDER.lstrip("/") + "*"))
    environments = [*named, *(Path(folder) for folder in sys.path if folder)]
    if tool := shutil.which("rocm-sdk"):
        environments.append(Path(tool).resolve().parent.parent)
    wheels = [wheel for each in environments for wheel in wheels_under(each)]
    found = dict.fromkeys([*named, *wheels, *amd_releases(sysroot() / "opt/rocm")])
    return [folder for folder in found if folder.is_dir()]


def core_wheel(therock: Path) -> Path | None:
    """The folder of the `rocm-sdk-core` wheel that belongs to this TheRock, if it came as wheels."""
    wheels = wheels_under(therock.parent if therock.name.startswith("_rocm_sdk_") else therock)
    return next((wheel for wheel in wheels if wheel.name == "_rocm_sdk_core"), None)


def device_libraries(therock: Path) -> Path | None:
    """Where TheRock keeps the bitcode that GPU kernels are linked with."""
    folder = therock / "lib/llvm/amdgcn/bitcode"
    return folder if folder.is_dir() else None


def find_libhsa(first: str | None = None) -> Path | None:
    """The shallowest copy, up to six folders deep."""
    for top in therock_folders(first):
        level = [str(top)]
        for _ in range(_DEEPEST + 1):
            for folder in level:
                if Path(folder, LIBHSA).exists():
                    return Path(folder, LIBHSA)
            level = [child for folder in level for child in _subfolders(folder)]
    return None


def _subfolders(folder: str) -> list[str]:
    try:
        with os.scandir(folder) as entries:
            return sorted(
                each.path for each in entries if each.is_dir() and each.name not in ("include", "share")
            )
    except OSError:
        return []
