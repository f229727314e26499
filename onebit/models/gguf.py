"""A GGUF header reader. It maps the file and steps over the vocabulary, so a file's size costs nothing.

Every count and length is checked against a limit and against the bytes that are really there.
"""

import hashlib
import math
import mmap
import os
import stat
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from onebit.errors import UsageError

MAX_KEYS = 65536
MAX_TENSORS = 65536
MAX_NAME_BYTES = 1024
MAX_STRINGS = 4_000_000
MAX_HEADER_BYTES = 1 << 30
_KEPT_ITEMS = 1024
_KEPT_TEXT, _KEPT_TEMPLATE = 1024, 1 << 20
TEMPLATE_KEYS = ("tokenizer.chat_template", "tokenizer.chat_template.tool_use")
_INFILL_TOKENS = (b"fim_prefix", b"fim-prefix", "fim\u2581begin".encode())
"""The engine knows these by their text, so few headers name them."""
_DIGESTED_TOKENS = range(5, 16384)

# Type id: name, weights in a block, bytes in a block.
TYPES = {
    0: ("F32", 1, 4), 1: ("F16", 1, 2), 2: ("Q4_0", 32, 18), 3: ("Q4_1", 32, 20), 6: ("Q5_0", 32, 22),
    7: ("Q5_1", 32, 24), 8: ("Q8_0", 32, 34), 9: ("Q8_1", 32, 36), 10: ("Q2_K", 256, 84),
    11: ("Q3_K", 256, 110), 12: ("Q4_K", 256, 144), 13: ("Q5_K", 256, 176), 14: ("Q6_K", 256, 210),
    15: ("Q8_K", 256, 292), 16: ("IQ2_XXS", 256, 66), 17: ("IQ2_XS", 256, 74), 18: ("IQ3_XXS", 256, 98),
    19: ("IQ1_S", 256, 50), 20: ("IQ4_NL", 32, 18), 21: ("IQ3_S", 256, 110), 22: ("IQ2_S", 256, 82),
    23: ("IQ4_XS", 256, 136), 24: ("I8", 1, 1), 25: ("I16", 1, 2), 26: ("I32", 1, 4), 27: ("I64", 1, 8),
    28: ("F64", 1, 8), 29: ("IQ1_M", 256, 56), 30: ("BF16", 1, 2), 34: ("TQ1_0", 256, 54),
    35: ("TQ2_0", 256, 66), 39: ("MXFP4", 32, 17), 40: ("NVFP4", 64, 36), 41: ("Q1_0", 128, 18),
    42: ("Q2_0", 64, 18), 43: ("F8_E4M3", 1, 1),
}  # fmt: skip
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_AGAIN = "Download it again. The file has been left as it is."


class Tensor(NamedTuple):
    name: str
    type: str
    size: int


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    """Numbers, short strings, the chat template and short arrays of numbers; and the vocabulary's size and digest."""
    tensors: tuple[Tensor, ...]


class ModelFileError(UsageError):
    def __init__(self, path: Path, problem: str, hint: str = _AGAIN) -> None:
        super().__init__(f"{path} cannot be used: {problem}.", hint)
        self.problem = problem


def read_header(path: Path) -> Header:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise ModelFileError(path, "it is not a regular file", "Name a .gguf file.")
        with path.open("rb") as file:
            check_start(path, file.read(64))
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return Parser(path, data, len(data)).header()
    except FileNotFoundError:
        if path.is_symlink():
            raise ModelFileError(path, f"it is a dangling link to {os.readlink(path)}") from None
        raise ModelFileError(path, "there is no such file", "See `onebit models`.") from None
    except OSError as error:
        raise ModelFileError(
            path, str(error.strerror).lower(), "Check the path and its permissions."
        ) from None


def check_start(path: Path, start: bytes) -> None:
    if start.startswith(b"GGUF"):
        return
    if not start:
        raise ModelFileError(path, "it is empty")
    if start.startswith(b"version https://git-lfs"):
        raise ModelFileError(path, "it is a Git LFS pointer", "Run `git lfs pull`, or use `onebit pull`.")
    if start[8:9] == b"{" and start[5:8] == bytes(3):
        raise ModelFileError(
            path, "it is a safetensors file, not GGUF", "Get a GGUF build with `onebit pull`."
        )
    raise ModelFileError(path, "it is a web page" if start.lstrip()[:1] == b"<" else "it is not a GGUF file")


