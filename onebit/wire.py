"""JSON, error bodies and server-sent events, as engines and clients write them."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import orjson

Json = dict[str, Any]

EVENT_STREAM = "text/event-stream"
END_OF_EVENT = b"\n\n"
DONE = b"[DONE]"
DONE_EVENT = b"data: " + DONE
LONGEST_EVENT = 16 << 20
_MOST_FORM_PARTS, _FORM_HEAD_BYTES = 64, 1024


def dumps(value: Any) -> bytes:
    try:
        return orjson.dumps(value)
    except TypeError:  # orjson writes no text that is not UTF-8, and less nesting than it reads.
        return json.dumps(value).encode()


def json_or_text(body: bytes) -> Any:
    try:
        return orjson.loads(body)
    except orjson.JSONDecodeError:
        return body.decode(errors="replace")


def json_object(body: bytes) -> dict[str, Any] | None:
    return found if isinstance(found := json_or_text(body), dict) else None


def dig(value: Any, *path: str | int) -> Any:
    """Gives a part of someone else's JSON, or None where it has another shape."""
    for step in path:
        if isinstance(value, dict):
            value = value.get(step)
        elif isinstance(value, list | tuple) and isinstance(step, int) and -len(value) <= step < len(value):
            value = value[step]
        else:
            return None
    return value


def error_fields(answer: Any) -> dict[str, Any]:
    """Gives OpenAI's error object, whichever of the usual shapes the answer has. `message` may be empty."""
    found = dig(answer, "error") or (answer if dig(answer, "message") else dig(answer, "detail")) or answer
    fields = found if isinstance(found, dict) else {"message": found}
    return fields | {"message": str(fields.get("message") or "")}


def error_message(answer: Any) -> str:
    """The error's message on one line, and no longer than a line of a log."""
    return " ".join(str(error_fields(answer)["message"] or answer or "").split())[:400]


@dataclass(frozen=True)
class Event:
    data: bytes
    name: bytes = b""

    @classmethod
    def of(cls, document: dict[str, Any], name: bytes = b"") -> "Event":
        return cls(dumps(document), name)

    def encode(self) -> bytes:
        lines = [b"event: " + self.name] if self.name else []
        lines += [b"data: " + line for line in self.data.split(b"\n")]
        return b"\n".join(lines) + END_OF_EVENT


class EventTooLongError(Exception):
    pass


class EventReader:
    """Reads a stream however its server ends lines and cuts writes. It leaves out comments and a cut last event."""

    def __init__(self) -> None:
        self._line = bytearray()
        self._name = b""
        self._data = bytearray()

    def feed(self, piece: bytes) -> Iterator[Event]:
        *line_ends, rest = piece.split(b"\n")
        for line_end in line_ends:
            line = bytes(self._line + line_end).removesuffix(b"\r")
            self._line.clear()
            field, _, value = line.partition(b":")
            if field == b"event":
                self._name = value.removeprefix(b" ")
            elif field == b"data":
                self._data += value.removeprefix(b" ") + b"\n"
            elif not line:
                if self._data:
                    yield Event(bytes(self._data[:-1]), self._name)
                self._name, self._data = b"", bytearray()
        self._line += rest
        if len(self._line) + len(self._data) > LONGEST_EVENT:
            raise EventTooLongError


def split_events(data: bytes) -> Iterator[bytes]:
    """Takes whole events as llama-server frames them, and gives the bytes of each, to be passed on unchanged."""
    return (event + END_OF_EVENT for event in data.split(END_OF_EVENT)[:-1])


def event_payload(event: bytes) -> dict[str, Any] | None:
    """None for an event that holds no JSON object, such as a comment."""
    return json_object((b"\n" + event).partition(b"\ndata:")[2])


def named_event(document: dict[str, Any]) -> bytes:
    """Writes an event that is named after its type."""
    return Event.of(document, document["type"].encode()).encode()


def find_form_field(content_type: str, body: bytes, name: str) -> slice | None:
    """Where a short value is in a multipart form. Only heads are parsed, since a recording may be many megabytes."""
    from email.parser import BytesHeaderParser

    parse = BytesHeaderParser().parsebytes
    with suppress(TypeError):  # The parser's answer to some malformed parameters.
        header = parse(f"Content-Type: {content_type[:_FORM_HEAD_BYTES]}".encode(errors="replace"))
        first, *parts = body.split(
            mark := f"--{header.get_boundary('')}".encode(errors="replace"), _MOST_FORM_PARTS
        )
        end = len(first)
        for part in parts:
            start, end = end + len(mark), end + len(mark) + len(part)
            head, gap, value = part[:_FORM_HEAD_BYTES].partition(b"\r\n\r\n")
            if parse(head.lstrip()).get_param("name", header="Content-Disposition") == name:
                return slice(start := start + len(head + gap), start + len(value.removesuffix(b"\r\n")))
    return None
