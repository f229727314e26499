"""Convert Whisper's tiny model from safetensors to whisper.cpp's format, for the tests of transcription.

python -m scripts.convert_whisper OUT.bin
"""

import json
import re
import struct
import sys
from pathlib import Path

import numpy as np
from gguf.vocab import bytes_to_unicode
from huggingface_hub import hf_hub_download

from onebit.config.files import write_atomic
from scripts.convert import read_safetensors

_REPOSITORY = "openai/whisper-tiny"
_MAGIC, _HALF = 0x67676D6C, 1
_SIZES = """vocab_size max_source_positions d_model encoder_attention_heads encoder_layers
max_target_positions d_model decoder_attention_heads decoder_layers num_mel_bins""".split()
_RENAMED = {
    r"^model\.": "",
    r"\.layers\.": ".blocks.",
    r"self_attn_layer_norm": "attn_ln",
    r"encoder_attn_layer_norm": "cross_attn_ln",
    r"final_layer_norm": "mlp_ln",
    r"self_attn": "attn",
    r"encoder_attn": "cross_attn",
    r"q_proj": "query",
    r"k_proj": "key",
    r"v_proj": "value",
    r"out_proj": "out",
    r"fc1": "mlp.0",
    r"fc2": "mlp.2",
    r"^encoder\.layer_norm": "encoder.ln_post",
    r"^decoder\.layer_norm": "decoder.ln",
    r"embed_positions\.weight": "positional_embedding",
    r"embed_tokens": "token_embedding",
}


def _file(name: str) -> Path:
    return Path(hf_hub_download(_REPOSITORY, name))


def _tensor(name: str, values: np.ndarray) -> bytes:
    for pattern, replacement in _RENAMED.items():
        name = re.sub(pattern, replacement, name)
    is_half = values.ndim > 1 and "positional" not in name
    if re.search(r"conv\d\.bias", name):
        values = values.reshape(-1, 1)
    head = struct.pack(f"<{3 + values.ndim}i", values.ndim, len(name), is_half, *reversed(values.shape))
    return head + name.encode() + values.astype("<f2" if is_half else "<f4").tobytes()


def converted() -> bytes:
    config, vocabulary, features = (
        json.loads(_file(f"{name}.json").read_bytes()) for name in ("config", "vocab", "preprocessor_config")
    )
    filters = np.array(features["mel_filters"], "<f4")
    parts = [struct.pack("<14i", _MAGIC, *map(config.get, _SIZES), _HALF, *filters.shape), filters.tobytes()]
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    tokens = [bytes(map(byte_of.__getitem__, each)) for each in sorted(vocabulary, key=vocabulary.get)]
    parts += [struct.pack("<i", len(tokens)), *(struct.pack("<i", len(each)) + each for each in tokens)]
    parts += [_tensor(name, values) for name, values in read_safetensors(_file("model.safetensors"))]
    return b"".join(parts)


if __name__ == "__main__":
    write_atomic(Path(sys.argv[1]), converted())
