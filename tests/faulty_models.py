"""Copies of the chat model with other weights."""

import shutil
from pathlib import Path

import gguf
import numpy as np


def _rewrite(model: Path, target: Path, change) -> Path:
    """`change` maps the signed bytes of each Q8_0 tensor, and may keep the scales as they are."""
    shutil.copyfile(model, target)
    reader, rng = gguf.GGUFReader(target, "r+"), np.random.default_rng(1)
    for tensor in reader.tensors:
        if tensor.tensor_type == gguf.GGMLQuantizationType.Q8_0:
            weights = tensor.data.reshape(-1, 34)[:, 2:].view(np.int8)
            weights[:] = change(weights, rng)
    reader.data.flush()
    return target


def perturbed(model: Path, target: Path) -> Path:
    """Close enough to be accepted as a draft, and far enough to be rejected often."""

    def nudge(weights, rng):
        return np.clip(weights + rng.integers(-12, 13, weights.shape, dtype=np.int16), -127, 127)

    return _rewrite(model, target, nudge)


def randomised(model: Path, target: Path) -> Path:
    return _rewrite(model, target, lambda weights, rng: rng.integers(-40, 41, weights.shape, dtype=np.int8))
