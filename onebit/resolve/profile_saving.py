"""Turning typed options into a profile that means the same from any folder."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onebit.config import profiles
from onebit.config.layers import Layer, Stack
from onebit.errors import UsageError
from onebit.planning.request import lift
from onebit.planning.rules import check_ignored


def save_profile(name: str, layer: Layer, bases: Sequence[str], description: str | None, force: bool) -> Path:
    path = profiles.path_to_save(name, force)
    lift(Stack((layer,)))
    check_ignored(layer.values.get("ignore_rule", ()))
    values: dict[str, Any] = {"description": description} if description else {}
    for base in bases:
        if path.exists() and f"profile {name}" in (each.source for each in profiles.chain(base)):
            raise UsageError(f"{name} cannot extend itself.", f"Edit {path}, or save under another name.")
        profiles.chain(base)
        values.setdefault("extends", []).append(
            str(profiles.find(base)) if "/" in base or os.path.isfile(base) else base
        )
    values |= layer.values
    if "args" in values:
        values["args"] = [os.path.abspath(word) if os.path.isfile(word) else word for word in values["args"]]
    return profiles.save(name, values, force)
