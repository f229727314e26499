"""Passing exact settings to a trial's `onebit serve`, which then reads no config.yaml or profile."""

from pathlib import Path
from typing import Any

from onebit.config.files import read_record, write_record
from onebit.config.layers import Layer, Stack
from onebit.config.schema import OPTIONS

_TRIAL = {"port": 0, "drain_timeout": 2.0, "keep_cache": False, "idle_unload": 0.0}


def write_handover(path: Path, stack: Stack) -> None:
    layers = [
        [layer.source, {key: value for key, value in layer.values.items() if OPTIONS[key].scope != "server"}]
        for layer in stack.layers
    ]
    write_record(path, {"layers": layers}, mode=0o600)


def read_handover(path: Path) -> Stack:
    def frozen(values: dict[str, Any]) -> dict[str, Any]:
        return {key: tuple(value) if isinstance(value, list) else value for key, value in values.items()}

    layers = tuple(Layer(source, frozen(values)) for source, values in read_record(path)["layers"])
    return Stack(layers).over("trial", **_TRIAL)
