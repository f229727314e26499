"""Reading a stream of server-sent events, however the server ends its lines and cuts its writes."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import orjson

from onebit.kinds.base import NoAnswerError

LONGEST_EVENT = 16 << 20
DONE = b"[DONE]"


@dataclass(frozen=True)
class Event:
    data: bytes
    name: bytes = b""

    @classmethod
    def of(cls, document: dict[str, Any], name: bytes = b"") -> "Event":
        return cls(orjson.dumps(document), name)

    def encode(self) -> bytes:
        lines = [b"event: " + self.name] if self.name else []
        lines += [b"data: " + line for line in self.data.split(b"\n")]
        return b"\n".join(lines) + b"\n\n"


async def _lines(body: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    partial = bytearray()
    async for piece in body:
        *ends, rest = piece.split(b"\n")
        for end in ends:
            yield bytes(partial + end).removesuffix(b"\r")
            partial.clear()
        partial += rest
        if len(partial) > LONGEST_EVENT:
            raise NoAnswerError


async def read_events(body: AsyncIterator[bytes]) -> AsyncIterator[Event]:
    """Leaves out comments, and an event that the end of the stream cuts short."""
    name, data, size = b"", list[bytes](), 0
    async for line in _lines(body):
        field, _, value = line.partition(b":")
        if not line:
            if data:
                yield Event(b"\n".join(data), name)
            name, data, size = b"", [], 0
        elif field == b"event":
            name = value.removeprefix(b" ")
        elif field == b"data":
            data.append(value.removeprefix(b" "))
            size += len(line)
            if size > LONGEST_EVENT:
                raise NoAnswerError