class Parser:
    """Reads `data`, which holds the start of a file of `size` bytes."""

    def __init__(self, path: Path, data: mmap.mmap, size: int) -> None:
        self._path, self._data, self._size, self._at = path, data, size, 4
        self._strings = 0
        self._metadata: dict[str, Any] = {}

    def _limit(self, what: str, found: int, limit: int) -> int:
        if found > limit:
            raise ModelFileError(
                self._path, f"its header is damaged: {found} {what}, over the limit of {limit}"
            )
        return found

    def _load(self, start: int, end: int) -> None:
        """Make sure that `data` holds these bytes. A mapped file holds them all."""

    def _read(self, layout: str) -> tuple[Any, ...]:
        end = self._at + struct.calcsize("<" + layout)
        self._load(self._at, end)
        values = struct.unpack_from("<" + layout, self._data, self._at)
        self._at = end
        return values

    def _skip(self, size: int) -> None:
        self._at = self._limit("bytes of header", self._at + size, MAX_HEADER_BYTES)
        if self._at > self._size:
            raise struct.error

    def _text(self, longest: int, kept: int = _KEPT_TEXT) -> str:
        length = self._limit("bytes in a string", self._read("Q")[0], longest)
        start = self._at
        self._skip(length)
        end = start + min(length, kept)
        self._load(start, end)
        return self._data[start:end].decode(errors="replace")

    def _skip_strings(self, count: int) -> None:
        data, at, length_at = self._data, self._at, _LENGTH.unpack_from
        for _ in range(count):
            at += 8 + length_at(data, at)[0]
        self._skip(at - self._at)

    def _string_array(self, key: str, count: int) -> None:
        self._strings = self._limit("strings", self._strings + count, MAX_STRINGS)
        first, last = min(count, _DIGESTED_TOKENS.start), min(count, _DIGESTED_TOKENS.stop)
        begin = self._at
        self._skip_strings(first)
        start = self._at
        self._skip_strings(last - first)
        if key == "tokenizer.ggml.tokens":
            self._load(start, self._at)
            with memoryview(self._data) as view:
                digest = hashlib.sha256(view[start : self._at]).hexdigest()[:16]
            self._metadata |= {"vocabulary.size": count, "vocabulary.digest": f"{last}:{digest}"}
        self._skip_strings(count - last)
        if key == "tokenizer.ggml.tokens" and any(
            self._data.find(each, begin, self._at) >= 0 for each in _INFILL_TOKENS
        ):
            self._metadata["vocabulary.infill"] = True

    def _entry(self) -> None:
        key, (kind,) = self._text(MAX_NAME_BYTES), self._read("I")
        if kind in _SCALARS:
            self._metadata[key] = self._read(_SCALARS[kind])[0]
            return
        if kind == _STRING:
            self._metadata[key] = self._text(
                MAX_HEADER_BYTES, _KEPT_TEMPLATE if key in TEMPLATE_KEYS else _KEPT_TEXT
            )
            return
        item, count = self._read("IQ") if kind == _ARRAY else (None, 0)
        if item == _STRING:
            self._string_array(key, count)
        elif item not in _SCALARS:
            what = "nested arrays, which no engine reads" if item == _ARRAY else "a value of unknown type"
            raise ModelFileError(self._path, f"its header holds {what}")
        elif count <= _KEPT_ITEMS and len(self._metadata) < _KEPT_ITEMS:
            self._metadata[key] = list(self._read(f"{count}{_SCALARS[item]}"))
        else:
            self._skip(count * struct.calcsize(_SCALARS[item]))

    def header(self) -> Header:
        try:
            return self._header()
        except (struct.error, OverflowError):
            raise ModelFileError(self._path, "it is truncated inside its header") from None

    def _header(self) -> Header:
        version, tensor_count, key_count = self._read("IQQ")
        if version not in (2, 3):
            raise ModelFileError(
                self._path, f"GGUF version {version} is not 2 or 3", "Get a current build of it."
            )
        self._limit("tensors", tensor_count, MAX_TENSORS)
        for _ in range(self._limit("keys", key_count, MAX_KEYS)):
            self._entry()
        placed = []
        for _ in range(tensor_count):
            name = self._text(MAX_NAME_BYTES)
            *shape, kind, offset = self._read(f"{self._limit('dimensions', self._read('I')[0], 4)}QIQ")
            placed.append((offset, name, kind, math.prod(shape)))
        return Header(self._metadata, self._tensors(sorted(placed)))

    def _tensors(self, placed: list[tuple[int, str, int, int]]) -> tuple[Tensor, ...]:
        alignment = self._metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1:
            raise ModelFileError(self._path, "its header is damaged: the alignment is not a positive number")
        start = -(-self._at // alignment) * alignment
        ends = [each[0] for each in placed[1:]] + [self._size - start]
        tensors, needed = [], 0
        for (offset, name, kind, weights), end in zip(placed, ends, strict=False):
            # A fork's own type has the size of the room that it takes.
            label, block, block_bytes = TYPES.get(kind, (f"type {kind}", 0, 0))
            size = weights // block * block_bytes if block else max(end - offset, 0)
            tensors.append(Tensor(name, label, size))
            needed = max(needed, start + offset + size)
        if needed > self._size:
            raise ModelFileError(self._path, f"it is truncated, with {self._size:,} of {needed:,} bytes")
        return tuple(tensors)
