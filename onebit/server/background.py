"""Starting `onebit serve` from another onebit process: exact settings in, and the cause of a failure out."""

import math
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from onebit.config import folders
from onebit.config.files import read_cache, read_record, write_record
from onebit.config.layers import Layer, Origin, Source, Stack, derived
from onebit.config.schema import OPTIONS
from onebit.errors import OnebitError, error_for_exit
from onebit.host import instances

_TRIAL = {"port": 0, "drain_timeout": 2.0, "keep_cache": False, "idle_unload": 0.0}
_POLL_SECONDS = 0.05
_T = TypeVar("_T")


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


def onebit_command(*args: str, module: str = "onebit") -> list[str]:
    """This very onebit, whatever PATH and the working folder are."""
    return [os.path.abspath(sys.executable), "-P", "-m", module, *args]


def spawn(command: list[str], **options: Any) -> subprocess.Popen[bytes]:
    """Starts a process that has no terminal, and that goes on after this one ends. `options` are Popen's."""
    quiet = subprocess.DEVNULL
    return subprocess.Popen(
        command, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True, **options
    )


def wait_for(
    process: subprocess.Popen[bytes], probe: Callable[[], _T], seconds: float = math.inf
) -> _T | None:
    """Gives the first true answer of `probe`, or None once the process has ended or the time is up."""
    deadline = time.monotonic() + seconds
    while process.poll() is None and time.monotonic() < deadline:
        if found := probe():
            return found
        time.sleep(_POLL_SECONDS)
    return None


def wait_until_ready(
    server: subprocess.Popen[bytes], on_progress: Callable[[str], None] = lambda _: None
) -> instances.Instance | None:
    """None if the server ends first. It bounds every step of its own start, so this cannot hang."""
    instance = wait_for(server, lambda: next((i for i in instances.running() if i.pid == server.pid), None))
    if not instance:
        return None
    last_detail = None

    def is_ready() -> bool:
        nonlocal last_detail
        with suppress(OnebitError):
            if (status := instance.status())["ready"]:
                return True
            if status["detail"] != last_detail:
                on_progress(last_detail := status["detail"])
        return False

    return instance if wait_for(server, is_ready) else None


def start_server(arguments: list[str], on_progress: Callable[[str], None]) -> instances.Instance:
    """Starts a server that stays up, and waits until it is ready. Ctrl-C meanwhile stops it."""
    failure_file = folders.socket_dir() / f"start-{time.time_ns()}.json"
    server = spawn(onebit_command(*arguments, f"--failure-file={failure_file}"))
    try:
        if instance := wait_until_ready(server, on_progress):
            return instance
    except KeyboardInterrupt:
        server.terminate()
        raise
    failure = read_failure(failure_file)
    failure_file.unlink(missing_ok=True)
    raise failure or OnebitError("The server ended before it was ready.", "Run `onebit serve` to see why.")
