"""Models with real headers over sparse files, which take no disk space. Every weight is zero.

The engine loads and runs them, and takes the memory that it would for the real model.
"""

import math
import os
from array import array
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from onebit.models.facts import ModelFacts
from onebit.models.gguf import Tensor
from scripts import random_model
from scripts.shapes import Shape

Type = gguf.GGMLQuantizationType
Typed = tuple[str, tuple[int, ...], Type]
_ALWAYS_F32 = ("gate_inp", "conv1d", "norm", ".bias", "position_embd", "ssm_a", "ssm_d")
_NORMAL, _CONTROL, _BYTE = 1, 3, 6


def _size(dimensions: tuple[int, ...], kind: Type) -> int:
    block, size = gguf.GGML_QUANT_SIZES[kind]
    return math.prod(dimensions) // block * size


def write_header(
    path: Path,
    architecture: str,
    keys: Mapping[str, Any],
    tensors: Iterable[Typed] = (),
    general: Mapping[str, Any] | None = None,
) -> Path:
    """`tensors` are (name, dimensions as the engine lists them, type)."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in {**{f"{architecture}.{k}": v for k, v in keys.items()}, **(general or {})}.items():
        if key in ("split.count", "split.no"):
            writer.add_uint16(key, value)
        elif isinstance(value, array):
            writer.add_key_value(key, list(value), gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64)
        else:
            random_model.add_key(writer, key, value)
    data = 0
    for name, dimensions, kind in tensors:
        writer.add_tensor_info(name, dimensions[::-1], np.float32, size := _size(dimensions, kind), kind)
        data += -(-size // 32) * 32
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, -(-path.stat().st_size // 32) * 32 + data)
    return path


def _typed(shape: Shape, kind: Type) -> list[Typed]:
    """As a quantizer would: small tensors stay F32, and rows that the type cannot hold get a wider one."""

    def type_of(name: str, dimensions: tuple[int, ...]) -> Type:
        if len(dimensions) == 1 or any(word in name for word in _ALWAYS_F32):
            return Type.F32
        wanted = Type.Q8_0 if kind == Type.MXFP4 and "_exps" not in name else kind
        choices = (wanted, Type.Q5_0, Type.F16)
        return next(each for each in choices if dimensions[0] % gguf.GGML_QUANT_SIZES[each][0] == 0)

    return [(name, dimensions, type_of(name, dimensions)) for name, dimensions in shape.tensors]


def _tokenizer(size: int) -> dict[str, Any]:
    """Spells text a byte at a time, so a prompt has as many tokens as ASCII letters."""
    control = ["<unk>", "<s>", "<|im_start|>", "<|im_end|>"]
    words = [f"▁w{at}" for at in range(size - 256 - len(control))]
    return {
        "tokenizer.ggml.model": "llama",
        random_model.TOKENS: [*words, *(f"<0x{at:02X}>" for at in range(256)), *control],
        "tokenizer.ggml.token_type": [_NORMAL] * len(words) + [_BYTE] * 256 + [_CONTROL] * len(control),
        "tokenizer.ggml.unknown_token_id": size - 4,
        "tokenizer.ggml.bos_token_id": size - 3,
        "tokenizer.ggml.eos_token_id": size - 1,
        "tokenizer.chat_template": random_model.CHATML,
    }


def write(path: Path, shape: Shape, kind: Type = Type.Q8_0, chats: bool = False) -> Path:
    """Without `chats` the file has no tokenizer, which is quicker to write and enough to load it."""
    general = _tokenizer(shape.keys["vocab_size"]) if chats else {"tokenizer.ggml.model": "none"}
    return write_header(path, shape.architecture, shape.keys, _typed(shape, kind), general)


def facts(shape: Shape, kind: Type = Type.Q8_0) -> ModelFacts:
    """What onebit would read from such a file."""
    keys = {
        f"{shape.architecture}.{k}": list(v) if isinstance(v, array) else v for k, v in shape.keys.items()
    }
    tensors = tuple(Tensor(name, each.name, _size(size, each)) for name, size, each in _typed(shape, kind))
    return ModelFacts((Path("/model.gguf"),), {"general.architecture": shape.architecture, **keys}, tensors)
