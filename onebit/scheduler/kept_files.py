"""The files of `--keep-cache`: for each parked conversation, the engine's state and a record of what it is.

KEY-MARK.slot is the state, and KEY-MARK.json its record, whose own time says when it was last used. The engine
checks next to nothing of what it restores, so the record has a seal of the state.
"""

import hashlib
import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from io import BufferedReader
from pathlib import Path

import psutil
import xxhash

from onebit.config.files import read_cache, stamp_of, write_record
from onebit.scheduler.fingerprint import Fingerprint
from onebit.scheduler.state import Cached

MOST_FILES = 256
_STATE_FILE = re.compile(r"([0-9a-f]{24})-\w+\.slot")


def _checksum(stream: BufferedReader) -> str:
    return hashlib.file_digest(stream, xxhash.xxh3_64).hexdigest()


@dataclass(frozen=True)
class Seal:
    """A file as the engine wrote it."""

    size: int
    written_ns: int
    checksum: str

    @classmethod
    def of(cls, path: Path) -> "Seal":
        with path.open("rb") as stream:
            found = os.fstat(stream.fileno())
            return cls(found.st_size, found.st_mtime_ns, _checksum(stream))

    def is_untouched(self, path: Path) -> bool:
        """Costs nothing, and finds a file that a program has written to or removed."""
        found = stamp_of(path)
        return found is not None and (found.size, found.modified_ns) == (self.size, self.written_ns)

    def is_intact(self, stream: BufferedReader) -> bool:
        """Reads it all, and so finds what a failing disk or a power cut has changed."""
        with suppress(OSError):
            return _checksum(stream) == self.checksum
        return False


@dataclass(frozen=True)
class KeptFiles:
    folder: Path
    key: str

    def listed(self) -> Iterator[tuple[Cached, Path, Seal]]:
        """Gives this key's files. Removes those of any key that have been changed, or cannot be checked."""
        for state in self.folder.glob("*.slot"):
            if not (name := _STATE_FILE.fullmatch(state.name)):
                continue
            record = read_cache(state.with_suffix(".json"))
            try:
                content, tokens = Fingerprint.from_json(record["content"]), int(record["tokens"])
                seal, used_at = Seal(**record["seal"]), time.monotonic() - (time.time() - _last_use(state))
                is_sound = seal.is_untouched(state)
            except (OSError, KeyError, TypeError, ValueError):
                is_sound = False
            if not is_sound:
                remove(state)
            elif name[1] == self.key:
                yield Cached(content, tokens, used_at=used_at), state, seal

    def new_partial(self) -> Path:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        path = self.folder / f"{os.getpid()}-{os.urandom(8).hex()}.part"
        path.touch(mode=0o600)
        return path

    def keep(self, partial: Path, cached: Cached, seal: Seal) -> Path:
        """Gives a whole file its record and its name. On an error, what had that name stays."""
        path = self.folder / f"{self.key}-{cached.content.marks[-1].hex()}.slot"
        record = {"content": cached.content.to_json(), "tokens": cached.tokens, "seal": asdict(seal)}
        write_record(path.with_suffix(".json"), record, mode=0o600)
        partial.replace(path)
        used = time.time() - (time.monotonic() - cached.used_at)
        os.utime(path.with_suffix(".json"), (used, used))
        return path

    def trim(self, limit: int, spared: set[Path]) -> set[Path]:
        """Removes the longest unused files, of all models, until the rest fit. Gives what it removed."""
        files = []
        for path in self.folder.iterdir():
            with suppress(OSError):
                if path.suffix == ".slot":
                    files.append((path, path.stat().st_size, _last_use(path)))
                elif _is_left_over(path):
                    path.unlink()
        files.sort(key=lambda each: (each[0] not in spared, -each[2]))
        room, removed = limit, set()
        for count, (path, size, _) in enumerate(files):
            if path in spared or (size <= room and count < MOST_FILES):
                room -= size
            else:
                remove(path)
                removed.add(path)
        return removed


def _last_use(state: Path) -> float:
    """A file that a client saved has no record."""
    record = state.with_suffix(".json")
    return (record if record.exists() else state).stat().st_mtime


def _is_left_over(path: Path) -> bool:
    """Whether it is a file in the making, of a onebit that has ended."""
    found = re.fullmatch(r"(\d{1,8})-[0-9a-f]{16}\.(part|link)", path.name)
    return found is not None and not psutil.pid_exists(int(found[1]))


def touch(path: Path) -> None:
    with suppress(OSError):
        os.utime(path.with_suffix(".json"))


def remove(path: Path) -> None:
    for each in (path.with_suffix(".json"), path):
        with suppress(OSError):
            each.unlink()
