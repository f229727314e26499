"""Choosing the sizes that nobody set, and a layout for them. Context comes before speed, and speed before slots."""

from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from onebit.config.layers import ONEBIT
from onebit.engines.llama.planning.apply_rules import apply_rules, unconditional_rules
from onebit.engines.llama.planning.environment import environment_for
from onebit.engines.llama.planning.flags import Flags, flag
from onebit.engines.llama.planning.layout import Layout, placed_by_engine
from onebit.engines.llama.planning.memory import Estimator, MemoryNeeds
from onebit.engines.llama.planning.placing import Placer, Spare
from onebit.errors import RefusedError
from onebit.plan.kv_cache import CONTEXT_STEP, padded
from onebit.plan.purposes import AGENT_CONTEXT, LEAST_CONTEXT, NEEDED_CONTEXT, chat_purpose

_USUAL_CONTEXT = 65536
_USUAL_FOR_EMBEDDINGS = 8192
"""Also for audio."""
_MANY_LAYERS = 1 / 8
_UNKNOWN_CONTEXT = 4096


def largest(candidates: range, fits: Callable[[int], object]) -> int | None:
    """Bisects for the largest that fits. All smaller ones are taken to fit too."""
    at = bisect_left(candidates, True, key=lambda each: not fits(each))
    return candidates[at - 1] if at else None


@dataclass(frozen=True)
class Sizing:
    flags: Flags
    """Those given, with the slots and the context."""
    layout: Layout
    wanted_per_slot: int | None = None
    """The context of a slot that onebit wanted, where memory allowed only less."""


