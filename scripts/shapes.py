"""The keys and tensors of real model families, for files that the engine accepts but that hold no knowledge."""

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
        (name if name.endswith((".bias", "ssm_a")) else f"{name}.weight", shape) for name, shape in named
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


def sliding_window() -> Shape:
    """Gemma 3 4B."""
    norms = _norms(2560, "attn", "post_attention", "ffn", "post_ffw")
    layer = [*norms, *_attention(2560, 8, 4, 256), *_ffn(2560, 10240)]
    keys = _keys(2560, 10240, 8, 4, 256, 262144) | {"attention.sliding_window": 1024}
    return _whole("gemma3", keys, [layer] * 34, tied=True)


def mixture_of_experts() -> Shape:
    """Qwen3-30B-A3B, with a quarter of its layers."""
    experts = [("ffn_gate_inp", (2048, 128)), *_ffn(2048, 768, "_exps", 128)]
    layer = [*_norms(2048, "attn", "ffn"), *_attention(2048, 32, 4, 128), *experts]
    keys = {"expert_count": 128, "expert_used_count": 8, "expert_feed_forward_length": 768}
    return _whole("qwen3moe", _keys(2048, 6144, 32, 4, 128, 151936) | keys, [layer] * 12, tied=False)


def latent_attention() -> Shape:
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
    return _whole("deepseek2", keys, [attention + _ffn(2048, 10944), *[attention + experts] * 26], tied=False)


def delta_net() -> Shape:
    """Qwen3.5-4B."""
    shared = [*_norms(2560, "attn", "post_attention"), *_ffn(2560, 9216)]
    recurrent = [
        ("attn_qkv", (2560, 8192)),
        ("attn_gate", (2560, 4096)),
        ("ssm_conv1d", (4, 8192)),
        ("ssm_dt.bias", (32,)),
        ("ssm_a", (32,)),
        ("ssm_beta", (2560, 32)),
        ("ssm_alpha", (2560, 32)),
        ("ssm_norm", (128,)),
        ("ssm_out", (4096, 2560)),
    ]
    keys = _keys(2560, 9216, 16, 4, 256, 248320) | {
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": 4,
        "ssm.inner_size": 4096,
        "ssm.state_size": 128,
        "ssm.time_step_rank": 32,
        "ssm.group_count": 16,
    }
    four = [*[shared + recurrent] * 3, shared + _attention(2560, 16, 4, 256, gated=True)]
    return _whole("qwen35", keys, four * 8, tied=True)
