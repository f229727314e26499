"""The keys and tensors of real model families, for files that the engine accepts but that hold no knowledge."""

from array import array
from dataclasses import dataclass

Tensors = list[tuple[str, tuple[int, ...]]]


@dataclass(frozen=True)
class Shape:
    architecture: str
    keys: dict[str, object]
    tensors: Tensors
    """Dimensions are in the engine's order, the row's length first."""


def _whole(architecture: str, keys: dict[str, object], layers: list[Tensors], tied: bool) -> Shape:
    width, vocabulary = keys["embedding_length"], keys["vocab_size"]
    named = [(f"blk.{at}.{name}", shape) for at, layer in enumerate(layers) for name, shape in layer]
    named += [("token_embd", (width, vocabulary)), ("output_norm", (width,))]
    named += [] if tied else [("output", (width, vocabulary))]
    tensors = [
        (name if name.endswith((".bias", "ssm_a", "ssm_d")) else f"{name}.weight", shape)
        for name, shape in named
    ]
    common = {"block_count": len(layers), "context_length": 131072, "attention.layer_norm_rms_epsilon": 1e-6}
    return Shape(architecture, common | keys, tensors)


def _keys(width: int, ffn: int, heads: int, kv_heads: int, head: int, vocabulary: int) -> dict[str, object]:
    return {
        "embedding_length": width,
        "feed_forward_length": ffn,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head,
        "attention.value_length": head,
        "vocab_size": vocabulary,
    }


def _norms(width: int, *names: str) -> Tensors:
    return [(f"{name}_norm", (width,)) for name in names]


def _attention(width: int, heads: int, kv_heads: int, head: int, gated: bool = False) -> Tensors:
    return [
        ("attn_q", (width, heads * head * (2 if gated else 1))),
        ("attn_k", (width, kv_heads * head)),
        ("attn_v", (width, kv_heads * head)),
        ("attn_output", (heads * head, width)),
        *_norms(head, "attn_q", "attn_k"),
    ]


def _ffn(width: int, inner: int, suffix: str = "", *experts: int) -> Tensors:
    shapes = {"gate": (width, inner), "up": (width, inner), "down": (inner, width)}
    return [(f"ffn_{name}{suffix}", (*shape, *experts)) for name, shape in shapes.items()]


def qwen3(layers: int = 36, width: int = 2560, ffn: int = 9728, heads: int = 32) -> Shape:
    """By default, Qwen3-4B."""
    layer = [*_norms(width, "attn", "ffn"), *_attention(width, heads, 8, 128), *_ffn(width, ffn)]
    keys = _keys(width, ffn, heads, 8, 128, 151936) | {"context_length": 40960, "rope.freq_base": 1e6}
    return _whole("qwen3", keys, [layer] * layers, tied=True)


def llama_70b() -> Shape:
    """Llama 3.3 70B."""
    attention = [each for each in _attention(8192, 64, 8, 128) if not each[0].endswith("_norm")]
    layer = [*_norms(8192, "attn", "ffn"), *attention, *_ffn(8192, 28672)]
    return _whole("llama", _keys(8192, 28672, 64, 8, 128, 128256), [layer] * 80, tied=False)


def sliding_window(layers: int = 34) -> Shape:
    """Gemma 3 4B."""
    norms = _norms(2560, "attn", "post_attention", "ffn", "post_ffw")
    layer = [*norms, *_attention(2560, 8, 4, 256), *_ffn(2560, 10240)]
    keys = _keys(2560, 10240, 8, 4, 256, 262144) | {"attention.sliding_window": 1024}
    return _whole("gemma3", keys, [layer] * layers, tied=True)


def mixture_of_experts(layers: int = 48) -> Shape:
    """Qwen3-30B-A3B."""
    experts = [("ffn_gate_inp", (2048, 128)), *_ffn(2048, 768, "_exps", 128)]
    layer = [*_norms(2048, "attn", "ffn"), *_attention(2048, 32, 4, 128), *experts]
    keys = {"expert_count": 128, "expert_used_count": 8, "expert_feed_forward_length": 768}
    return _whole("qwen3moe", _keys(2048, 6144, 32, 4, 128, 151936) | keys, [layer] * layers, tied=False)


def latent_attention(layers: int = 27) -> Shape:
    """DeepSeek-V2-Lite."""
    attention = [
        *_norms(2048, "attn", "ffn"),
        *_norms(512, "attn_kv_a"),
        ("attn_q", (2048, 16 * 192)),
        ("attn_kv_a_mqa", (2048, 576)),
        ("attn_k_b", (128, 512, 16)),
        ("attn_v_b", (512, 128, 16)),
        ("attn_output", (16 * 128, 2048)),
    ]
    experts = [("ffn_gate_inp", (2048, 64)), *_ffn(2048, 1408, "_exps", 64), *_ffn(2048, 2816, "_shexp")]
    keys = _keys(2048, 10944, 16, 1, 576, 102400) | {
        "attention.value_length": 512,
        "attention.q_lora_rank": 0,
        "attention.kv_lora_rank": 512,
        "attention.key_length_mla": 192,
        "attention.value_length_mla": 128,
        "rope.dimension_count": 64,
        "leading_dense_block_count": 1,
        "expert_count": 64,
        "expert_used_count": 6,
        "expert_shared_count": 2,
        "expert_feed_forward_length": 1408,
    }
    blocks = [attention + _ffn(2048, 10944), *[attention + experts] * (layers - 1)]
    return _whole("deepseek2", keys, blocks, tied=False)


