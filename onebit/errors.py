"""The one error tree. Each error has a message, the way to mend it, and an exit code."""

import errno
from collections.abc import Iterable
from difflib import get_close_matches

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_OUT_OF_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)
_OUT_OF_MEMORY = (errno.ENOMEM, errno.ENOBUFS, errno.EAGAIN)


class OnebitError(Exception):
    """A check failed, or something unexpected did. A unit restarts."""

    exit_code = 1
    code = "failed"

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint

    def to_json(self) -> dict[str, str]:
        return {"code": self.code, "message": self.message, "hint": self.hint}


class UsageError(OnebitError):
    """Bad usage or configuration, an unusable model file included."""

    exit_code = 2
    code = "usage"


class RefusedError(OnebitError):
    """Refused by a rule or the self-check, or it can never fit."""

    exit_code = 3
    code = "refused"


class EngineError(OnebitError):
    """The engine cannot be built or started."""

    exit_code = 4
    code = "engine"


class NotNowError(OnebitError):
    """May pass by itself: memory in use, port taken, GPU or worker not up yet. A unit restarts."""

    exit_code = 5
    code = "not_now"


def error_for_exit(exit_code: int) -> type[OnebitError]:
    """The kind of error that another onebit process reported by its exit code."""
    kinds = (UsageError, RefusedError, EngineError, NotNowError)
    return next((kind for kind in kinds if kind.exit_code == exit_code), OnebitError)


def is_own_shortage(error: BaseException) -> bool:
    """Whether onebit lacked a descriptor, memory or disk space. That says nothing about an engine."""
    return isinstance(error, OSError) and error.errno in (*_DISK_FULL, *_OUT_OF_DESCRIPTORS, *_OUT_OF_MEMORY)


def from_os_error(error: OSError) -> OnebitError:
    """Names the cause, and the path if there is one. A shortage may pass by itself."""
    cause = error.strerror or str(error)
    message = f"{error.filename}: {cause}." if error.filename else f"{cause}."
    if error.errno in _DISK_FULL:
        return NotNowError(message, "Free some space on that disk.")
    if error.errno in _OUT_OF_DESCRIPTORS:
        return NotNowError(message, "Close some connections, or raise the limit with `ulimit -n`.")
    if error.errno in _OUT_OF_MEMORY:
        return NotNowError(message, "Free some memory, or raise the limit on processes.")
    return OnebitError(message, "Check the path, its permissions and free space.")


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, ending in a space; empty when none is near."""
    near = get_close_matches(typed[:200], list(known), n=1)
    return f"Did you mean {near[0]}? " if near else ""
