"""Tiny drafts with random weights, of every kind that the pinned engine runs, and the targets that they fit.

A draft's guesses are nearly all wrong, so these show that wrong guesses are taken back without a trace.
"""

from dataclasses import replace

from scripts.shapes import Shape, _ffn, _norms, _whole
from tests.support import tiny_models
from tests.support.tiny_models import Sizes, attention, common_keys, plain_layer

BLOCK = 8
_RANK = 32
_VOCABULARY = 0  # The writer puts the tokenizer's size in place of this dimension.
_MASK = {"tokenizer.ggml.mask_token_id": 0}


def _weights(tensors, prefix=""):
    return [(f"{prefix}{name}.weight", shape) for name, shape in tensors]


def _biased(name, inputs, outputs):
    return [(f"{name}.weight", (inputs, outputs)), (f"{name}.bias", (outputs,))]


def _without_vocabulary(shape):
    """These drafts borrow the target's embeddings and output."""
    return replace(shape, tensors=[each for each in shape.tensors if each[0] != "token_embd.weight"])


def _extended(shape, keys, tensors):
    return Shape(shape.architecture, shape.keys | keys, shape.tensors + tensors)


def _hybrid_with_head(sizes):
    width = sizes.width
    head = [
        *_norms(width, "attn", "post_attention"),
        *attention(sizes, gated=True),
        *_ffn(width, sizes.ffn),
        ("nextn.eh_proj", (2 * width, width)),
        *((f"nextn.{name}", (width,)) for name in ("enorm", "hnorm", "shared_head_norm")),
    ]
    keys = {"block_count": sizes.layers + 1, "nextn_predict_layers": 1}
    return _extended(tiny_models.hybrid(sizes), keys, _weights(head, f"blk.{sizes.layers}."))


def _mtp_head(sizes):
    whole, own = _hybrid_with_head(sizes), f"blk.{sizes.layers}."
    kept = [each for each in whole.tensors if each[0].startswith(own) or not each[0].startswith("blk.")]
    return replace(whole, tensors=kept)


def _gemma4_keys(sizes, sliding):
    return common_keys(sizes) | {
        "attention.sliding_window": sizes.window,
        "attention.sliding_window_pattern": sliding,
        "attention.key_length_swa": sizes.head,
        "attention.value_length_swa": sizes.head,
        "embedding_length_per_layer_input": 0,
    }