def _delta_net(width: int, value_heads: int) -> tuple[dict[str, object], Tensors]:
    inner, channels = 128 * value_heads, 128 * (value_heads + 32)
    tensors = [
        ("attn_qkv", (width, channels)),
        ("attn_gate", (width, inner)),
        ("ssm_conv1d", (4, channels)),
        ("ssm_dt.bias", (value_heads,)),
        ("ssm_a", (value_heads,)),
        ("ssm_beta", (width, value_heads)),
        ("ssm_alpha", (width, value_heads)),
        ("ssm_norm", (128,)),
        ("ssm_out", (inner, width)),
    ]
    keys = {
        "context_length": 262144,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": 4,
        "ssm.inner_size": inner,
        "ssm.state_size": 128,
        "ssm.time_step_rank": value_heads,
        "ssm.group_count": 16,
    }
    return keys, tensors


def delta_net(
    layers: int = 32,
    width: int = 2560,
    ffn: int = 9216,
    heads: int = 16,
    value_heads: int = 32,
    mtp: bool = False,
) -> Shape:
    """By default, Qwen3.5-4B. `mtp` adds the head with which it drafts for itself."""
    keys, recurrent = _delta_net(width, value_heads)
    keys |= _keys(width, ffn, heads, 4, 256, 248320)
    shared = [*_norms(width, "attn", "post_attention"), *_ffn(width, ffn)]
    full = shared + _attention(width, heads, 4, 256, gated=True)
    blocks = [full if at % 4 == 3 else shared + recurrent for at in range(layers)]
    if mtp:
        norms = [(f"nextn.{name}", (width,)) for name in ("enorm", "hnorm", "shared_head_norm")]
        blocks.append([*full, *norms, ("nextn.eh_proj", (2 * width, width))])
        keys["nextn_predict_layers"] = 1
    return _whole("qwen35", keys, blocks, tied=width <= 2560)


def delta_net_27b() -> Shape:
    """Qwen3.5-27B."""
    return delta_net(64, 5120, 17408, 24, 48)


def gpt_oss(layers: int = 36, experts: int = 128) -> Shape:
    """By default, gpt-oss-120b."""
    attention = [each for each in _attention(2880, 64, 8, 64) if not each[0].endswith("_norm")]
    layer = [
        *_norms(2880, "attn", "post_attention"),
        *attention,
        ("attn_output.bias", (2880,)),
        ("attn_sinks", (64,)),
        ("ffn_gate_inp", (2880, experts)),
        ("ffn_gate_inp.bias", (experts,)),
        *_ffn(2880, 2880, "_exps", experts),
        *((f"ffn_{name}_exps.bias", (2880, experts)) for name in ("gate", "up", "down")),
    ]
    keys = _keys(2880, 2880, 64, 8, 64, 201088) | {
        "attention.sliding_window": 128,
        "expert_count": experts,
        "expert_used_count": 4,
        "expert_feed_forward_length": 2880,
    }
    return _whole("gpt-oss", keys, [layer] * layers, tied=False)


