"""Removing a model: which files go, what still names it, and deleting them."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from onebit.config import profiles
from onebit.config.layers import read_value
from onebit.config.listings import shared_listings
from onebit.errors import NotNowError, OnebitError, UsageError
from onebit.host import instances
from onebit.models import folders, library, names, ollama


@dataclass(frozen=True)
class Removal:
    name: str
    files: tuple[Path, ...]
    """As the library shows them. Of a link, only the link goes."""
    blobs: tuple[Path, ...] = ()
    """What those files lead to in the hub's cache, unless another file there leads to it too."""
    repository: Path | None = None

    @property
    def freed_bytes(self) -> int:
        return sum(each.lstat().st_size for each in (*self.files, *self.blobs) if not each.is_symlink())


def _find_files(reference: str, model_dirs: Sequence[str]) -> Removal:
    name, path = library.exactly(reference, model_dirs)
    if any(os.path.realpath(path.parent).startswith(f"{store.resolve()}/") for store in ollama.stores()):
        raise UsageError(
            f"{name} is Ollama's, and onebit never changes Ollama's files.", f"Run `ollama rm {name}`."
        )
    shards = [path.with_name(each) for each in names.shard_names(path.name)]
    files = tuple(each for each in shards if os.path.lexists(each))
    repository = folders.repository_of(path)
    return _from_hub_cache(name, files, repository) if repository else Removal(name, files)


def _from_hub_cache(name: str, files: tuple[Path, ...], repository: Path) -> Removal:
    """The files go from every revision. The projector goes with the repository's last model."""
    snapshots = repository / "snapshots"
    links = {
        each: str(Path(*each.relative_to(snapshots).parts[1:]))
        for each in sorted(snapshots.glob("*/**/*"))
        if not each.is_dir()
    }
    going = {links[each] for each in files}
    staying = [
        inside for inside in links.values() if inside not in going and inside.lower().endswith(".gguf")
    ]
    if all(map(names.is_projector, staying)):
        going.update(staying)
    removed = tuple(each for each, inside in links.items() if inside in going)
    blobs = {_blob_of(each) for each in removed} - {_blob_of(each) for each in links.keys() - set(removed)}
    own = sorted(each for each in blobs if each.parent == (repository / "blobs").resolve() and each.exists())
    return Removal(name, removed, (*own, *_in_shared_store(own, repository.parent)), repository)


def _blob_of(file: Path) -> Path:
    """Follows one link only, since a blob may be a link too."""
    target = file.parent / file.readlink() if file.is_symlink() else file
    return target.parent.resolve() / target.name


def _in_shared_store(blobs: list[Path], cache: Path) -> list[Path]:
    """`hf download` keeps the contents in the cache's own blobs/, each with a list of the repositories' links to it."""
    others = {
        each.resolve()
        for each in cache.glob("*--*/blobs/*")
        if each.parent.resolve() / each.name not in blobs
    }
    unshared = sorted({each.resolve() for each in blobs} - others)
    contents = [each for each in unshared if each.is_relative_to((cache / "blobs").resolve())]
    return [path for each in contents for path in (each, each.with_suffix(".refs")) if path.exists()]


def _check_not_served(removal: Removal) -> None:
    doomed = {os.path.realpath(each) for each in (*removal.files, *removal.blobs) if not each.is_symlink()}
    doomed.update(map(str, removal.files))
    for instance in instances.running():
        for served in instance.status()["models"]:
            plan = served["plan"]
            used = filter(None, [*plan["model"]["files"], plan["draft"], plan["mmproj"]])
            if any(each in doomed or os.path.realpath(each) in doomed for each in used):
                raise NotNowError(
                    f"{removal.name} is in use by the server on port {instance.port}.",
                    f"Stop it first, with `onebit stop --port {instance.port}`.",
                )


def _settings_that_name(removal: Removal) -> Iterator[str]:
    for stack in profiles.readable_stacks():
        for key in ("model", "default_model", "draft", "mmproj"):
            if reference := getattr(stack.settings, key):
                with suppress(OnebitError):
                    if (
                        library.locate(reference, stack.settings.model_dirs, companion=True)[1]
                        in removal.files
                    ):
                        yield f"{key} in {stack.source(key)}"


def removal_of(typed: str) -> tuple[Removal, list[str]]:
    """What would be deleted, and the settings that name it. A model that is being served is refused."""
    base = profiles.stack()
    with shared_listings():
        removal = _find_files(read_value("model", typed, "MODEL", os.getcwd()), base.settings.model_dirs)
        _check_not_served(removal)
        return removal, list(dict.fromkeys(_settings_that_name(removal)))


def remove(removal: Removal) -> None:
    """Links go first, so that an interruption never leaves a model that is listed but has no contents."""
    for path in (*removal.files, *removal.blobs):
        path.unlink(missing_ok=True)
    if not (repository := removal.repository):
        return
    for folder, _, _ in os.walk(repository / "snapshots", topdown=False):
        with suppress(OSError):
            os.rmdir(folder)
    if not (repository / "snapshots").exists() and not any(repository.glob("blobs/*")):
        shutil.rmtree(repository)
