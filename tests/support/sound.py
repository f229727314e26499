"""Real speech, Whisper's tiny model in whisper.cpp's format, and tiny audio models that the pinned engine loads."""

import struct
import subprocess
import wave
from io import BytesIO
from pathlib import Path

import numpy as np

from scripts import random_model, shapes
from tests.support import tiny_models

RATE = 16000


def spoken(text):
    """A WAV of espeak-ng saying it, at the rate that Whisper was trained on."""
    made = subprocess.run(
        ["espeak-ng", "-s", "140", "--stdout", text], capture_output=True, check=True
    ).stdout
    rate, samples = struct.unpack_from("<I", made, 24)[0], np.frombuffer(made[44:], "<i2")
    resampled = np.interp(np.arange(0, len(samples), rate / RATE), np.arange(len(samples)), samples)
    with wave.open(file := BytesIO(), "wb") as sound:
        sound.setparams((1, 2, RATE, 0, "NONE", ""))
        sound.writeframes(resampled.astype("<i2").tobytes())
    return file.getvalue()


def _projector(name, keys, tensors):
    named = [
        (each if each.endswith((".bias", ".gamma")) else f"{each}.weight", size) for each, size in tensors
    ]
    return tiny_models.written(shapes.Shape("clip", keys, named), name, general={"general.type": "mmproj"})


def _sizes(part, width):
    keys = {
        "embedding_length": width,
        "feed_forward_length": 2 * width,
        "block_count": 1,
        "projection_dim": width,
    }
    keys |= {"attention.head_count": 2, "attention.layer_norm_epsilon": 1e-5}
    return {f"{part}.{key}": value for key, value in keys.items()}


def _with_bias(name, *shape):
    return [(name, shape), (f"{name}.bias", shape[-1:])]


def listener(width=64, mels=80):
    """The projector of a model that hears, like Qwen2-Audio's."""
    layer = [*(each for part in ("q", "v", "out") for each in _with_bias(f"attn_{part}", width, width))]
    layer += [("attn_k", (width, width)), *_with_bias("ln1", width), *_with_bias("ln2", width)]
    layer += [*_with_bias("ffn_up", width, 2 * width), *_with_bias("ffn_down", 2 * width, width)]
    tensors = [(f"a.blk.0.{name}", size) for name, size in layer]
    for at, inputs in ((1, mels), (2, width)):
        tensors += [(f"a.conv1d.{at}", (3, inputs, width)), (f"a.conv1d.{at}.bias", (1, width))]
    tensors += [
        ("a.position_embd", (width, 1500)),
        *_with_bias("a.post_ln", width),
        *_with_bias("mm.a.fc", width, width),
    ]
    keys = {"has_audio_encoder": True, "projector_type": "qwen2a", "audio.num_mel_bins": mels}
    return _projector("mmproj-listener", keys | _sizes("audio", width), tensors)


def vocoder(width=64):
    """The projector of a model that speaks, like Soprano's."""
    block = [
        ("dwconv", (3, 1, width)),
        ("dwconv.bias", (width,)),
        *_with_bias("norm", width),
        ("gamma", (width,)),
    ]
    block += [*_with_bias("pw1", width, 2 * width), *_with_bias("pw2", 2 * width, width)]
    ends = [*_with_bias("input", width, width), *_with_bias("norm", width), *_with_bias("output_norm", width)]
    tensors = [
        *ends,
        *_with_bias("output", width, 2050),
        *((f"up.blk.0.{name}", size) for name, size in block),
    ]
    keys = {"has_gen_audio_encoder": True, "gen.audio.projector_type": "soprano"}
    return _projector(
        "mmproj-vocoder", keys | _sizes("gen.audio", width), [(f"a.gen.wav.{n}", s) for n, s in tensors]
    )


def speaker(folder):
    """The text model for that vocoder: it has Soprano's three tokens, and no chat template."""
    tokenizer = dict(tiny_models.tokenizer_of("small"))
    tokenizer[random_model.TOKENS] = [*tokenizer[random_model.TOKENS][:-3], "[TEXT]", "[START]", "[STOP]"]
    path = Path(folder) / "speaker.gguf"
    random_model.write_with(path, tiny_models.plain(tiny_models.Sizes()), tokenizer, None, False, 0, None)
    return path
