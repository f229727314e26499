"""Turns the options of `onebit build` into all that decides a build: device, source, patches, options and tools."""

import hashlib
import json
import os
import platform
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from onebit.builds import store
from onebit.builds.packages import Missing, fixes
from onebit.builds.pins import Pin, Repository, get_pin
from onebit.builds.sources import GitSource, LocalSource, Patch, tree_digest
from onebit.builds.steps import output_of
from onebit.builds.toolchain import (
    Toolchain,
    add_hip_kernels,
    backends_of,
    enables,
    find_toolchain,
    missing_tools,
)
from onebit.config import profiles
from onebit.config.devices import GPU_DEVICES, STRICTEST_HRX_PIN, device_profile
from onebit.config.files import check_name
from onebit.errors import RefusedError, UsageError
from onebit.host.machine import read_machine
from onebit.host.rocm import can_run, overridden_gfx

RUNTIME_FOLDER = "hrx-system"
_BUILD_VARIABLES = ("CC", "CXX", "CFLAGS", "CXXFLAGS", "LDFLAGS")
_CMAKE_OPTION = re.compile(r"(?:-D\s*)?([A-Za-z_][\w.+-]*)(?::[A-Za-z]+)?\s*=(.*)", re.ASCII)
_RESERVED_CMAKE_OPTIONS = {
    "CMAKE_MAKE_PROGRAM": "onebit builds with the Ninja that it finds on PATH, or with its own.",
    "GPU_TARGETS": "Name the targets with --gfx.",
    "AMDGPU_TARGETS": "Name the targets with --gfx.",
    "GGML_HRX_HIP_TARGETS": "Name the targets with --gfx.",
    "HRX_SOURCE_DIR": "Name a commit of hrx-system with --runtime-commit.",
    "IREE_ROCM_PATH": "It makes hrx-system look for headers that TheRock lacks. Use --rocm-path.",
}


@dataclass(frozen=True)
class BuildOptions:
    """The options of `onebit build`."""

    device: str = "auto"
    pin: str | None = None
    git: str | None = None
    commit: str | None = None
    source: Path | None = None
    patches: tuple[Path, ...] = ()
    no_patches: bool = False
    """Whether to leave out the pin's own."""
    name: str | None = None
    family: str | None = None
    gfx: str | None = None
    rocm_path: Path | None = None
    runtime_commit: str | None = None
    cmake: tuple[str, ...] = ()
    jobs: int | None = None


