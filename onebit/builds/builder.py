"""Building an engine from a recipe. It is recorded in the store only once it is complete and runs."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

import psutil

from onebit.builds import packages, probe, sources, store, trees
from onebit.builds.recipe import RUNTIME_FOLDER, Recipe
from onebit.builds.steps import Runner, Watcher
from onebit.builds.store import SERVER, EngineRecord
from onebit.config import folders
from onebit.config.values import GIB
from onebit.errors import EngineError

_OLD_WORKER = "rpc-server"  # What older trees call ggml-rpc-server.
_OPTIONAL_TARGETS = ("ggml-rpc-server", _OLD_WORKER, "llama-fit-params")  # Built where the tree has them.
_MEMORY_PER_JOB = 1.5 * GIB
_COMPILE_IDLE_TIMEOUT = 3 * 3600


@dataclass(frozen=True)
class Outcome:
    engine: EngineRecord
    compiled: bool
    """False when the same build was already there."""


def _jobs(recipe: Recipe) -> int:
    by_memory = int(psutil.virtual_memory().available / _MEMORY_PER_JOB)
    return recipe.request.jobs or max(1, min(len(os.sched_getaffinity(0)), by_memory))


def _compile_command(recipe: Recipe, work: Path, targets: list[str], jobs: int) -> list[str]:
    return [recipe.tools.cmake, "--build", str(work / "build"), "-j", str(jobs), "--target", *targets]


def _compile_variables(recipe: Recipe, jobs: int) -> dict[str, str]:
    """A nested CMake project, such as Vulkan's shader tool or hrx-system, does not inherit `-j`."""
    return recipe.tools.compile_env | {"CMAKE_BUILD_PARALLEL_LEVEL": str(jobs)}


def _path_with_own_tools(recipe: Recipe, work: Path) -> str:
    """Returns a PATH on which nested projects find our Ninja, and a Python, and nothing else changes."""
    folder = work / "tools"
    folder.mkdir(exist_ok=True)
    tools = {"ninja": recipe.tools.ninja}
    if not shutil.which("python3"):
        tools["python3"] = sys.executable
    for name, program in tools.items():
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(program)
    return os.pathsep.join([str(folder), *os.get_exec_path()])


def _shell_line(variables: Mapping[str, str | None], command: list[str]) -> str:
    unset = [f"env -u {name}" for name, value in variables.items() if value is None and name in os.environ]
    assigned = [f"{name}={shlex.quote(value)}" for name, value in variables.items() if value is not None]
    return " ".join([*unset, *assigned, shlex.join(command)])


def _identical_build(recipe: Recipe, name: str) -> EngineRecord | None:
    """An engine that was built from the same recipe, is unchanged since, and still runs."""
    same = [engine for engine in store.list_engines() if engine.recipe == recipe.digest]
    same.sort(key=lambda engine: engine.name != name)
    intact = (engine for engine in same if not trees.changed_files(engine) and _runs(engine.binary))
    return next(intact, None)


def _runs(binary: Path) -> bool:
    """A system library may have gone since it was built."""
    with suppress(EngineError):
        probe.version(binary)
        return True
    return False


def describe_steps(recipe: Recipe) -> list[str]:
    name = recipe.engine_name()
    store.check_name_is_free(name, recipe.digest)
    last = f"Record the engine as {name}"
    if recipe.request.name is None:
        last += f", and make it current for {recipe.device}"
    if identical := _identical_build(recipe, name):
        return [f"Reuse the same build, {identical.binary}", last]
    work = trees.folder_for(recipe.device, recipe.digest)
    variables, jobs = recipe.environment(work), _jobs(recipe)
    targets = [SERVER, *(target for target in _OPTIONAL_TARGETS if target != _OLD_WORKER)]
    return [
        recipe.source.describe(),
        *(f"Apply {patch.name}" for patch in recipe.patches),
        *([recipe.runtime.describe()] if recipe.runtime else []),
        _shell_line(variables, recipe.configure_command(work)),
        _shell_line(
            variables | _compile_variables(recipe, jobs), _compile_command(recipe, work, targets, jobs)
        ),
        last,
    ]


def _configure(recipe: Recipe, work: Path, runner: Runner, env: Mapping[str, str | None]) -> list[str]:
    """Returns the targets to build."""
    runner.watcher.step("Configure")
    try:
        done = runner.run(*recipe.configure_command(work), env=env, idle_timeout=1800).check("CMake")
        # CMake only warns of an option that the tree lacks, and the engine would have no GPU back end.
        unused = "\n".join(done.lines).partition("variables were not used by the project:")[2].split()
        if f"GGML_{recipe.device.upper()}" in unused:
            raise EngineError(
                f"{recipe.source.place} has no {recipe.device} back end.",
                "Choose another --device, or a source that has it.",
            )
        for name in recipe.user_options:
            if name in unused:
                runner.watcher.warn(f"This source has no option {name}, so --cmake changes nothing by it.")
    except EngineError:
        (work / "build/CMakeCache.txt").unlink(missing_ok=True)  # It remembers what it found wrongly.
        raise
    listed = runner.run(recipe.tools.ninja, "-C", work / "build", "-t", "targets", "all").check("Ninja")
    known = {line.partition(":")[0] for line in listed.lines}
    if SERVER not in known:
        raise EngineError(f"{recipe.source.place} has no {SERVER} target.", "Name a llama.cpp tree.")
    return [SERVER, *(target for target in _OPTIONAL_TARGETS if target in known)]


