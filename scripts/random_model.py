"""Write models with random weights, which the engine loads and runs but which hold no knowledge.

    python -m scripts.random_model VOCABULARY.gguf OUT.gguf

That writes a Q8_0 model shaped like Qwen3-4B, for measuring speed where no model can be downloaded.
VOCABULARY is any GGUF with a tokenizer, such as the pinned tree's models/ggml-vocab-qwen2.gguf.
"""

import math
import re
import struct
import sys
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from scripts import shapes

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
TOKENS = "tokenizer.ggml.tokens"
_PLAIN_WORD = re.compile("[Ġ▁]?[A-Za-z]+")
_NUMBER_LAYOUTS = {4: "I", 5: "i", 6: "f", 7: "?", 10: "Q"}
_ALWAYS_F32 = ("ssm_conv1d.weight", "ffn_gate_inp.weight")


def read_tokenizer(path: Path) -> dict[str, Any]:
    """Read the `tokenizer.ggml` keys of a vocabulary file. gguf.GGUFReader takes many seconds over one."""
    with path.open("rb") as file:

        def numbers(layout: str) -> tuple[Any, ...]:
            return struct.unpack(f"<{layout}", file.read(struct.calcsize(f"<{layout}")))

        def value(kind: int) -> Any:
            if kind == gguf.GGUFValueType.STRING:
                return file.read(int.from_bytes(file.read(8), "little")).decode()
            if kind != gguf.GGUFValueType.ARRAY:
                return numbers(_NUMBER_LAYOUTS[kind])[0]
            item, count = numbers("IQ")
            if item == gguf.GGUFValueType.STRING:
                return [value(item) for _ in range(count)]
            return list(numbers(f"{count}{_NUMBER_LAYOUTS[item]}"))

        *_, count = numbers("4sIQQ")
        keys = [(value(gguf.GGUFValueType.STRING), value(numbers("I")[0])) for _ in range(count)]
    return {key: found for key, found in keys if key.startswith("tokenizer.ggml")}


def add_key(writer: gguf.GGUFWriter, key: str, value: Any) -> None:
    adders = {
        bool: writer.add_bool,
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
    }
    adders.get(type(value), writer.add_array)(key, value)


def _q8_0(chance: np.random.Generator, scales: np.ndarray, width: int) -> np.ndarray:
    """Rows of random Q8_0 blocks, each row with the deviation that `scales` gives it."""
    rows = len(scales)
    blocks = np.frombuffer(bytearray(chance.bytes(rows * width // 32 * 34)), np.uint8).reshape(rows, -1, 34)
    # Random bytes have a deviation of 74.
    blocks[:, :, :2] = (scales / 74).astype(np.float16).view(np.uint8).reshape(rows, 1, 2)
    return blocks


def write_with(
    out: Path,
    shape: shapes.Shape,
    tokenizer: dict[str, Any],
    template: str | None = CHATML,
    quantized: bool = True,
    seed: int = 0,
    general: dict[str, Any] | None = None,
) -> None:
    """Write Q8_0 weights, or F32 ones. The vocabulary, and any dimension of 0, takes the tokenizer's size."""
    tokens = tokenizer[TOKENS]
    writer = gguf.GGUFWriter(out, shape.architecture)
    own = {f"{shape.architecture}.{key}": value for key, value in shape.keys.items()}
    own[f"{shape.architecture}.vocab_size"] = len(tokens)
    for key, value in (own | tokenizer | {"tokenizer.chat_template": template} | (general or {})).items():
        if value is not None:
            add_key(writer, key, value)

    chance = np.random.default_rng(seed)
    not_words = np.array([not _PLAIN_WORD.fullmatch(token) for token in tokens])
    head = "output.weight" if "output.weight" in dict(shape.tensors) else "token_embd.weight"
    for name, dimensions in shape.tensors:
        width, *outer = dimensions
        if not outer:
            # A recurrent state decays only while ssm_a is negative.
            writer.add_tensor(name, np.full(width, -0.1 if name.endswith("ssm_a") else 1, np.float32))
            continue
        if name in ("token_embd.weight", "output.weight"):
            outer = [len(tokens)]
        outer = [size or len(tokens) for size in outer]
        scales = np.full(math.prod(outer), 1 / math.sqrt(width), np.float32)
        if name == head:
            # Only plain words can win, so that the output is valid UTF-8 and never ends early.
            scales[not_words] /= 16
        if quantized and width % 32 == 0 and not name.endswith(_ALWAYS_F32):
            blocks = _q8_0(chance, scales, width).reshape(*outer[::-1], -1)
            writer.add_tensor(name, blocks, raw_dtype=gguf.GGMLQuantizationType.Q8_0)
        else:
            weights = chance.standard_normal((len(scales), width), np.float32) * scales[:, None]
            writer.add_tensor(name, weights.reshape(*outer[::-1], width))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write(vocabulary: Path, out: Path, shape: shapes.Shape) -> None:
    write_with(out, shape, read_tokenizer(vocabulary))


if __name__ == "__main__":
    write(Path(sys.argv[1]), Path(sys.argv[2]), shapes.qwen3())