def nemotron_h(pattern: str = "M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-") -> Shape:
    """Nemotron Nano 9B v2. Each layer is one block: Mamba (M), attention (*) or feed-forward (-)."""
    width, ffn, inner, channels = 4480, 15680, 10240, 12288
    mamba = [
        ("ssm_in", (width, inner + channels + 128)),
        ("ssm_conv1d", (4, channels)),
        ("ssm_conv1d.bias", (channels,)),
        ("ssm_dt.bias", (128,)),
        ("ssm_a", (1, 128)),
        ("ssm_d", (1, 128)),
        ("ssm_norm", (inner // 8, 8)),
        ("ssm_out", (inner, width)),
    ]
    attention = [each for each in _attention(width, 40, 8, 128) if not each[0].endswith("_norm")]
    blocks = {"M": mamba, "*": attention, "-": _ffn(width, ffn)[1:]}
    keys = _keys(width, ffn, 40, 8, 128, 131072) | {
        "attention.head_count_kv": [8 * (each == "*") for each in pattern],
        "feed_forward_length": [ffn * (each == "-") for each in pattern],
        "attention.layer_norm_epsilon": 1e-5,
        "ssm.conv_kernel": 4,
        "ssm.inner_size": inner,
        "ssm.state_size": 128,
        "ssm.time_step_rank": 128,
        "ssm.group_count": 8,
    }
    return _whole("nemotron_h", keys, [_norms(width, "attn") + blocks[each] for each in pattern], tied=False)


def flash_next(layers: int = 48, experts: int = 512, table_rows: int = 320_000_000) -> Shape:
    """A qwen4exp model of about Flash-Next's size: delta-net, sparse attention and an n-gram lookup table."""
    width, streams, rank, table_heads = 2560, 4, 320, 16

    def mixer(name: str) -> Tensors:
        wide = streams * width
        return [(f"{name}_norm", (wide,)), (f"{name}_down", (wide, rank)), (f"{name}_up", (rank, wide))]

    keys, recurrent = _delta_net(width, 48)
    shared = [
        *mixer("hc_attn"),
        *mixer("hc_ffn"),
        *((f"hc_{name}_inject", (streams * width, streams)) for name in ("attn", "ffn")),
        ("ffn_gate_inp", (width, experts)),
        ("ffn_gate_inp_shexp", (width,)),
        *_ffn(width, 640, "_exps", experts),
        *_ffn(width, 640, "_shexp"),
    ]
    sparse = [
        *_attention(width, 24, 2, 256, gated=True),
        ("indexer.q_proj", (width, 4 * 128)),
        ("indexer.k_proj", (width, 128)),
        *_norms(128, "indexer.q", "indexer.k"),
    ]
    lookup = [
        ("ple_key", (width, streams * width)),
        ("ple_value", (width, width)),
        *((f"ple_norm_{name}", (streams * width,)) for name in ("key", "query", "conv")),
        ("ple_conv1d", (4, streams * width)),
    ]
    keys |= _keys(width, 640, 24, 2, 256, 248320) | {
        "expert_count": experts,
        "expert_used_count": 10,
        "expert_feed_forward_length": 640,
        "expert_shared_feed_forward_length": 640,
        "hyper_connection.count": streams,
        "hyper_connection.low_rank": rank,
        "attention.indexer.head_count": 4,
        "attention.indexer.key_length": 128,
        "attention.indexer.top_k": 2048,
        "attention.compress_ratios": [4 * (at % 4 == 3) for at in range(layers)],
        "embedding_length_per_layer_input": width // table_heads,
        "ple.layers": [1],
        "ple.ngram_size": 3,
        "ple.heads_per_ngram": table_heads // 2,
        "ple.conv_kernel": 4,
        "ple.eos_token_id": 0,
        "ple.layer_multipliers": array("Q", [3, 5, 7]),
        "ple.head_offsets": array("Q", range(0, table_rows, table_rows // table_heads)),
        "ple.head_vocab_sizes": array("Q", [table_rows // table_heads] * table_heads),
    }
    blocks = [shared + (sparse if at % 4 == 3 else recurrent) + lookup * (at == 1) for at in range(layers)]
    whole = _whole("qwen4exp", keys, blocks, tied=False)
    ends = [*mixer("output_hc"), ("per_layer_token_embd", (width // table_heads, table_rows))]
    tensors = [each for each in whole.tensors if each[0] != "output_norm.weight"]
    return Shape("qwen4exp", whole.keys, tensors + [(f"{name}.weight", size) for name, size in ends])


def projector(
    kind: str, text_width: int = 2560, layers: int = 27, width: int = 1152, ffn: int = 4304
) -> Shape:
    """The image encoder of Gemma 3 (`gemma3`) or of Qwen3-VL and Qwen3.5 (`qwen3vl_merger`)."""

    def linear(name: str, inputs: int, outputs: int) -> Tensors:
        return [(f"{name}.weight", (inputs, outputs)), (f"{name}.bias", (outputs,))]

    def norm(name: str) -> Tensors:
        return [(f"{name}.weight", (width,)), (f"{name}.bias", (width,))]

    image, patch = (896, 14) if kind == "gemma3" else (768, 16)
    tensors = [
        ("v.patch_embd.weight", (patch, patch, 3, width)),
        ("v.patch_embd.bias", (width,)),
        ("v.position_embd.weight", (width, (image // patch) ** 2)),
        *norm("v.post_ln"),
    ]
    if kind == "gemma3":
        attention = [each for name in "qkv" for each in linear(f"attn_{name}", width, width)]
        tensors += [
            ("mm.input_projection.weight", (text_width, width)),
            ("mm.soft_emb_norm.weight", (width,)),
        ]
    else:
        attention = linear("attn_qkv", width, 3 * width)
        tensors += [("v.patch_embd.weight.1", (patch, patch, 3, width))]
        tensors += linear("mm.0", 4 * width, 4 * width) + linear("mm.2", 4 * width, text_width)
    block = attention + linear("attn_out", width, width) + norm("ln1") + norm("ln2")
    block += linear("ffn_up", width, ffn) + linear("ffn_down", ffn, width)
    tensors += [(f"v.blk.{at}.{name}", size) for at in range(layers) for name, size in block]
    vision = {
        "image_size": image,
        "patch_size": patch,
        "embedding_length": width,
        "feed_forward_length": ffn,
        "projection_dim": text_width,
        "block_count": layers,
        "attention.head_count": 16,
        "attention.layer_norm_epsilon": 1e-6,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    keys = {"projector_type": kind, "has_vision_encoder": True, "use_gelu": True}
    return Shape("clip", keys | {f"vision.{name}": value for name, value in vision.items()}, tensors)
