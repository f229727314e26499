"""Finding what a build needs, and naming all that is missing with the way to get it."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from onebit.config.devices import device_profile
from onebit.engines.steps import own_environment
from onebit.host import rocm
from onebit.host.machine import sysroot

_INSTALLERS = ("apt-get install", "dnf install", "pacman -S")
# The package under each of the installers above.
_PACKAGES = {
    "git": ("git", "git", "git"),
    "a C compiler": ("gcc", "gcc", "gcc"),
    "a C++ compiler": ("g++", "gcc-c++", "gcc"),
    "glslc": ("glslc", "glslc", "shaderc"),
    "the Vulkan headers": ("libvulkan-dev", "vulkan-headers", "vulkan-headers"),
    "the Vulkan loader": ("libvulkan-dev", "vulkan-loader-devel", "vulkan-icd-loader"),
    "SPIRV-Headers": ("spirv-headers", "spirv-headers-devel", "spirv-headers"),
}
_VULKAN_FILES = {
    "the Vulkan headers": ("include/vulkan/vulkan.h",),
    "the Vulkan loader": ("lib*/libvulkan.so", "lib/*-linux-*/libvulkan.so"),
    "SPIRV-Headers": tuple(
        f"{folder}/SPIRV-Headers/SPIRV-Headers*onfig.cmake"
        for folder in ("share", "share/cmake", "lib*/cmake", "lib/*-linux-*/cmake")
    ),
}
_GET_ROCM = "Install ROCm 6.3 or later with hipblas and rocblas, or name its folder with --rocm-path."


@dataclass(frozen=True)
class Missing:
    name: str
    fix: str


@dataclass
class Toolchain:
    cmake: str = "cmake"
    ninja: str = "ninja"
    ccache: str | None = None
    compiler: str | None = None
    """The first line of the C++ compiler's --version."""
    rocm_path: str | None = None
    options: dict[str, str] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    versions: list[str] = field(default_factory=list)
    """Of the other tools whose output ends up in the engine."""
    missing: list[Missing] = field(default_factory=list)


