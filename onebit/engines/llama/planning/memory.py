"""The memory estimate: the most that a running server takes in each pool, with its caches full."""

import copy
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from onebit.config.values import GIB, MIB
from onebit.engines.llama.planning import vision
from onebit.engines.llama.planning.facts import Facts
from onebit.engines.llama.planning.flags import DEFAULT_BATCH, DEFAULT_UBATCH, Flags
from onebit.engines.llama.planning.layout import ON_HOST, Layout, engine_layout
from onebit.engines.llama.planning.weights import (
    OVERRIDES,
    RAM,
    Weights,
    drafts_itself,
    group_weights,
    share_of_experts_in_use,
)
from onebit.models.facts import ModelFacts
from onebit.plan import compute
from onebit.plan.kv_cache import ContextParams, LayerCache, LayerMemory, layer_cache, trunk_layers
from onebit.plan.placement import Placement
from onebit.plan.pools import Demand, Memory, fill_pools
from onebit.plan.values import Parking

LAZY_ABOVE = 4 * GIB
"""The engine reads a lookup table from disk by itself only if it is larger than this."""
_PARTS = ("weights", "kv", "state", "compute", "draft", "projector", "expert_cache", "overhead")
_ENGINE_CHECKPOINTS = 32
_WIDEST_NGRAM_DRAFT = 64
_NGRAM_TABLE = 16 * MIB

Item = tuple[str, int, int]
"""One of `_PARTS`, the index of the device that holds it, and its size."""


def context_of(flags: Flags) -> ContextParams:
    types, slots = flags.text("--spec-type"), flags.number("-np", 1)
    drafted = flags.number("--spec-draft-n-max", 0)
    widest = max(drafted, _WIDEST_NGRAM_DRAFT if "ngram" in types else 0)
    return ContextParams(
        slots=slots,
        total=flags.number("-c", 0),
        kv_unified=flags.is_on("-kvu"),
        ubatch=min(flags.number("-ub", DEFAULT_UBATCH), flags.number("-b", DEFAULT_BATCH)),
        type_k=flags.text("-ctk", "f16"),
        type_v=flags.text("-ctv", "f16"),
        flash_attention=flags.text("-fa") != "off",
        swa_full=flags.is_on("--swa-full"),
        rollback_steps=drafted if re.search("draft-(?!simple)", types) else 0,
        outputs=slots * (1 + widest),
    )


def maps_the_model(flags: Flags, layout: Layout) -> bool:
    """On an integrated GPU the engine does not map the file unless it is told to."""
    load_mode = flags.text("--load-mode", "auto")
    return load_mode.startswith("mmap") or (load_mode == "auto" and not layout.has_integrated_gpu)


class Estimator:
    """Holds the sizes that do not depend on the context, since the planner tries many contexts."""

    def __init__(self, facts: Facts, flags: Flags) -> None:
        model = facts.model
        self.facts = facts
        self.weights = group_weights(model, flags)
        self.layout = engine_layout(facts.accelerators, flags, model.layers + 1)
        self.caches = [layer_cache(model, at) for at in range(trunk_layers(model))]
        own_head = model if drafts_itself(flags) else None
        self.draft = facts.draft if flags.get("-md") else own_head
        self.draft_caches = _draft_caches(self.draft, flags) if self.draft else []

    def with_layout(self, layout: Layout) -> "Estimator":
        other = copy.copy(self)
        other.layout = layout
        return other

    def with_weights(self, weights: Weights) -> "Estimator":
        other = copy.copy(self)
        other.weights = weights
        return other

    def estimate(self, flags: Flags, parked: int = 0) -> Memory:
        """`parked` is the host memory for parked conversations, which onebit holds beside the engine."""
        return MemoryNeeds(self, flags).memory(self.layout, parked)

    def saved_state(self, flags: Flags) -> Parking:
        return MemoryNeeds(self, flags).saved_state

    @property
    def placement(self) -> Placement:
        weights, layout = self.weights, self.layout
        idle = 1 - share_of_experts_in_use(self.facts.model)
        from_ram, in_ram = weights.placed_read_from_ram, 0
        for layer, place in enumerate(layout.device_of_layer):
            experts = weights.experts[layer]
            if place == ON_HOST:
                from_ram += weights.layers[layer] - experts * idle
            elif experts and layer < layout.n_cpu_moe:
                from_ram += experts * (1 - idle)
                in_ram += 1
            elif layer in weights.expert_layers_placed_in_ram:
                in_ram += 1
        share = round(min(from_ram / max(weights.read_per_token, 1), 1), 4) if layout.in_use else 1.0
        integrated = bool(layout.devices) and all(each.integrated for each in layout.devices)
        return Placement(layout.layers, layout.split, len(weights.expert_layers), in_ram, share, integrated)


def _draft_caches(draft: ModelFacts, flags: Flags) -> list[LayerCache]:
    """Of a model with an MTP head, only the head drafts."""
    only_head = "draft-mtp" in flags.text("--spec-type")
    first = min(trunk_layers(draft), draft.layers - 1) if only_head else 0
    return [layer_cache(draft, at) for at in range(max(first, 0), draft.layers)]


