"""Ollama's store of models, which onebit reads in place and never changes."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from onebit.config.listings import listing
from onebit.models.facts import ModelFacts
from onebit.wire import dig

_SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")
_USUAL_HOSTS, _USUAL_NAMESPACE = ("ollama.com", "registry.ollama.ai"), "library"
_MANIFEST_FOLDERS = ("manifests-v2", "manifests")
"""Ollama 0.40 writes the first, and may leave an older copy in the second."""
_RUNNERS = {"llamacpp": 2, "ggml": 1}
"""How well the files for each suit llama.cpp."""
_LAYER_TYPE = "application/vnd.ollama.image."
_DIGEST = re.compile(r"sha256[:-]([0-9a-f]{64})")
_LARGEST_MANIFEST = 1 << 20

# Ollama translates files with these marks as it loads them. llama.cpp itself does not.
_OWN_ARCHITECTURES = (
    "deepseekocr", "glm4moelite", "glmocr", "gptoss", "mllama", "nemotron_h_omni", "olmo3", "qwen25vl",
)  # fmt: skip
_PACKED_IN = re.compile(r"(?:v|a|mm|mtp)\.")
_OWN_TENSORS = re.compile(r"blk\.\d+\.(?:ssm_dt|attn_g\.weight)")
_OWN_KEYS = ("rope.global.freq_base", "rope.local.freq_base", "rope.swa.freq_base", "ssm.v_head_reordered")


@dataclass(frozen=True)
class OllamaModel:
    name: str
    """As `ollama list` shows it."""
    manifest: Path
    layers: Mapping[str, Path] = field(default_factory=dict)
    """Each layer's file, by its type: model, projector, adapter, system and so on."""
    problem: str | None = None
    """Why onebit cannot serve it, as far as the manifest tells."""

    @property
    def path(self) -> Path:
        return self.layers.get("model", self.manifest)


def stores() -> list[Path]:
    if given := os.environ.get("OLLAMA_MODELS"):
        return [Path(given).expanduser().absolute()]
    return [Path("~/.ollama/models").expanduser(), _SERVICE_STORE]


def _blob(entry: Mapping[str, str], store: Path) -> Path:
    if not (digest := _DIGEST.fullmatch(entry["digest"])):
        raise ValueError
    return store / "blobs" / f"sha256-{digest[1]}"


def _document(manifest: Path) -> Any:
    with manifest.open("rb") as file:
        return json.loads(file.read(_LARGEST_MANIFEST))


def _layers(manifest: Path, store: Path) -> dict[str, Path]:
    """Raises ValueError, LookupError or TypeError for anything but a manifest.

    A list of manifests has one for each of Ollama's runners, in it or as a blob. Not all of them are downloaded.
    """
    document = _document(manifest)
    if "manifests" in document:
        here = [each for each in document["manifests"] if "layers" in each or _blob(each, store).exists()]
        best: Any = max(
            here, key=lambda each: _RUNNERS.get(str(dig(each, "runner")), 0), default={"layers": ()}
        )
        document = best if "layers" in best else _document(_blob(best, store))
    layers: dict[str, Path] = {}
    for layer in document["layers"] or ():
        layers.setdefault(str(layer["mediaType"]).removeprefix(_LAYER_TYPE), _blob(layer, store))
    return layers


def _read(manifest: Path, store: Path) -> OllamaModel:
    host, namespace, model, tag = manifest.parts[-4:]
    prefix = f"{namespace}/" if host in _USUAL_HOSTS else f"{unquote(host)}/{namespace}/"
    name = f"{prefix.removeprefix(f'{_USUAL_NAMESPACE}/')}{model}:{tag}"
    try:
        layers = _layers(manifest, store)
    except OSError as error:
        return OllamaModel(name, manifest, problem=f"its manifest cannot be read: {error.strerror}")
    except (ValueError, LookupError, TypeError, RecursionError):
        return OllamaModel(name, manifest, problem="its manifest is damaged")
    problem = None
    if "model" not in layers:
        why = "its weights are not GGUF" if "tensor" in layers else "it has no weights on this machine"
        problem = f"only Ollama can load it, since {why}"
    elif "adapter" in layers:
        problem = "only Ollama can load it, since it is a model together with a LoRA adapter"
    return OllamaModel(name, manifest, layers, problem)


@listing
def models() -> list[OllamaModel]:
    """Of two stores that hold one name, the user's own wins."""
    found: dict[str, OllamaModel] = {}
    for store, folder in product(stores(), _MANIFEST_FOLDERS):
        if os.access(store / folder, os.R_OK | os.X_OK):
            for manifest in sorted(store.glob(f"{folder}/*/*/*/[!.]*")):
                if os.path.isfile(manifest):
                    model = _read(manifest, store)
                    found.setdefault(model.name.lower(), model)
    return list(found.values())


@listing
def _index() -> dict[str | Path, OllamaModel]:
    found = models()
    by_path: dict[str | Path, OllamaModel] = {each.path: each for each in found if not each.problem}
    return by_path | {each.name.lower(): each for each in found}


def named(name: str) -> OllamaModel | None:
    """As in Ollama, a name without a tag means `:latest`."""
    index = _index()
    return index.get(name.lower()) or index.get(f"{name.lower()}:latest")


def with_blob(path: Path) -> OllamaModel | None:
    return _index().get(path) if _DIGEST.fullmatch(path.name) else None


def why_only_ollama(model: ModelFacts) -> str | None:
    """What in the header of one of Ollama's files keeps llama.cpp from loading it, or from chatting with it."""
    names = [tensor.name for tensor in model.tensors]
    if model.architecture in _OWN_ARCHITECTURES:
        why = f"{model.architecture} is Ollama's own name for the architecture"
    elif model.number("vision.block_count") or any(map(_PACKED_IN.match, names)):
        why = "its vision, audio or draft weights are packed into the model's file"
    elif (
        any(map(_OWN_TENSORS.fullmatch, names))
        or any(model.get(key) is not None for key in _OWN_KEYS)
        or (model.architecture == "lfm2" and "token_embd_norm.weight" not in names)
        or (model.architecture == "gemma3" and model.role == "embedding")
    ):
        why = "its keys or tensors have Ollama's own names"
    elif model.role == "chat" and not model.has_template:
        why = "its chat template exists only in Ollama's format"
    else:
        return None
    return f"only Ollama can load it, since {why}"
