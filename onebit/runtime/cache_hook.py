"""What the scheduler's parked conversations need from one life of an engine."""

import hashlib
import re
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from onebit.plan.values import Plan

# Flags that change what a prompt's KV cache holds.
_NAMING_FILES = ("--lora", "--control-vector", "--mmproj")
_SHAPING = (*_NAMING_FILES, "--rope", "--yarn", "--override-kv", "--swa-full")


@dataclass(frozen=True)
class CacheKey:
    """Equal for two launches whose saved slots fit each other."""

    name: str
    """Stored files are named by it, so how it is made must not change."""
    adapters: str = ""
    """A digest of the sizes and times of the adapters, control vectors and projector."""


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]


def _stamps(files: Iterable[Path]) -> list[tuple[str, int, int]]:
    stamps = []
    for file in files:
        with suppress(OSError):
            stamps.append((str(file), file.stat().st_size, file.stat().st_mtime_ns))
    return stamps


def cache_key(plan: Plan) -> CacheKey:
    shaping = [(each.target, each.value) for each in plan.reasons if each.target.startswith(_SHAPING)]
    engine = plan.engine.identity or str(plan.engine.path)
    name = _digest((plan.name, _stamps(plan.model.files), engine, plan.kv_types, shaping))
    # Such a value is FILE,FILE or FILE:SCALE.
    named = [value or "" for flag, value in shaping if flag.startswith(_NAMING_FILES)]
    parts = {part for value in named for part in (value, *re.split("[,:]", value)) if part}
    return CacheKey(name, _digest(_stamps(map(Path, sorted(parts)))))


class CacheHook:
    """Made before the load, so that a model file which is replaced meanwhile cannot inherit the cache."""

    def __init__(self, plan: Plan) -> None:
        self.key = cache_key(plan)
        self.save: Callable[[bool], Awaitable[None]] | None = None
        """Set by the scheduler once the slots hold something."""

    async def before_stop(self, returning: bool) -> None:
        """Awaited before a planned stop of a live engine. `returning` says that it starts again at once."""
        if self.save:
            await self.save(returning)