def _memories(caches: list[LayerCache], context: ContextParams) -> list[LayerMemory]:
    by_kind = {cache: cache.memory(context) for cache in set(caches)}
    return [by_kind[cache] for cache in caches]


class MemoryNeeds:
    """What one choice of context and slots takes, under any layout."""

    def __init__(self, estimator: Estimator, flags: Flags) -> None:
        facts = estimator.facts
        self._estimator, self._facts, self._flags = estimator, facts, flags
        self.weights = estimator.weights
        self._generates = not (flags.get("--embedding") or flags.get("--reranking"))
        self._context = self._with_outputs(context_of(flags))
        self._caches = _memories(estimator.caches, self._context)
        self._caches_stay_in_ram = not flags.is_on("-kvo", True)
        self._compute = compute.compute_buffers(facts.model, self._context)
        self._draft_context = replace(
            self._context,
            type_k=flags.text("--spec-draft-type-k", "f16"),
            type_v=flags.text("--spec-draft-type-v", "f16"),
            rollback_steps=0,
        )
        self._draft_caches = _memories(estimator.draft_caches, self._draft_context)

    def _with_outputs(self, context: ContextParams) -> ContextParams:
        """Engines from before --load-mode reserve logits for a whole micro-batch."""
        if not self._facts.engine.accepts("--load-mode") or self._flags.text("--pooling") == "none":
            return replace(context, outputs=context.ubatch)
        return context if self._generates else replace(context, outputs=0)

    @cached_property
    def context_bytes(self) -> int:
        """What the devices hold for the context alone."""
        return sum(each.kv + each.state for each in (*self._caches, *self._draft_caches))

    @cached_property
    def saved_state(self) -> Parking:
        """The sizes of one sequence's state once it is saved out of its slot. A draft's is part of it."""
        layers = (*self._caches, *self._draft_caches)
        can_rewind = not any(each.checkpoint for each in self._caches)
        fixed = 0 if can_rewind else sum(each.checkpoint for each in layers)
        kept = max(self._flags.number("--ctx-checkpoints", _ENGINE_CHECKPOINTS), 0) if self._generates else 0
        per_token = round(sum(each.per_token for each in layers))
        return Parking(
            token_bytes=per_token,
            fixed_bytes=fixed,
            checkpoint_bytes=fixed * kept,
            checkpoint_before_end=self._context.ubatch + 4,
        )

    @cached_property
    def checkpoints(self) -> int:
        """A slot that speculates keeps one more, to go back to when a draft is wrong."""
        recurrent = any(each.state for each in (*self._caches, *self._draft_caches))
        per_slot = self.saved_state.checkpoint_bytes
        if recurrent and re.search("ngram|draft-simple", self._flags.text("--spec-type")):
            per_slot += self.saved_state.fixed_bytes
        return per_slot * self._context.slots

    def layer_sizes(self, n_cpu_moe: int) -> list[int]:
        """What each layer, and last the output, takes of the device that holds it."""
        sizes = list(self.weights.layers)
        for layer, experts in enumerate(self.weights.experts[:n_cpu_moe]):
            sizes[layer] -= experts
        if not self._caches_stay_in_ram:
            for layer, cache in enumerate(self._caches):
                sizes[layer] += cache.kv + cache.state
        sizes[-1] += self.weights.tied_output
        return sizes

    def _layers(self, layout: Layout) -> Iterator[Item]:
        weights, places = self.weights, layout.device_of_layer
        for layer, place in enumerate(places):
            moved = weights.experts[layer] if layer < layout.n_cpu_moe else 0
            yield "weights", place, weights.layers[layer] - moved
            yield "weights", ON_HOST, moved
        for place, cache in zip(places, self._caches, strict=False):
            yield "kv", ON_HOST if self._caches_stay_in_ram else place, cache.kv
            yield "state", ON_HOST if self._caches_stay_in_ram else place, cache.state
        if places[-1] != ON_HOST or weights.repacks_tied_output:
            yield "weights", places[-1], weights.tied_output

    def beside_layers(self, layout: Layout) -> Iterator[Item]:
        """Everything but the layers' own weights and caches."""
        for device, size in self.weights.placed.items():
            yield "weights", ON_HOST if device == RAM else layout.index_of(device), size
        yield "weights", ON_HOST, self.weights.lookup_table - self._lazily_read_bytes(layout)
        yield from self._working_memory(layout)
        yield from self._draft(layout)
        yield from self._projector(layout)
        if layout.n_cpu_moe or self.weights.expert_layers_placed_in_ram:
            cache = max(self._flags.number("--moe-cache-mib", 0), 0) * MIB
            for place in layout.in_use:
                yield "expert_cache", place, cache * layout.split[place] // sum(layout.split)

    def _lazily_read_bytes(self, layout: Layout) -> int:
        """On an integrated GPU the engine neither maps the model nor reads lazily unless it is told to."""
        flags, table = self._flags, self.weights.lookup_table
        mapped, lazy_mode = maps_the_model(flags, layout), flags.text("--lazy-mode", "auto")
        if not self._facts.engine.accepts("--lazy-mode"):
            return table if table > LAZY_ABOVE and mapped and "mlock" not in flags.text("--load-mode") else 0
        by_itself = lazy_mode == "auto" and table > LAZY_ABOVE and (mapped or not layout.has_integrated_gpu)
        return table if lazy_mode.startswith("on") or by_itself else 0

    def _working_memory(self, layout: Layout) -> Iterator[Item]:
        model, flags, buffers = self._facts.model, self._flags, self._compute
        local = [at for at in layout.in_use if not layout.devices[at].worker]
        output_device = layout.device_of_layer[-1]
        cpu_computes = layout.device_of_layer[0] == ON_HOST or self._caches_stay_in_ram
        overridden = layout.n_cpu_moe or any(flags.get(key) for key in OVERRIDES)
        on_local_gpus = len(local) > 1 and len(local) == len(layout.devices)
        is_pipeline = on_local_gpus and not cpu_computes and not overridden
        copies = compute.PIPELINE_COPIES if is_pipeline else 1
        for place in layout.in_use:
            yield "compute", place, buffers.on_device(has_output=place == output_device, copies=copies)
            yield "overhead", place, compute.driver_bytes(model, buffers)
        if local and flags.is_on("--op-offload", True):
            yield "compute", local[0], self._op_offload_bytes(layout)
        on_host = buffers.staged_on_host(copies) if layout.in_use else 0
        if cpu_computes:
            own = buffers.on_device(has_output=output_device == ON_HOST) + buffers.embeddings
            on_host = max(on_host, own)
        yield "compute", ON_HOST, on_host + buffers.results
        yield "overhead", ON_HOST, compute.PROGRAM + compute.bookkeeping_bytes(model, self._context)
        if local:
            yield "overhead", ON_HOST, compute.driver_bytes_on_host(model)
        if "ngram-mod" in flags.text("--spec-type"):
            yield "overhead", ON_HOST, _NGRAM_TABLE

    def _op_offload_bytes(self, layout: Layout) -> int:
        """For a long prompt the first GPU does the CPU's work too, and copies in a tensor at a time."""
        weights = self.weights
        if layout.device_of_layer[0] == ON_HOST:
            cache = max((each.kv for each in self._caches), default=0) // self._context.streams
            return max(weights.largest_expert_tensor, weights.largest_dense_tensor) + cache * 3 // 2
        if layout.n_cpu_moe or weights.expert_layers_placed_in_ram:
            return weights.largest_expert_tensor
        return weights.largest_dense_tensor if weights.placed_read_from_ram else 0

    def _draft(self, layout: Layout) -> Iterator[Item]:
        draft, flags = self._estimator.draft, self._flags
        if not draft:
            return
        named = flags.text("--spec-draft-device")
        places = [layout.index_of(each) for each in named.split(",")] if named else [layout.draft_device]
        if flags.text("--spec-draft-ngl") == "0":
            places = [ON_HOST]
        buffers = compute.compute_buffers(draft, self._draft_context)
        caches = sum(each.kv + each.state for each in self._draft_caches)
        own_file = draft is not self._facts.model
        embeddings = sum(each.size for each in draft.tensors if own_file and each.name == "token_embd.weight")
        weights = draft.size - embeddings if own_file else 0
        if places != [ON_HOST] and not draft.has_tensor("output.weight"):
            weights += embeddings
        for place in places:
            yield "draft", place, (weights + caches) // len(places) + buffers.on_device(has_output=True)
        staged = 0 if places == [ON_HOST] else buffers.staged_on_host()
        yield "draft", ON_HOST, embeddings + buffers.results + staged
        if own_file:
            yield "draft", ON_HOST, compute.bookkeeping_bytes(draft, self._draft_context)

    def _projector(self, layout: Layout) -> Iterator[Item]:
        """Unless it is told otherwise, the engine puts it on the first of its devices."""
        projector, flags = self._facts.projector, self._flags
        if not projector:
            return
        if named := flags.text("--mmproj-device"):
            place = layout.index_of(named)
        else:
            place = 0 if layout.devices and flags.is_on("--mmproj-offload", True) else ON_HOST
        yield "projector", place, projector.size + vision.encoder_bytes(projector, flags)
        if place != ON_HOST:
            yield "overhead", place, vision.KERNELS
        yield "projector", ON_HOST, vision.image_bytes(projector, flags)

    def memory(self, layout: Layout, parked: int = 0) -> Memory:
        parts, placed = dict.fromkeys(_PARTS, 0), Counter[int]()
        for part, place, size in (*self._layers(layout), *self.beside_layers(layout)):
            parts[part] += size
            placed[place] += size
        prompt_cache = max(self._flags.number("--cache-ram", 0), 0) * MIB + parked
        devices = tuple((device, placed[at]) for at, device in enumerate(layout.devices))
        demand = Demand(placed[ON_HOST] + prompt_cache + self.checkpoints, devices)
        pools = fill_pools([demand], self._facts.machine.ram_total)
        return Memory(parts, prompt_cache, self.checkpoints, self._lazily_read_bytes(layout), demand, pools)
