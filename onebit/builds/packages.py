"""What each distribution calls the packages that a build needs, and the command that installs them."""

import platform
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

Distribution = Literal["debian", "fedora", "arch"]
"""Each stands for its relatives too: Ubuntu is `debian`, and CachyOS is `arch`."""

_INSTALLERS: dict[Distribution, str] = {
    "debian": "apt-get install",
    "fedora": "dnf install",
    "arch": "pacman -S",
}
# The packages on each of the distributions above, in that order.
_PACKAGES = {
    "git": ("git", "git", "git"),
    "a C compiler": ("gcc", "gcc", "gcc"),
    "a C++ compiler": ("g++", "gcc-c++", "gcc"),
    "glslc": ("glslc", "glslc", "shaderc"),
    "the Vulkan headers": ("libvulkan-dev", "vulkan-headers", "vulkan-headers"),
    "the Vulkan loader": ("libvulkan-dev", "vulkan-loader-devel", "vulkan-icd-loader"),
    "SPIRV-Headers": ("spirv-headers", "spirv-headers-devel", "spirv-headers"),
    "the Vulkan driver": ("mesa-vulkan-drivers", "mesa-vulkan-drivers", "vulkan-radeon"),
    "ROCm": (
        "hipcc libhipblas-dev librocblas-dev",
        "rocm-hip-devel hipblas-devel rocblas-devel",
        "rocm-hip-sdk",
    ),
    "ROCm's compiler": ("hipcc", "hipcc", "rocm-llvm"),
    "hipblas": ("libhipblas-dev", "hipblas-devel", "hipblas"),
    "rocblas": ("librocblas-dev", "rocblas-devel", "rocblas"),
}


@dataclass(frozen=True)
class Missing:
    name: str
    fix: str
    packages: tuple[str, ...] = ()
    """Given when installing these is all of the fix, so that several fixes can become one command."""


def distribution() -> Distribution | None:
    """Told by os-release, or else by the package manager."""
    with suppress(OSError, UnicodeDecodeError):
        release = platform.freedesktop_os_release()
        names = f"{release['ID']} {release.get('ID_LIKE', '')}".replace("ubuntu", "debian").split()
        for known in _INSTALLERS:
            if known in names:
                return known
    for known, installer in _INSTALLERS.items():
        if shutil.which(installer.split()[0], path="/usr/bin:/bin"):
            return known
    return None


def _install_command(packages: Iterable[str]) -> str:
    names = " ".join(dict.fromkeys(packages))
    if known := distribution():
        return f"sudo {_INSTALLERS[known]} {names}"
    return f"Install your distribution's packages for it (on Debian, {names})."


def from_packages(name: str, packages: Iterable[str]) -> Missing:
    names = tuple(packages)
    return Missing(name, _install_command(names), names)


def from_distribution(name: str) -> Missing:
    column = list(_INSTALLERS).index(distribution() or "debian")
    return from_packages(name, _PACKAGES[name][column].split())


def fixes(missing: Iterable[Missing]) -> list[str]:
    """One command for all that packages mend, then each other fix."""
    missing = list(missing)
    packages = [package for each in missing for package in each.packages]
    others = list(dict.fromkeys(each.fix for each in missing if not each.packages))
    return [_install_command(packages), *others] if packages else others
