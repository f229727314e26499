"""`onebit logs`: an instance's log, also after it has ended."""

import os
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from onebit.cli import output
from onebit.cli.instance import PortOption, ProfileOption
from onebit.host import instances


def find_log(port: int | None, profile: str | None) -> Path:
    """With nothing running, the last log written: that is where the reason is."""
    try:
        return instances.find(port, profile).log
    except instances.NotRunningError:
        logs = [
            p
            for p in instances.log_path(0).parent.glob("*.log")
            if p.stem.isdigit() and port in (None, int(p.stem))
        ]
        if not logs:
            raise
        return max(logs, key=lambda path: path.stat().st_mtime)


def read_lines(path: Path, count: int, follow: bool) -> Iterator[str]:
    while True:
        with path.open(errors="replace") as file:
            yield from deque(file, maxlen=count) if count >= 0 else file
            if not follow:
                return
            while True:
                rotated = path.exists() and path.stat().st_ino != os.fstat(file.fileno()).st_ino
                yield from file.readlines()
                if rotated:
                    break
                time.sleep(0.2)
        count = -1


def logs(
    port: PortOption = None,
    profile: ProfileOption = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on printing new lines, until Ctrl-C.")
    ] = False,
    lines: Annotated[
        int, typer.Option("--lines", "-n", metavar="N", min=0, help="How many of the last lines.")
    ] = 100,
) -> None:
    """Print the log, the engine's own lines included. With nothing running, the last log written."""
    for line in read_lines(find_log(port, profile), lines, follow):
        output.say(line.rstrip("\n"))
