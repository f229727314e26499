"""An engine's connections to its RPC workers.

A worker cannot be asked while an engine is attached to it, but the engine's connection to it can be seen.
"""

import asyncio
import ctypes
import math
import os
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress

from onebit.engines.faults import EngineFaultError, worker_lost
from onebit.runtime.child import Child

Peer = tuple[str, int]
# The kernel's list of sockets skips entries while others come and go, so one look proves no absence.
_LOOKS = 3
_SECONDS_BETWEEN_LOOKS = 0.1
_SYS_PIDFD_GETFD = 438
_PROBES, _LONGEST_PROBE_SECONDS = 20, 3600


def set_keepalive(child: Child, seconds: float) -> None:
    """Has the kernel close the child's TCP connections, and those it will accept, when a peer is silent that long.

    llama.cpp's RPC sets no keepalive, so a peer that loses power or its network would stay connected for ever.
    A parent may borrow its child's sockets. Raises OSError where a container's rules or the kernel forbid that.
    """
    interval = min(math.ceil(seconds / _PROBES), _LONGEST_PROBE_SECONDS)
    libc, process = ctypes.CDLL(None, use_errno=True), os.pidfd_open(child.pid)
    try:
        for connection in child.connections():
            if (borrowed := libc.syscall(_SYS_PIDFD_GETFD, process, connection.fd, 0)) < 0:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            with socket.socket(fileno=borrowed) as link:
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, interval)
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
                link.setsockopt(
                    socket.IPPROTO_TCP, socket.TCP_KEEPCNT, min(math.ceil(seconds / interval), _PROBES)
                )
                link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    finally:
        os.close(process)


async def _addresses(endpoint: str) -> set[Peer]:
    host, _, port = endpoint.rpartition(":")
    with suppress(socket.gaierror):
        found = await asyncio.get_running_loop().getaddrinfo(host, int(port), family=socket.AF_INET)
        return {(str(each[4][0]), int(port)) for each in found}
    return set()


async def _connected(child: Child, candidates: Mapping[str, set[Peer]]) -> dict[str, Peer]:
    found: dict[str, Peer] = {}
    for look in range(_LOOKS):
        if len(found) == len(candidates):
            break
        await asyncio.sleep(_SECONDS_BETWEEN_LOOKS if look else 0)
        peers = child.peers()
        found |= {endpoint: peer for endpoint, each in candidates.items() for peer in each & peers}
    return found


async def find_workers(child: Child, endpoints: Sequence[str]) -> dict[str, Peer]:
    """Gives the workers to which a loaded engine is connected. One that holds none of the model is left out."""
    return await _connected(child, {endpoint: await _addresses(endpoint) for endpoint in endpoints})


async def check_workers(child: Child, workers: Mapping[str, Peer]) -> None:
    """Raises the engine's fault if it has lost a connection that `find_workers` saw."""
    connected = await _connected(child, {endpoint: {peer} for endpoint, peer in workers.items()})
    if lost := [endpoint for endpoint in workers if endpoint not in connected]:
        raise EngineFaultError(worker_lost(lost))
