"""The models on this machine, by readable name. Headers are read once and remembered by file identity."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onebit import __version__
from onebit.config.files import read_cache, write_cache
from onebit.config.folders import cache_dir
from onebit.errors import UsageError, did_you_mean
from onebit.models import folders, names
from onebit.models.facts import ModelFacts, layer_of, read_model
from onebit.models.gguf import ModelFileError, Tensor

SERVABLE = ("chat", "embedding", "reranking")


class NotDownloadedError(UsageError):
    def __init__(self, reference: names.HubReference) -> None:
        super().__init__(
            f"{reference} is not on this machine.", f"Run `onebit pull {reference}`, or add --yes."
        )
        self.reference = str(reference)


@dataclass(frozen=True)
class Entry:
    name: str
    path: Path
    role: str | None = None
    outline: ModelFacts | None = None
    """The model's facts with its layers' tensors folded into one: enough to tell its size and fit."""
    problem: str | None = None


def _outline(path: Path) -> dict[str, Any]:
    try:
        model = read_model(path)
    except ModelFileError as error:
        return {"problem": error.problem}
    folded: Counter[tuple[str, str]] = Counter()
    for tensor in model.tensors:
        folded[tensor.name if layer_of(tensor.name) is None else "blk.0.all", tensor.type] += tensor.size
    kept = (
        "general.architecture",
        "general.name",
        "general.basename",
        "vocabulary.",
        "clip.",
        model.architecture,
    )
    return {
        "role": model.role,
        "metadata": {key: value for key, value in model.metadata.items() if key.startswith(kept)},
        "tensors": [[name, kind, size] for (name, kind), size in folded.most_common(32)],
    }


def _stamp(files: Iterable[Path]) -> list[Any]:
    stamp: list[Any] = [__version__]
    for file in files:
        try:
            found = file.stat()
            stamp += [found.st_ino, found.st_size, found.st_ctime_ns]
        except OSError:
            stamp.append(None)
    return stamp


def describe(named: Iterable[tuple[str, Path]]) -> list[Entry]:
    cache_path = cache_dir() / "library.json"
    known = read_cache(cache_path).get("files", {})
    entries, changed = [], False
    for name, path in named:
        files = tuple(path.with_name(each) for each in names.shard_names(path.name))
        stamp, saved = _stamp(files), known.get(str(path), {})
        if saved.get("stamp") != stamp or "problem" in saved:
            saved = {"stamp": stamp, **_outline(path)}
            changed |= saved != known.get(str(path))
            known[str(path)] = saved
        if "problem" in saved:
            entries.append(Entry(name, path, problem=saved["problem"]))
        else:
            outline = ModelFacts(files, saved["metadata"], tuple(Tensor(*each) for each in saved["tensors"]))
            entries.append(Entry(name, files[0], saved["role"], outline))
    if changed:
        write_cache(
            cache_path, {"files": {path: each for path, each in known.items() if os.path.lexists(path)}}
        )
    return entries


def _hub_files(model_dirs: Sequence[str]) -> dict[str, dict[str, Path]]:
    caches = [*folders.plain_folders(model_dirs), folders.hub_cache()]
    return {repo: files for cache in caches for repo, files in folders.hub_files(cache).items()}


def _candidates(model_dirs: Sequence[str]) -> Iterator[tuple[str, Path]]:
    for repo, files in _hub_files(model_dirs).items():
        inside = {path: name for name, path in files.items()}
        for path in folders.one_per_model(inside):
            quant, first = names.quant_in(inside[path]), names.shard_names(inside[path])[0]
            unique = quant and names.matching(names.HubReference(repo, quant), files) == [first]
            yield f"{repo}:{quant if unique else names.stem(first)}", path
    for folder in folders.plain_folders(model_dirs):
        # In a folder that the user named, a safetensors file is probably meant as a model, so it is marked.
        suffixes = (".gguf", ".safetensors") if str(folder) in model_dirs else (".gguf",)
        for path in folders.one_per_model(folders.model_files(folder, suffixes)):
            yield names.stem(path.name), path


def _named(model_dirs: Sequence[str]) -> list[tuple[str, Path]]:
    """Each file once. Namesakes get as much of their folder's path as tells them apart."""
    by_file: dict[str, tuple[str, Path]] = {}
    for name, path in _candidates(model_dirs):
        by_file.setdefault(os.path.realpath(path), (name, path))
    found = list(by_file.values())
    depth = 1
    while depth < 32 and len(counts := Counter(name.lower() for name, _ in found)) < len(found):
        depth += 1
        found = [
            (
                f"{path.parts[-depth]}/{name}"
                if counts[name.lower()] > 1 and depth < len(path.parts)
                else name,
                path,
            )
            for name, path in found
        ]
    return sorted(found, key=lambda each: each[0].lower())


def scan(model_dirs: Sequence[str]) -> list[Entry]:
    return describe(_named(model_dirs))


def locate(reference: str, model_dirs: Sequence[str]) -> tuple[str, Path]:
    """The name and file that a path, a library name or `owner/repo[:quant]` stands for."""
    if os.path.isabs(reference):
        return names.stem(reference), Path(reference)
    named = _named(model_dirs)
    wanted = reference.lower()
    found = [each for each in named if each[0].lower() == wanted] or [
        (name, path) for name, path in named if wanted in (path.name.lower(), names.stem(path.name).lower())
    ]
    if len(found) == 1:
        return found[0]
    if found:
        raise UsageError(
            f"{reference} could mean several models.", f"Name one of {', '.join(n for n, _ in found)}."
        )
    if hub := names.hub_reference(reference):
        files = next(
            (f for repo, f in _hub_files(model_dirs).items() if repo.lower() == hub.repo.lower()), {}
        )
        if not names.matching(hub, files):
            raise NotDownloadedError(hub)
        first = names.shard_names(names.choose(hub, files))
        path = next(files[name] for name in first if name in files)
        return next((name for name, each in named if each == path), str(hub)), path
    raise UsageError(
        f"There is no file or model named {reference!r}.",
        f"{did_you_mean(reference, (name for name, _ in named))}See `onebit models`.",
    )


def only_model(model_dirs: Sequence[str]) -> Entry:
    usable = [entry for entry in scan(model_dirs) if entry.role in SERVABLE]
    if len(usable) == 1:
        return usable[0]
    if not usable:
        raise NoModelError
    raise UsageError(
        f"No model is named, and the library holds {len(usable)}: {', '.join(e.name for e in usable[:8])}.",
        "Name one, or run `onebit config set default_model NAME`.",
    )


class NoModelError(NotDownloadedError):
    STARTER = names.HubReference("Qwen/Qwen3-4B-GGUF", "Q4_K_M")

    def __init__(self) -> None:
        super().__init__(self.STARTER)
        self.message = "No model is named, and the library is empty."
        self.hint = f"Name a GGUF file, or run `onebit pull {self.STARTER}`."
