"""How many checkpoints a slot may keep.

A hybrid or sliding-window model cannot rewind, so the engine copies its state into RAM up to three times a
turn. Left alone it keeps 32 such copies for each slot.
"""

from dataclasses import replace

from onebit.planning import architectures
from onebit.planning.flags import Flags, flag
from onebit.planning.memory import Estimator, context_of

# One turn's three, and the first of the conversation, which follows its system prompt.
_FEW = 4
# The engine thins older ones to one in 8192 tokens, so these reach back some 40,000 tokens.
_MORE = 8
_LONG_CONTEXT = 32768


def limit_checkpoints(estimator: Estimator, flags: Flags) -> None:
    cannot_rewind = any(each.window or each.state_bytes for each in estimator.caches)
    if cannot_rewind or estimator.facts.model.architecture not in architectures.KNOWN:
        why = "Points that a slot can go back to. Each is a copy in RAM, and the engine's default keeps 32."
        flags.default(flag("--ctx-checkpoints", _FEW, "onebit", why, optional=True))


def widen_checkpoints(estimator: Estimator, flags: Flags) -> None:
    """Once the sizes are known: a long context gets more, if they take at most a quarter of the RAM left."""
    chosen, context = flags.get("--ctx-checkpoints"), context_of(flags)
    if not chosen or chosen.source != "onebit" or context.cells <= _LONG_CONTEXT:
        return
    host = estimator.estimate(flags).pools[-1]
    further = (_MORE - _FEW) * estimator.saved_state(flags).fixed * context.slots
    parked = (estimator.facts.stack.settings.park_ram or 0) << 20
    if host.capacity_bytes is None or further <= (host.capacity_bytes - host.needed_bytes - parked) // 4:
        flags.set(replace(chosen, values=(str(_MORE),)))