def ask(*argv: str | Path) -> str | None:
    """What a tool prints, or None if it does not run."""
    try:
        done = subprocess.run(
            argv, env=own_environment(), stdin=subprocess.DEVNULL, capture_output=True, timeout=60
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return None if done.returncode else done.stdout.decode(errors="replace").strip()


def _version(text: str | None) -> tuple[int, int]:
    found = re.search(r"(\d+)\.(\d+)", text or "")
    return (int(found[1]), int(found[2])) if found else (0, 0)


def _find(name: str, folders: Iterable[str | Path]) -> list[str]:
    return [os.path.abspath(found) for each in folders if (found := shutil.which(name, path=str(each)))]


def _package(name: str) -> Missing:
    for installer, package in zip(_INSTALLERS, _PACKAGES[name], strict=True):
        if shutil.which(installer.split()[0], path="/usr/bin:/bin"):
            return Missing(name, f"sudo {installer} {package}")
    return Missing(name, f"Install your distribution's package (on Debian, {_PACKAGES[name][0]}).")


def _build_tools(tools: Toolchain, oldest_cmake: tuple[int, int]) -> None:
    """Their wheels put them beside Python, which need not be on PATH."""
    folders = [*os.get_exec_path(), os.path.dirname(sys.executable)]
    for name, oldest in (("cmake", oldest_cmake), ("ninja", (1, 10))):
        usable = (path for path in _find(name, folders) if _version(ask(path, "--version")) >= oldest)
        if found := next(usable, None):
            setattr(tools, name, found)
        else:
            fix = shlex.join([sys.executable, "-m", "pip", "install", "--upgrade", name])
            tools.missing.append(Missing(f"{name} {oldest[0]}.{oldest[1]} or later", fix))


def _host_compilers(tools: Toolchain) -> None:
    wanted = (("a C compiler", "CC", "cc gcc clang"), ("a C++ compiler", "CXX", "c++ g++ clang++"))
    for name, variable, usual in wanted:
        given = os.environ.get(variable, "").strip()
        commands = [[given], given.split()] if given else [[each] for each in usual.split()]
        said = next((text for each in commands if (text := ask(*each, "--version"))), None)
        if said:
            tools.versions.append(said.partition("\n")[0])
            tools.compiler = tools.versions[-1] if variable == "CXX" else None
        else:
            wrong = Missing(name, f"{variable} is {given}, which does not run. Mend or unset it.")
            tools.missing.append(wrong if given else _package(name))


def _vulkan(tools: Toolchain) -> None:
    named = [os.environ.get("VULKAN_SDK", ""), *os.environ.get("CMAKE_PREFIX_PATH", "").split(":")]
    prefixes = [Path(each) for each in named if each]
    compilers = _find("glslc", [*(prefix / "bin" for prefix in prefixes), *os.get_exec_path()])
    if compilers and (said := ask(compilers[0], "--version")):
        tools.options["Vulkan_GLSLC_EXECUTABLE"] = compilers[0]
        tools.versions.append(said)
    else:
        tools.missing.append(_package("glslc"))
    prefixes += [sysroot() / "usr/local", sysroot() / "usr"]
    for name, patterns in _VULKAN_FILES.items():
        if not any(any(prefix.glob(pattern)) for prefix in prefixes for pattern in patterns):
            tools.missing.append(_package(name))


def _hip(tools: Toolchain, given: Path | None) -> None:
    named = [Path(each) for name in ("ROCM_PATH", "HIP_PATH") if (each := os.environ.get(name))]
    usual = [sysroot() / "opt/rocm", *rocm.therock_folders()]
    folders = [
        *(each / "bin" for each in named),
        *map(Path, os.get_exec_path()),
        *(each / "bin" for each in usual),
    ]
    found = _find("hipconfig", [given / "bin"] if given else folders)
    version, llvm, root = (ask(found[0], flag) if found else None for flag in ("--version", "-l", "-R"))
    if not (version and llvm and root) or _version(version) < (6, 3):
        tools.missing.append(
            Missing(f"ROCm 6.3 or later{f' (found {version})' if version else ''}", _GET_ROCM)
        )
        return
    tools.rocm_path = root
    tools.env |= {"HIPCXX": f"{llvm}/clang", "HIP_PATH": root, "ROCM_PATH": root}
    tools.versions.append(version)
    if not shutil.which(f"{llvm}/clang"):
        tools.missing.append(Missing(f"ROCm's compiler, {llvm}/clang", _GET_ROCM))
    for library in ("hipblas", "rocblas"):
        if not any(any(Path(root).glob(f"{folder}/cmake/{library}")) for folder in ("lib*", "lib/*-linux-*")):
            fix = f"Install {library}-dev or {library}-devel, from where your ROCm came."
            tools.missing.append(Missing(library, fix))


def _therock(tools: Toolchain, given: Path | None) -> None:
    for top in [given] if given else rocm.therock_folders():
        for folder in (top / "bin", top / "lib/llvm/bin"):
            if shutil.which(folder / "amdclang") and (said := ask(folder / "amdclang++", "--version")):
                tools.rocm_path, tools.compiler = str(top), said.partition("\n")[0]
                tools.options["CMAKE_C_COMPILER"] = str(folder / "amdclang")
                tools.options["CMAKE_CXX_COMPILER"] = str(folder / "amdclang++")
                return
    fix = f"Install it from https://github.com/ROCm/TheRock in {rocm.USUAL_FOLDER}, or give --rocm-path."
    tools.missing.append(Missing(f"TheRock's amdclang and amdclang++{f' in {given}' if given else ''}", fix))


def find_toolchain(device: str, rocm_path: Path | None = None, needs_git: bool = True) -> Toolchain:
    backends = device_profile(device).build.backends
    tools = Toolchain(ccache=shutil.which("ccache"))
    if needs_git and not shutil.which("git"):
        tools.missing.append(_package("git"))
    _build_tools(tools, {"hrx": (3, 26), "hip": (3, 21)}.get(device, (3, 19)))
    _host_compilers(tools)
    if "vulkan" in backends:
        _vulkan(tools)
    if "hip" in backends:
        _hip(tools, rocm_path)
    if "hrx" in backends:
        _therock(tools, rocm_path)
    return tools


def missing_tools(device: str) -> list[Missing]:
    return find_toolchain(device).missing
