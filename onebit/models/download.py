"""Downloading one file, resumably, and checking it. huggingface_hub does not resume across processes."""

import errno
import hashlib
import os
import re
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from pathlib import Path
from typing import Protocol, TypeVar

import httpx

from onebit.config.files import locked
from onebit.config.values import GIB, MIB, show_bytes
from onebit.errors import NotNowError, OnebitError, UsageError

_PAUSES = (0.5, 1, 2, 4)
"""Seconds to wait after each attempt in a row that brought nothing new."""
_SHORTEST_PATIENCE = 60
LONGEST_WAIT = 900
"""Seconds in all that one request waits for a hub that asks it to."""
LARGEST_RANGE = 8 * GIB
"""The hub's storage answers 400 to a request for more than 50 GB, and to one without a range for such a file."""
T = TypeVar("T")


class DownloadWatcher(Protocol):
    def step(self, text: str) -> None: ...
    def progress(self, done: int, total: int) -> None: ...


@dataclass(frozen=True)
class Blob:
    name: str
    url: str
    size: int
    path: Path
    """Its name is the checksum: SHA-256, or git's blob id for a file that is not in LFS."""
    lock: Path

    @property
    def partial(self) -> Path:
        return self.path.with_name(f"{self.path.name}.incomplete")

    def whole(self) -> bool:
        return self.path.is_file() and self.path.stat().st_size == self.size

    def present(self) -> int:
        """How many of its bytes are on disk already."""
        if self.whole():
            return self.size
        size = self.partial.stat().st_size if self.partial.exists() else 0
        return size if size <= self.size else 0


class _Partial:
    """The file so far, hashed as it grows, so that nothing is read twice."""

    def __init__(self, blob: Blob) -> None:
        self._blob = blob
        self.size = self.received = 0
        self._hash = self._new_hash()

    def _new_hash(self) -> "hashlib._Hash":
        in_lfs = len(self._blob.path.name) == 64
        return hashlib.sha256() if in_lfs else hashlib.sha1(b"blob %d\0" % self._blob.size)

    def restart(self) -> None:
        self._blob.partial.write_bytes(b"")
        self.size, self._hash = 0, self._new_hash()

    def take_up(self) -> None:
        with self._blob.partial.open("rb") as file:
            while chunk := file.read(4 * MIB):
                self._count(chunk)

    def _count(self, chunk: bytes) -> None:
        self._hash.update(chunk)
        self.size += len(chunk)

    def extend(self, client: httpx.Client, watcher: DownloadWatcher) -> None:
        end = min(self.size + LARGEST_RANGE, self._blob.size)
        rest = {"Range": f"bytes={self.size}-{end - 1}"}
        with client.stream("GET", self._blob.url, headers=rest) as response:
            response.raise_for_status()
            if response.status_code != httpx.codes.PARTIAL_CONTENT:
                self.restart()
            with self._blob.partial.open("ab") as file:
                for chunk in response.iter_bytes():
                    file.write(chunk)
                    self._count(chunk)
                    self.received += len(chunk)
                    watcher.progress(min(self.size, self._blob.size), self._blob.size)
                    if self.size > self._blob.size:
                        break
                file.flush()
                os.fsync(file.fileno())

    def is_right(self) -> bool:
        return self._hash.hexdigest() == self._blob.path.name


def http_client(headers: Mapping[str, str]) -> httpx.Client:
    """It takes proxies from the environment, and drops the token when redirected to another host."""
    patience = _SHORTEST_PATIENCE
    with suppress(ValueError):
        patience = max(patience, int(os.environ.get("HF_HUB_DOWNLOAD_TIMEOUT", "")))
    plain = {**headers, "Accept-Encoding": "identity"}
    return httpx.Client(headers=plain, follow_redirects=True, timeout=httpx.Timeout(patience, connect=30))


