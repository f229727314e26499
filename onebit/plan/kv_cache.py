"""What each layer of a model keeps for a context: attention's keys and values, and recurrent states."""

from dataclasses import dataclass

from onebit.models.facts import GEMMA4_ASSISTANT, ModelFacts
from onebit.models.gguf import TYPES
from onebit.plan import architectures

CONTEXT_STEP = 256
F32 = 4
_TYPE_BYTES = {name.lower(): size / block for name, block, size in TYPES.values()}
_OVERLAPPING_RATIO = 4


def padded(tokens: int) -> int:
    """Rounds up as the engine does."""
    return -(-tokens // CONTEXT_STEP) * CONTEXT_STEP


@dataclass(frozen=True)
class ContextParams:
    """The parameters of the engine's context that decide how much memory it takes."""

    slots: int
    total: int
    kv_unified: bool = False
    ubatch: int = 512
    type_k: str = "f16"
    type_v: str = "f16"
    flash_attention: bool = True
    swa_full: bool = False
    rollback_steps: int = 0
    """Speculation keeps a copy of the recurrent state for each drafted token."""
    outputs: int = 1
    """The most tokens of one micro-batch for which logits are computed."""

    @property
    def streams(self) -> int:
        return 1 if self.kv_unified else self.slots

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
    per_token: float = 0.0
    """What each further token adds to a saved sequence."""


@dataclass(frozen=True)
class LayerCache:
    """Widths are in numbers for each token."""

    keys: int = 0
    values: int = 0
    window: int = 0
    """0 for a layer that attends to everything."""
    state_bytes: int = 0
    pooled_keys: int = 0
    pooling: int = 1
    """Beside its window, the layer keeps `pooled_keys` for each run of this many tokens."""

    def memory(self, context: ContextParams) -> LayerMemory:
        key_bytes, value_bytes = _TYPE_BYTES.get(context.type_k, 2), _TYPE_BYTES.get(context.type_v, 2)
        token, cells = self.keys * key_bytes + self.values * value_bytes, context.cells
        state = self.state_bytes * context.slots * (1 + context.rollback_steps)
        if not self.window or context.swa_full:
            kv, checkpoint, per_token = token * cells * context.streams, 0.0, token
        else:
            window_cells = padded(min(cells, self.window * context.slots // context.streams + context.ubatch))
            kv = token * window_cells * context.streams
            checkpoint, per_token = token * min(self.window, cells), 0
        if self.pooled_keys:
            kv += self.pooled_keys * key_bytes * padded(-(-cells // self.pooling)) * context.slots
            per_token += self.pooled_keys * key_bytes / self.pooling
        return LayerMemory(int(kv), state, int(checkpoint) + self.state_bytes, per_token)


def trunk_layers(model: ModelFacts) -> int:
    """The layers before those of an MTP head."""
    return max(model.layers - model.number("nextn_predict_layers"), 0)


def layer_cache(model: ModelFacts, layer: int) -> LayerCache:
    """For a layer of the trunk, or for an MTP layer, which always attends."""
    architecture, trunk = model.architecture, trunk_layers(model)
    is_encoder = model.get("attention.causal") is False and architecture != "dflash"
    if is_encoder or architecture == GEMMA4_ASSISTANT:
        return LayerCache()
    if _reads_another_layers_cache(model, layer):
        return LayerCache(_indexer_width(model, layer))
    if architecture in architectures.POOLING:
        return _pooling_layer(model, layer)
    one_block = architecture in architectures.ONE_BLOCK_A_LAYER
    if one_block and layer < trunk and model.number("feed_forward_length", layer):
        return LayerCache()
    state = 0
    if architecture in architectures.ATTENTION_AND_STATE:
        state = state_bytes(model)
    elif layer < trunk and _is_recurrent(model, layer):
        return LayerCache(state_bytes=state_bytes(model) + _lookup_history_bytes(model, layer))
    window = _window(model, layer)
    keys, values = _key_and_value_widths(model, layer, windowed=bool(window))
    return LayerCache(keys + (0 if window else _indexer_width(model, layer)), values, window, state)


def _reads_another_layers_cache(model: ModelFacts, layer: int) -> bool:
    if isinstance(model.get("attention.kv_source_map"), list):
        return model.number("attention.kv_source_map", layer) < layer
    trunk = trunk_layers(model)
    return trunk - model.number("attention.shared_kv_layers") <= layer < trunk


def _is_recurrent(model: ModelFacts, layer: int) -> bool:
    if model.architecture in architectures.NO_ATTENTION:
        return True
    if isinstance(model.get("attention.recurrent_layers"), list):
        return bool(model.number("attention.recurrent_layers", layer))
    kv_heads = model.get("attention.head_count_kv")
    has_no_kv_heads = kv_heads is not None and not model.number("attention.head_count_kv", layer)
    if model.number("wkv.head_size") or has_no_kv_heads:
        return True
    if model.delta_net and not isinstance(kv_heads, list):
        return (layer + 1) % (model.number("full_attention_interval") or 4) != 0
    return not model.number("attention.head_count")


def state_bytes(model: ModelFacts) -> int:
    """Of one recurrent layer, for one sequence."""
    width, history = model.number("embedding_length"), max(model.number("ssm.conv_kernel") - 1, 0)
    if head := model.number("wkv.head_size"):
        return width * (head + (model.number("token_shift_count") or 2)) * F32
    if head := model.number("kda.head_dim"):
        inner = head * model.number("attention.head_count")
        return (3 * (history or 3) * inner + head * inner) * F32
    if cache := model.number("shortconv.l_cache"):
        return width * (cache - 1) * F32
    inner, size = model.number("ssm.inner_size"), model.number("ssm.state_size")
    return (history * (inner + 2 * model.number("ssm.group_count") * size) + size * inner) * F32


def _lookup_history_bytes(model: ModelFacts, layer: int) -> int:
    """The layer that reads the n-gram lookup table convolves its results over time."""
    layers = model.get("ple.layers")
    if not (isinstance(layers, list) and layer in layers):
        return 0
    steps = max(model.number("ple.conv_kernel") - 1, 0) * model.number("ple.ngram_size")
    return steps * model.number("hyper_connection.count") * model.number("embedding_length") * F32


def _window(model: ModelFacts, layer: int) -> int:
    """0 for a layer that attends to everything. An unknown pattern counts as that, which is the larger."""
    known = architectures.WINDOWS.get(model.architecture)
    window = model.number("attention.sliding_window")
    if known and known.size and model.get("attention.sliding_window") != 0:
        window = known.size
    if isinstance(model.get("attention.sliding_window_pattern"), list):
        return window if model.number("attention.sliding_window_pattern", layer) else 0
    if not known or layer >= trunk_layers(model) or known.only_with_layers not in (0, trunk_layers(model)):
        return 0
    period = model.number("attention.sliding_window_pattern") or known.period
    is_full = layer % period == (0 if known.full_first else period - 1)
    return 0 if is_full else window


def _key_and_value_widths(model: ModelFacts, layer: int, windowed: bool) -> tuple[int, int]:
    heads = model.number("attention.head_count", layer)
    kv_heads = model.number("attention.head_count_kv", layer) or heads

    def width(half: str) -> int:
        own = model.number(f"attention.{half}_length_swa") if windowed else 0
        usual = model.number(f"attention.{half}_length") or model.number("embedding_length") // max(heads, 1)
        return kv_heads * (own or usual)

    # With latent attention, the values are a view of the keys.
    return width("key"), 0 if model.number("attention.key_length_mla") else width("value")


def _indexer_width(model: ModelFacts, layer: int) -> int:
    types = "attention.indexer.types"
    if isinstance(model.get(types), list) and not model.number(types, layer):
        return 0
    rows = architectures.INDEXER_ROWS.get(model.architecture, 0)
    return rows * model.number("attention.indexer.key_length")


def _pooling_layer(model: ModelFacts, layer: int) -> LayerCache:
    """DeepSeek-V4 keeps a short window, and pools everything older. Its values are a view of its keys."""
    keys, window = model.number("attention.key_length"), model.number("attention.sliding_window")
    ratio = model.number("attention.compress_ratios", layer)
    indexed = keys + model.number("attention.indexer.key_length")
    sources = model.get("attention.kv_source_layers")
    if not ratio or (isinstance(sources, list) and layer not in sources):
        return LayerCache(keys, window=window)
    if ratio == _OVERLAPPING_RATIO:
        pooled, not_yet_pooled = indexed, 4 * ratio * indexed
    else:
        pooled, not_yet_pooled = indexed if sources else keys, ratio * keys
    state = 2 * not_yet_pooled * F32
    return LayerCache(keys, window=window, state_bytes=state, pooled_keys=pooled, pooling=ratio)
