"""The engine's cache flags, and the host memory for conversations that have left their slot."""

from dataclasses import replace
from pathlib import Path

from onebit.config.layers import ONEBIT, Source
from onebit.config.values import MIB
from onebit.engines.llama.planning.facts import Facts
from onebit.engines.llama.planning.flags import Flags, flag
from onebit.engines.llama.planning.memory import Estimator, context_of
from onebit.plan import architectures
from onebit.plan.pools import Memory
from onebit.plan.purposes import chat_purpose
from onebit.plan.values import Parking, Reason

# One turn's three, and the first of the conversation, which follows its system prompt.
_FEW_CHECKPOINTS = 4
# The engine thins older ones to one in 8192 tokens, so these reach back some 40,000 tokens.
_MORE_CHECKPOINTS = 8
_LONG_CONTEXT = 32768
_LEAST_MIB, _MOST_MIB = 512, 8192
_NOT_IDLE_SLOTS = "Otherwise each request would copy every idle slot, and on a shared pool empty it."
_NOT_WITH_EAGLE = (
    "With an EAGLE draft, a conversation that returns from the engine's own cache fails all requests."
)


def limit_checkpoints(estimator: Estimator, flags: Flags) -> None:
    """A hybrid or sliding-window model cannot rewind, so the engine copies its state up to three times a turn."""
    cannot_rewind = any(each.window or each.state_bytes for each in estimator.caches)
    if cannot_rewind or estimator.facts.model.architecture not in architectures.KNOWN:
        why = "Points that a slot can go back to. Each is a copy in RAM, and the engine's default keeps 32."
        flags.default(flag("--ctx-checkpoints", _FEW_CHECKPOINTS, ONEBIT, why, optional=True))


def widen_checkpoints(estimator: Estimator, flags: Flags) -> None:
    """Once the sizes are known: a long context gets more, if they take at most a quarter of the RAM left."""
    chosen, context = flags.get("--ctx-checkpoints"), context_of(flags)
    if not chosen or chosen.source != ONEBIT or context.cells <= _LONG_CONTEXT:
        return
    host = estimator.estimate(flags).host_pool
    further = (
        (_MORE_CHECKPOINTS - _FEW_CHECKPOINTS) * estimator.saved_state(flags).fixed_bytes * context.slots
    )
    parked = (estimator.facts.stack.settings.park_ram or 0) * MIB
    if host.capacity_bytes is None or further <= (host.capacity_bytes - host.needed_bytes - parked) // 4:
        flags.set(replace(chosen, values=(str(_MORE_CHECKPOINTS),)))


def _usual_mib(memory: Memory) -> int:
    """Twice what the slots hold, within the engine's own default of 8 GiB and half of what is left."""
    wanted = 2 * (memory.parts["kv"] + memory.parts["state"] + memory.checkpoints) // MIB
    size, host = min(max(wanted, _LEAST_MIB), _MOST_MIB), memory.host_pool
    if host.capacity_bytes is None:
        return size
    return max(min(size, (host.capacity_bytes - host.needed_bytes) // 2 // MIB), 0)


def _parking_mib(facts: Facts, flags: Flags, usual: int) -> tuple[int, Source, str]:
    """Gives the size, who chose it, and why."""
    what = "MiB of host memory for conversations that have left their slot"
    if (asked := facts.stack.settings.park_ram) is not None:
        return asked, facts.stack.source("park_ram"), f"{what}."
    if chat_purpose(facts.stack.settings, facts.model) == "editor" and usual > _LEAST_MIB:
        return _LEAST_MIB, ONEBIT, f"{what}: an editor's prompts seldom return."
    cache_ram = flags.number("--cache-ram", -1)
    if 0 <= cache_ram < usual:
        return cache_ram, ONEBIT, f"{what}: no more than --cache-ram."
    return usual, ONEBIT, f"{what}: twice what the slots hold, if there is room."


def _has_own_cache(facts: Facts, flags: Flags) -> bool:
    return facts.engine.accepts("--cache-ram") and flags.number("--cache-ram", 0) != 0


def add_prompt_cache(estimator: Estimator, flags: Flags, mode: str) -> tuple[Parking, list[Reason]]:
    """Sets the cache flags that nobody has set. The reasons are for what is not a flag of the engine."""
    facts = estimator.facts

    def default(name: str, value: int | None, why: str) -> None:
        flags.default(flag(name, value, ONEBIT, why, optional=True))

    if mode != "chat":
        default("--cache-ram", 0, "Only a chat is continued, so nothing is kept.")
        return Parking(), []
    if facts.kept_cache_dir:
        why = "Where parked conversations are kept on disk."
        flags.set(flag("--slot-save-path", facts.kept_cache_dir, facts.stack.source("keep_cache"), why))
    usual, sizes = _usual_mib(estimator.estimate(flags)), estimator.saved_state(flags)
    default("--no-cache-idle-slots", None, _NOT_IDLE_SLOTS)
    size, source, why = _parking_mib(facts, flags, usual)
    if "draft-eagle3" in flags.text("--spec-type"):
        flags.set(flag("--cache-ram", 0, ONEBIT, _NOT_WITH_EAGLE, optional=True))
    if not facts.engine.accepts("--slot-save-path"):
        default("--cache-ram", usual, "MiB for the engine's own prompt cache, since it cannot save a slot.")
        return replace(sizes, engine_keeps_prompts=_has_own_cache(facts, flags)), []
    default(
        "--cache-ram", 0, "onebit parks conversations itself, so the engine's own copies would be wasted."
    )
    folder = flags.text("--slot-save-path")
    parking = replace(
        sizes,
        possible=True,
        memory_bytes=size * MIB,
        folder=Path(folder) if folder else None,
        engine_keeps_prompts=_has_own_cache(facts, flags),
    )
    return parking, [Reason("park_ram", str(size), source, why)]
