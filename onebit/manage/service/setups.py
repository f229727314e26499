"""What a unit or a launcher entry is to serve, and what must be known of it to write one."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from onebit.config import folders, keys, profiles, secrets
from onebit.config.layers import COMMAND_LINE, Layer, Stack
from onebit.errors import UsageError
from onebit.manage.service.environment import DEFAULT_PATH


class Caution(NamedTuple):
    message: str
    hint: str


@dataclass(frozen=True)
class Selection:
    """The arguments that say what to serve."""

    profiles: tuple[str, ...] = ()
    everything: bool = False
    worker: bool = False


@dataclass(frozen=True)
class Summary:
    host: str
    port: int
    api_key_file: str | None
    has_own_keys: bool
    """Whether `onebit key add` has made one, for the account that will run it."""
    drain_timeout: float
    profiles: list[str]
    """Each as a name or an absolute path, which means the same from any folder."""
    description: str
    written_folders: list[str]
    engine_programs: list[str]
    """The paths that `llama_server` settings come to."""
    cautions: list[Caution]


def is_file_name(profile: str) -> bool:
    return profile.lower().endswith((".yaml", ".yml"))


def short_name(profile: str) -> str:
    """Needs no file, so what was installed can be removed after its profile."""
    return Path(profile).stem if is_file_name(profile) else profile


def absolute_reference(typed: str) -> str:
    """Returns a profile's name, or its path if no name leads to it."""
    path = profiles.find(typed)
    return path.stem if profiles.available().get(path.stem) == path else str(path)


def _check_state_folder() -> None:
    state = folders.state_dir()
    nearest = next(each for each in (state, *state.parents) if os.path.exists(each))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UsageError(
            f"The server's user cannot write its logs to {state}.",
            "Give that user a home folder, or set ONEBIT_HOME to a folder that it owns.",
        )


def _planned_cautions(selection: Selection, stacks: tuple[Stack, ...]) -> Iterator[Caution]:
    _check_state_folder()
    if selection.worker:
        from onebit.server.worker import plan_worker

        yield from (Caution(each.message, each.hint) for each in plan_worker(stacks[0]).warnings)
        return
    from onebit.server.plan import plan_server

    server = plan_server(selection.profiles, selection.everything, Layer(COMMAND_LINE, {}))
    yield from (Caution(each.message, each.hint) for plan in server.plans for each in plan.warnings)
    for name, error in server.skipped.items():
        yield Caution(f"{name} will not be served: {error.message}", error.hint)


def summarise(selection: Selection, plan: bool) -> Summary:
    """Reads the settings as this process sees them. With `plan`, it raises what a start would."""
    from onebit.server.plan import choose

    choice = choose(selection.profiles, selection.everything, Layer(COMMAND_LINE, {}), library=False)
    settings, stacks = choice.settings, choice.stacks
    programs = [each.llama_server for each in (settings, *(stack.settings for stack in stacks))]
    return Summary(
        host=settings.host,
        port=settings.port,
        api_key_file=settings.api_key_file,
        has_own_keys=keys.has_made_any(),
        drain_timeout=settings.drain_timeout,
        profiles=[absolute_reference(name) for name in selection.profiles],
        description=stacks[0].settings.description if len(selection.profiles) == 1 else "",
        written_folders=[str(folders.cache_dir()), str(folders.state_dir())],
        engine_programs=list(dict.fromkeys(filter(None, programs))),
        cautions=list(dict.fromkeys(_planned_cautions(selection, stacks))) if plan else [],
    )


def check_key(summary: Summary) -> list[Caution]:
    """No key is written into a unit or an entry. One that only this shell has must not leave the server open."""
    if not (keys.owners_secret() or (keys.has_made_any() and not summary.has_own_keys)):
        return []
    lost = f"{secrets.VARIABLE} is" if keys.owners_secret() else "This account's keys are"
    if summary.api_key_file or summary.has_own_keys:
        message = f"{lost} not carried over, so only the server's other keys will work."
        return [Caution(message, "`onebit key list` shows them.")]
    raise UsageError(
        f"{lost} not carried over into a unit or an entry, so this server would ask for no key.",
        "Run `onebit key add admin --admin` as the user that it will run as."
        + (f" For a server without a key, unset {secrets.VARIABLE}." if keys.owners_secret() else ""),
    )


def folders_needed_on_path(summary: Summary) -> list[str]:
    """Returns where this shell finds a `llama_server` that the default PATH would not find."""
    found = [
        os.path.dirname(program)
        for program in summary.engine_programs
        if os.path.abspath(shutil.which(name := os.path.basename(program)) or "/") == program
        and shutil.which(name, path=DEFAULT_PATH) != program
    ]
    return list(dict.fromkeys(found))
