"""The folders in which models lie, and the files in them."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from onebit.config import folders
from onebit.models import names

_MAX_DEPTH = 6


def _cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()


def hub_cache() -> Path:
    """As huggingface_hub works it out, which is too slow to import for this."""
    home = os.environ.get("HF_HOME") or _cache_home() / "huggingface"
    given = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or Path(home, "hub")
    return Path(os.path.expandvars(given)).expanduser().absolute()


def plain_folders(model_dirs: Iterable[str]) -> list[Path]:
    llama_cpp = Path(os.environ.get("LLAMA_CACHE") or _cache_home() / "llama.cpp").absolute()
    lm_studio = [Path("~/.lmstudio/models").expanduser(), _cache_home() / "lm-studio/models"]
    return [*map(Path, model_dirs), folders.models_dir(), llama_cpp, *lm_studio]


def model_files(top: Path, suffixes: tuple[str, ...] = (".gguf",)) -> Iterator[Path]:
    """Links to folders are followed, each once. Hub caches inside are left to `hub_files`."""
    seen: set[str] = set()
    for folder, subfolders, files in os.walk(top, followlinks=True):
        real = os.path.realpath(folder)
        deeper = real not in seen and len(Path(folder).relative_to(top).parts) < _MAX_DEPTH
        subfolders[:] = sorted(s for s in subfolders if deeper and not s.startswith((".", "models--")))
        if real not in seen:
            wanted = (name for name in sorted(files) if name.lower().endswith(suffixes) and name[0] != ".")
            yield from (Path(folder, name) for name in wanted)
        seen.add(real)


def _name_of(repository: Path) -> str:
    return repository.name.removeprefix("models--").replace("--", "/")


def repository_folder(repo: str) -> Path:
    """Its folder in the cache. The hub ignores letter case, so one that is there under another case is used."""
    wanted = f"models--{repo.replace('/', '--')}"
    alike = [each for each in hub_cache().glob("models--*") if each.name.lower() == wanted.lower()]
    exact = hub_cache() / wanted
    return exact if exact in alike else min(alike, default=exact)


def hub_files(cache: Path) -> dict[str, dict[str, Path]]:
    """GGUF files by repository and by their name in it. Of several revisions, the main branch's wins."""
    found: dict[str, dict[str, Path]] = {}
    for repository in sorted(cache.glob("models--*")):
        try:
            main = (repository / "refs/main").read_text().strip()
        except (OSError, ValueError):
            main = ""
        for snapshot in sorted(repository.glob("snapshots/*"), key=lambda each: each.name == main):
            for path in model_files(snapshot):
                found.setdefault(_name_of(repository), {})[str(path.relative_to(snapshot))] = path
    return found


def one_per_model(paths: Iterable[Path]) -> list[Path]:
    """Of each model's shards, the first that is there."""
    firsts: dict[Path, Path] = {}
    for path in sorted(paths):
        firsts.setdefault(path.with_name(names.shard_names(path.name)[0]), path)
    return list(firsts.values())


def repository_of(path: Path) -> Path | None:
    """The repository's folder, for a file in a hub cache."""
    snapshots = (each for each in path.parents if each.name == "snapshots")
    return next((each.parent for each in snapshots if each.parent.name.startswith("models--")), None)


def repository_name(path: Path) -> str | None:
    """`owner/repo`, for a file in a hub cache."""
    return _name_of(repository) if (repository := repository_of(path)) else None
