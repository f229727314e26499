"""The memory estimate: where each tensor and each layer's cache lands, summed by pool."""

import re
from bisect import bisect_right
from collections import Counter
from dataclasses import replace
from itertools import accumulate

from onebit.config.values import GIB, MIB
from onebit.errors import UsageError
from onebit.models.facts import ModelFacts, layer_of
from onebit.planning.anatomy import Context, compute_bytes, layer_memory
from onebit.planning.facts import Facts
from onebit.planning.flags import Flags
from onebit.planning.pools import Demand, Memory, fill_pools

_HOST = -1
_LOOKUP_TABLE = "per_layer_token_embd"
_INPUTS = ("token_embd", "position_embd", "token_types", _LOOKUP_TABLE)
_REPACKED = ("Q4_0", "Q4_K", "Q2_K", "IQ4_NL", "MXFP4")
_LAZY_ABOVE = 4 * GIB
_EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"
_DENSE = r"\.ffn_(up|down|gate)\."
_PROJECTOR_COMPUTE = 512 * MIB


def context_of(flags: Flags) -> Context:
    total = flags.number("-c", 0)
    rolls_back = re.search("draft-(?!simple)", flags.text("--spec-type"))
    return Context(
        slots=flags.number("-np", 1),
        total=total,
        unified=flags.is_on("-kvu"),
        ubatch=min(flags.number("-ub", 512), flags.number("-b", 2048)),
        type_k=flags.text("-ctk", "f16"),
        type_v=flags.text("-ctv", "f16"),
        flash_attention=flags.text("-fa") != "off",
        full_window=flags.is_on("--swa-full"),
        rollback_steps=flags.number("--spec-draft-n-max", 0) if rolls_back else 0,
    )


