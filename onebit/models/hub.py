"""A repository on the Hugging Face hub: its list of files, and their headers."""

import os
import re
import shlex
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TypeVar

import httpx
from huggingface_hub import HfApi, constants, get_hf_file_metadata, hf_hub_url
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from onebit.config.secrets import hide_secret
from onebit.errors import NotNowError, OnebitError, UsageError
from onebit.models import folders, names
from onebit.models.download import Blob, http_client, waiting_as_asked
from onebit.models.facts import ModelFacts, from_headers
from onebit.models.remote_header import SeenArrays, read_remote_header

_DEADLINE = 30
_RANGE_DEADLINE = 120
_CONTENT_RANGE = re.compile(r"bytes (\d{1,18})-\d+/(\d{1,18})")
T = TypeVar("T")


def _address() -> str | None:
    return hide_secret("HF_ENDPOINT", constants.ENDPOINT)


class UnavailableError(UsageError):
    """The hub does not have the repository, or will not hand it over."""


class IncompleteError(UsageError):
    """The repository lacks one of a model's shards."""


class NoRangesError(UsageError):
    def __init__(self, repo: str) -> None:
        super().__init__(
            f"{_address()} ignores requests for part of a file, so the headers of {repo} "
            "cannot be read without downloading it.",
            f"Check HF_ENDPOINT and proxies. `onebit pull {shlex.quote(repo)}` still works.",
        )


def _hub_error(repo: str, error: Exception) -> OnebitError:
    """HTTP errors are told by their status, since their classes in huggingface_hub differ between its releases."""
    if isinstance(error, OnebitError):
        return error
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404):
        return UnavailableError(
            f"The hub {'does not have' if status == 404 else 'refuses'} {repo} (HTTP {status}).",
            "Check the name. For a private or gated model, accept its terms on the hub and set HF_TOKEN.",
        )
    if isinstance(error, HFValidationError):
        return UsageError(f"{repo} cannot be the name of a repository.", "Check the name.")
    cause = f"HTTP {status}" if status else str(error).partition("\n")[0] or type(error).__name__
    return NotNowError(
        f"Cannot get {repo} from {_address()}: {cause}.", "Check the network and HTTPS_PROXY, and try again."
    )


def _ask(repo: str, request: Callable[[], T]) -> T:
    try:
        return waiting_as_asked(request)
    except Exception as error:
        raise _hub_error(repo, error) from None


class HubRepository:
    """Its main branch, as it was when this was made. Use it in a `with`, which closes its connections."""

    def __init__(self, repo: str) -> None:
        if os.environ.get("HF_HUB_OFFLINE", "").upper() in constants.ENV_VARS_TRUE_VALUES:
            raise UsageError(f"HF_HUB_OFFLINE is set, so the hub is not asked for {repo}.", "Unset it.")
        info = _ask(repo, lambda: HfApi().model_info(repo, timeout=_DEADLINE))
        if not re.fullmatch(r"[0-9a-f]{40}", info.sha or ""):
            raise OnebitError(f"The hub names no revision of {repo}.", "Check HF_ENDPOINT.")
        listed = (each.rfilename for each in info.siblings or ())
        self.name, self.revision = repo, str(info.sha)
        self.files = [n for n in listed if not n.startswith("/") and ".." not in PurePosixPath(n).parts]
        self.folder = folders.repository_folder(repo)
        self.client = http_client(build_hf_headers())
        self._seen: SeenArrays = {}

    def __enter__(self) -> "HubRepository":
        return self

    def __exit__(self, *_: object) -> None:
        self.client.close()

    def path(self, name: str) -> Path:
        """Where a file lies in the cache, once it is downloaded."""
        return self.folder / "snapshots" / self.revision / name

    def shards(self, first: str) -> list[str]:
        shards = names.shard_names(first)
        if absent := [name for name in shards if name not in self.files]:
            raise IncompleteError(
                f"{self.name} lacks {absent[0]}, so that model is not whole.", "Choose another quant."
            )
        return shards

    def has_downloaded(self, first: str) -> bool:
        return all(self.path(name).exists() for name in names.shard_names(first))

    def blob(self, name: str) -> Blob:
        """Listings may omit sizes and hashes, so each file is asked for its own."""
        url = hf_hub_url(self.name, name, revision=self.revision)
        facts = _ask(self.name, lambda: get_hf_file_metadata(url, timeout=_DEADLINE))
        if facts.size is None or not re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", facts.etag or ""):
            raise OnebitError(
                f"The hub gives no size and checksum for {name}.", "Check HF_ENDPOINT and proxies."
            )
        lock = self.folder.parent / ".locks" / self.folder.name / f"{facts.etag}.lock"
        return Blob(name, url, facts.size, self.folder / "blobs" / str(facts.etag), lock)

    def read_model(self, first: str) -> ModelFacts:
        """From the headers of its shards. Nothing is written, and its files are named as they will be."""
        shards = self.shards(first)
        headers = [
            read_remote_header(Path(self.name, name), partial(self._read_range, name), self._seen)
            for name in shards
        ]
        return from_headers(tuple(map(self.path, shards)), headers)

    def _open(self, url: str, headers: dict[str, str]) -> httpx.Response:
        response = self.client.send(self.client.build_request("GET", url, headers=headers), stream=True)
        if response.is_error and response.status_code != httpx.codes.REQUESTED_RANGE_NOT_SATISFIABLE:
            response.close()
            response.raise_for_status()
        return response

    def _read_range(self, name: str, start: int, length: int) -> tuple[bytes, int]:
        url = hf_hub_url(self.name, name, revision=self.revision)
        wanted = {"Range": f"bytes={start}-{start + length - 1}"}
        try:
            with closing(waiting_as_asked(lambda: self._open(url, wanted))) as response:
                deadline = time.monotonic() + _RANGE_DEADLINE
                if response.status_code == httpx.codes.REQUESTED_RANGE_NOT_SATISFIABLE:
                    return b"", 0
                given = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
                if not given or int(given[1]) != start:
                    raise NoRangesError(self.name)
                data, size = bytearray(), int(given[2])
                for chunk in response.iter_bytes():
                    data += chunk
                    if len(data) > length:
                        break
                    if time.monotonic() > deadline:
                        raise httpx.ReadTimeout("it answers too slowly")
        except httpx.HTTPError as error:
            raise _hub_error(self.name, error) from None
        return bytes(data[: min(length, max(size - start, 0))]), size
