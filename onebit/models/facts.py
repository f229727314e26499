"""What a model's headers say about it, over all its shards."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from onebit.errors import UsageError
from onebit.models import names
from onebit.models.gguf import Header, ModelFileError, Tensor, read_header

MAX_LAYERS = 1024
_DELTA_NET = ("qwen35", "qwen35moe", "qwen3next", "qwen4exp", "kimi-linear")
_DELTA_NET_TENSOR = re.compile(r"blk\.\d+\.ssm_(beta|alpha|beta_alpha|ba)(\.|$)")
_LAYER = re.compile(r"blk\.(\d{1,6})\.")
_RANK_POOLING = 4
_INFILL_KEYS = ("tokenizer.ggml.fim_pre_token_id", "tokenizer.ggml.prefix_token_id", "vocabulary.infill")
GEMMA4_ASSISTANT = "gemma4-assistant"
# The pinned engine loads these models' MTP tensors, but has no graph that runs them.
_MTP_HEAD_NOT_RUN = ("bailingmoe2", "dots3note", "exaone-moe", "exaone4", "glm4", "nemotron_h")

_ONLY_SPEAK = ("kokoro", "pockettts", "qwen3tts", "tiny-voca", "zonos3")

SERVABLE = ("chat", "embedding", "reranking", "speech")
TAKES_A_PROJECTOR = ("chat", "speech")
# Each role in words, and what to do with a file of that role.
_ROLES = {
    "chat": ("a chat model", ""),
    "embedding": ("an embedding model", ""),
    "reranking": ("a reranking model", ""),
    "speech": ("a speech model", ""),
    "projector": ("a projector", "Name the model that it belongs to, and give this file with --mmproj."),
    "draft": ("a draft", "Name the model that it belongs to, and give this file with --draft."),
    "adapter": ("a LoRA adapter", "Name the model that it belongs to, and add `-- --lora FILE`."),
    "control-vector": ("a control vector", "Name its model, and add `-- --control-vector FILE`."),
    "imatrix": ("an importance matrix", "It is used only to quantize a model. See `onebit models`."),
    "vocabulary": ("a vocabulary without weights", "See `onebit models`."),
}


def layer_of(tensor: str) -> int | None:
    match = _LAYER.match(tensor)
    return int(match[1]) if match else None


@dataclass(frozen=True)
class ModelFacts:
    files: tuple[Path, ...]
    metadata: Mapping[str, Any]
    tensors: tuple[Tensor, ...]

    @property
    def path(self) -> Path:
        return self.files[0]

    @cached_property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", "unknown"))

    def get(self, key: str) -> Any:
        return self.metadata.get(f"{self.architecture}.{key}")

    def number(self, key: str, layer: int | None = None) -> int:
        """A count under the architecture's prefix; 0 when absent. Of a list, one layer's or the largest."""
        value = self.get(key)
        if isinstance(value, list):
            value = value[layer] if layer is not None and layer < len(value) else max(value, default=0)
        return max(value, 0) if isinstance(value, int) else 0

    @cached_property
    def layers(self) -> int:
        return min(self.number("block_count"), MAX_LAYERS)

    @property
    def training_context(self) -> int | None:
        return min(self.number("context_length"), 1 << 30) or None

    @property
    def vocabulary_size(self) -> int:
        size = self.metadata.get("vocabulary.size")
        return size if isinstance(size, int) else self.number("vocab_size")

    @cached_property
    def size(self) -> int:
        return sum(tensor.size for tensor in self.tensors)

    @cached_property
    def weight_types(self) -> Counter[str]:
        sizes: Counter[str] = Counter()
        for tensor in self.tensors:
            sizes[tensor.type] += tensor.size
        return sizes

    @property
    def quant(self) -> str | None:
        commonest = self.weight_types.most_common(1)
        return names.quant_in(self.path.name) or (commonest[0][0] if commonest else None)

    @cached_property
    def delta_net(self) -> bool:
        return self.architecture in _DELTA_NET or any(_DELTA_NET_TENSOR.match(t.name) for t in self.tensors)

    @property
    def mla(self) -> bool:
        return bool(self.number("attention.kv_lora_rank") or self.number("attention.key_length_mla"))

    @property
    def has_template(self) -> bool:
        return "tokenizer.chat_template" in self.metadata

    def is_named(self, *words: str) -> bool:
        """Whether its file's name, or its header's, has one of these words."""
        text = f"{self.path.name} {self.metadata.get('general.name', '')}".lower()
        return not set(words).isdisjoint(re.findall("[a-z]+", text))

    @property
    def fills_in_the_middle(self) -> bool:
        return any(key in self.metadata for key in _INFILL_KEYS)

    @cached_property
    def is_for_editors(self) -> bool:
        """A base model, which completes code and was never taught to chat."""
        return self.fills_in_the_middle and (not self.has_template or self.is_named("base"))

    def has_tensor(self, name: str) -> bool:
        return any(tensor.name == name for tensor in self.tensors)

    @property
    def has_mtp_head(self) -> bool:
        return self.has_tensor(f"blk.{self.layers - 1}.nextn.eh_proj.weight")

    @property
    def can_draft_for_itself(self) -> bool:
        return self.role == "chat" and self.has_mtp_head and self.architecture not in _MTP_HEAD_NOT_RUN

    @property
    def draft_kind(self) -> str:
        """How this file would speculate, if it were given as a draft."""
        if self.architecture == "dflash":
            if self.has_tensor("markov_w1.weight"):
                return "dspark"
            if self.number("selector_top_k") or self.has_tensor("selector_hidden.weight"):
                return "dflash2"
            return "lilicorr" if "lilicorr.hidden_size" in self.metadata else "dflash"
        if self.architecture.startswith("eagle"):
            return "eagle"
        return "mtp" if self.has_mtp_head or self.architecture == GEMMA4_ASSISTANT else "draft"

    @property
    def _is_only_a_draft(self) -> bool:
        if self.draft_kind != "mtp":
            return self.draft_kind != "draft"
        lacks_trunk = self.layers > 1 and not any(layer_of(each.name) == 0 for each in self.tensors)
        return lacks_trunk or self.architecture == GEMMA4_ASSISTANT

    @cached_property
    def role(self) -> str:
        """One of SERVABLE, or what else the file is: a key of _ROLES."""
        stated = self.metadata.get("general.type")
        if stated in ("adapter", "imatrix"):
            return str(stated)
        if self.architecture == "clip" or stated == "mmproj":
            return "projector"
        if self.architecture == "controlvector":
            return "control-vector"
        if not self.tensors and "vocabulary.size" in self.metadata:
            return "vocabulary"
        if self._is_only_a_draft:
            return "draft"
        if self.architecture in _ONLY_SPEAK:
            return "speech"
        pooling = self.number("pooling_type")
        if pooling == _RANK_POOLING or self.has_tensor("cls.output.weight") or self.has_tensor("cls.weight"):
            return "reranking"
        return "embedding" if pooling or self.get("attention.causal") is False else "chat"

    @property
    def role_in_words(self) -> str:
        return _ROLES[self.role][0]

    def check_servable(self) -> None:
        if self.role not in SERVABLE:
            what, advice = _ROLES[self.role]
            raise UsageError(f"{self.path.name} is {what}, which cannot be served alone.", advice)


def read_model(path: Path) -> ModelFacts:
    """Any shard will do: the first is what the engine gets."""
    files = tuple(path.with_name(name) for name in names.shard_names(path.name)) if path.name else (path,)
    missing = [file.name for file in files if not file.exists()] if len(files) > 1 else []
    if missing and len(missing) < len(
        files
    ):  # If all are missing, the reader says that there is no such file.
        raise ModelFileError(
            path,
            f"shard {', '.join(missing[:4])} is missing",
            "Put every shard in one folder, or pull it again.",
        )
    return from_headers(files, [read_header(file) for file in files])


def from_headers(files: tuple[Path, ...], headers: Sequence[Header]) -> ModelFacts:
    path, metadata = files[0], headers[0].metadata
    if isinstance(shards := metadata.get("split.count"), int) and shards > len(files):
        raise ModelFileError(
            path,
            f"it is one of {shards} shards, and its name does not lead to the others",
            f"Name the files NAME-00001-of-{shards:05}.gguf and so on.",
        )
    if "general.architecture" not in metadata and metadata.get("general.type") != "imatrix":
        raise ModelFileError(path, "it names no architecture, so it is not a model", "See `onebit models`.")
    return ModelFacts(files, metadata, tuple(tensor for header in headers for tensor in header.tensors))
