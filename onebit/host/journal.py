"""Marking lines on stderr with a priority, when systemd's journal reads them."""

import os
from enum import IntEnum


class Priority(IntEnum):
    ERROR = 3
    WARNING = 4
    INFO = 6


def reads_stderr() -> bool:
    try:
        found = os.fstat(2)
    except OSError:
        return False
    return os.environ.get("JOURNAL_STREAM") == f"{found.st_dev}:{found.st_ino}"


def marked(text: str, priority: Priority) -> str:
    """Gives the text as it should go to stderr: unchanged, unless the journal reads it."""
    return "\n".join(f"<{priority:d}>{line}" for line in text.split("\n")) if reads_stderr() else text
