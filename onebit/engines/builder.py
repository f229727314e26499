"""Following a recipe. The store hears of a build only once it is whole and runs."""

import os
import re
import shlex
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

import psutil

from onebit.config import folders
from onebit.config.devices import device_profile
from onebit.config.values import GIB
from onebit.engines import probe, sources, store, trees
from onebit.engines.recipe import RUNTIME_FOLDER, Recipe
from onebit.engines.steps import Runner, Watcher
from onebit.engines.store import SERVER, EngineRecord
from onebit.errors import EngineError

# Built where the tree has them. Older trees call the worker rpc-server.
_OPTIONAL_TARGETS = ("ggml-rpc-server", "rpc-server", "llama-fit-params")
_MEMORY_PER_JOB = 1.5 * GIB
_LONGEST_SILENCE = 3 * 3600


@dataclass(frozen=True)
class Outcome:
    engine: EngineRecord
    compiled: bool
    """False when the same build was already there."""


def _jobs(recipe: Recipe) -> int:
    by_memory = int(psutil.virtual_memory().available / _MEMORY_PER_JOB)
    return recipe.request.jobs or max(1, min(len(os.sched_getaffinity(0)), by_memory))


def _compile_command(recipe: Recipe, work: Path, targets: list[str]) -> list[str]:
    return [
        recipe.tools.cmake,
        "--build",
        str(work / "build"),
        "-j",
        str(_jobs(recipe)),
        "--target",
        *targets,
    ]


def _twin(recipe: Recipe, name: str) -> EngineRecord | None:
    """An unharmed engine that was built from the same recipe."""
    same = [engine for engine in store.list_engines() if engine.recipe == recipe.digest]
    same.sort(key=lambda engine: engine.name != name)
    whole = (engine for engine in same if not trees.changed_files(engine) and _runs(engine.binary))
    return next(whole, None)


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
    if twin := _twin(recipe, name):
        return [f"Reuse the same build, {twin.binary}", last]
    work = trees.folder_for(recipe.device, recipe.digest)
    variables = [f"{key}={shlex.quote(value)}" for key, value in recipe.environment(work).items()]
    targets = [SERVER, _OPTIONAL_TARGETS[0], _OPTIONAL_TARGETS[-1]]
    commands = (recipe.configure_command(work), _compile_command(recipe, work, targets))
    return [
        recipe.source.describe(),
        *(f"Apply {patch.name}" for patch in recipe.patches),
        *([recipe.runtime.describe()] if recipe.runtime else []),
        *(" ".join([*variables, shlex.join(command)]) for command in commands),
        last,
    ]


def _configure(recipe: Recipe, work: Path, runner: Runner, env: dict[str, str]) -> list[str]:
    """Returns the targets to build."""
    runner.watcher.step("Configure")
    try:
        done = runner.demand(runner.attempt(*recipe.configure_command(work), env=env, patience=1800), "CMake")
        # CMake only warns of an option that the tree lacks, and the engine would have no GPU back end.
        unused = "\n".join(done.lines).partition("variables were not used by the project:")[2].split()
        if f"GGML_{recipe.device.upper()}" in unused:
            raise EngineError(
                f"{recipe.source.place} has no {recipe.device} back end.",
                "Choose another --device, or a source that has it.",
            )
    except EngineError:
        (work / "build/CMakeCache.txt").unlink(missing_ok=True)  # It remembers what it found wrongly.
        raise
    listed = runner.demand(
        runner.attempt(recipe.tools.ninja, "-C", work / "build", "-t", "targets", "all"), "Ninja"
    )
    known = {line.partition(":")[0] for line in listed.lines}
    if SERVER not in known:
        raise EngineError(f"{recipe.source.place} has no {SERVER} target.", "Name a llama.cpp tree.")
    return [SERVER, *(target for target in _OPTIONAL_TARGETS if target in known)]


def _compile(recipe: Recipe, work: Path, runner: Runner) -> None:
    # The ceiling keeps CMake from taking the commit of a repository that holds onebit's folders.
    env = recipe.environment(work) | {"GIT_CEILING_DIRECTORIES": str(work), "NINJA_STATUS": "[%f/%t] "}
    targets = _configure(recipe, work, runner, env)
    most = 0

    def show(line: str) -> None:
        nonlocal most
        if found := re.match(r"\[(\d+)/(\d+)\] ", line):
            most = max(most, int(found[2]))
            if int(found[2]) > most / 2:  # Nested builds count their own few steps.
                runner.watcher.progress(int(found[1]), int(found[2]))

    runner.watcher.step(f"Compile {', '.join(targets)}")
    command = _compile_command(recipe, work, targets)
    runner.demand(runner.attempt(*command, env=env, patience=_LONGEST_SILENCE, on_line=show), "Compiling")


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
        devices=device_profile(recipe.device).build.backends,
        patches=tuple({"name": patch.name, "sha256": patch.sha256} for patch in recipe.patches),
        hashes=hashes,
        rocm_path=recipe.tools.rocm_path,
        rpc_protocol=rpc_protocol(work / "src"),
        source=recipe.source.place,
        runtime_commit=recipe.runtime.commit if recipe.runtime else None,
        gfx=recipe.gfx,
        options=recipe.options,
        compiler=recipe.tools.compiler,
        version=version,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        recipe=recipe.digest,
    )


def build(recipe: Recipe, watcher: Watcher) -> Outcome:
    """Without --name the engine becomes current for its device. With one, only where none is."""
    if recipe.missing:
        raise EngineError(
            f"A build for {recipe.device} needs {', '.join(each.name for each in recipe.missing)}.",
            "\n".join(f"  {each.name}: {each.fix}" for each in recipe.missing),
        )
    with trees.lock(recipe.digest):
        name = recipe.engine_name()
        store.check_name_is_free(name, recipe.digest)
        if twin := _twin(recipe, name):
            pin = recipe.pin.name if recipe.pin else twin.pin
            engine = replace(twin, name=name, pin=pin, family=recipe.family or twin.family)
        else:
            # Another build may have taken the plain name in the meantime.
            engine = replace(_make(recipe, name, watcher), name=recipe.engine_name())
        store.save_engine(engine, make_current=recipe.request.name is None)
    trees.sweep()
    return Outcome(engine, compiled=twin is None)
