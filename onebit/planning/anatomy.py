"""What each layer of a model keeps for a context, and how large its compute graph's buffers get."""

from dataclasses import dataclass

from onebit.models.facts import ModelFacts
from onebit.models.gguf import TYPES

CONTEXT_STEP = 256
_TYPE_BYTES = {name.lower(): size / block for name, block, size in TYPES.values()}
_F32 = 4

# Of every so many layers the last attends to everything, and the others to a window.
_WINDOW_PERIODS = {
    "gemma2": 2, "gemma3": 6, "gemma3n": 5, "gemma4": 6, "gpt-oss": 2, "cohere2": 4, "exaone4": 4, "olmo2": 4,
}  # fmt: skip
KNOWN = frozenset({
    *_WINDOW_PERIODS, "llama", "mistral3", "qwen2", "qwen2moe", "qwen2vl", "qwen3", "qwen3moe", "qwen3vl",
    "qwen3vlmoe", "qwen35", "qwen35moe", "qwen3next", "gemma", "phi3", "deepseek2", "glm4", "glm4moe",
    "granite", "granitemoe", "smollm3", "seed_oss", "minimax-m2", "command-r", "starcoder2", "mamba",
    "mamba2", "bert", "nomic-bert",
})  # fmt: skip


def padded(tokens: int) -> int:
    return -(-tokens // CONTEXT_STEP) * CONTEXT_STEP


@dataclass(frozen=True)
class Context:
    slots: int
    total: int
    unified: bool
    ubatch: int
    type_k: str = "f16"
    type_v: str = "f16"
    flash_attention: bool = True
    full_window: bool = False
    rollback_steps: int = 0
    """Speculation keeps a copy of the recurrent state for each drafted token."""

    @property
    def streams(self) -> int:
        return 1 if self.unified else self.slots

    @property
    def cells(self) -> int:
        """In one stream, rounded as the engine does."""
        return padded(max(padded(self.total) // self.streams, 1))


@dataclass(frozen=True)
class LayerMemory:
    kv: int = 0
    state: int = 0
    checkpoint: int = 0
    """What one context checkpoint of one slot copies out of this layer."""


def _is_recurrent(model: ModelFacts, layer: int) -> bool:
    if model.get("attention.recurrent_layers") is not None:
        return bool(model.number("attention.recurrent_layers", layer))
    if (
        not model.number("attention.head_count_kv", layer)
        and model.get("attention.head_count_kv") is not None
    ):
        return True
    if model.delta_net and not isinstance(model.get("attention.head_count_kv"), list):
        return (layer + 1) % (model.number("full_attention_interval") or 4) != 0
    return not model.number("attention.head_count")


def _state_bytes(model: ModelFacts) -> int:
    history = max(model.number("ssm.conv_kernel") - 1, 0)
    if head := model.number("kda.head_dim"):
        inner = head * model.number("attention.head_count")
        return (3 * (history or 3) * inner + head * inner) * _F32
    if cache := model.number("shortconv.l_cache"):
        return model.number("embedding_length") * (cache - 1) * _F32
    inner, size = model.number("ssm.inner_size"), model.number("ssm.state_size")
    return (history * (inner + 2 * model.number("ssm.group_count") * size) + size * inner) * _F32


def _window(model: ModelFacts, layer: int) -> int:
    """0 for a layer that attends to everything. An unknown pattern counts as that, which is the larger."""
    window, pattern = model.number("attention.sliding_window"), model.get("attention.sliding_window_pattern")
    if isinstance(pattern, list):
        return window if model.number("attention.sliding_window_pattern", layer) else 0
    if model.architecture not in _WINDOW_PERIODS:
        return 0
    period = model.number("attention.sliding_window_pattern") or _WINDOW_PERIODS[model.architecture]
    return window if (layer + 1) % period else 0


def _token_bytes(model: ModelFacts, layer: int, context: Context, windowed: bool) -> float:
    heads = model.number("attention.head_count", layer)
    kv_heads = model.number("attention.head_count_kv", layer) or heads
    key, value = (
        (windowed and model.number(f"attention.{half}_length_swa"))
        or model.number(f"attention.{half}_length")
        or model.number("embedding_length") // max(heads, 1)
        for half in ("key", "value")
    )
    if model.number("attention.key_length_mla"):
        value = 0  # Values are a view of the latent key.
    key_bytes, value_bytes = _TYPE_BYTES.get(context.type_k, 2), _TYPE_BYTES.get(context.type_v, 2)
    return (
        kv_heads * (key * key_bytes + value * value_bytes)
        + model.number("attention.indexer.key_length") * key_bytes
    )


def layer_memory(model: ModelFacts, layer: int, context: Context) -> LayerMemory:
    """For a layer of the trunk, or for an MTP layer, which always attends."""
    trunk = model.layers - model.number("nextn_predict_layers")
    if model.get("attention.causal") is False and model.architecture != "dflash":
        return LayerMemory()
    if layer < trunk and _is_recurrent(model, layer):
        state = _state_bytes(model)
        return LayerMemory(state=state * context.slots * (1 + context.rollback_steps), checkpoint=state)
    if trunk - model.number("attention.shared_kv_layers") <= layer < trunk:
        return LayerMemory()
    window = _window(model, layer)
    token, cells = _token_bytes(model, layer, context, bool(window)), context.cells
    if not window or context.full_window:
        return LayerMemory(kv=int(token * cells) * context.streams)
    cells = padded(min(cells, window * (context.slots if context.unified else 1) + context.ubatch))
    return LayerMemory(kv=int(token * cells) * context.streams, checkpoint=int(token * window))


def compute_bytes(model: ModelFacts, context: Context) -> int:
    """An upper bound. Buffers are reused along the graph, so the widest step counts, and not their sum."""
    tokens = min(context.ubatch, context.cells * context.streams)
    width, heads = model.number("embedding_length"), model.number("attention.head_count")
    experts = model.number("expert_used_count")
    expert_width = model.number("expert_feed_forward_length") or model.number("feed_forward_length")
    feed_forward = max(3 * model.number("feed_forward_length"), experts * (3 * expert_width + 2 * width))
    attention = 4 * heads * model.number("attention.key_length") + 12 * model.number("ssm.inner_size")
    if not context.flash_attention:
        attention += (heads + 1) * context.cells
    masks = context.cells * (2 if model.number("attention.sliding_window") else 1)
    per_token = max(model.vocabulary_size, masks + max(feed_forward, attention)) + 8 * width
    spare_states = 4 * _state_bytes(model) * context.slots
    return tokens * per_token * _F32 + spare_states + (16 << 20)
