"""Convert a small Llama or BERT model from safetensors to a Q8_0 GGUF, with numpy and no torch.

It covers the starter model and the tests' embedding and rerank models. For others, use llama.cpp's own converter.

    python -m scripts.convert FOLDER OUT.gguf
"""

import json
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
_Q8_0 = gguf.GGMLQuantizationType.Q8_0
_UNUSED = ("embeddings.position_ids", "pooler.")
_RERANK_HEAD = {"bert.pooler.dense": "cls", "classifier": "cls.output"}
_KEPT_EXACT = ("position_embd.weight", "token_types.weight", "cls.output.weight")


@dataclass(frozen=True)
class Original:
    repo: str
    revision: str

    @property
    def name(self) -> str:
        return self.repo.partition("/")[2]

    @property
    def file_name(self) -> str:
        return f"{self.name}-Q8_0.gguf"


CHAT = Original("HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac")
EMBEDDING = Original("sentence-transformers/all-MiniLM-L6-v2", "1110a243fdf4706b3f48f1d95db1a4f5529b4d41")
RERANKING = Original("cross-encoder/ms-marco-MiniLM-L6-v2", "233902d25c440f23af6f7d6e94d2946bac0bee0a")


def read_safetensors(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Each tensor of weights, as float32."""
    data = np.memmap(path, mode="r")
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    for name, entry in json.loads(data[8:start].tobytes()).items():
        if name == "__metadata__" or name.startswith(_UNUSED) or name.endswith(_UNUSED):
            continue
        raw = np.asarray(data[start + entry["data_offsets"][0] : start + entry["data_offsets"][1]])
        if entry["dtype"] == "BF16":  # The upper half of a float32.
            values = (raw.view("<u2").astype(np.uint32) << 16).view(np.float32)
        else:
            values = raw.view({"F16": "<f2", "F32": "<f4"}[entry["dtype"]]).astype(np.float32)
        yield name, values.reshape(entry["shape"])


def interleave_rotary(weights: np.ndarray, heads: int) -> np.ndarray:
    """Transformers rotates the two halves of a head against each other; llama.cpp, neighbouring rows."""
    return weights.reshape(heads, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)


def _vocabulary(folder: Path) -> tuple[list[str], list[gguf.TokenType]]:
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    entries = {index: (text, gguf.TokenType.NORMAL) for text, index in tokenizer["model"]["vocab"].items()}
    for added in tokenizer["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        entries[added["id"]] = (added["content"], kind)
    ordered = [entries[index] for index in range(len(entries))]
    return [text for text, _ in ordered], [kind for _, kind in ordered]


def _describe_llama(writer: gguf.GGUFWriter, config: dict, folder: Path) -> None:
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_vocab_size(config["vocab_size"])
    tokens, kinds = _vocabulary(folder)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_add_space_prefix(False)
    writer.add_add_bos_token(False)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


def _describe_bert(writer: gguf.GGUFWriter, config: dict, folder: Path) -> None:
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    if "BertForSequenceClassification" not in config["architectures"]:
        writer.add_pooling_type(gguf.PoolingType.MEAN)
    writer.add_token_type_count(config["type_vocab_size"])
    tokens, kinds = _vocabulary(folder)
    # WordPiece marks the pieces that continue a word; llama.cpp, those that start one.
    marked = [
        text if kind == gguf.TokenType.CONTROL else text[2:] if text.startswith("##") else f"\u2581{text}"
        for text, kind in zip(tokens, kinds, strict=True)
    ]
    writer.add_tokenizer_model("bert")
    writer.add_token_list(marked)
    writer.add_token_types(kinds)
    gguf.SpecialVocab(folder).add_to_gguf(writer, quiet=True)


_ARCHITECTURES = {
    "llama": (gguf.MODEL_ARCH.LLAMA, _describe_llama),
    "bert": (gguf.MODEL_ARCH.BERT, _describe_bert),
}


def convert(folder: Path, target: Path, name: str) -> None:
    """The target appears whole or not at all."""
    config = json.loads((folder / "config.json").read_bytes())
    kind = config["model_type"]
    if kind not in _ARCHITECTURES:
        raise SystemExit(f"{folder} holds a {kind} model. Use llama.cpp's convert_hf_to_gguf.py for it.")
    architecture, describe = _ARCHITECTURES[kind]
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{os.getpid()}.partial")
    writer = gguf.GGUFWriter(partial, kind)
    writer.add_name(name)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    describe(writer, config, folder)

    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    rotated = {"q_proj.weight": "num_attention_heads", "k_proj.weight": "num_key_value_heads"}
    for original, values in read_safetensors(folder / "model.safetensors"):
        for suffix, heads in rotated.items():
            if original.endswith(suffix):
                values = interleave_rotary(values, config[heads])
        stem, _, suffix = original.rpartition(".")
        head = _RERANK_HEAD.get(stem)
        renamed = (
            f"{head}.{suffix}"
            if head
            else names.get_name(original.removeprefix("bert."), (".weight", ".bias"))
        )
        if renamed is None:
            raise SystemExit(f"The tensor {original} has no place in a {kind} GGUF.")
        if values.ndim == 1 or renamed in _KEPT_EXACT:
            writer.add_tensor(renamed, values)
        else:
            writer.add_tensor(renamed, gguf.quantize(values, _Q8_0), raw_dtype=_Q8_0)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def download_and_convert(original: Original, target: Path) -> None:
    from huggingface_hub import snapshot_download

    folder = snapshot_download(original.repo, revision=original.revision, allow_patterns=list(_FILES))
    convert(Path(folder), target, original.name)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        raise SystemExit(__doc__)
    convert(Path(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[2]).stem)
