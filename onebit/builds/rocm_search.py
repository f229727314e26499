"""Finding a ROCm that can build the HIP back end, wherever its packager put it.

| Packager | Root |
|---|---|
| Debian, Ubuntu, Fedora | /usr |
| Arch, and AMD's own packages | /opt/rocm, /opt/rocm-VERSION or /opt/rocm/core-VERSION |
| TheRock's wheels | _rocm_sdk_devel in site-packages. _rocm_sdk_core has a hipconfig too, but no CMake files |
"""

import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from onebit.builds import packages
from onebit.builds.packages import Missing
from onebit.builds.steps import output_of, version_in
from onebit.host import rocm

_OLDEST = (6, 3)
_WANTED = "ROCm 6.3 or later"
_ELSEWHERE = "--rocm-path names one in another folder."
_FROM_AMD = "install rocm-hip-sdk or amdrocm-core-sdk from AMD's own repository"
_FROM_WHEELS = (
    "Install rocm[libraries,devel,device-TARGET] from AMD's index into that environment, where TARGET is "
    "such as gfx1151. An index for one GPU family needs no device-TARGET. Then run `rocm-sdk init`."
)


@dataclass(frozen=True)
class Rocm:
    root: Path
    version: str
    compiler: str | None

    @property
    def device_libraries(self) -> Path | None:
        """Their folder, where clang would not look for it by itself."""
        return None if (self.root / "amdgcn/bitcode").is_dir() else rocm.device_libraries(self.root)


def _hipconfigs(given: Path | None) -> list[str]:
    if given:
        folders = [each / "bin" for each in (given, *rocm.wheels_under(given), *rocm.amd_releases(given))]
    else:
        named = [Path(each) for name in ("ROCM_PATH", "HIP_PATH") if (each := os.environ.get(name))]
        folders = [each / "bin" for each in named]
        folders += map(Path, os.get_exec_path())
        folders += [each / "bin" for each in (*rocm.usual_folders(), *rocm.therock_folders())]
    found = filter(None, (shutil.which("hipconfig", path=folder) for folder in folders))
    return list({os.path.realpath(each): each for each in found}.values())


def _inspect(hipconfig: str) -> Rocm | None:
    # With either variable set, hipconfig repeats it instead of describing its own installation.
    unset = dict.fromkeys(("ROCM_PATH", "HIP_PATH"))
    version, llvm, root = (output_of(hipconfig, flag, env=unset) for flag in ("--version", "-l", "-R"))
    if not (version and llvm and root):
        return None
    compilers = (f"{llvm}/clang", f"{llvm}/clang++", f"{root}/lib/llvm/bin/clang")
    return Rocm(Path(root), version, next(filter(shutil.which, compilers), None))


def _missing_part(name: str, root: Path) -> Missing:
    """The fix is in the terms of whoever packaged this ROCm, since parts of two do not work together."""
    distribution = packages.distribution()
    if root.name.startswith("_rocm_sdk_"):
        return Missing(name, _FROM_WHEELS)
    if root.name == "usr" or distribution == "arch":
        return packages.from_distribution(name)
    if root.name.startswith("core"):
        # Without a version, the package is that of AMD's latest release, in another folder.
        return packages.from_packages(name, [f"amdrocm-core-sdk{root.name.partition('-')[2]}"])
    if name == "ROCm's compiler":
        return packages.from_packages(name, ["rocm-llvm"])
    return packages.from_packages(name, [f"{name}-{'devel' if distribution == 'fedora' else 'dev'}"])


def _missing_parts(found: Rocm) -> list[Missing]:
    parts = [] if found.compiler else ["ROCm's compiler"]
    for library in ("hipblas", "rocblas"):
        patterns = (f"lib*/cmake/{library}", f"lib/*-linux-*/cmake/{library}")
        if not any(any(found.root.glob(pattern)) for pattern in patterns):
            parts.append(library)
    return [_missing_part(name, found.root) for name in parts]


def _no_rocm(too_old: Rocm | None) -> Missing:
    if too_old:
        name = f"{_WANTED} (found {too_old.version} in {too_old.root})"
        return Missing(name, f"Upgrade it, or {_FROM_AMD}. {_ELSEWHERE}")
    own = packages.from_distribution("ROCm")
    if packages.distribution() != "debian":
        return replace(own, name=_WANTED)
    newer = f"on Debian testing, or Ubuntu 26.04 or later. On older releases, {_FROM_AMD}"
    return Missing(_WANTED, f"Run `{own.fix}` {newer}. {_ELSEWHERE}")


def find_rocm(given: Path | None) -> Rocm | list[Missing]:
    """The first whole installation, or else what the most complete one lacks."""
    incomplete, too_old = [], None
    for found in filter(None, map(_inspect, _hipconfigs(given))):
        if version_in(found.version) < _OLDEST:
            too_old = too_old or found
        elif lacking := _missing_parts(found):
            incomplete.append(lacking)
        else:
            return found
    if given and not incomplete and not too_old:
        return [Missing(f"{_WANTED} in {given}", "Give --rocm-path the folder that holds bin/hipconfig.")]
    return min(incomplete, key=len, default=[_no_rocm(too_old)])
