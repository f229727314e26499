"""Reading a running server's record of requests."""

import time
from collections.abc import Iterator
from typing import Any

from onebit.clients.asking import ask
from onebit.errors import NotNowError
from onebit.host import instances

_POLL_SECONDS = 0.5


def recent(instance: instances.Instance, count: int) -> dict[str, Any]:
    return ask(instance, f"/onebit/requests?limit={count}")


def follow(instance: instances.Instance, count: int) -> Iterator[dict[str, Any]]:
    """Gives the last requests, and then each one as it ends, also across a restart of the server."""
    entries = recent(instance, max(count, 1))["requests"]
    yield from entries[-count:] if count else ()
    seen = 0
    while True:
        seen = entries[-1]["number"] if entries else seen
        time.sleep(_POLL_SECONDS)
        try:
            if not instance.alive:
                instance, seen = instances.find(instance.port), 0
            entries = ask(instance, f"/onebit/requests?after={seen}")["requests"]
        except (instances.NotRunningError, NotNowError):
            entries = []
        yield from entries
