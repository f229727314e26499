"""Asking a ggml-rpc-server for its protocol version and its memory.

A worker serves one client at a time, so one that has an engine attached must not be asked.
"""

import socket
import struct
from dataclasses import dataclass

from onebit.errors import EngineError, NotNowError

_DEADLINE = 3.0
_DEVICE_MEMORY, _HELLO, _DEVICE_COUNT = 11, 14, 15
_CAPABILITIES = bytes(24)
_MOST_DEVICES = 16


@dataclass(frozen=True)
class Worker:
    endpoint: str
    protocol: tuple[int, ...]
    memory: tuple[int, ...]
    """Total bytes of each of its devices."""


def _call(link: socket.socket, command: int, request: bytes, layout: str) -> tuple[int, ...]:
    link.sendall(struct.pack("<BQ", command, len(request)) + request)
    with link.makefile("rb") as stream:
        (size,) = struct.unpack("<Q", stream.read(8))
        if size > 64:
            raise struct.error
        return struct.unpack_from(layout, stream.read(size))


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def ask_worker(endpoint: str, protocol: tuple[int, ...] | None) -> Worker:
    """`protocol` is the engine's, where it is known. The patch number changes with ggml's operations."""
    host, _, port = endpoint.rpartition(":")
    same_build = "Run `onebit worker` there, with an engine built from the same pin."
    try:
        with socket.create_connection((host, int(port)), _DEADLINE) as link:
            found = _call(link, _HELLO, _CAPABILITIES, "<3B")
            if protocol and found != tuple(protocol):
                raise EngineError(
                    f"Worker {endpoint} speaks RPC {_dotted(found)}, and this engine {_dotted(protocol)}.",
                    same_build,
                )
            count = min(_call(link, _DEVICE_COUNT, b"", "<I")[0], _MOST_DEVICES)
            memory = [_call(link, _DEVICE_MEMORY, struct.pack("<I", at), "<QQ")[1] for at in range(count)]
    except struct.error:
        # A tunnel whose far end is down also accepts and then closes, so this may pass.
        raise NotNowError(
            f"Worker {endpoint} does not answer in this engine's RPC protocol.", same_build
        ) from None
    except TimeoutError:
        raise NotNowError(
            f"Worker {endpoint} gave no answer in {_DEADLINE:g} s.",
            "It is frozen or out of reach, or another engine is attached to it.",
        ) from None
    except OSError as error:
        raise NotNowError(
            f"Worker {endpoint} cannot be reached: {error.strerror}.",
            "Start `onebit worker` there, and any tunnel.",
        ) from None
    return Worker(endpoint, found, tuple(memory))
