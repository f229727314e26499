"""Pulling a model from the Hugging Face hub into its standard cache."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from onebit.config.files import replace_link, write_atomic
from onebit.config.listings import forget_listings
from onebit.config.values import MIB, show_bytes
from onebit.errors import NotNowError, UsageError
from onebit.models import names
from onebit.models.download import Blob, DownloadWatcher, fetch
from onebit.models.hub import HubRepository
from onebit.models.names import HubReference

_SPARE_BYTES = 256 * MIB


@dataclass(frozen=True)
class FilesToPull:
    """The files that a pull is to bring, by their names in the repository."""

    reference: HubReference
    shards: list[str]
    projector: str | None
    draft_shards: list[str]


@dataclass(frozen=True)
class Pulled:
    reference: HubReference
    revision: str
    files: tuple[Path, ...]
    """The model's shards, in order."""
    projector: Path | None
    draft: Path | None
    draft_name: str | None
    """The library's name for the repository's draft, whether or not it was pulled."""
    downloaded_bytes: int


def _blobs(repository: HubRepository, wanted: FilesToPull) -> list[Blob]:
    files = [*wanted.shards, *filter(None, [wanted.projector]), *wanted.draft_shards]
    return [repository.blob(name) for name in files]


def _bytes_left(blobs: list[Blob]) -> int:
    return sum({blob.path: blob.size - blob.present() for blob in blobs}.values())


def size_left(repository: HubRepository, wanted: FilesToPull) -> int:
    """The bytes that a pull would download. Raises if the disk has no room for them."""
    blobs = _blobs(repository, wanted)
    _check_disk(wanted.reference, blobs, repository.folder)
    return _bytes_left(blobs)


def select(repository: HubRepository, reference: HubReference, with_draft: bool) -> FilesToPull:
    first = names.choose(reference, repository.files)
    draft = names.draft_for(first, repository.files) if with_draft else None
    if with_draft and not draft:
        raise UsageError(
            f"{repository.name} has no separate draft for {first}.",
            "Pull it without --draft. `onebit plan` says so if the model has an MTP head of its own.",
        )
    projector = names.projector_for(first, repository.files)
    return FilesToPull(
        reference, repository.shards(first), projector, repository.shards(draft) if draft else []
    )


def _check_disk(reference: HubReference, blobs: list[Blob], folder: Path) -> None:
    needed = _bytes_left(blobs)
    free = shutil.disk_usage(next(each for each in (folder, *folder.parents) if each.exists())).free
    if needed and needed + _SPARE_BYTES > free:
        raise NotNowError(
            f"{reference} needs {show_bytes(needed + _SPARE_BYTES)} of disk, and {folder.parent} has "
            f"{show_bytes(free)} free.",
            "Free some space, choose a smaller quant, or set HF_HUB_CACHE to a folder on another disk.",
        )


def pull(repository: HubRepository, wanted: FilesToPull, watcher: DownloadWatcher) -> Pulled:
    """The model shows in the cache only once all its files are whole."""
    blobs = _blobs(repository, wanted)
    _check_disk(wanted.reference, blobs, repository.folder)
    downloaded = sum(fetch(blob, repository.client, watcher) for blob in blobs)
    for blob in blobs:
        link = repository.path(blob.name)
        replace_link(link, os.path.relpath(blob.path, link.parent))
    write_atomic(repository.folder / "refs" / "main", repository.revision)
    forget_listings()
    draft = names.draft_for(wanted.shards[0], repository.files)
    return Pulled(
        wanted.reference,
        repository.revision,
        tuple(map(repository.path, wanted.shards)),
        repository.path(wanted.projector) if wanted.projector else None,
        repository.path(wanted.draft_shards[0]) if wanted.draft_shards else None,
        names.library_name(repository.name, draft, repository.files) if draft else None,
        downloaded,
    )