@dataclass(frozen=True)
class Recipe:
    request: BuildOptions
    pin: Pin | None
    source: GitSource | LocalSource
    runtime: GitSource | None
    patches: tuple[Patch, ...]
    gfx: str | None
    options: dict[str, str]
    """The CMake options that do not depend on the build folder."""
    user_options: dict[str, str]
    """Those of `options` that were given with --cmake."""
    tools: Toolchain
    missing: tuple[Missing, ...]

    @property
    def device(self) -> str:
        return self.request.device

    @property
    def family(self) -> str | None:
        return self.request.family or (self.pin.family if self.pin else None)

    @property
    def backends(self) -> tuple[str, ...]:
        return backends_of(self.options, self.device)

    @property
    def follows_pin(self) -> bool:
        """Whether the source is what onebit would choose for the device."""
        asked, usual = self.request, get_pin(device_profile(self.device).build.pin)
        as_pinned = not (asked.patches or asked.no_patches or asked.runtime_commit)
        return self.pin == usual and self.family == usual.family and as_pinned

    @cached_property
    def digest(self) -> str:
        """Equal for two builds that would give the same engine."""
        inputs = (
            (self.device, self.source.identity, self.runtime and self.runtime.identity),
            [patch.sha256 for patch in self.patches],
            (self.options, self.tools.compiler, self.tools.versions, self.tools.env),
            [os.environ.get(name) for name in _BUILD_VARIABLES],
            _cpu_features(),
        )
        return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:12]

    def engine_name(self) -> str:
        """Without --name it is DEVICE-COMMIT, plus part of the digest if it differs from the pin or that is taken."""
        if self.request.name is not None:
            return self.request.name
        plain = f"{self.device}-{(self.source.commit or 'source')[:7]}"
        with_digest = f"{plain}-{self.digest[:6]}"
        recipes = {engine.name: engine.recipe for engine in store.list_engines()}
        has_pins_patches = self.pin and tuple(each.name for each in self.patches) == self.pin.patches
        as_pinned = has_pins_patches and not (self.request.runtime_commit or self.user_options)
        free = plain not in store.names() or recipes.get(plain) == self.digest
        return plain if as_pinned and free and with_digest not in recipes else with_digest

    def configure_command(self, work: Path) -> list[str]:
        options = self.options | {"CMAKE_MAKE_PROGRAM": self.tools.ninja}
        if self.device == "hip" and self.tools.rocm_path:
            # llama.cpp would take the libraries of /opt/rocm or /usr, whichever ROCm the compiler is from.
            prefixes = (self.tools.rocm_path, options.get("CMAKE_PREFIX_PATH"))
            options["CMAKE_PREFIX_PATH"] = ";".join(filter(None, prefixes))
        if self.runtime:
            options["HRX_SOURCE_DIR"] = str(work / RUNTIME_FOLDER)
        for language in ("C", "CXX", "HIP") if self.device == "hip" else ("C", "CXX"):
            # Empty rather than absent, so that a resumed build forgets a ccache that has gone.
            options.setdefault(f"CMAKE_{language}_COMPILER_LAUNCHER", self.tools.ccache or "")
        place = ["-S", str(work / "src"), "-B", str(work / "build"), "-G", "Ninja"]
        return [self.tools.cmake, *place, *(f"-D{name}={value}" for name, value in options.items())]

    def environment(self, work: Path) -> dict[str, str | None]:
        """The variables to configure with. None unsets one."""
        variables: dict[str, str | None] = dict(self.tools.env)
        if self.device == "hip":
            # With it, clang looks for the device libraries there alone, and distributions keep them elsewhere.
            variables["ROCM_PATH"] = None
        if self.tools.ccache:
            # Every build has its own folder; told so, ccache still shares objects between them.
            variables |= {"CCACHE_BASEDIR": str(work), "CCACHE_NOHASHDIR": "1"}
        return variables


def _cpu_features() -> list[str]:
    """llama.cpp is compiled for this processor, so a home folder shared with another needs its own build."""
    with suppress(OSError), open("/proc/cpuinfo", errors="replace") as file:
        listed = next((line for line in file if line.startswith(("flags", "Features"))), "")
        return sorted(re.findall(r"\b(?:avx|amx|sse|ssse|fma|f16c|bmi|asimd|sve|sme|i8mm)\w*", listed))
    return [platform.machine()]