def _asked_wait(error: Exception) -> float | None:
    """The hub says when to come back in Retry-After, as seconds or a date, or else in RateLimit."""
    response = getattr(error, "response", None)
    if response is None or response.status_code not in (429, 503):
        return None
    asked = response.headers.get("Retry-After", "").strip()
    if date := parsedate_tz(asked):
        return mktime_tz(date) - time.time()
    seconds = re.fullmatch(r"(\d{1,9})", asked) or re.search(
        r"\bt=(\d{1,9})", response.headers.get("RateLimit", "")
    )
    return int(seconds[1]) if seconds else None


def waiting_as_asked(request: Callable[[], T]) -> T:
    """Repeats a request for as long as the hub says when to come back."""
    waited = 0.0
    while True:
        try:
            return request()
        except Exception as error:  # huggingface_hub's classes differ between its releases.
            if (asked := _asked_wait(error)) is None:
                raise
            waited += (seconds := max(asked, 1))
            if waited > LONGEST_WAIT:
                raise NotNowError(
                    f"The hub asks onebit to wait {waited:.0f} s in all, and it waits {LONGEST_WAIT} at most.",
                    "Run the same command later: a download resumes. With HF_TOKEN set, the hub allows more.",
                ) from None
            print(f"The hub asks onebit to wait {seconds:.0f} s.", file=sys.stderr, flush=True)
            time.sleep(seconds)


def _complete(partial: _Partial, blob: Blob, client: httpx.Client, watcher: DownloadWatcher) -> None:
    failures, furthest = 0, partial.size
    while partial.size < blob.size:
        cause = "the connection closed early"
        try:
            waiting_as_asked(lambda: partial.extend(client, watcher))
        except httpx.HTTPStatusError as error:  # Its own text would show a signed address.
            cause = f"HTTP {error.response.status_code}"
            if error.response.status_code in (401, 403, 404):
                raise UsageError(
                    f"The hub refuses {blob.name} ({cause}).", "For a gated model, set HF_TOKEN."
                ) from None
        except httpx.HTTPError as error:
            cause = str(error) or type(error).__name__
        if partial.size > furthest:
            failures, furthest = 0, partial.size
        elif failures < len(_PAUSES):
            time.sleep(_PAUSES[failures])
            failures += 1
        else:
            raise NotNowError(
                f"The download of {blob.name} stopped at {show_bytes(partial.size)} of "
                f"{show_bytes(blob.size)}: {cause}.",
                "The same command resumes it.",
            )


def _download(blob: Blob, client: httpx.Client, watcher: DownloadWatcher) -> int:
    partial, resumed = _Partial(blob), blob.present()
    if resumed:
        watcher.step(f"Resuming {blob.name} at {show_bytes(resumed)} of {show_bytes(blob.size)}")
        partial.take_up()
        _complete(partial, blob, client, watcher)
    if not resumed or not partial.is_right():
        again = ", since the part that was kept is damaged" if resumed else ""
        watcher.step(f"Downloading {blob.name} ({show_bytes(blob.size)}){again}")
        partial.restart()
        _complete(partial, blob, client, watcher)
    if not partial.is_right():
        blob.partial.unlink()
        raise OnebitError(
            f"{blob.name} does not have the checksum that the hub states, and was discarded.",
            "Try again. If it recurs, a proxy or mirror is changing the file.",
        )
    blob.partial.replace(blob.path)
    return partial.received


def fetch(blob: Blob, client: httpx.Client, watcher: DownloadWatcher) -> int:
    """Returns how many bytes came over the network."""
    if blob.whole():
        return 0
    blob.path.parent.mkdir(parents=True, exist_ok=True)
    busy = NotNowError(f"Another program is downloading {blob.name}.", "Run this again when it has finished.")
    try:
        with locked(blob.lock, busy):
            return 0 if blob.whole() else _download(blob, client, watcher)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise NotNowError(
            f"The disk filled up during the download of {blob.name}.",
            "Free some space; the same command resumes.",
        ) from None