class Estimator:
    """Places the weights once, since the planner then tries many contexts."""

    def __init__(self, facts: Facts, flags: Flags) -> None:
        self._facts, self._model = facts, facts.model
        self._places = self._place_layers(flags)
        self._weights, self._paged = self._place_weights(flags)

    def _place_layers(self, flags: Flags) -> list[int]:
        """Each layer's accelerator by index, and last the output's. The engine offloads from the end."""
        count, devices = self._model.layers + 1, self._facts.accelerators
        asked = flags.number("-ngl", count)
        offloaded = min(count if asked < 0 else asked, count) if devices else 0
        shares = [float(each) for each in re.findall(r"\d+(?:\.\d+)?", flags.text("-ts"))][: len(devices)]
        edges = list(accumulate(shares if any(shares) else [each.capacity or 1 for each in devices]))
        on_devices = [
            min(bisect_right(edges, at / offloaded * edges[-1]), len(edges) - 1) for at in range(offloaded)
        ]
        return [_HOST] * (count - offloaded) + on_devices

    def _place_weights(self, flags: Flags) -> tuple[Counter[int], int]:
        model, kept = self._model, _kept_on_cpu(flags)
        mapped = flags.text("--load-mode", "auto") in ("auto", "mmap")
        lazy = flags.text("--lazy-mode", "auto" if self._facts.engine.accepts("--lazy-mode") else "off")
        trunk = model.layers - (0 if self._drafts_itself(flags) else model.number("nextn_predict_layers"))
        weights: Counter[int] = Counter()
        paged = 0
        for name, _, size in model.tensors:
            layer = layer_of(name)
            if name.startswith(_LOOKUP_TABLE) and (
                lazy.startswith("on") or (size > _LAZY_ABOVE and (mapped or lazy == "auto"))
            ):
                paged += size
            elif name.startswith(_INPUTS) or any(pattern.search(name) for pattern in kept):
                weights[_HOST] += size
            elif layer is None or not trunk <= layer < model.layers:
                weights[self._places[-1 if layer is None else min(layer, model.layers)]] += size
        if model.role == "chat" and not model.has_tensor("output.weight"):
            # A tied output layer is a second copy of the embeddings, on the GPU or repacked for the CPU.
            place, repacked = self._places[-1], _REPACKED if flags.is_on("--repack", True) else ()
            embeddings = (t for t in model.tensors if t.name == "token_embd.weight")
            weights[place] += sum(t.size for t in embeddings if place != _HOST or t.type in repacked)
        return weights, paged

    @staticmethod
    def _drafts_itself(flags: Flags) -> bool:
        return "draft-mtp" in flags.text("--spec-type") and not flags.get("-md")

    def estimate(self, flags: Flags) -> Memory:
        facts, model, context = self._facts, self._model, context_of(flags)
        placed = self._weights.copy()
        parts = dict.fromkeys(("weights", "kv", "state", "compute", "draft", "projector"), 0)
        parts["weights"] = placed.total()

        def add(part: str, place: int, size: int) -> None:
            parts[part] += size
            placed[place] += size

        checkpoint, trunk = 0, model.layers - model.number("nextn_predict_layers")
        for layer in range(trunk):
            memory = layer_memory(model, layer, context)
            place = self._places[layer] if flags.is_on("-kvo", True) else _HOST
            add("kv", place, memory.kv)
            add("state", place, memory.state)
            checkpoint += memory.checkpoint
        for place in set(self._places) - {_HOST} or {_HOST}:
            add("compute", place, compute_bytes(model, context))
        main = self._places[-1]
        if main != _HOST:
            # The host stages each batch's embeddings and attention mask.
            add("compute", _HOST, context.ubatch * 4 * (2 * model.number("embedding_length") + context.cells))
        if facts.draft and flags.get("-md"):
            on_cpu = flags.text("--spec-draft-ngl") == "0" or flags.text("--spec-draft-device") == "none"
            add(
                "draft",
                _HOST if on_cpu else main,
                facts.draft.size + _draft_context(facts.draft, context, flags),
            )
        elif self._drafts_itself(flags):
            add("draft", main, _draft_context(model, context, flags))
        if facts.projector:
            place = main if flags.is_on("--mmproj-offload", True) else _HOST
            add("projector", place, facts.projector.size + _PROJECTOR_COMPUTE)

        prompt_cache = max(flags.number("--cache-ram", 0), 0) * MIB
        checkpoints = checkpoint * context.slots * self._checkpoints_a_slot(flags, context)
        devices = tuple((device, placed[at]) for at, device in enumerate(facts.accelerators))
        demand = Demand(placed[_HOST] + prompt_cache + checkpoints, devices)
        return Memory(
            parts,
            prompt_cache,
            checkpoints,
            self._paged,
            demand,
            fill_pools([demand], facts.machine.ram_total),
        )

    def _checkpoints_a_slot(self, flags: Flags, context: Context) -> int:
        most = max(flags.number("--ctx-checkpoints", 32), 0)
        spaced = self._facts.engine.accepts("--checkpoint-min-step")
        step = flags.number("--checkpoint-min-step", 8192 if spaced else 0)
        return min(most, context.total // context.slots // step + 2) if step > 0 else most


def _draft_context(draft: ModelFacts, context: Context, flags: Flags) -> int:
    own = replace(
        context,
        type_k=flags.text("--spec-draft-type-k", "f16"),
        type_v=flags.text("--spec-draft-type-v", "f16"),
        rollback_steps=0,
    )
    mtp = "draft-mtp" in flags.text("--spec-type")
    first = max(draft.layers - (draft.number("nextn_predict_layers") or 1), 0) if mtp else 0
    layers = [layer_memory(draft, layer, own) for layer in range(first, draft.layers)]
    return sum(each.kv + each.state for each in layers) + compute_bytes(
        draft, replace(own, ubatch=min(own.ubatch, 512))
    )


def _kept_on_cpu(flags: Flags) -> list[re.Pattern[str]]:
    entries = (entry.rpartition("=") for entry in flags.text("-ot").split(","))
    patterns = [
        pattern for pattern, _, buffer in entries if buffer.startswith("CPU") or buffer.endswith("_Host")
    ]
    if flags.is_on("-cmoe"):
        patterns.append(_EXPERTS)
    for key, tensors in (("-ncmoe", _EXPERTS), ("-ncffn", _DENSE)):
        if (count := min(flags.number(key, 0), 1024)) > 0:
            patterns.append(rf"blk\.({'|'.join(map(str, range(count)))}){tensors}")
    try:
        return [re.compile(pattern) for pattern in patterns]
    except re.error as error:
        raise UsageError(
            f"A pattern of -ot is not a regular expression: {error}.", "Mend the pattern."
        ) from None
