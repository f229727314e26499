"""The models on this machine, by readable name. Headers are read once and remembered by file identity."""

import os
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from onebit import __version__
from onebit.config.files import read_cache, stamp_of, write_cache
from onebit.config.folders import cache_dir
from onebit.config.listings import listing, shared_listings
from onebit.errors import UsageError, did_you_mean
from onebit.models import folders, names, ollama, shortlist
from onebit.models.facts import SERVABLE, ModelFacts, layer_of, read_model
from onebit.models.gguf import ModelFileError, Tensor

_MAX_NAME_DEPTH = 32
_OUTLINE_VERSION = 2
_OUTLINE_KEYS = ("general.architecture", "general.name", "general.basename", "vocabulary.", "clip.")


class NotDownloadedError(UsageError):
    def __init__(self, wanted: str) -> None:
        super().__init__(f"{wanted} is not on this machine.", f"Run `onebit pull {shlex.quote(wanted)}`.")
        self.wanted = wanted
        """What `onebit pull` takes."""


class NoModelError(NotDownloadedError):
    def __init__(self) -> None:
        super().__init__(shortlist.starter())
        self.message = "No model is named, and the library is empty."
        self.hint = "`onebit run` gets a small one, and `onebit pull` shows what suits this machine."


@dataclass(frozen=True)
class LibraryEntry:
    name: str
    path: Path
    role: str | None = None
    outline: ModelFacts | None = None
    """The model's facts with its layers' tensors folded into one: enough to tell its size and fit."""
    problem: str | None = None
    source: Literal["folder", "hub", "ollama"] = "folder"


def _outline(path: Path) -> dict[str, Any]:
    try:
        model = read_model(path)
    except ModelFileError as error:
        return {"problem": error.problem}
    folded: Counter[tuple[str, str]] = Counter()
    for tensor in model.tensors:
        folded[tensor.name if layer_of(tensor.name) is None else "blk.0.all", tensor.type] += tensor.size
    prefixes = (*_OUTLINE_KEYS, model.architecture)
    return {
        "role": model.role,
        "only_ollama": ollama.why_only_ollama(model) if ollama.with_blob(path) else None,
        "metadata": {key: value for key, value in model.metadata.items() if key.startswith(prefixes)},
        "tensors": [[name, kind, size] for (name, kind), size in folded.most_common(32)],
    }


def describe(named: Iterable[tuple[str, Path]]) -> list[LibraryEntry]:
    cache_path = cache_dir() / "library.json"
    known = read_cache(cache_path).get("files", {})
    entries, changed = [], False
    for name, path in named:
        files = tuple(path.with_name(each) for each in names.shard_names(path.name))
        stamp = [__version__, _OUTLINE_VERSION, *(list(stamp_of(file) or ()) for file in files)]
        saved = known.get(str(path), {})
        if saved.get("stamp") != stamp or "problem" in saved:
            saved = {"stamp": stamp, **_outline(path)}
            changed |= saved != known.get(str(path))
            known[str(path)] = saved
        if "problem" in saved:
            entries.append(LibraryEntry(name, path, problem=saved["problem"]))
        else:
            outline = ModelFacts(files, saved["metadata"], tuple(Tensor(*each) for each in saved["tensors"]))
            problem = saved["only_ollama"]
            entries.append(LibraryEntry(name, files[0], None if problem else saved["role"], outline, problem))
    if changed:
        write_cache(
            cache_path, {"files": {path: each for path, each in known.items() if os.path.lexists(path)}}
        )
    return entries


@listing
def _hub_files(model_dirs: Sequence[str]) -> dict[str, dict[str, Path]]:
    caches = [*folders.plain_folders(model_dirs), folders.hub_cache()]
    return {repo: files for cache in caches for repo, files in folders.hub_files(cache).items()}


