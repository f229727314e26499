"""Write a Qwen3-shaped Q8_0 model with random weights, for measuring speed where no model can be downloaded.

    python -m scripts.random_model VOCABULARY.gguf OUT.gguf

VOCABULARY is any GGUF with a BPE tokenizer, such as the pinned tree's models/ggml-vocab-qwen2.gguf.
"""

import math
import re
import sys
from pathlib import Path

import gguf
import numpy as np

from scripts import shapes

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def write(vocabulary: Path, out: Path, shape: shapes.Shape) -> None:
    fields = {
        name: f for name, f in gguf.GGUFReader(vocabulary).fields.items() if name.startswith("tokenizer.ggml")
    }
    tokens = fields["tokenizer.ggml.tokens"].contents()
    writer = gguf.GGUFWriter(out, shape.architecture)
    for key, value in (shape.keys | {"vocab_size": len(tokens)}).items():
        (writer.add_float32 if isinstance(value, float) else writer.add_uint32)(
            f"{shape.architecture}.{key}", value
        )
    for name, field in fields.items():
        writer.add_key_value(name, field.contents(), *field.types)
    writer.add_chat_template(CHATML)

    chance = np.random.default_rng(0)
    for name, dimensions in shape.tensors:
        if len(dimensions) == 1:
            writer.add_tensor(name, np.ones(dimensions, np.float32))
            continue
        width, rows = dimensions[0], len(tokens) if name == "token_embd.weight" else dimensions[1]
        blocks = np.frombuffer(bytearray(chance.bytes(rows * width // 32 * 34)), np.uint8).reshape(
            rows, -1, 34
        )
        scales = np.full(rows, 1 / 74 / math.sqrt(width), np.float16)  # Random bytes have a deviation of 74.
        if name == "token_embd.weight":
            # Only plain words can win, so that the output is valid UTF-8 and never ends early.
            scales[[not re.fullmatch("Ġ?[A-Za-z]+", token) for token in tokens]] /= 16
        blocks[:, :, :2] = scales.view(np.uint8).reshape(rows, 1, 2)
        writer.add_tensor(name, blocks.reshape(rows, -1), raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    write(Path(sys.argv[1]), Path(sys.argv[2]), shapes.qwen3())
