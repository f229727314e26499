"""What the names of repositories and GGUF files say: shards, quants and roles."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePath

from onebit.errors import UsageError

_REFERENCE = re.compile(
    r"(?:(?:https://)?(?:hf\.co|huggingface\.co)/)?(\w[\w.-]*/\w[\w.-]*)(?::([\w.+-]+))?", re.A
)
_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
_QUANT = re.compile(
    r"(?:^|[-._])((?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]+)*|MXFP4(?:_MOE)?|NVFP4|B?FP?16|FP?32))(?=$|[-.])"
)
_SIDECAR = re.compile(r"mmproj|imatrix|^(mtp|dflash\d?|eagle\d?|draft)[-_.]", re.IGNORECASE)
_PREFERRED = ("Q4_K_M", "Q8_0")


@dataclass(frozen=True)
class HubReference:
    repo: str
    quant: str | None

    def __str__(self) -> str:
        return f"{self.repo}:{self.quant}" if self.quant else self.repo


def hub_reference(text: str) -> HubReference | None:
    """`owner/repo[:quant]`, or None for any other text."""
    match = _REFERENCE.fullmatch(text)
    return HubReference(match[1], match[2]) if match and not match[1].lower().endswith(".gguf") else None


def shard_names(name: str) -> list[str]:
    """All the files of the model that this file belongs to, in order. Folders in the name are kept."""
    match = _SHARD.fullmatch(name)
    if not match or not 1 <= int(match[2]) <= int(match[3]):
        return [name]
    return [f"{match[1]}-{index:05}-of-{match[3]}{match[4]}" for index in range(1, int(match[3]) + 1)]


def stem(name: str) -> str:
    """A file's name less its folder, shard number and suffix."""
    base = PurePath(name).name
    match = _SHARD.fullmatch(base)
    return match[1] if match else re.sub(r"\.gguf$", "", base, flags=re.IGNORECASE)


def quant_in(name: str) -> str | None:
    found = _QUANT.findall(stem(name).upper()) or _QUANT.findall(PurePath(name).parent.name.upper())
    return found[-1] if found else None


def models_among(names: Iterable[str]) -> list[str]:
    """The first shard of each model in a repository; projectors and drafts count only if there is no other."""
    firsts = sorted({shard_names(name)[0] for name in names if name.lower().endswith(".gguf")})
    return [name for name in firsts if not _SIDECAR.search(stem(name))] or firsts


def matching(reference: HubReference, names: Iterable[str]) -> list[str]:
    """The models that a reference may mean. What follows the colon is a quant, or a file's own name."""
    names = list(names)
    models = models_among(names)
    if reference.quant:
        exact = {
            shard_names(name)[0] for name in names if stem(name).lower() == stem(reference.quant).lower()
        }
        return sorted(exact) or [name for name in models if quant_in(name) == reference.quant.upper()]
    for quant in _PREFERRED:
        if preferred := [name for name in models if quant_in(name) == quant]:
            return preferred
    return models


def choose(reference: HubReference, names: Iterable[str]) -> str:
    """The first shard of the one model that a reference means. Never a near match."""
    names = list(names)
    found = matching(reference, names)
    if len(found) == 1:
        return found[0]
    if not (models := found or models_among(names)):
        raise UsageError(
            f"{reference.repo} holds no GGUF file.", "Look for a repository whose name ends in -GGUF."
        )
    quants = [quant_in(name) for name in models]
    choices = [
        q if q and quants.count(q) == 1 else stem(name) for q, name in zip(quants, models, strict=True)
    ]
    problem = (
        f"{reference} could mean several files." if found else f"{reference.repo} has no {reference.quant}."
    )
    raise UsageError(problem, f"Name one as {reference.repo}:QUANT, of {', '.join(choices)}.")