def _compile(recipe: Recipe, work: Path, runner: Runner) -> None:
    env = recipe.environment(work) | {
        # Keeps CMake from taking the commit of a repository that holds onebit's folders.
        "GIT_CEILING_DIRECTORIES": str(work),
        "NINJA_STATUS": "[%f/%t] ",
        "PATH": _path_with_own_tools(recipe, work),
    }
    targets = _configure(recipe, work, runner, env)
    total_steps = 0

    def show(line: str) -> None:
        nonlocal total_steps
        if found := re.match(r"\[(\d+)/(\d+)\] ", line):
            total_steps = max(total_steps, int(found[2]))
            if int(found[2]) > total_steps / 2:  # Nested builds count their own few steps.
                runner.watcher.progress(int(found[1]), int(found[2]))

    runner.watcher.step(f"Compile {', '.join(targets)}")
    jobs = _jobs(recipe)
    command = _compile_command(recipe, work, targets, jobs)
    env |= _compile_variables(recipe, jobs)
    runner.run(*command, env=env, idle_timeout=_COMPILE_IDLE_TIMEOUT, on_line=show).check("Compiling")


def rpc_protocol(source: Path) -> tuple[int, int, int] | None:
    with suppress(OSError, KeyError):
        header = (source / "ggml/include/ggml-rpc.h").read_text(errors="replace")
        parts = dict(re.findall(r"#define\s+RPC_PROTO_(\w+)_VERSION\s+(\d+)", header))
        return int(parts["MAJOR"]), int(parts["MINOR"]), int(parts["PATCH"])
    return None


def _make(recipe: Recipe, name: str, watcher: Watcher) -> EngineRecord:
    work = trees.folder_for(recipe.device, recipe.digest)
    work.mkdir(parents=True, exist_ok=True)
    os.utime(work)
    runner = Runner(folders.state_dir() / "builds" / f"{work.name}.log", watcher)
    watcher.step(f"{'Resuming' if (work / 'src').exists() else 'Building'} {name}; the log is {runner.log}")
    sources.prepare(recipe.source, recipe.patches, work / "src", runner)
    if recipe.runtime:
        if caveat := recipe.runtime.repository.caveat:
            watcher.warn(caveat)
        sources.prepare(recipe.runtime, (), work / RUNTIME_FOLDER, runner)
    _compile(recipe, work, runner)

    binary = work / "build/bin" / SERVER
    try:
        version = probe.version(binary)
    except EngineError as error:
        hint = f"The full log is {runner.log}. To build afresh, remove {work}."
        raise EngineError(f"The new engine does not run. {error.message}", hint) from None
    # libhrx and loomc stay where they were built, away from the binary.
    hashes = trees.hash_files(binary, [*binary.parent.iterdir(), *(work / "build").rglob("lib*.so*")])
    (work / trees.FINISHED).touch()
    return EngineRecord(
        name=name,
        binary=binary,
        family=recipe.family,
        pin=recipe.pin.name if recipe.pin else None,
        commit=recipe.source.commit,
        devices=recipe.backends,
        patches=tuple({"name": patch.name, "sha256": patch.sha256} for patch in recipe.patches),
        hashes=hashes,
        rocm_path=recipe.tools.rocm_path,
        rpc_protocol=rpc_protocol(work / "src"),
        source=recipe.source.place,
        runtime_commit=recipe.runtime.commit if recipe.runtime else None,
        gfx=recipe.gfx,
        options=recipe.options,
        cmake=recipe.user_options,
        compiler=recipe.tools.compiler,
        version=version,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        recipe=recipe.digest,
    )


def check_tools(recipe: Recipe) -> None:
    if not (missing := recipe.missing):
        return
    lines = [f"  {each.name}: {each.fix}" for each in missing]
    if len([each for each in missing if each.packages]) > 1:
        lines.append(f"All the packages at once: {packages.fixes(missing)[0]}")
    names = ", ".join(each.name for each in missing)
    raise EngineError(f"A build for {recipe.device} needs {names}.", "\n".join(lines))


def build(recipe: Recipe, watcher: Watcher) -> Outcome:
    """Without --name the engine becomes current for its device. With one, only where none is."""
    check_tools(recipe)
    with trees.lock(recipe.digest):
        name = recipe.engine_name()
        store.check_name_is_free(name, recipe.digest)
        if identical := _identical_build(recipe, name):
            pin = recipe.pin.name if recipe.pin else identical.pin
            engine = replace(identical, name=name, pin=pin, family=recipe.family or identical.family)
        else:
            # Another build may have taken the plain name in the meantime.
            engine = replace(_make(recipe, name, watcher), name=recipe.engine_name())
        engine = replace(engine, follows_pin=recipe.follows_pin)
        store.save_engine(engine, make_current=recipe.request.name is None)
    trees.sweep()
    return Outcome(engine, compiled=identical is None)