def _gemma4(sizes):
    layer = [*plain_layer(sizes), *_norms(sizes.width, "post_attention", "post_ffw")]
    keys = _gemma4_keys(sizes, [at % 2 == 0 for at in range(sizes.layers)])
    whole = _whole("gemma4", keys, [layer] * sizes.layers, tied=False)
    return _extended(whole, {}, [("rope_freqs.weight", (sizes.head // 2,))])


def _gemma4_assistant(target):
    """It has no keys and values of its own: it attends to the target's."""
    sizes = replace(target, width=target.width // 2)
    layer = [each for each in plain_layer(sizes) if not each[0].startswith(("attn_k", "attn_v"))]
    layer += [*_norms(sizes.width, "post_attention", "post_ffw"), ("layer_output_scale", (1,))]
    keys = _gemma4_keys(sizes, [True, False])
    keys |= {"nextn_predict_layers": 2, "embedding_length_out": target.width}
    own = [
        ("nextn.pre_projection", (2 * target.width, sizes.width)),
        ("nextn.post_projection", (sizes.width, target.width)),
        ("rope_freqs", (sizes.head // 2,)),
    ]
    return _extended(_whole("gemma4-assistant", keys, [layer] * 2, tied=True), {}, _weights(own))


def _eagle(sizes):
    width, heads = sizes.width, {"q": sizes.heads, "k": sizes.kv_heads, "v": sizes.kv_heads}
    layer = [
        *_norms(width, "attn", "ffn"),
        ("attn_norm_2", (width,)),
        *((f"attn_{name}", (2 * width, count * sizes.head)) for name, count in heads.items()),
        ("attn_output", (sizes.heads * sizes.head, width)),
        *_ffn(width, sizes.ffn),
    ]
    keys = common_keys(sizes) | {"target_layers": [1, 2, 3], "target_hidden_size": width}
    whole = _without_vocabulary(_whole("eagle3", keys, [layer], tied=True))
    return _extended(whole, {}, [("fc.weight", (3 * width, width))])


def _dflash(sizes):
    keys = common_keys(sizes) | {"target_layers": [1, 3], "block_size": BLOCK}
    whole = _without_vocabulary(_whole("dflash", keys, [plain_layer(sizes)] * 2, tied=True))
    encoder = [("fc", (2 * sizes.width, sizes.width)), ("enc.output_norm", (sizes.width,))]
    return _extended(whole, {}, _weights(encoder))


def _dflash2(sizes):
    width, kernel, group = sizes.width, 2, 16
    keys = {"selector_rank": _RANK, "selector_top_k": 4, "conv_kernel_size": kernel, "conv_group_size": group}
    tensors = _weights(
        [(name, (_RANK, _VOCABULARY)) for name in ("selector_predecessor", "selector_successor")]
    )
    tensors.append(("selector_hidden.weight", (width, _RANK)))
    for part in ("blk.0.attn", "blk.0.ffn", "blk.1.attn", "blk.1.ffn"):
        tensors.append((f"{part}_conv_base", (width, kernel, 2)))
        tensors.append((f"{part}_conv_proj.weight", (width, 2 * kernel * width // group)))
    return _extended(_dflash(sizes), keys, tensors)


def _dspark(sizes):
    markov = _weights([(name, (_RANK, _VOCABULARY)) for name in ("markov_w1", "markov_w2")])
    return _extended(_dflash(sizes), {}, markov + _biased("conf_proj", sizes.width + _RANK, 1))


_CANDIDATES = 4
_LILICORR = {
    "lilicorr.hidden_size": _RANK,
    "lilicorr.candidate_topk": _CANDIDATES,
    "lilicorr.num_heads": 1,
    "lilicorr.num_layers": 1,
    "lilicorr.vector_eps": 1e-6,
    "lilicorr.logit_scale": 1.0,
    "lilicorr.factor_dim": _RANK,
    "lilicorr.mlp_hidden_size": _RANK,
}


def _lilicorr(sizes):
    """Its scorer's one layer is block 2, and the network for the candidates' features block 3."""
    hidden, pairs = _RANK, (BLOCK - 1) * _CANDIDATES
    projections = {
        **{f"lilicorr.{name}_proj": (sizes.width, hidden) for name in ("token", "pass_hidden", "context")},
        **{f"lilicorr.{name}_head": (hidden, hidden) for name in ("out", "in", "anchor_out")},
        **dict.fromkeys(("blk.2.attn_output", "blk.2.ffn_up", "blk.2.ffn_down"), (hidden, hidden)),
        "lilicorr.layers.0.attn.in_proj": (hidden, 3 * hidden),
        "lilicorr.factor_input_proj": (3 * hidden, hidden),
        "blk.3.ffn_up": (5, hidden),
        "blk.3.ffn_down": (hidden, hidden),
    }
    tensors = [each for name, shape in projections.items() for each in _biased(name, *shape)]
    tensors += _weights(_norms(hidden, "blk.2.attn", "blk.2.ffn", "lilicorr.output", "lilicorr.anchor"))
    tensors += [
        ("blk.3.ffn_norm.weight", (5,)),
        ("blk.3.ffn_norm.bias", (5,)),
        ("lilicorr.slot_embedding.weight", (hidden, BLOCK - 1)),
        ("lilicorr.rank_embedding.weight", (hidden, _CANDIDATES)),
        ("lilicorr.attention_bias.bias", (pairs, pairs, 1)),
    ]
    return _extended(_dflash(sizes), {}, tensors)


# For each: its shape, and the keys that do not go under its architecture.
DRAFTS = {
    "draft": (lambda sizes: tiny_models.plain(replace(sizes, layers=1)), None),
    "mtp": (_mtp_head, None),
    "gemma4-assistant": (_gemma4_assistant, None),
    "eagle": (_eagle, None),
    "dflash": (_dflash, _MASK),
    "dflash2": (_dflash2, _MASK),
    "dspark": (_dspark, _MASK),
    "lilicorr": (_lilicorr, _MASK | _LILICORR),
}
_TARGETS = tiny_models.SHAPES | {"hybrid-mtp": _hybrid_with_head, "gemma4": _gemma4}


def target(shape, **sizes):
    """As `tiny_models.model`, with two more shapes: "gemma4", and "hybrid-mtp", which has its own MTP head."""
    return tiny_models.written(_TARGETS[shape](Sizes(**sizes)), f"tiny-{shape}")


def draft(kind, **sizes):
    """A key of DRAFTS, for a target of these sizes. "mtp" fits "hybrid", and "gemma4-assistant" fits "gemma4"."""
    shape, general = DRAFTS[kind]
    return tiny_models.written(shape(Sizes(**sizes)), f"{kind}-tiny", seed=1, general=general)
