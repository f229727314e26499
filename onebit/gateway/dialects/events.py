"""Reading and writing server-sent events as the engine frames them."""

from collections.abc import Iterator
from typing import Any

from onebit.gateway.errors import dumps
from onebit.kinds.parsing import json_object

CONTENT_TYPE = "text/event-stream"
END = b"\n\n"


def split(data: bytes) -> Iterator[bytes]:
    """Takes whole events, and gives each with its ending."""
    return (event + END for event in data.split(END)[:-1])


def payload(event: bytes) -> dict[str, Any] | None:
    """None for an event that holds no JSON object, such as a comment."""
    return json_object((b"\n" + event).partition(b"\ndata:")[2])


def named(document: dict[str, Any]) -> bytes:
    """Writes an event that is named after its type."""
    return b"event: %b\ndata: %b\n\n" % (document["type"].encode(), dumps(document))
