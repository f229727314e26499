"""A copy of the chat model with other weights."""

import shutil
from pathlib import Path

import gguf
import numpy as np


def perturbed(model: Path, target: Path) -> Path:
    """Close enough to be accepted as a draft, and far enough to be rejected often."""
    shutil.copyfile(model, target)
    reader, rng = gguf.GGUFReader(target, "r+"), np.random.default_rng(1)
    for tensor in reader.tensors:
        if tensor.tensor_type == gguf.GGMLQuantizationType.Q8_0:
            weights = tensor.data.reshape(-1, 34)[:, 2:].view(np.int8)  # Each block starts with its scale.
            weights[:] = np.clip(weights + rng.integers(-12, 13, weights.shape, dtype=np.int16), -127, 127)
    reader.data.flush()
    return target
