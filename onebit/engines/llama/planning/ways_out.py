"""What to tell a user whose model does not fit, or fits only a short context. Only ways that fit are named."""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace

from onebit.config.layers import DEFAULT, Origin
from onebit.config.values import GIB
from onebit.engines.llama.planning.apply_rules import apply_rules
from onebit.engines.llama.planning.environment import environment_for
from onebit.engines.llama.planning.flags import Flags, flag
from onebit.engines.llama.planning.memory import Estimator
from onebit.engines.llama.planning.placing import Spare
from onebit.engines.llama.planning.sizing import Sizer, Sizing, largest
from onebit.engines.llama.planning.weights import OVERRIDES
from onebit.errors import RefusedError
from onebit.host.machine import advised_gtt, how_to_raise_gtt
from onebit.models.folders import repository_name
from onebit.plan.kv_cache import CONTEXT_STEP
from onebit.plan.pools import Memory
from onebit.plan.purposes import AGENT_CONTEXT, LEAST_CONTEXT
from onebit.plan.values import Notice

_PLACEMENT_FLAGS = ("-ngl", "-ts", "-sm", "-mg", *OVERRIDES)
_OWN_CHOICES = (Origin.ONEBIT, Origin.DEVICE_PROFILE)
_QUANTIZED_CACHE = {"-ctk": "q8_0", "-ctv": "q8_0"}
_SMALLEST_QUANT_PERCENT = 25


