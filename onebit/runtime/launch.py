"""What an engine was started from, to tell whether another plan would start the same thing."""

import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from onebit.config.files import stamp_of
from onebit.engines.registry import kind_of
from onebit.errors import NotNowError
from onebit.plan.environment import applied
from onebit.plan.values import Plan

_WRITES_A_FILE = re.compile(r"-lcd|--.*(\blog|\bpid|dynamic).*")
_ENGINE_VARIABLES = ("GGML_", "LLAMA_", "MTMD_", "HSA_")


@dataclass(frozen=True)
class Launch:
    command: tuple[Any, ...]
    files: tuple[object, ...]
    """Changes when the program or one of its inputs is replaced, or a link to it is repointed."""


def command_of(plan: Plan) -> tuple[Any, ...]:
    return (plan.kind, plan.argv, plan.env, plan.engine.identity, plan.model.tensors, plan.model.metadata)


def _needed_files(plan: Plan) -> list[Path]:
    """Gives those that were there when the plan was made."""
    models = [each for each in (plan.model, plan.draft, plan.projector) if each]
    named = [plan.engine.path, *(file for model in models for file in model.files)]
    return [path for path in named if path.is_absolute()]


def _named_files(argv: tuple[str, ...]) -> Iterator[str]:
    """Every file that a command reads, by any name: alone, after `=`, in a list, or with a `:SCALE`."""
    for before, word in pairwise(argv):
        flag, _, value = word.partition("=") if word.startswith("-") else (before, "", word)
        items = [value, *re.split("[,=]", value)]
        names = dict.fromkeys(name for item in items for name in (item, item.rpartition(":")[0]))
        yield from () if _WRITES_A_FILE.fullmatch(flag) else filter(os.path.isfile, names)


def stamps_of_files(plan: Plan) -> tuple[object, ...]:
    stamps = map(stamp_of, (*map(str, _needed_files(plan)), *_named_files(plan.argv)))
    return tuple(each and each.without_ctime for each in stamps)


def launch_of(plan: Plan) -> Launch:
    return Launch(command_of(plan), stamps_of_files(plan))


def check_files(plan: Plan) -> None:
    """A missing file may come back, as when a disk is mounted again, so the error is one to wait on."""
    for path in _needed_files(plan):
        try:
            path.stat()
        except OSError as error:
            raise NotNowError(
                f"{path}: {error.strerror}.", "Put the file back, or name another and run `onebit reload`."
            ) from None


def cache_key(plan: Plan) -> str:
    """Equal for two launches whose saved slots fit each other. What is not known to be harmless counts."""
    words = kind_of(plan).args_affecting_kv_cache(plan)
    env = applied(plan.env, os.environ)
    variables = sorted(
        each for each in env.items() if each[0] in plan.env or each[0].startswith(_ENGINE_VARIABLES)
    )
    shaping = (plan.name, plan.device, plan.engine.identity, words, variables, stamps_of_files(plan))
    return hashlib.sha256(repr(shaping).encode()).hexdigest()[:24]
