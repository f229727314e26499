"""The short list of models that ships with onebit: their short names, and enough to plan them offline."""

import re
import shlex
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any

from onebit.config.folders import shipped
from onebit.config.layers import Layer, derived
from onebit.models import folders, names
from onebit.models.facts import ModelFacts
from onebit.models.gguf import Tensor

_GB = 10**9


@dataclass(frozen=True)
class Entry:
    """`profiles/shortlist.toml` explains the fields."""

    name: str
    repo: str
    quants: Mapping[str, float]
    architecture: str
    header: Mapping[str, Any]
    attention: Mapping[str, Any]
    ssm: Mapping[str, Any] = field(default_factory=dict)
    projector: float = 0
    purpose: str | None = None
    sampling: Mapping[str, float] = field(default_factory=dict)

    @property
    def family(self) -> str:
        return self.name.partition(":")[0]

    @property
    def layer(self) -> Layer:
        """What it is served with, unless the user says otherwise."""
        args = tuple(word for name, value in self.sampling.items() for word in (f"--{name}", str(value)))
        return Layer(derived("model list"), {"args": args, "purpose": self.purpose})

    def model_outline(self, quant: str) -> ModelFacts:
        """Its file's size, shared among made-up tensors in about the proportions of the real ones."""
        path = Path(f"{self.family}-{quant}.gguf")
        groups = {"": self.header, "attention.": self.attention, "ssm.": self.ssm}
        keys = {f"{self.architecture}.{at}{key}": group[key] for at, group in groups.items() for key in group}
        bare = ModelFacts((path,), {"general.architecture": self.architecture, **keys}, ())
        width, experts = bare.number("embedding_length"), bare.number("expert_count")
        inner = experts * bare.number("expert_feed_forward_length") or bare.number("feed_forward_length")
        layer = {f"attn_{part}": width * width for part in ("q", "k", "v", "output")}
        layer |= {f"ffn_{part}{'_exps' if experts else ''}": width * inner for part in ("gate", "up", "down")}
        weights = {f"blk.{at}.{name}": count for at in range(bare.layers) for name, count in layer.items()}
        weights["token_embd"] = width * bare.vocabulary_size
        if bare.number("nextn_predict_layers"):
            weights[f"blk.{bare.layers - 1}.nextn.eh_proj"] = 2 * width * width
        bytes_each = self.quants[quant] * _GB / sum(weights.values())
        tensors = (
            Tensor(f"{name}.weight", quant, int(count * bytes_each)) for name, count in weights.items()
        )
        return ModelFacts(bare.files, bare.metadata, tuple(tensors))

    def projector_outline(self) -> ModelFacts | None:
        metadata = {
            "general.architecture": "clip",
            "clip.has_audio_encoder": self.purpose == "transcription",
            "clip.has_gen_audio_encoder": self.purpose == "speech",
        }
        tensor = Tensor("all", "F16", int(self.projector * _GB))
        return ModelFacts((Path("mmproj.gguf"),), metadata, (tensor,)) if self.projector else None


@cache
def _file() -> dict[str, Any]:
    return tomllib.loads(shipped("profiles/shortlist.toml").read_text(encoding="utf-8"))


def entries() -> dict[str, Entry]:
    return {name: Entry(name, **fields) for name, fields in _file()["models"].items()}


def by_purpose() -> dict[str, list[Entry]]:
    """The strongest first."""
    known = entries()
    return {purpose: [known[name] for name in listed] for purpose, listed in _file()["purposes"].items()}


def starter() -> str:
    return str(_file()["starter"])


def of_file(path: Path) -> Entry | None:
    """The entry of a file in a hub cache, whatever its quant."""
    repo = folders.repository_name(path)
    return (
        next((each for each in entries().values() if each.repo.lower() == repo.lower()), None)
        if repo
        else None
    )


def _words(text: str) -> set[str]:
    return set(re.split(r"[-:\s]+", text.lower())) - {"", "latest", "gguf"}


def find(typed: str) -> tuple[Entry, str | None] | None:
    """The entry and the quant that a name such as `qwen3`, `qwen3:8b-q8_0` or `Qwen3-8B` means."""
    quant = names.quant_in(typed.replace(":", "-"))
    words = _words(typed) - _words(quant or "")
    for entry in entries().values():
        # Without `base`, the same name is that of the model that chats.
        required = _words(entry.family) | (_words(entry.name) & {"base"})
        if required <= words <= _words(entry.name) | _words(entry.repo.partition("/")[2]):
            return entry, quant
    return None


def _billions(name: str) -> float:
    found = re.search(r"[-:](\d{1,4}(?:\.\d{1,3})?)b\b", name.lower())
    return float(found[1]) if found else 0


def nearest(typed: str) -> Entry | None:
    """For a name that is not listed: of the family that is spelled most like it, the nearest size."""
    listed = entries().values()
    family = re.split(r":|-\d[\d.]*b", typed[:200].lower())[0]
    alike = get_close_matches(family, {each.family for each in listed}, n=1, cutoff=0.7)
    return min(
        (each for each in listed if each.family in alike),
        key=lambda each: _billions(typed) and abs(_billions(each.name) - _billions(typed)),
        default=None,
    )


def advice(typed: str) -> str:
    near = nearest(typed)
    offer = (
        f"The nearest in onebit's list is {near.name}: `onebit pull {shlex.quote(near.name)}`. "
        if near
        else ""
    )
    return f"{offer}`onebit pull` shows what suits this machine."
