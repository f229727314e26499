"""The files of `--keep-cache`: for each parked conversation, the engine's state and a record of what it is.

KEY-MARK.slot is the state, and KEY-MARK.json its record. KEY-N.slot with no record is a slot that the first
release kept. It gets a record once a request shows whose it is.
"""

import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from onebit.config.files import read_cache, write_record
from onebit.gateway.scheduler.fingerprint import Fingerprint
from onebit.gateway.scheduler.state import Cached
from onebit.runtime.cache_hook import CacheKey

MOST_FILES = 256


@dataclass(frozen=True)
class KeptFiles:
    folder: Path
    key: CacheKey

    def listed(self) -> Iterator[tuple[Cached, Path, int]]:
        """Gives each whole file with its size, and removes those that their record does not describe."""
        for path in self.folder.glob(f"{self.key.name}-*.json"):
            state, record = path.with_suffix(".slot"), read_cache(path)
            try:
                found = state.stat()
                content, tokens = Fingerprint.from_json(record["content"]), int(record["tokens"])
                whole = found.st_size == record["size"] and record["adapters"] == self.key.adapters
            except (OSError, KeyError, TypeError, ValueError):
                whole = False
            if whole:
                used_at = time.monotonic() - (time.time() - found.st_mtime)
                yield Cached(content, tokens, used_at=used_at), state, found.st_size
            else:
                remove(state)

    def without_record(self) -> list[Path]:
        named = self.folder.glob(f"{self.key.name}-*.slot")
        return [path for path in named if re.fullmatch(r"\w+-\d{1,3}", path.stem)]

    def new_partial(self) -> Path:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        path = self.folder / f"{os.getpid()}-{os.urandom(8).hex()}.part"
        path.touch(mode=0o600)
        return path

    def keep(self, partial: Path, cached: Cached) -> Path:
        """Gives a whole file its record and its name. On an error, what had that name stays."""
        path = self.folder / f"{self.key.name}-{cached.content.marks[-1].hex()}.slot"
        record = {
            "content": cached.content.to_json(),
            "tokens": cached.tokens,
            "adapters": self.key.adapters,
            "size": partial.stat().st_size,
        }
        write_record(path.with_suffix(".json"), record, mode=0o600)
        partial.replace(path)
        used = time.time() - (time.monotonic() - cached.used_at)
        os.utime(path, (used, used))
        return path

    def trim(self, limit: int, spared: set[Path]) -> set[Path]:
        """Removes the longest unused files, of all models, until the rest fit. Gives what it removed."""
        files = []
        for path in self.folder.iterdir():
            with suppress(OSError):
                if path.suffix == ".slot":
                    files.append((path, path.stat()))
                elif _is_left_over(path):
                    path.unlink()
        files.sort(key=lambda each: (each[0] not in spared, -each[1].st_mtime_ns))
        room, removed = limit, set()
        for count, (path, found) in enumerate(files):
            if path in spared or (found.st_size <= room and count < MOST_FILES):
                room -= found.st_size
            else:
                remove(path)
                removed.add(path)
        return removed


def _is_left_over(path: Path) -> bool:
    """Whether it is a file in the making, of a onebit that has ended."""
    found = re.fullmatch(r"(\d{1,8})-[0-9a-f]{16}\.(part|link)", path.name)
    return found is not None and not psutil.pid_exists(int(found[1]))


def touch(path: Path) -> None:
    with suppress(OSError):
        os.utime(path)


def remove(path: Path) -> None:
    for each in (path.with_suffix(".json"), path):
        with suppress(OSError):
            each.unlink()
