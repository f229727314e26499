"""Pulling a model from the Hugging Face hub into its standard cache."""

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from huggingface_hub import HfApi, constants, get_hf_file_metadata, hf_hub_url
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from onebit.config.files import write_atomic
from onebit.config.values import MIB, show_bytes
from onebit.errors import NotNowError, OnebitError, UsageError
from onebit.models import names
from onebit.models.download import Blob, Watcher, fetch
from onebit.models.names import HubReference

_DEADLINE = 30
_SPARE_BYTES = 256 * MIB
_PROJECTOR_TYPES = ("F16", "BF16", "F32", "Q8_0")


class UnavailableError(UsageError):
    """The hub does not have the repository, or will not hand it over."""


@dataclass(frozen=True)
class Pulled:
    reference: HubReference
    revision: str
    files: tuple[Path, ...]
    """The model's shards, in order."""
    projector: Path | None
    downloaded_bytes: int


def _hub_error(reference: HubReference, error: Exception) -> OnebitError:
    """By status, since the classes that huggingface_hub raises differ between its releases."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404):
        return UnavailableError(
            f"The hub {'does not have' if status == 404 else 'refuses'} {reference.repo} (HTTP {status}).",
            "Check the name. For a private or gated model, accept its terms on the hub and set HF_TOKEN.",
        )
    if isinstance(error, ValueError) and "HFValidation" in type(error).__name__:
        return UsageError(f"{reference.repo} cannot be the name of a repository.", "Check the name.")
    if constants.HF_HUB_OFFLINE:
        return UsageError("HF_HUB_OFFLINE is set, so nothing can be downloaded.", "Unset it.")
    cause = f"HTTP {status}" if status else str(error).partition("\n")[0] or type(error).__name__
    return NotNowError(
        f"Cannot get {reference.repo} from {constants.ENDPOINT}: {cause}.",
        "Check the network and HTTPS_PROXY, and try again.",
    )


def projector_for(model: str, files: list[str]) -> str | None:
    """The repository's projector, at the usual precision. One named after this model comes first."""
    found = [
        name for name in files if name.lower().endswith(".gguf") and "mmproj" in names.stem(name).lower()
    ]

    def core(name: str) -> str:
        text = names.stem(name).upper().replace(names.quant_in(name) or "", "").replace("MMPROJ", "")
        return re.sub(r"[^A-Z0-9]", "", text)

    own = [name for name in found if core(name) == core(model)]
    # One that is named after another model of the repository is not this one's.
    others = {core(name) for name in names.models_among(files)}
    found = own or [name for name in found if core(name) not in others]
    ranks = {quant: rank for rank, quant in enumerate(_PROJECTOR_TYPES)}
    best = min(
        found, key=lambda name: (ranks.get(names.quant_in(name) or "", len(ranks)), name), default=None
    )
    return None if model in found else best


def _wanted(reference: HubReference, files: list[str]) -> tuple[list[str], str | None]:
    shards = names.shard_names(names.choose(reference, files))
    if absent := [name for name in shards if name not in files]:
        raise UsageError(
            f"{reference.repo} lacks {absent[0]}, so that model is not whole.", "Choose another quant."
        )
    return shards, projector_for(shards[0], files)


def _listing(reference: HubReference) -> tuple[str, list[str]]:
    try:
        info = HfApi().model_info(reference.repo, timeout=_DEADLINE)
    except Exception as error:
        raise _hub_error(reference, error) from None
    if not re.fullmatch(r"[0-9a-f]{40}", info.sha or ""):
        raise OnebitError(f"The hub names no revision of {reference.repo}.", "Check HF_ENDPOINT.")
    listed = [each.rfilename for each in info.siblings or ()]
    return str(info.sha), [n for n in listed if not n.startswith("/") and ".." not in PurePosixPath(n).parts]


def _blob(reference: HubReference, revision: str, name: str, folder: Path) -> Blob:
    """Listings may omit sizes and hashes, so each file is asked for its own."""
    url = hf_hub_url(reference.repo, name, revision=revision)
    try:
        facts = get_hf_file_metadata(url, timeout=_DEADLINE)
    except Exception as error:
        raise _hub_error(reference, error) from None
    if facts.size is None or not re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", facts.etag or ""):
        raise OnebitError(f"The hub gives no size and checksum for {name}.", "Check HF_ENDPOINT and proxies.")
    lock = folder.parent / ".locks" / folder.name / f"{facts.etag}.lock"
    return Blob(name, url, facts.size, folder / "blobs" / str(facts.etag), lock)


def _check_disk(reference: HubReference, blobs: list[Blob], folder: Path) -> None:
    needed = sum({blob.path: blob.size - blob.present() for blob in blobs}.values())
    free = shutil.disk_usage(next(each for each in (folder, *folder.parents) if each.exists())).free
    if needed and needed + _SPARE_BYTES > free:
        raise NotNowError(
            f"{reference} needs {show_bytes(needed + _SPARE_BYTES)} of disk, and {folder.parent} has "
            f"{show_bytes(free)} free.",
            "Free some space, choose a smaller quant, or set HF_HUB_CACHE to a folder on another disk.",
        )


def _link(blob: Blob, snapshot: Path) -> Path:
    link = snapshot / blob.name
    link.parent.mkdir(parents=True, exist_ok=True)
    temporary = link.with_name(f".{os.urandom(6).hex()}.tmp")
    temporary.symlink_to(os.path.relpath(blob.path, link.parent))
    temporary.replace(link)
    return link


def pull(reference: HubReference, watcher: Watcher) -> Pulled:
    """The model shows in the cache only once all its files are whole."""
    revision, files = _listing(reference)
    shards, projector = _wanted(reference, files)
    folder = Path(constants.HF_HUB_CACHE).absolute() / f"models--{reference.repo.replace('/', '--')}"
    blobs = [_blob(reference, revision, name, folder) for name in (*shards, *filter(None, [projector]))]
    _check_disk(reference, blobs, folder)
    downloaded = sum(fetch(blob, build_hf_headers(), watcher) for blob in blobs)
    links = [_link(blob, folder / "snapshots" / revision) for blob in blobs]
    write_atomic(folder / "refs" / "main", revision)
    return Pulled(
        reference, revision, tuple(links[: len(shards)]), links[-1] if projector else None, downloaded
    )
