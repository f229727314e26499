"""What an engine was started from, to tell whether another plan would start the same thing."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onebit.errors import NotNowError
from onebit.plan.values import Plan

# Arguments that name a file which an engine reads, such as an adapter or a template, and not one that it writes.
_INPUT_SUFFIXES = (".gguf", ".safetensors", ".jinja", ".gbnf", ".json")


@dataclass(frozen=True)
class Launch:
    command: tuple[Any, ...]
    files: tuple[tuple[int, int, int] | None, ...]
    """Changes when the program or one of its inputs is replaced, or a link to it is repointed."""


def command_of(plan: Plan) -> tuple[Any, ...]:
    return (plan.kind, plan.argv, plan.env, plan.engine.identity, plan.model.tensors, plan.model.metadata)


def _needed_files(plan: Plan) -> list[Path]:
    """Gives those that were there when the plan was made."""
    models = [each for each in (plan.model, plan.draft, plan.projector) if each]
    named = [plan.engine.path, *(file for model in models for file in model.files)]
    return [path for path in named if path.is_absolute()]


def _stamp(path: Path | str) -> tuple[int, int, int] | None:
    with suppress(OSError):
        found = os.stat(path)
        return found.st_ino, found.st_size, found.st_mtime_ns
    return None


def launch_of(plan: Plan) -> Launch:
    inputs = [part for word in plan.argv for part in word.split(",") if part.endswith(_INPUT_SUFFIXES)]
    return Launch(command_of(plan), (*map(_stamp, _needed_files(plan)), *map(_stamp, inputs)))


def check_files(plan: Plan) -> None:
    """A missing file may come back, as when a disk is mounted again, so the error is one to wait on."""
    for path in _needed_files(plan):
        try:
            path.stat()
        except OSError as error:
            raise NotNowError(
                f"{path}: {error.strerror}.", "Put the file back, or name another and run `onebit reload`."
            ) from None
