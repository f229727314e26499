"""Where an engine listens: on a Unix socket if it can, or else on a TCP port of this machine alone."""

import socket
from collections import deque
from dataclasses import dataclass
from pathlib import Path

LOOPBACK = "127.0.0.1"
_MOST_TRIES = 100


@dataclass(frozen=True)
class Port:
    number: int

    def __str__(self) -> str:
        return f"{LOOPBACK}:{self.number}"


Address = Path | Port
_given_out: deque[int] = deque(maxlen=256)


def free_port() -> Port:
    """Finds a port that is free now, and that no other engine of ours, which may still be loading, was given."""
    for _ in range(_MOST_TRIES):
        if (number := _unused_number()) not in _given_out:
            break
    _given_out.append(number)
    return Port(number)


def _unused_number() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])