class Sizer:
    def __init__(self, estimator: Estimator, flags: Flags, mode: str) -> None:
        self._estimator, self._facts, self._flags, self._mode = estimator, estimator.facts, flags, mode
        self.placer = Placer(self._facts, flags, estimator.weights)
        self._by_engine = placed_by_engine(flags, self._facts.accelerators)

    def _sized(self, slots: int, total: int, why_slots: str = "", why_context: str = "") -> Flags:
        flags = self._flags.copy()
        flags.default(flag("-np", slots, ONEBIT, why_slots))
        if flags.number("-c", 0) != total:
            source = self._facts.stack.source("ctx_per_slot", ONEBIT)
            flags.set(flag("-c", total, given.source if (given := flags.get("-c")) else source, why_context))
        if self._mode in ("embedding", "reranking"):
            longest = min(total // slots, _USUAL_FOR_EMBEDDINGS * 4)
            why = "An input to embed or rank must fit one batch."
            flags.default(flag("-ub", min(longest, flags.number("-b", longest)), ONEBIT, why))
            flags.default(flag("-b", flags.text("-ub"), ONEBIT, why))
        return flags

    def _ruled(self, slots: int, total: int) -> Flags:
        flags = self._sized(slots, total)
        with suppress(RefusedError):
            apply_rules(self._facts, flags, environment_for(self._facts))
        return flags

    def needs(self, slots: int, total: int) -> MemoryNeeds:
        """With what the rules will add for that many slots, since the KV layout changes the sums."""
        return MemoryNeeds(self._estimator, self._ruled(slots, total))

    def layout_for(self, slots: int, total: int) -> Layout | None:
        """For sizes that cannot be lowered. Experts move to RAM only if they must, not to keep memory spare."""
        placer, needs = self.placer, self.needs(slots, total)
        return (
            placer.without_offload(needs, Spare.NONE)
            or placer.with_experts_in_ram(needs, Spare.NONE)
            or (placer.with_layers_on_cpu(needs, Spare.USUAL) if self._by_engine else None)
        )

    def _layout_or_nearest(self, slots: int, total: int) -> Layout:
        return self.layout_for(slots, total) or self.placer.nearest(self.needs(slots, total))

    def choose(self) -> Sizing:
        facts, flags = self._facts, self._flags
        asked_slots = flags.number("-np", 0)
        slots = asked_slots or 1
        if flags.get("-c"):
            total = flags.number("-c", 0) or facts.model.training_context or _UNKNOWN_CONTEXT
            why = "One slot gets all of the context that was asked for."
            sized = self._sized(slots, total, why, "The model's training context.")
            return Sizing(sized, self._layout_or_nearest(slots, total))

        wanted_per_slot = None
        if given := facts.stack.settings.ctx_per_slot or flags.number("--kv-unified-per-slot", 0):
            per_slot = padded(given)
            layout = self._layout_or_nearest(slots, slots * per_slot)
            why = f"{per_slot} tokens for each slot, as asked."
        else:
            wanted, why = self._wanted_context(slots)
            per_slot, layout = self._most_context(slots, wanted)
            if per_slot < wanted:
                wanted_per_slot, why = wanted, "the most that fits with some memory to spare."
            why = f"{per_slot} tokens a slot: {why}"
            if pooled := self._on_a_pool(slots, per_slot, layout):
                return pooled
        if not asked_slots and not wanted_per_slot:
            slots, layout = self._most_slots(per_slot, layout)
        why_slots = (
            f"As many slots as fit with their whole context, up to {facts.device.auto_slots} on this device."
        )
        return Sizing(self._sized(slots, slots * per_slot, why_slots, why), layout, wanted_per_slot)

    def _limit_by_rules(self) -> tuple[int, str]:
        rules = unconditional_rules(self._facts, self._mode)
        limits = [
            (rule.max_auto_context, f"{rule.why} {rule.hint}".strip())
            for rule in rules
            if rule.max_auto_context
        ]
        return min(limits, default=(2**31 - CONTEXT_STEP, ""))

    def _wanted_context(self, slots: int) -> tuple[int, str]:
        """The context of a slot, memory aside, and the reason for it."""
        training = padded(self._facts.model.training_context or _UNKNOWN_CONTEXT)
        usual, why_usual = _USUAL_CONTEXT, "enough for an agent, leaving memory for slots."
        if self._mode != "chat":
            usual, why_usual = _USUAL_FOR_EMBEDDINGS, f"enough for {self._mode}."
        elif chat_purpose(self._facts.stack.settings, self._facts.model) == "editor":
            usual, why_usual = NEEDED_CONTEXT["editor"], "enough for completion in an editor."
        least = padded(self._flags.number("-fitc", 0))
        most, why_most = self._limit_by_rules()
        if most // slots < min(training, max(usual, least)):
            return max(most // slots // CONTEXT_STEP, 1) * CONTEXT_STEP, why_most
        if training <= max(usual, least):
            return training, "the model's training context."
        if least > usual:
            return least, "the least that --fit-ctx allows."
        return usual, why_usual

    def _most_context(self, slots: int, wanted: int) -> tuple[int, Layout]:
        def roomy(tokens: int) -> Layout | None:
            return self.placer.best(self.needs(slots, slots * tokens), Spare.USUAL)

        if layout := roomy(wanted):
            return wanted, layout
        # Whoever lets the engine move layers to the CPU has chosen context over speed.
        least = self._flags.number("-fitc", AGENT_CONTEXT if self._by_engine else LEAST_CONTEXT)
        least = min(padded(max(least, 1)), wanted)
        tokens = largest(range(least, wanted, CONTEXT_STEP), roomy)
        if tokens and (layout := roomy(tokens)):
            return tokens, layout
        return least, self._layout_or_nearest(slots, slots * least)

    def _most_slots(self, per_slot: int, layout: Layout) -> tuple[int, Layout]:
        """A further slot is worth an idle card, but never more experts in RAM."""
        most, _ = self._limit_by_rules()
        for slots in range(min(self._facts.device.auto_slots, most // per_slot), 1, -1):
            needs = self.needs(slots, slots * per_slot)
            if wider := self.placer.on_same_devices(needs, layout) or self.placer.on_more_cards(
                needs, layout
            ):
                return slots, wider
        return 1, layout

    def spares_many_experts(self, better: Layout | None, than: Layout) -> bool:
        return bool(better and than.n_cpu_moe - better.n_cpu_moe > _MANY_LAYERS * than.layers)

    def _on_a_pool(self, slots: int, per_slot: int, layout: Layout) -> Sizing | None:
        """A smaller pool that the slots share, where that keeps many experts on the GPU."""
        total = max(slots * min(per_slot, AGENT_CONTEXT), per_slot)
        if not layout.n_cpu_moe or total == slots * per_slot or self._flags.get("-kvu"):
            return None
        flags = self._flags.copy()
        flags.set(
            flag("-kvu", None, ONEBIT, "The slots share one pool, which leaves the GPU room for experts.")
        )
        sizer = Sizer(self._estimator, flags, self._mode)
        pooled = sizer.placer.best(sizer.needs(slots, total), Spare.USUAL)
        if not (
            pooled and self.spares_many_experts(pooled, layout) and sizer._ruled(slots, total).is_on("-kvu")
        ):
            return None
        why = f"A pool: {per_slot} tokens for each slot would put the experts of {layout.n_cpu_moe} layers in RAM."
        return Sizing(sizer._sized(slots, total, why_context=why), pooled)