def _commit_id(text: str, option: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{7,40}", text.strip().lower()):
        raise UsageError(
            f"{option} is {text!r}, which is not a commit id.",
            "Give 7 to 40 hex digits. A branch or tag can move: `git ls-remote URL NAME` prints its id.",
        )
    return text.strip().lower()


def _check_options(request: BuildOptions) -> None:
    origins = {"--pin": request.pin, "--git": request.git, "--source": request.source}
    if len(given := [option for option, value in origins.items() if value is not None]) > 1:
        raise UsageError(f"{' and '.join(given)} each name a source.", "Give one of them.")
    if (request.git is None) != (request.commit is None):
        raise UsageError("--git and --commit go together.", "Give both: --git URL --commit ID.")
    if request.name is not None:
        check_name(request.name, "an engine")
    only_for = {
        "--gfx": (request.gfx, ("hip", "hrx")),
        "--rocm-path": (request.rocm_path, ("hip", "hrx")),
        "--runtime-commit": (request.runtime_commit, ("hrx",)),
    }
    for option, (value, devices) in only_for.items():
        if value is not None and request.device not in devices:
            raise UsageError(
                f"{option} has no meaning in a build for {request.device}.",
                f"Leave it out, or give --device {' or '.join(devices)}.",
            )


def parse_cmake_options(given: Iterable[str], device: str) -> dict[str, str]:
    """Reads NAME=VALUE, also as CMake's own -DNAME:TYPE=VALUE. The last value of a name counts."""
    options = {}
    for text in given:
        found = _CMAKE_OPTION.fullmatch(text.strip())
        if not found or not found[2].isprintable():
            raise UsageError(f"--cmake is {text!r}.", "Give NAME=VALUE, as in --cmake GGML_NATIVE=OFF.")
        name, value = found[1], found[2].strip()
        if name in _RESERVED_CMAKE_OPTIONS:
            raise UsageError(f"--cmake cannot set {name}.", _RESERVED_CMAKE_OPTIONS[name])
        options[name] = os.path.expanduser(value) if value.startswith("~/") else value
    _check_backends(options, device)
    return options


def _check_backends(options: Mapping[str, str], device: str) -> None:
    """Vulkan may be added to or dropped from any build. HIP and HRX need their own recipes."""
    for backend in GPU_DEVICES:
        name = f"GGML_{backend.upper()}"
        if backend == device and name in options and not enables(options, backend):
            raise UsageError(
                f"{name}={options[name]} leaves no {device} back end.", "Choose another --device."
            )
        if backend not in (device, "vulkan") and enables(options, backend):
            raise UsageError(f"{name} needs a toolchain of its own.", f"Use --device {backend} instead.")


def _local_source(given: Path) -> LocalSource:
    folder = given.expanduser().resolve()
    if not (folder / "CMakeLists.txt").is_file():
        raise UsageError(
            f"{folder} has no CMakeLists.txt.", "Give --source the top folder of a llama.cpp tree."
        )
    head = output_of("git", "--git-dir", folder / ".git", "rev-parse", "--verify", "HEAD")
    return LocalSource(folder, head, tree_digest(folder))


def _source(request: BuildOptions) -> tuple[Pin | None, GitSource | LocalSource]:
    if request.source is not None:
        return None, _local_source(request.source)
    if request.git is not None and request.commit is not None:
        if not request.git.strip() or request.git.startswith("-"):
            raise UsageError(f"--git is {request.git!r}.", "Give a repository's URL or folder.")
        local = os.path.expanduser(request.git)
        url = os.path.abspath(local) if os.path.exists(local) else request.git
        return None, GitSource(Repository(url=url, commit=_commit_id(request.commit, "--commit")))
    usual = device_profile(request.device).build.pin
    pin = get_pin(usual if request.pin is None else request.pin)
    if request.device not in pin.devices:
        raise UsageError(
            f"The {pin.name} pin cannot be built for {request.device}.",
            f"Use --pin {usual}, or --device {' or '.join(pin.devices)}.",
        )
    return pin, GitSource(pin.repository, pin.mirror, pinned=True)


def _runtime(request: BuildOptions, pin: Pin | None) -> GitSource | None:
    if request.device != "hrx":
        return None
    repository = (pin or get_pin(STRICTEST_HRX_PIN)).runtime
    if repository and request.runtime_commit is not None:
        commit = _commit_id(request.runtime_commit, "--runtime-commit")
        repository = repository.model_copy(update={"commit": commit, "caveat": None})
    return GitSource(repository, pinned=True) if repository else None


def _patch(path: Path) -> Patch:
    try:
        return Patch(path.name, path.expanduser().read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot read the patch {path}: {error.strerror}.", "Check the path.") from None


def _gfx_targets(request: BuildOptions) -> list[str]:
    """Those given, or that of the best GPU that the device has kernels for."""
    if request.device not in ("hip", "hrx"):
        return []
    supported = device_profile(request.device).build.gfx
    if request.gfx is None:
        present = [gpu.gfx for gpu in read_machine().gpus if gpu.gfx]
        targets = ([gfx for gfx in present if gfx in supported] or present)[:1]
        override = overridden_gfx(os.environ) if request.device == "hip" else None
        if override and all(can_run(gfx, override) for gfx in targets):
            targets = [override]
    else:
        targets = list(dict.fromkeys(re.split(r"[,;\s]+", request.gfx.strip().lower())))
        if not all(re.fullmatch(r"gfx[0-9a-f]{3,4}|gfx[\d-]+-generic", each) for each in targets):
            raise UsageError(f"--gfx is {request.gfx!r}.", "Give targets such as gfx1151 or gfx1100,gfx1201.")
    if supported and (unsupported := [each for each in targets if each not in supported]):
        raise RefusedError(
            f"{request.device} has kernels for {' and '.join(supported)} only, not {', '.join(unsupported)}.",
            "Use --device vulkan. To build for another machine, give its --gfx.",
        )
    return targets


def _make_recipe(request: BuildOptions) -> Recipe:
    """Changes nothing, and needs no network. The device is not `auto`."""
    _check_options(request)
    user_options = parse_cmake_options(request.cmake, request.device)
    pin, source = _source(request)
    runtime = _runtime(request, pin)
    of_pin = pin.patch_files() if pin and not request.no_patches else []
    patches = tuple(map(_patch, [*of_pin, *request.patches]))
    targets = _gfx_targets(request)
    build = device_profile(request.device).build
    options = build.cmake | (pin.cmake if pin else {})

    needs_git = bool(patches or runtime or (isinstance(source, GitSource) and not source.mirror))
    rocm_path = request.rocm_path.expanduser().absolute() if request.rocm_path else None
    tools = find_toolchain(backends_of(options | user_options, request.device), rocm_path, needs_git)
    if pin and pin.hip_kernels:
        targets = targets or list(build.gfx)
        add_hip_kernels(tools, targets)

    options |= tools.options
    missing = list(tools.missing)
    if source.commit:
        options["LLAMA_BUILD_COMMIT"] = source.commit[:7]
    for target in targets:
        options |= build.cmake_by_gfx.get(target, {})
    if request.device == "hip" and targets:
        options["GPU_TARGETS"] = ";".join(targets)
    elif request.device == "hip":
        missing.append(Missing("a gfx target", "No AMD GPU was found. Name one, as in --gfx gfx1151."))
    return Recipe(
        request=request,
        pin=pin,
        source=source,
        runtime=runtime,
        patches=patches,
        gfx=",".join(targets) or None,
        options=options | user_options,
        user_options=user_options,
        tools=tools,
        missing=tuple(missing),
    )


def _devices_with_a_gpu() -> list[str]:
    machine = read_machine()
    usable = [gpu for gpu in machine.gpus if gpu.render_access]
    present = {"vulkan": usable, "hip": machine.kfd_access and any(gpu.gfx for gpu in usable)}
    return [device for device, found in present.items() if found]


def best_buildable_device() -> str:
    """The first of vulkan, hip and cpu that this machine has both the hardware and the tools for."""
    return next((device for device in _devices_with_a_gpu() if not missing_tools(device)), "cpu")


def _why_not_a_gpu() -> str | None:
    """What stands between this machine's GPU, if it has one, and a build for it."""
    gpus = read_machine().gpus
    if not gpus:
        return None
    if not _devices_with_a_gpu():
        return f"Building for the CPU, because {gpus[0].name} cannot be opened. `onebit doctor` says why."
    missing = missing_tools("vulkan")
    names, steps = ", ".join(each.name for each in missing), "".join(f"\n  {fix}" for fix in fixes(missing))
    return f"Building for the CPU. To use {gpus[0].name}, get {names}, and run `onebit build` again:{steps}"


def recipe_for(request: BuildOptions, warn: Callable[[str], None]) -> Recipe:
    """With no device asked for: the pin's only one, that of config.yaml, or the best that can be built."""
    device = request.device
    if device == "auto":
        of_pin = get_pin(request.pin).devices if request.pin else ()
        device = of_pin[0] if len(of_pin) == 1 else profiles.stack().settings.device
    if device == "auto":
        device = best_buildable_device()
        if device == "cpu" and (reason := _why_not_a_gpu()):
            warn(reason)
    return _make_recipe(replace(request, device=device))
