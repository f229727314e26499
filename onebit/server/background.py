"""Starting `onebit serve` from another onebit process: exact settings in, and the cause of a failure out."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from onebit.config import folders
from onebit.config.files import read_cache, read_record, write_record
from onebit.config.layers import Layer, Origin, Source, Stack, derived
from onebit.config.schema import OPTIONS
from onebit.errors import OnebitError, error_for_exit
from onebit.host import instances

_TRIAL = {"port": 0, "drain_timeout": 2.0, "keep_cache": False, "idle_unload": 0.0}
_POLL_SECONDS = 0.2


def write_handover(path: Path, stack: Stack) -> None:
    layers = [
        [
            layer.source.origin.value,
            layer.source.name,
            {key: value for key, value in layer.values.items() if OPTIONS[key].scope != "server"},
        ]
        for layer in stack.layers
    ]
    write_record(path, {"layers": layers}, mode=0o600)


def read_handover(path: Path) -> Stack:
    def frozen(values: dict[str, Any]) -> dict[str, Any]:
        return {key: tuple(value) if isinstance(value, list) else value for key, value in values.items()}

    layers = tuple(
        Layer(Source(Origin(origin), name), frozen(values))
        for origin, name, values in read_record(path)["layers"]
    )
    return Stack(layers).over(derived("trial"), **_TRIAL)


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


def serve_arguments(model: str | None, profile: str | None, port: int | None) -> list[str]:
    arguments = ["serve"]
    if profile:
        arguments.append(f"--profile={profile}")
    elif model:
        arguments.append(model)
    if port is not None:
        arguments.append(f"--port={port}")
    return arguments


def start_server(arguments: list[str], on_progress: Callable[[str], None]) -> instances.Instance:
    """Waits until it is ready, which the server's own deadlines bound. It goes on after this process ends."""
    failure_file = folders.socket_dir() / f"start-{time.time_ns()}.json"
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "onebit", *arguments, f"--failure-file={failure_file}"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    said = None
    try:
        while process.poll() is None:
            instance = next((each for each in instances.running() if each.pid == process.pid), None)
            with suppress(OnebitError):
                if instance and (status := instance.status())["ready"]:
                    return instance
                if instance and status["detail"] != said:
                    on_progress(said := status["detail"])
            time.sleep(_POLL_SECONDS)
    except KeyboardInterrupt:
        process.terminate()
        raise
    failure = read_failure(failure_file)
    failure_file.unlink(missing_ok=True)
    raise failure or OnebitError("The server ended before it was ready.", "Run `onebit serve` to see why.")
