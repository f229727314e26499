"""The one error tree. Each error has a message, the way to mend it, and an exit code."""

from collections.abc import Iterable
from difflib import get_close_matches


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


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, ending in a space; empty when none is near."""
    near = get_close_matches(typed[:200], list(known), n=1)
    return f"Did you mean {near[0]}? " if near else ""
