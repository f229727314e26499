"""Grouping a model's tensors by where the engine puts them: with their layer, or where a flag says."""

import re
from collections import Counter
from dataclasses import dataclass, replace

from onebit.engines.llama.planning.flags import Flags
from onebit.errors import UsageError
from onebit.models.facts import MAX_LAYERS, ModelFacts, layer_of
from onebit.plan.kv_cache import trunk_layers

RAM = "CPU"
"""The name of the host's memory among those of devices."""
OVERRIDES = ("-ot", "-cmoe", "-ncmoe", "-ncffn")
"""The flags that put tensors somewhere other than with their layer."""
_LOOKUP_TABLE = "per_layer_token_embd"
_INPUTS = ("token_embd.", "position_embd.", "token_types.", "value_embd.", "masked_embd_")
_REPACKED = ("Q4_0", "Q4_K", "Q2_K", "IQ4_NL", "MXFP4")
_EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"
_DENSE = r"\.ffn_(up|down|gate)\."


@dataclass(frozen=True)
class Weights:
    """Sizes are in bytes."""

    layers: tuple[int, ...]
    """What goes wherever each layer goes, and last the output."""
    experts: tuple[int, ...]
    """Of that, each layer's experts."""
    placed: Counter[str]
    """What goes to a device, or to RAM, wherever its layer is."""
    lookup_table: int
    """Per-layer embeddings, which the engine can read from disk as needed."""
    tied_output: int
    """A model with no output tensor has a second copy of its embeddings, where its output layer is."""
    repacks_tied_output: bool
    """On the CPU, that copy is made only if it is rearranged for speed."""
    expert_layers: frozenset[int]
    expert_layers_placed_in_ram: frozenset[int]
    placed_experts: int
    """Of `placed`, the experts, wherever they are."""
    read_per_token: float
    placed_read_from_ram: float
    """Of what each token reads, the part that flags have put in RAM."""
    largest_expert_tensor: int
    largest_dense_tensor: int

    def scaled(self, factor: float) -> "Weights":
        """About what another quant of the same model would be."""
        return replace(
            self,
            layers=tuple(int(size * factor) for size in self.layers),
            experts=tuple(int(size * factor) for size in self.experts),
            placed=Counter({name: int(size * factor) for name, size in self.placed.items()}),
            tied_output=int(self.tied_output * factor),
        )


def drafts_itself(flags: Flags) -> bool:
    return "draft-mtp" in flags.text("--spec-type") and not flags.get("-md")


def lookup_table_bytes(model: ModelFacts) -> int:
    return sum(tensor.size for tensor in model.tensors if tensor.name.startswith(_LOOKUP_TABLE))


def share_of_experts_in_use(model: ModelFacts) -> float:
    return min(model.number("expert_used_count") / max(model.number("expert_count"), 1), 1) or 1


def group_weights(model: ModelFacts, flags: Flags) -> Weights:
    overrides, is_expert = _overrides(flags), re.compile(_EXPERTS).search
    loaded = model.layers if drafts_itself(flags) else trunk_layers(model)
    in_use = share_of_experts_in_use(model)
    layers, experts = [0] * (model.layers + 1), [0] * (model.layers + 1)
    placed: Counter[str] = Counter()
    expert_layers, expert_layers_in_ram = set(), set()
    largest_expert, largest_dense = 0, 0
    placed_experts, read, read_from_ram = 0, 0.0, 0.0
    for name, _, size in model.tensors:
        layer = layer_of(name)
        if name.startswith(_LOOKUP_TABLE) or (layer is not None and loaded <= layer < model.layers):
            continue
        where = next((device for pattern, device in overrides if pattern.search(name)), None)
        if name.startswith(_INPUTS):
            placed[where or RAM] += size
            continue
        at = model.layers if layer is None else min(layer, model.layers)
        expert = bool(is_expert(name))
        expert_bytes, read_bytes = (size, size * in_use) if expert else (0, size)
        read += read_bytes
        if expert:
            expert_layers.add(at)
        if layer is not None:
            largest_expert = max(largest_expert, expert_bytes)
            largest_dense = max(largest_dense, size - expert_bytes)
        if where is None:
            layers[at] += size
            experts[at] += expert_bytes
            continue
        placed[where] += size
        placed_experts += expert_bytes
        if where == RAM:
            read_from_ram += read_bytes
            if expert:
                expert_layers_in_ram.add(at)

    is_tied = model.role == "chat" and not model.has_tensor("output.weight")
    tied = [tensor for tensor in model.tensors if is_tied and tensor.name == "token_embd.weight"]
    tied_output = sum(tensor.size for tensor in tied)
    return Weights(
        layers=tuple(layers),
        experts=tuple(experts),
        placed=placed,
        lookup_table=lookup_table_bytes(model),
        tied_output=tied_output,
        repacks_tied_output=flags.is_on("--repack", True) and any(each.type in _REPACKED for each in tied),
        expert_layers=frozenset(expert_layers),
        expert_layers_placed_in_ram=frozenset(expert_layers_in_ram),
        placed_experts=placed_experts,
        read_per_token=read + tied_output,
        placed_read_from_ram=read_from_ram,
        largest_expert_tensor=largest_expert,
        largest_dense_tensor=largest_dense,
    )


def _overrides(flags: Flags) -> list[tuple[re.Pattern[str], str]]:
    """Patterns and devices, in the order of the command line. The engine takes the first that matches."""
    found: list[tuple[str, str]] = []
    for each in flags:
        if each.key == "-ot":
            for pattern, _, buffer in (entry.partition("=") for entry in each.value.split(",")):
                found.append((pattern, RAM if buffer.startswith(RAM) or buffer.endswith("_Host") else buffer))
        elif each.key == "-cmoe":
            found.append((_EXPERTS, RAM))
        elif each.key in ("-ncmoe", "-ncffn") and (count := min(flags.number(each.key, 0), MAX_LAYERS)) > 0:
            tensors = _EXPERTS if each.key == "-ncmoe" else _DENSE
            found.append((rf"blk\.({'|'.join(map(str, range(count)))}){tensors}", RAM))
    try:
        return [(re.compile(pattern), device.partition("[")[0]) for pattern, device in found if device]
    except re.error as error:
        raise UsageError(
            f"A pattern of -ot is not a regular expression: {error}.", "Mend the pattern."
        ) from None
