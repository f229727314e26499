"""Synthetic GGUF files: real headers from the `gguf` package, over sparse files that take no disk space."""

import gguf

from scripts.hollow_model import write_header as write

GIB = 1 << 30
F16, F32, Q8_0 = (gguf.GGMLQuantizationType[name] for name in ("F16", "F32", "Q8_0"))


def model(path, architecture="qwen3", gib=0.01, layers=8, keys=None, tensors=(), general=None, kind=F16):
    """A model of a given size, whole enough to plan for. No engine could load it."""
    shape = {
        "block_count": layers,
        "context_length": 32768,
        "embedding_length": 1024,
        "feed_forward_length": 3072,
        "attention.head_count": 16,
        "attention.head_count_kv": 8,
        "attention.key_length": 128,
        "attention.value_length": 128,
    }
    block, size = gguf.GGML_QUANT_SIZES[kind]
    rows = max(int(gib * GIB / layers / (1024 // block * size)), 1)
    weights = [(f"blk.{layer}.ffn_up.weight", (1024, rows), kind) for layer in range(layers)]
    return write(path, architecture, shape | (keys or {}), [*weights, *tensors], general)


def projector(path, width=1024, name=None):
    general = {"clip.vision.projection_dim": width, **({"general.name": name} if name else {})}
    return write(path, "clip", {}, [("mm.0.weight", (64, 64), F16)], general)


def vocabulary(size, prefix="t"):
    return {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.tokens": [f"{prefix}{at}" for at in range(size)]}