class WaysOut:
    def __init__(self, estimator: Estimator, flags: Flags, mode: str, sizing: Sizing) -> None:
        """`flags` are those from before the sizing."""
        self._estimator, self._facts, self._flags, self._mode = estimator, estimator.facts, flags, mode
        self._sizing = sizing
        self._slots, self._total = sizing.flags.number("-np", 1), sizing.flags.number("-c", 0)
        if sizing.wanted_per_slot:
            self._total = self._slots * min(sizing.wanted_per_slot, AGENT_CONTEXT)

    def refusal(self, memory: Memory) -> RefusedError:
        ways = [
            *self._keeping_context(),
            *self._fuller_gpu(),
            *self._less_context(),
            *self._smaller_or_slower(),
        ]
        ways += ["Add machines with --rpc.", "--no-memory-check starts it anyway."]
        sums = f"The sums, for {self._sizing.flags.number('-c', 0)} tokens of context: {memory.sums}."
        message = f"{self._facts.name} does not fit in memory: it needs {memory.overfull_pools}. {sums}"
        return RefusedError(message, _listed(ways))

    def held_back_by_gtt(self) -> Notice | None:
        """For an integrated GPU that would hold the whole model, or more slots, if it might use more of RAM."""
        in_ram = self._sizing.layout.n_cpu_moe
        could_widen = self._slots < self._facts.device.auto_slots and not self._flags.get("-np")
        if not (in_ram or could_widen) or not (larger := self._with_advised_gtt()):
            return None
        estimator, how = larger
        better = self._sizer({}, estimator).choose()
        if in_ram and not better.layout.n_cpu_moe:
            message = "Some experts run on the CPU only because the kernel keeps the GPU to part of RAM."
            return Notice("gtt-limit", message, f"To run all of the model on the GPU, {how}.")
        if (slots := better.flags.number("-np", 1)) > self._slots:
            message = f"The kernel keeps the GPU to part of RAM, so only {self._slots} of {slots} slots fit."
            return Notice("gtt-limit", message, f"For all of them, {how}.")
        return None

    def experts_held_back_by_cache(self) -> Notice | None:
        """A smaller cache type changes answers, so it is only named."""
        layout = self._sizing.layout
        if not (layout.n_cpu_moe and self._may_quantize_cache()):
            return None
        sizer = self._sizer(_QUANTIZED_CACHE)
        smaller = sizer.choose().layout
        if not sizer.spares_many_experts(smaller, layout):
            return None
        message = (
            f"The experts of {layout.n_cpu_moe} layers are in RAM, to leave the GPU room for the KV cache."
        )
        left = f"those of {smaller.n_cpu_moe}" if smaller.n_cpu_moe else "none"
        hint = f"With --cache-type q8_0, at a small loss of accuracy, {left} would be."
        return Notice("cache-crowds-experts", message, hint)

    def small_context(self) -> Notice | None:
        per_slot = self._sizing.flags.number("-c", 0) // self._slots
        if self._mode != "chat" or not self._sizing.wanted_per_slot or self._slots * per_slot >= self._total:
            return None
        message = f"Only {per_slot} tokens of context fit in a slot. That is too little for a coding agent."
        if self._flags.get("-fitc"):
            return Notice("small-context", message, f"Raise --fit-ctx to {AGENT_CONTEXT}.")
        ways = [*self._keeping_context(), *self._fewer_slots(), *self._smaller_or_slower()]
        return Notice("small-context", message, _listed(ways or ["Take a smaller model."]))

    def _flags_with(self, changes: Mapping[str, object]) -> Flags:
        """A change of None removes its flag."""
        flags = self._flags.copy()
        for name, value in changes.items():
            flags.remove(name)
            if value is not None:
                flags.set(flag(name, value, DEFAULT, ""))
        return flags

    def _sizer(self, changes: Mapping[str, object], estimator: Estimator | None = None) -> Sizer:
        return Sizer(estimator or self._estimator, self._flags_with(changes), self._mode)

    def _fits(self, changes: Mapping[str, object], estimator: Estimator | None = None) -> bool:
        """A context that onebit chooses must also leave its usual memory spare."""
        sizer = self._sizer(changes, estimator)
        if self._sizing.wanted_per_slot:
            return bool(sizer.placer.best(sizer.needs(self._slots, self._total), Spare.USUAL))
        return bool(sizer.layout_for(self._slots, self._total))

    def _with_advised_gtt(self) -> tuple[Estimator, str] | None:
        """The same launch once an integrated GPU may use most of RAM, and how to allow that."""
        facts, ram = self._facts, self._facts.machine.ram_total
        if not ram:
            return None
        larger = tuple(
            replace(each, gtt=max(each.gtt, advised_gtt(ram))) if each.gtt and each.gpu else each
            for each in facts.accelerators
        )
        if larger == facts.accelerators:
            return None
        return Estimator(replace(facts, accelerators=larger), self._flags), how_to_raise_gtt(ram)

    def _keeping_context(self) -> Iterator[str]:
        facts, flags = self._facts, self._flags
        given = filter(None, map(flags.get, _PLACEMENT_FLAGS))
        placing = [each for each in given if each.source.origin not in _OWN_CHOICES]
        if placing and facts.accelerators:
            removed = dict.fromkeys(each.key for each in placing)
            if self._fits(removed, Estimator(facts, self._flags_with(removed))):
                named = " and ".join(f"{each.spelling} (from {each.source})" for each in placing)
                yield f"Leave out {named}, and onebit places it."
        if facts.other_gpus and not placing:
            every = replace(
                facts, accelerators=(*facts.accelerators, *facts.other_gpus), may_choose_gpus=False
            )
            if self._fits({}, Estimator(every, flags)):
                built = ", with an engine built for each card's --gfx" if facts.device.name == "hip" else ""
                yield f"Use every card: --gpu all{built}."
        if larger := self._with_advised_gtt():
            estimator, how = larger
            if self._fits({}, estimator):
                yield f"Let the GPU use more of RAM: {how}."
        if flags.number("--cache-ram", 0) > 0 and self._fits({"--cache-ram": 0}):
            yield "Keep no prompts in RAM: --cache-ram 0."
        if self._may_quantize_cache() and self._fits(_QUANTIZED_CACHE):
            yield "Halve the KV cache, at a small loss of accuracy: --cache-type q8_0."

    def _fuller_gpu(self) -> Iterator[str]:
        """Where RAM is what is short, a few more experts may fit in what the GPU was to keep spare."""
        in_ram = self._sizing.layout.n_cpu_moe
        for count in range(in_ram - 1, max(in_ram - 5, 0), -1):
            changes = {"-ncmoe": count}
            if self._fits(changes, Estimator(self._facts, self._flags_with(changes))):
                yield f"Leave the GPU less to spare: -- --n-cpu-moe {count}."
                return

    def _may_quantize_cache(self) -> bool:
        if self._flags.text("-fa") == "off" or self._flags.text("-ctk", "f16") != "f16":
            return False
        try:
            apply_rules(self._facts, self._flags_with(_QUANTIZED_CACHE), environment_for(self._facts))
        except RefusedError:
            return False
        return True

    def _fewer_slots(self) -> Iterator[str]:
        per_slot = self._total // self._slots

        def fits(slots: int) -> object:
            return self._sizer({"-np": slots}).layout_for(slots, slots * per_slot)

        if slots := largest(range(1, self._slots), fits):
            yield f"Serve fewer at once: --parallel {slots} -c {slots * per_slot}."

    def _less_context(self) -> Iterator[str]:
        yield from self._fewer_slots()
        sizer, step = self._sizer({}), CONTEXT_STEP * self._slots
        totals = range(LEAST_CONTEXT * self._slots, self._total, step)
        if total := largest(totals, lambda tokens: sizer.layout_for(self._slots, tokens)):
            yield f"The largest context that fits is -c {total} with --parallel {self._slots}."

    def _smaller_or_slower(self) -> Iterator[str]:
        weights, model = self._estimator.weights, self._facts.model

        def fits(percent: int) -> bool:
            return self._fits({}, self._estimator.with_weights(weights.scaled(percent / 100)))

        if percent := largest(range(1, 100), fits):
            size = ((model.size - weights.lookup_table) * percent / 100 + weights.lookup_table) / GIB
            quant = f"quant (`onebit pull {shlex.quote(repository_name(model.path) or 'OWNER/REPO')} --list`)"
            smaller = quant if percent >= _SMALLEST_QUANT_PERCENT else "model"
            gib = int(size * 10) / 10
            yield f"Weights of up to {gib} GiB would fit with {self._total} tokens: take a smaller {smaller}."
        sizer = self._sizer({"-ncmoe": 0})
        layout = sizer.placer.with_layers_on_cpu(sizer.needs(self._slots, self._total), Spare.USUAL)
        if layout and layout.devices and sum(layout.split) < layout.layers:
            yield f"With part of it on the CPU, and so much slower, it fits with --gpu-layers {sum(layout.split)}."


def _listed(ways: list[str]) -> str:
    return ways[0] if len(ways) == 1 else "\n".join(["Ways out, best first:", *(f"- {way}" for way in ways)])
