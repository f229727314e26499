"""Choosing the sizes that nobody set, so that the launch fits. Context comes before slots."""

from bisect import bisect_left
from collections.abc import Callable
from functools import cached_property
from math import inf

from onebit.config.values import GIB, MIB
from onebit.errors import RefusedError
from onebit.planning.anatomy import CONTEXT_STEP, padded
from onebit.planning.facts import Facts
from onebit.planning.flags import Flags, flag
from onebit.planning.memory import Estimator
from onebit.planning.pools import HOST, Memory, Pool
from onebit.planning.rules import standing_rules

_WANTED_CONTEXT = 65536
_WANTED_FOR_EMBEDDINGS = 8192
_LEAST_CONTEXT = 2048
_UNKNOWN_CONTEXT = 4096
_SPARE_ON_GPU = GIB
_MOST_SPARE_RAM = 12 * GIB
_CACHE_RAM_MIB = range(512, 8193)


def _largest(candidates: range, fits: Callable[[int], bool]) -> int | None:
    at = bisect_left(candidates, True, key=lambda each: not fits(each))
    return candidates[at - 1] if at else None


class Sizer:
    def __init__(self, facts: Facts, flags: Flags, mode: str, layout: Callable[[Flags], None]) -> None:
        """`layout` adds what rules will demand for a slot count, since the KV layout changes the sums."""
        self._facts, self._flags, self._mode, self._layout = facts, flags, mode, layout
        self.estimator = Estimator(facts, flags)

    def _sized(self, slots: int, total: int, why_slots: str = "", why_context: str = "") -> Flags:
        flags = self._flags.copy()
        flags.default(flag("-np", slots, "onebit", why_slots))
        if flags.number("-c", 0) != total:
            source = self._facts.stack.source("ctx_per_slot").replace("default", "onebit")
            flags.set(flag("-c", total, given.source if (given := flags.get("-c")) else source, why_context))
        if self._mode != "chat":
            longest = min(total // slots, _WANTED_FOR_EMBEDDINGS * 4)
            why = "An input to embed or rank must fit one batch."
            flags.default(flag("-ub", min(longest, flags.number("-b", longest)), "onebit", why))
            flags.default(flag("-b", flags.text("-ub"), "onebit", why))
        return flags

    def _pools(self, slots: int, total: int) -> tuple[Pool, ...]:
        flags = self._sized(slots, total)
        self._layout(flags)
        return self.estimator.estimate(flags).pools

    @cached_property
    def _allowances(self) -> list[float]:
        """What automatic sizes may fill of each pool. Some is left for a desktop, but at most half of the room."""
        least = self._pools(1, CONTEXT_STEP)
        integrated = any(pool.name.startswith("GTT") for pool in least)
        allowances = []
        for pool in least:
            capacity = inf if pool.capacity_bytes is None else pool.capacity_bytes
            # A full carve-out only spills into GTT.
            on_gpu = 0 if integrated and pool.name.startswith("VRAM") else _SPARE_ON_GPU
            spare = min(capacity / 4, _MOST_SPARE_RAM) if pool.name == HOST else on_gpu
            allowances.append(capacity - min(spare, max(capacity - pool.needed_bytes, 0) / 2))
        return allowances

    def _fits(self, slots: int, total: int) -> bool:
        pools = self._pools(slots, total)
        return all(pool.needed_bytes <= most for pool, most in zip(pools, self._allowances, strict=True))

    def choose(self) -> Flags:
        facts, flags = self._facts, self._flags
        training = facts.model.training_context or _UNKNOWN_CONTEXT
        slots = flags.number("-np", 0)
        if flags.get("-c"):
            why = "One slot gets all of the context that was asked for."
            return self._sized(
                slots or 1, flags.number("-c", 0) or training, why, "The model's training context."
            )

        limits = [rule for rule in standing_rules(facts) if rule.max_auto_context]
        most = min((rule.max_auto_context or 0 for rule in limits), default=2**31 - CONTEXT_STEP)
        wanted = min(training, _WANTED_CONTEXT if self._mode == "chat" else _WANTED_FOR_EMBEDDINGS)
        if given := facts.stack.settings.ctx_per_slot or flags.number("--kv-unified-per-slot", 0):
            wanted = each = padded(given)
            why = f"{each} tokens for each slot, as asked."
        else:
            wanted = padded(wanted)
            ceiling = max(min(wanted, most // (slots or 1)), CONTEXT_STEP)
            steps = range(CONTEXT_STEP, ceiling + 1, CONTEXT_STEP)
            fitting = _largest(steps, lambda tokens: self._fits(slots or 1, tokens * (slots or 1))) or 0
            each = max(fitting, min(_LEAST_CONTEXT, steps[-1]))
            why = f"{each} tokens a slot: " + (
                "the most that fits with some memory to spare."
                if each < steps[-1]
                else limits[0].why
                if each < wanted
                else "the model's training context."
                if each >= training
                else "enough for an agent, leaving memory for slots."
            )
        if not slots:
            counts = range(1, facts.device.auto_slots + 1 if each == wanted else 2)
            slots = (
                _largest(counts, lambda count: count * each <= most and self._fits(count, count * each)) or 1
            )
        why_slots = (
            f"As many slots as fit with their whole context, up to {facts.device.auto_slots} on this device."
        )
        return self._sized(slots, slots * each, why_slots, why)

    def add_prompt_cache(self, flags: Flags) -> None:
        """Room for two whole contexts, within the engine's own default of 8 GiB and what is left."""
        memory = self.estimator.estimate(flags)
        host = memory.pools[-1]
        wanted = 2 * (memory.parts["kv"] + memory.parts["state"] + memory.checkpoints) // MIB
        size = min(max(wanted, _CACHE_RAM_MIB[0]), _CACHE_RAM_MIB[-1]) if self._mode == "chat" else 0
        if host.capacity_bytes is not None:
            size = max(min(size, (host.capacity_bytes - host.needed_bytes) // 2 // MIB), 0)
        why = "MiB of host memory for prompts that leave their slot: two whole contexts, if there is room."
        flags.default(flag("--cache-ram", size, "onebit", why, optional=True))

    def misfit(self, flags: Flags, memory: Memory) -> RefusedError:
        short = "; ".join(str(pool) for pool in memory.pools if not pool.fits)
        return RefusedError(
            f"{self._facts.name} does not fit in memory: it needs {short}. The sums: {memory.sums}.",
            f"{self._what_fits(flags)} --no-memory-check starts it anyway.",
        )

    def _what_fits(self, flags: Flags) -> str:
        def fits(**changes: int) -> bool:
            changed = flags.copy()
            for name, value in changes.items():
                changed.set(flag(name, value, "", ""))
            estimator = Estimator(self._facts, changed) if "-ngl" in changes else self.estimator
            return estimator.estimate(changed).fits

        slots, total = flags.number("-np", 1), flags.number("-c", 0)
        step = CONTEXT_STEP * slots
        if largest := _largest(range(step, total + 1, step), lambda tokens: fits(**{"-c": tokens})):
            return f"The largest context that fits is -c {largest} with --parallel {slots}."
        modest = {"-np": 1, "-c": min(total, _UNKNOWN_CONTEXT), "--cache-ram": 0}
        options = f"--parallel 1 -c {modest['-c']} --cache-ram 0"
        if fits(**modest):
            return f"It fits with {options}."
        if self._facts.accelerators:
            for layers in range(self._facts.model.layers, -1, -1 - self._facts.model.layers // 32):
                if fits(**modest, **{"-ngl": layers}):
                    return f"With part of it on the CPU, and so slower, it fits with --gpu-layers {layers} {options}."
        memory = self.estimator.estimate(flags)
        pools = memory.pools[:-1] or memory.pools
        room = sum(pool.capacity_bytes or 0 for pool in pools) - memory.total_bytes + memory.parts["weights"]
        smaller = f"Weights of up to {room / GIB:.1f} GiB would: take" if room > 0 else "Take"
        return f"No context fits. {smaller} a smaller quant, or add machines with --rpc."
