"""What the scheduler's parked conversations need from one life of an engine."""

import hashlib
import os
from collections.abc import Awaitable, Callable

from onebit.kinds.registry import kind_of
from onebit.plan.command import applied
from onebit.plan.values import Plan
from onebit.runtime.launch import stamps_of_files

_ENGINE_VARIABLES = ("GGML_", "LLAMA_", "MTMD_", "HSA_")


def cache_key(plan: Plan) -> str:
    """Equal for two launches whose saved slots fit each other. What is not known to be harmless counts."""
    ability = kind_of(plan).slots
    words = ability.words_shaping_cache(plan) if ability else plan.argv
    env = applied(plan.env, os.environ)
    variables = sorted(
        each for each in env.items() if each[0] in plan.env or each[0].startswith(_ENGINE_VARIABLES)
    )
    shaping = (plan.name, plan.device, plan.engine.identity, words, variables, stamps_of_files(plan))
    return hashlib.sha256(repr(shaping).encode()).hexdigest()[:24]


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
