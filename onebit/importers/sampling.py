"""Sampling flags as request fields, so that models which differ only in those can share one engine."""

import json
from typing import Any

from onebit.planning.flags import Flag, Flags
from onebit.planning.request_flags import FIELD_OF_FLAG


def _as_field(flag: Flag) -> dict[str, Any] | None:
    try:
        return {FIELD_OF_FLAG[flag.key]: json.loads(flag.value)}
    except (KeyError, ValueError, RecursionError):
        return None


def split(flags: Flags) -> tuple[Flags, dict[str, Any]]:
    """Gives the flags that shape the engine, and the fields that stand for the others."""
    shaping = [each for each in flags if _as_field(each) is None]
    return Flags(shaping), {key: value for each in flags for key, value in (_as_field(each) or {}).items()}
