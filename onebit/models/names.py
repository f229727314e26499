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
# llama.cpp takes `mtp-` anywhere in a name for a draft, but whole models are often named `...-MTP-Q4_K_M`.
_DRAFT = re.compile(r"mtp-|(?i:^(?:mtp|draft|eagle)[-_.]|(?:^|[-_.])(?:dflash\d?|dspark|eagle3)(?:$|[-_.]))")
_DRAFT_ORDER = ("mtp", "dspark", "dflash", "eagle")
_PROJECTOR_TYPES = ("F16", "BF16", "F32", "Q8_0")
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


def bits_in(name: str) -> int | None:
    """Roughly how many bits a weight takes, by the file's quant."""
    digits = re.search(r"\d+", quant_in(name) or "")
    return int(digits[0][:2]) if digits else None


def is_projector(name: str) -> bool:
    return "mmproj" in stem(name).lower()


def _is_draft(name: str) -> bool:
    return bool(_DRAFT.search(stem(name)))


def is_sidecar(name: str) -> bool:
    """Whether a file's name says that it goes with a model, rather than being one."""
    return is_projector(name) or _is_draft(name) or "imatrix" in stem(name).lower()


def _as_one_file(name: str) -> str:
    match = _SHARD.fullmatch(name)
    return match[1] + match[4] if match else name


def _first_shards(names: Iterable[str]) -> list[str]:
    """Some repositories hold a model both whole and in shards. It counts once, as the whole file."""
    firsts = {shard_names(name)[0] for name in names if name.lower().endswith(".gguf")}
    return sorted(name for name in firsts if (whole := _as_one_file(name)) == name or whole not in firsts)


def models_among(names: Iterable[str]) -> list[str]:
    """The first shard of each model in a repository. Sidecars count only where there is nothing else."""
    firsts = _first_shards(names)
    models = [name for name in firsts if not is_sidecar(name)]
    return models or [name for name in firsts if not is_projector(name)] or firsts


def _tagged(tag: str, models: list[str]) -> list[str]:
    """As in llama.cpp, a tag is any whole part of a name, so Q4_K_XL finds UD-Q4_K_XL. An exact quant wins."""
    part = re.compile(rf"(?:^|[-./]){re.escape(tag)}[.-]", re.IGNORECASE)
    exact = [name for name in models if quant_in(name) == tag.upper()]
    return exact or [name for name in models if part.search(name)]


def matching(reference: HubReference, names: Iterable[str]) -> list[str]:
    """The models that a reference may mean. What follows the colon is a quant, or a file's own name."""
    firsts = _first_shards(names)
    models = models_among(firsts)
    if reference.quant:
        wanted = stem(reference.quant).lower()
        return [name for name in firsts if stem(name).lower() == wanted] or _tagged(reference.quant, models)
    return next(filter(None, (_tagged(quant, models) for quant in _PREFERRED)), models)


def library_name(repo: str, name: str, names: Iterable[str]) -> str:
    """`repo:QUANT` where that means this file alone and it is no sidecar; otherwise the repo and its own name."""
    quant, first = quant_in(name), shard_names(name)[0]
    unique = quant and not is_sidecar(name) and matching(HubReference(repo, quant), names) == [first]
    return f"{repo}:{quant if unique else stem(first)}"


def no_gguf(repo: str) -> UsageError:
    return UsageError(f"{repo} holds no GGUF file.", "Look for a repository whose name ends in -GGUF.")


def choose(reference: HubReference, names: Iterable[str]) -> str:
    """The first shard of the one model that a reference means. Never a near match."""
    names = list(names)
    found = matching(reference, names)
    if len(found) == 1:
        return found[0]
    if not (models := found or models_among(names)):
        raise no_gguf(reference.repo)
    quants = [quant_in(name) for name in models]
    choices = [
        q if q and quants.count(q) == 1 else stem(name) for q, name in zip(quants, models, strict=True)
    ]
    problem = (
        f"{reference} could mean several files." if found else f"{reference.repo} has no {reference.quant}."
    )
    raise UsageError(problem, f"Name one as {reference.repo}:QUANT, of {', '.join(choices)}.")


def _bare_name(name: str) -> str:
    """A file's name less its quant, its role and punctuation."""
    text = stem(name).upper().replace(quant_in(name) or "", "")
    return re.sub(r"MMPROJ|MTP|DFLASH\d?|DSPARK|EAGLE3?|DRAFT|[^A-Z0-9]", "", text)


def _sidecars_of(model: str, sidecars: list[str], files: list[str]) -> list[str]:
    """Those that are named after this model, or else those that are named after no other."""
    if model in sidecars:
        return []
    others = {_bare_name(name) for name in models_among(files)}
    own = [name for name in sidecars if _bare_name(name) == _bare_name(model)]
    return own or [name for name in sidecars if _bare_name(name) not in others]


def projector_for(model: str, files: list[str]) -> str | None:
    """The repository's projector for this model, at the usual precision."""
    found = _sidecars_of(model, list(filter(is_projector, _first_shards(files))), files)
    ranks = {quant: rank for rank, quant in enumerate(_PROJECTOR_TYPES)}
    return min(found, key=lambda name: (ranks.get(quant_in(name) or "", len(ranks)), name), default=None)


def draft_for(model: str, files: list[str]) -> str | None:
    """The repository's draft for this model: as in llama.cpp, by kind, and then by the nearest precision."""

    def rank(name: str) -> tuple[int, bool, int, str]:
        kinds = (at for at, kind in enumerate(_DRAFT_ORDER) if kind in stem(name).lower())
        distance = abs((bits_in(name) or 0) - (bits_in(model) or 0))
        return next(kinds, len(_DRAFT_ORDER)), quant_in(name) != quant_in(model), distance, name

    drafts = [name for name in _first_shards(files) if _is_draft(name) and not is_projector(name)]
    return min(_sidecars_of(model, drafts, files), key=rank, default=None)