def _candidates(model_dirs: Sequence[str]) -> Iterator[tuple[str, Path]]:
    for repo, files in _hub_files(model_dirs).items():
        inside = {path: name for name, path in files.items()}
        for path in folders.one_per_model(inside):
            yield names.library_name(repo, inside[path], files), path
    for folder in folders.plain_folders(model_dirs):
        # In a folder that the user named, a safetensors file is probably meant as a model, so it is marked.
        suffixes = (".gguf", ".safetensors") if str(folder) in model_dirs else (".gguf",)
        for path in folders.one_per_model(folders.model_files(folder, suffixes)):
            yield names.stem(path.name), path


@listing
def _named_files(model_dirs: Sequence[str]) -> list[tuple[str, Path]]:
    """Each file once. Files of the same name get parent folders put before it until the names differ."""
    by_file: dict[str, tuple[str, Path]] = {}
    for name, path in _candidates(model_dirs):
        by_file.setdefault(os.path.realpath(path), (name, path))
    found = list(by_file.values())
    for depth in range(2, _MAX_NAME_DEPTH + 1):
        counts = Counter(name.lower() for name, _ in found)
        if len(counts) == len(found):
            break
        for at, (name, path) in enumerate(found):
            if counts[name.lower()] > 1 and depth < len(path.parts):
                found[at] = f"{path.parts[-depth]}/{name}", path
    return sorted(found, key=lambda each: each[0].lower())


def _ollama_entries(models: Sequence[ollama.OllamaModel]) -> list[LibraryEntry]:
    described = describe((each.name, each.path) for each in models)
    return [
        replace(entry, source="ollama", role=None, problem=model.problem)
        if model.problem
        else replace(entry, source="ollama")
        for model, entry in zip(models, described, strict=True)
    ]


def scan(model_dirs: Sequence[str]) -> list[LibraryEntry]:
    own = [
        replace(entry, source="hub") if folders.repository_of(entry.path) else entry
        for entry in describe(_named_files(model_dirs))
    ]
    taken = {entry.name.lower() for entry in own}
    others = _ollama_entries([each for each in ollama.models() if each.name.lower() not in taken])
    return sorted(own + others, key=lambda entry: entry.name.lower())


@listing
def _name_index(model_dirs: Sequence[str]) -> dict[str, list[tuple[str, Path]]]:
    """The models that each name may mean. A library name hides the files that happen to be called the same."""
    by_file: dict[str, list[tuple[str, Path]]] = {}
    named = _named_files(model_dirs)
    for name, path in named:
        for word in {path.name.lower(), names.stem(path.name).lower()}:
            by_file.setdefault(word, []).append((name, path))
    return by_file | {name.lower(): [(name, path)] for name, path in named}


def _by_name(reference: str, model_dirs: Sequence[str]) -> tuple[str, Path] | None:
    found = _name_index(model_dirs).get(reference.lower(), [])
    if len(found) > 1:
        raise UsageError(
            f"{reference} could mean several models.", f"Name one of {', '.join(n for n, _ in found)}."
        )
    return found[0] if found else None


def _unknown(reference: str, model_dirs: Sequence[str]) -> UsageError:
    known = [*(name for name, _ in _named_files(model_dirs)), *(each.name for each in ollama.models())]
    return UsageError(
        f"There is no file or model named {reference!r}.",
        f"{did_you_mean(reference, known)}`onebit models` lists what is here. {shortlist.advice(reference)}",
    )


def _in_hub_cache(hub: names.HubReference, model_dirs: Sequence[str], companion: bool) -> tuple[str, Path]:
    files = next((f for repo, f in _hub_files(model_dirs).items() if repo.lower() == hub.repo.lower()), {})
    if not names.matching(hub, files):
        raise NotDownloadedError(str(hub))
    first = names.choose(hub, files)
    path = next(files[name] for name in names.shard_names(first) if name in files)
    # The cache may hold a repository's draft or projector, and not yet its model.
    if not companion and names.is_sidecar(first) and describe([(first, path)])[0].role not in SERVABLE:
        raise NotDownloadedError(str(hub))
    return next((name for name, each in _named_files(model_dirs) if each == path), str(hub)), path


