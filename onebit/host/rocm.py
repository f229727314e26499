"""Finding TheRock, AMD's ROCm distribution, whose compiler and HSA runtime HRX needs."""

import os
import sys
from pathlib import Path

from onebit.host.machine import sysroot

LIBHSA = "libhsa-runtime64.so.1"
LIBHSA_VARIABLE = "IREE_HAL_AMDGPU_LIBHSA_PATH"
USUAL_FOLDER = "/opt/rocm-therock"
_DEEPEST = 6


def therock_folders(first: str | None = None) -> list[Path]:
    """Where TheRock is, likeliest first. Never the distribution's ROCm: HRX finds no GPU with it."""
    wheels = [found for folder in sys.path if folder for found in sorted(Path(folder).glob("_rocm_sdk_*"))]
    usual = sorted(sysroot().glob(USUAL_FOLDER.lstrip("/") + "*"))
    return [folder for folder in [*([Path(first)] if first else []), *usual, *wheels] if folder.is_dir()]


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
