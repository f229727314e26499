"""Reading the header of a GGUF file that is on a server, by asking for ranges of it.

Most of a header is the vocabulary, and all quants of a model have the same one. So it is read once, and
stepped over in the other files.
"""

import mmap
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onebit.config.values import MIB
from onebit.models.gguf import Header, Parser, check_start

MAX_REMOTE_HEADER_BYTES = 256 * MIB
_FIRST_RANGE, _LARGEST_RANGE = 128 << 10, 4 * MIB
_COMPARED_BYTES = 1024

ReadRange = Callable[[int, int], tuple[bytes, int]]
"""Takes a start and a length. Returns the bytes, fewer only at the file's end, and the size of the file."""


@dataclass(frozen=True)
class _SeenArray:
    size: int
    ending: bytes
    metadata: dict[str, Any]


SeenArrays = dict[tuple[str, int, bytes], _SeenArray]
"""The long arrays of strings in a repository's files, by key, count and first bytes."""


def read_remote_header(path: Path, read_range: ReadRange, seen: SeenArrays) -> Header:
    """`path` only names the file in errors."""
    start, size = read_range(0, _FIRST_RANGE)
    check_start(path, start[:64])
    # Anonymous memory costs only the pages that are written.
    with mmap.mmap(-1, min(size, MAX_REMOTE_HEADER_BYTES), flags=mmap.MAP_PRIVATE) as data:
        data[: len(start)] = start
        return _RangeParser(path, data, size, len(start), read_range, seen).header()


class _RangeParser(Parser):
    def __init__(
        self, path: Path, data: mmap.mmap, size: int, loaded: int, read_range: ReadRange, seen: SeenArrays
    ) -> None:
        super().__init__(path, data, size)
        self._read_range, self._seen = read_range, seen
        self._loaded_from, self._loaded_to = 0, loaded

    def _load(self, start: int, end: int) -> None:
        if self._loaded_from <= start and end <= self._loaded_to:
            return
        if end > self._size:
            raise struct.error
        self._limit("bytes of header", end, MAX_REMOTE_HEADER_BYTES)
        if not self._loaded_from <= start <= self._loaded_to + _FIRST_RANGE:
            self._loaded_from = self._loaded_to = start
        # The longer a stretch is read without a jump, the more is asked for at once.
        at = self._loaded_to
        ahead = min(max(at - self._loaded_from, _FIRST_RANGE), _LARGEST_RANGE)
        length = min(max(end - at, ahead), len(self._data) - at)
        piece, _ = self._read_range(at, length)
        if len(piece) != length:
            raise struct.error
        self._data[at : at + length] = piece
        self._loaded_to = at + length

    def _bytes(self, start: int, end: int) -> bytes:
        self._load(start, end)
        return self._data[start:end]

    def _skip_strings(self, count: int) -> None:
        for _ in range(count):
            self._at += 8 + int.from_bytes(self._bytes(self._at, self._at + 8), "little")
        self._skip(0)

    def _string_array(self, key: str, count: int) -> None:
        if count < _COMPARED_BYTES:
            super()._string_array(key, count)
            return
        start = self._at
        identity = (key, count, self._bytes(start, start + _COMPARED_BYTES))
        if seen := self._seen.get(identity):
            end = start + seen.size
            if end <= self._size and self._bytes(end - _COMPARED_BYTES, end) == seen.ending:
                self._metadata |= seen.metadata
                self._at = end
                return
        known = set(self._metadata)
        super()._string_array(key, count)
        added = {name: value for name, value in self._metadata.items() if name not in known}
        ending = self._bytes(self._at - _COMPARED_BYTES, self._at)
        self._seen[identity] = _SeenArray(self._at - start, ending, added)