def pulled_as(short_name: str, model_dirs: Sequence[str]) -> tuple[str, Path] | None:
    """The downloaded model that a short name means: of the listed quants the first, or else any other."""
    if not (listed := shortlist.find(short_name)):
        return None
    entry, asked = listed
    for quant in [asked] if asked else [*entry.quants, None]:
        with suppress(NotDownloadedError):
            return _in_hub_cache(names.HubReference(entry.repo, quant), model_dirs, companion=False)
    return None


@shared_listings()
def short_names(entry: shortlist.Entry, path: Path, typed: str, model_dirs: Sequence[str]) -> list[str]:
    """Those that mean this very file, so that a request by one of them reaches it."""
    meant = []
    for name in dict.fromkeys((entry.name, entry.family, f"{entry.name}-{names.quant_in(path.name)}", typed)):
        with suppress(UsageError):  # It could mean several.
            if (found := pulled_as(name, model_dirs)) and found[1] == path:
                meant.append(name)
    return meant


def locate(reference: str, model_dirs: Sequence[str], companion: bool = False) -> tuple[str, Path]:
    """The name and file that a path, a library name, `owner/repo[:quant]` or a short name stands for.

    A companion is a draft or a projector.
    """
    if os.path.isabs(reference):
        return names.stem(reference), Path(reference)
    if found := _by_name(reference, model_dirs):
        return found
    in_ollama, hub = ollama.named(reference), names.hub_reference(reference)
    if hub:
        with suppress(NotDownloadedError):
            return _in_hub_cache(hub, model_dirs, companion)
    problem, listed = in_ollama and _ollama_entries([in_ollama])[0].problem, shortlist.find(reference)
    if (problem or not in_ollama) and (found := pulled_as(reference, model_dirs)):
        return found
    if not in_ollama:
        raise NotDownloadedError(str(hub or reference)) if hub or listed else _unknown(reference, model_dirs)
    if problem:
        hint = "Get the same model from Hugging Face: `onebit pull OWNER/REPO --list` shows what fits."
        error = NotDownloadedError(reference) if listed else UsageError("", hint)
        error.message = f"{in_ollama.name} cannot be served: {problem}."
        raise error
    return in_ollama.name, in_ollama.path


def exactly(reference: str, model_dirs: Sequence[str]) -> tuple[str, Path]:
    """Like `locate`, but only for what the library lists, and with no guess at a repository's quant."""
    if os.path.isabs(reference):
        listed = [*_named_files(model_dirs), *((each.name, each.path) for each in ollama.models())]
        folder, first = os.path.realpath(Path(reference).parent), names.shard_names(Path(reference).name)[0]
        for name, path in listed:
            if names.shard_names(path.name)[0] == first and os.path.realpath(path.parent) == folder:
                return name, path
        if os.path.isfile(reference):
            raise UsageError(
                f"{reference} is not in the library, and onebit deletes only what `onebit models` lists.",
                "Delete it yourself, or add its folder with `onebit config set model_dirs DIR`.",
            )
    elif found := _by_name(reference, model_dirs):
        return found
    elif in_ollama := ollama.named(reference):
        return in_ollama.name, in_ollama.path
    elif found := pulled_as(reference, model_dirs):
        return found
    raise _unknown(reference, model_dirs)


def only_model(model_dirs: Sequence[str]) -> LibraryEntry:
    """Ollama's models count only where there is no other, and so do those that cannot chat."""
    usable = [entry for entry in scan(model_dirs) if entry.role in SERVABLE]
    usable = [entry for entry in usable if entry.source != "ollama"] or usable
    usable = [entry for entry in usable if entry.role == "chat"] or usable
    if len(usable) == 1:
        return usable[0]
    if not usable:
        raise NoModelError
    raise UsageError(
        f"No model is named, and the library holds {len(usable)}: {', '.join(e.name for e in usable[:8])}.",
        "Name one, or run `onebit config set default_model NAME`.",
    )
