"""Files between `onebit serve` and a onebit that started it: exact settings in, and the cause of a failure out."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from onebit.config.files import read_cache, read_record, write_record
from onebit.config.layers import Layer, Stack
from onebit.config.schema import OPTIONS
from onebit.errors import OnebitError, error_for_exit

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


@contextmanager
def failure_written_to(path: Path | None) -> Iterator[None]:
    try:
        yield
    except OnebitError as error:
        if path:
            with suppress(OSError):
                write_record(path, {**error.to_json(), "exit_code": error.exit_code}, mode=0o600)
        raise


def read_failure(path: Path) -> OnebitError | None:
    """Gives the error with which `onebit serve --failure-file PATH` ended, if it wrote one."""
    found = read_cache(path)
    return error_for_exit(found["exit_code"])(found["message"], found["hint"]) if found else None
