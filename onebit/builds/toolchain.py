"""Finding what a build needs, and naming all that is missing with the way to get it."""

import os
import shlex
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from onebit.builds.packages import Missing, from_distribution
from onebit.builds.pins import get_pin
from onebit.builds.rocm_search import Rocm, find_rocm
from onebit.builds.steps import output_of, version_in
from onebit.config.devices import GPU_DEVICES, device_profile
from onebit.host import rocm
from onebit.host.machine import sysroot

_CMAKE_FALSE = ("", "0", "OFF", "NO", "FALSE", "N", "IGNORE", "NOTFOUND")
_VULKAN_FILES = {
    "the Vulkan headers": ("include/vulkan/vulkan.h",),
    "the Vulkan loader": ("lib*/libvulkan.so", "lib/*-linux-*/libvulkan.so"),
    "SPIRV-Headers": tuple(
        f"{folder}/SPIRV-Headers/SPIRV-Headers*onfig.cmake"
        for folder in ("share", "share/cmake", "lib*/cmake", "lib/*-linux-*/cmake")
    ),
}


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
    compile_env: dict[str, str] = field(default_factory=dict)
    """Further variables for compiling, which configuring must not see."""
    versions: list[str] = field(default_factory=list)
    """Of the other tools whose output ends up in the engine."""
    missing: list[Missing] = field(default_factory=list)


def enables(options: Mapping[str, str], backend: str) -> bool:
    """Whether these CMake options turn a back end on, as CMake's if() reads a constant."""
    value = options.get(f"GGML_{backend.upper()}", "").upper()
    return value not in _CMAKE_FALSE and not value.endswith("-NOTFOUND")


def backends_of(options: Mapping[str, str], device: str) -> tuple[str, ...]:
    """The devices that a build with these CMake options can serve, the one that it is made for first."""
    return tuple(dict.fromkeys([device, *(each for each in GPU_DEVICES if enables(options, each)), "cpu"]))


def _find(name: str, folders: Iterable[str | Path]) -> list[str]:
    return [os.path.abspath(found) for each in folders if (found := shutil.which(name, path=str(each)))]


def _build_tools(tools: Toolchain, oldest_cmake: tuple[int, int]) -> None:
    """Their wheels put them beside Python, which need not be on PATH."""
    folders = [*os.get_exec_path(), os.path.dirname(sys.executable)]
    for name, oldest in (("cmake", oldest_cmake), ("ninja", (1, 10))):
        usable = (path for path in _find(name, folders) if version_in(output_of(path, "--version")) >= oldest)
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
        output = next((text for each in commands if (text := output_of(*each, "--version"))), None)
        if output:
            tools.versions.append(output.partition("\n")[0])
            tools.compiler = tools.versions[-1] if variable == "CXX" else None
        else:
            wrong = Missing(name, f"{variable} is {given}, which does not run. Mend or unset it.")
            tools.missing.append(wrong if given else from_distribution(name))


def _vulkan(tools: Toolchain) -> None:
    named = [os.environ.get("VULKAN_SDK", ""), *os.environ.get("CMAKE_PREFIX_PATH", "").split(":")]
    prefixes = [Path(each) for each in named if each]
    compilers = _find("glslc", [*(prefix / "bin" for prefix in prefixes), *os.get_exec_path()])
    if compilers and (output := output_of(compilers[0], "--version")):
        tools.options["Vulkan_GLSLC_EXECUTABLE"] = compilers[0]
        tools.versions.append(output)
    else:
        tools.missing.append(from_distribution("glslc"))
    prefixes += [sysroot() / "usr/local", sysroot() / "usr"]
    for name, patterns in _VULKAN_FILES.items():
        if not any(any(prefix.glob(pattern)) for prefix in prefixes for pattern in patterns):
            tools.missing.append(from_distribution(name))


def _hip(tools: Toolchain, given: Path | None) -> None:
    found = find_rocm(given)
    if not isinstance(found, Rocm):
        tools.missing += found
        return
    tools.rocm_path = str(found.root)
    tools.env |= {"HIPCXX": str(found.compiler), "HIP_PATH": str(found.root)}
    if found.device_libraries:
        tools.env["HIP_DEVICE_LIB_PATH"] = str(found.device_libraries)
    tools.versions.append(found.version)


def _therock(tools: Toolchain, given: Path | None) -> None:
    for top in [given, *rocm.wheels_under(given)] if given else rocm.therock_folders():
        for folder in (top / "bin", top / "lib/llvm/bin"):
            if shutil.which(folder / "amdclang") and (
                output := output_of(folder / "amdclang++", "--version")
            ):
                tools.rocm_path, tools.compiler = str(top), output.partition("\n")[0]
                tools.options["CMAKE_C_COMPILER"] = str(folder / "amdclang")
                tools.options["CMAKE_CXX_COMPILER"] = str(folder / "amdclang++")
                return
    fix = f"Install it from https://github.com/ROCm/TheRock in {rocm.USUAL_FOLDER}, or give --rocm-path."
    tools.missing.append(Missing(f"TheRock's amdclang and amdclang++{f' in {given}' if given else ''}", fix))


def add_hip_kernels(tools: Toolchain, targets: Sequence[str]) -> None:
    """Adds what a tree needs that compiles HIP kernels for HRX, once TheRock has been found."""
    if not tools.rocm_path:
        return
    tools.options["GGML_HRX_HIP_TARGETS"] = ";".join(targets)
    tools.options["GGML_HRX_HIP_COMPILER"] = tools.options["CMAKE_CXX_COMPILER"]
    core = rocm.core_wheel(Path(tools.rocm_path))
    if core:
        tools.compile_env |= {"ROCM_PATH": str(core), "HIP_PATH": str(core)}
    if libraries := rocm.device_libraries(core or Path(tools.rocm_path)):
        # For the kernels alone: hrx-system treats warnings as errors, an unused option among them.
        tools.options["GGML_HRX_HIP_FLAGS"] = shlex.join(["-O3", f"--rocm-device-lib-path={libraries}"])


def find_toolchain(
    backends: Sequence[str], rocm_path: Path | None = None, needs_git: bool = True
) -> Toolchain:
    """`backends` starts with the device that the build is for."""
    tools = Toolchain(ccache=shutil.which("ccache"))
    if needs_git and not shutil.which("git"):
        tools.missing.append(from_distribution("git"))
    _build_tools(tools, {"hrx": (3, 26), "hip": (3, 21)}.get(backends[0], (3, 19)))
    _host_compilers(tools)
    if "vulkan" in backends:
        _vulkan(tools)
    if "hip" in backends:
        _hip(tools, rocm_path)
    if "hrx" in backends:
        _therock(tools, rocm_path)
    return tools


def missing_tools(device: str) -> list[Missing]:
    build = device_profile(device).build
    return find_toolchain(backends_of(build.cmake | get_pin(build.pin).cmake, device)).missing
