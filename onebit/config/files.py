"""Files on disk: small texts, stamps and checksums, atomic writes, versioned records, caches and locks."""

import codecs
import fcntl
import json
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar, cast

from onebit.errors import NotNowError, UsageError

FORMAT = 1
"""The version of every record and profile that this release writes."""
PRIVATE = 0o600
T = TypeVar("T")

_MAX_TEXT_BYTES = 256 * 1024
_LOCK_SECONDS = 300
_NAME = re.compile(r"\w[\w.+-]{0,99}")
_validators: dict[type, Callable[[Any], Any]] = {}


def check_name(name: str, kind: str) -> str:
    """Refuse a name that could not safely be a file name."""
    if not _NAME.fullmatch(name) or len(name.encode()) > 200:
        raise UsageError(
            f"{name!r} cannot be the name of {kind}.",
            "Use up to 100 letters, digits, dots, dashes and underscores, starting with a letter or digit.",
        )
    return name


def read_text(path: Path) -> str:
    """A small text file in UTF-8 or, with a BOM, UTF-16; line ends become LF."""
    try:
        if path.is_fifo() or path.is_char_device():
            raise UsageError(f"{path} is not a regular file.", "Name a text file.")
        with path.open("rb") as file:
            data = file.read(_MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise UsageError(
            f"Cannot read {path}: {error.strerror}.", "Check the path and its permissions."
        ) from None
    if len(data) > _MAX_TEXT_BYTES:
        raise UsageError(
            f"{path} is larger than the limit of {_MAX_TEXT_BYTES // 1024} KiB.", "Is it the right file?"
        )
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: this is not UTF-8 text.", "Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def sha256_file(path: Path) -> str:
    import hashlib  # It loads OpenSSL, and every command imports this module.

    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Stamp(NamedTuple):
    """Changes whenever a file is written to or replaced, or a link to it is repointed."""

    inode: int
    size: int
    modified_ns: int
    changed_ns: int
    """Catches a write that put the old time back. A chmod, a rename or a new hard link moves it too."""

    @property
    def without_ctime(self) -> tuple[int, int, int]:
        """For where a chmod or a backup's hard link must not count, as it would restart an engine or drop a cache."""
        return self.inode, self.size, self.modified_ns


def stamp_of(path: Path | str) -> Stamp | None:
    """None for a file that is not there."""
    try:
        found = os.stat(path)
    except OSError:
        return None
    return Stamp(found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


def write_atomic(path: Path, content: str | bytes, mode: int = 0o644) -> None:
    """Replace a file in one step. A link is followed, and an OSError names `path`.

    A file keeps its mode, unless it is to be private.
    """
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileNotFoundError):
        mode = path.stat().st_mode & (0o700 if mode == PRIVATE else 0o777)
    data = content.encode(errors="surrogateescape") if isinstance(content, str) else content
    temporary = path.with_name(f".{os.urandom(6).hex()}.tmp")
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with suppress(OSError):
            temporary.unlink()


def replace_link(link: Path, target: Path | str) -> None:
    """Make a symbolic link, or repoint one, in one step."""
    link.parent.mkdir(parents=True, exist_ok=True)
    temporary = link.with_name(f".{os.urandom(6).hex()}.tmp")
    temporary.symlink_to(target)
    temporary.replace(link)


class DamagedRecordError(UsageError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is damaged: it is not a record that onebit wrote.", "Restore or remove it.")


def check_format(version: object, path: Path) -> None:
    if str(version) != str(FORMAT):
        raise UsageError(
            f"{path} has format {version}, and this onebit reads format {FORMAT}.",
            "Upgrade onebit. The file has not been changed.",
        )


def write_record(path: Path, record: Mapping[str, Any], mode: int = 0o644) -> None:
    write_atomic(path, json.dumps({"format": FORMAT, **record}, indent=2) + "\n", mode)


def read_record(path: Path) -> dict[str, Any]:
    """A record less its format version. A missing file raises FileNotFoundError."""
    try:
        record = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict) or "format" not in record:
        raise DamagedRecordError(path)
    check_format(record.pop("format"), path)
    return record


def validate_record(kind: type[T], record: Mapping[str, Any], path: Path) -> T:
    """Makes a dataclass of a record, with each field's type checked. Unknown keys are ignored."""
    from pydantic import TypeAdapter, ValidationError

    if kind not in _validators:
        _validators[kind] = TypeAdapter(kind).validate_python
    try:
        return cast(T, _validators[kind](record))
    except ValidationError:
        raise DamagedRecordError(path) from None


def read_cache(path: Path) -> dict[str, Any]:
    """Like `read_record`, but whatever cannot be read is simply not cached."""
    try:
        return read_record(path)
    except (OSError, UsageError):
        return {}


def write_cache(path: Path, record: Mapping[str, Any]) -> None:
    with suppress(OSError):
        write_record(path, record)


@contextmanager
def locked(path: Path, busy: NotNowError | None = None) -> Iterator[None]:
    """Hold a lock that dies with the process. With `busy`, raise that at once rather than wait for it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + _LOCK_SECONDS
    with path.open("a") as file:
        while not _try_lock(file):
            if busy or time.monotonic() > deadline:
                message = f"Another process has held {path} for {_LOCK_SECONDS} s."
                raise busy or NotNowError(message, "Wait for the other onebit command to end, or end it.")
            time.sleep(0.02)
        yield


def _try_lock(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
