"""Starting a server in the background, for a command that found none."""

import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from onebit.config import folders
from onebit.errors import OnebitError
from onebit.host import instances
from onebit.server.handover import read_failure

_POLL_SECONDS = 0.2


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
