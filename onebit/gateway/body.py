"""Reading a request's body and headers, within the stated limits."""

import codecs
import mmap
import re
import time
from typing import Any

import orjson
from aiohttp import StreamReader, web

from onebit.gateway.errors import ApiError

MAX_HEADER_BYTES = 16384
MAX_HEADERS = 128
MAX_JSON_DEPTH = 1024  # The parser's own limit.
MAX_JSON_VALUES = 2_000_000
BODY_SILENCE_SECONDS = 60
SLOWEST_BODY_BYTES_PER_SECOND = 8192
BODIES_AT_ONCE = 4
"""How many bodies of the largest size may be arriving together."""
# llama-server takes 100 header lines of 8 KiB, counting those that onebit writes, and gives no reason beyond.
MAX_ENGINE_HEADERS = 90
MAX_ENGINE_HEADER_BYTES = 8000
_NEVER_PASSED_ON = (b"cookie", b"authorization")
_LARGE_BODY_BYTES = 1 << 20
_OBJECT_START = re.compile(rb"\s*\{")
_PARSED_BYTES_A_VALUE = 300
_ESCAPED = re.compile(r"((?:\\\\|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w)++)|\\u[dD][89a-fA-F]\w\w")
"""Backslashes and whole pairs of surrogates, as a group, or else half a pair."""


class BodyReader:
    """Reads bodies, which aiohttp has decompressed, within a size, a time and a total for all clients."""

    def __init__(self) -> None:
        self._arriving_bytes = 0
        self._deadlines: dict[StreamReader, float] = {}

    def end_overdue(self) -> None:
        """Call it often. Most bodies come just after their head, and a timer for each would add to every request."""
        now = time.monotonic()
        for content, deadline in self._deadlines.items():
            if now > deadline:
                content.set_exception(TimeoutError())

    async def read(self, request: web.BaseRequest, limit: int) -> bytes:
        if not request.body_exists:
            return b""
        if (request.content_length or 0) > limit:
            raise _too_large(limit)
        if request.headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0
        content, began = request.content, time.monotonic()
        chunks, size = [], 0
        try:
            while not content.at_eof():
                if not (chunk := content.read_nowait()):
                    paid_until = began + size / SLOWEST_BODY_BYTES_PER_SECOND
                    self._deadlines[content] = min(time.monotonic(), paid_until) + BODY_SILENCE_SECONDS
                    chunk = await content.readany()
                chunks.append(chunk)
                size += len(chunk)
                self._arriving_bytes += len(chunk)
                if size > limit:
                    raise _too_large(limit)
                if size > _LARGE_BODY_BYTES and self._arriving_bytes > BODIES_AT_ONCE * limit:
                    raise ApiError(429, "Too many large bodies are arriving at once.", 2)
            return b"".join(chunks)
        except TimeoutError:
            raise ApiError(
                408,
                f"The request's body stopped arriving for {BODY_SILENCE_SECONDS} s, "
                f"or came at under {SLOWEST_BODY_BYTES_PER_SECOND >> 10} KiB a second.",
            ) from None
        except web.RequestPayloadError:
            raise ApiError(400, "The request's body is not encoded as its headers say.") from None
        finally:
            self._arriving_bytes -= size
            self._deadlines.pop(content, None)


def _too_large(limit: int) -> ApiError:
    return ApiError(413, f"The request's body is over the limit of {limit >> 20} MiB. See --max-body.")


def _count_values(body: bytes) -> int:
    return body.count(b",") + body.count(b"[") + body.count(b"{")


def size_when_held(body: bytes) -> int:
    """As it came, as objects, and as it is sent on. One wide character makes a string take 4 bytes for each."""
    width = 1 if body.isascii() and b"\\u" not in body else 4
    return (2 + width) * len(body) + _PARSED_BYTES_A_VALUE * _count_values(body)


def _check_parsing_cost(body: bytes) -> None:
    """The parser crashes when an allocation fails, so the memory that it may need is tried for first."""
    values = _count_values(body)
    if values > MAX_JSON_VALUES:
        raise ApiError(413, f"The JSON has more than the limit of {MAX_JSON_VALUES:,} commas and brackets.")
    # 12 bytes for each of the body's as working space, up to 4 as a string, and an object for each value.
    needed = 16 * len(body) + _PARSED_BYTES_A_VALUE * values
    try:
        mmap.mmap(-1, needed, flags=mmap.MAP_PRIVATE).close()
    except OSError:
        raise ApiError(
            413,
            f"Reading a body of {len(body) >> 20} MiB needs {needed >> 20} MiB of address space, "
            "which is more than onebit has left. See `ulimit -v`.",
        ) from None


def _with_whole_characters(body: bytes) -> bytes:
    """A client that cuts a text to a length may leave half a character, which would fail every later turn too."""
    text = body.decode(errors="replace")
    return _ESCAPED.sub(lambda found: found[1] or "\ufffd", text).encode()


def parse_object(body: bytes, required: bool) -> tuple[bytes, dict[str, Any]]:
    """Gives the body, which is another if it had to be mended, and its object.

    What is not a JSON object is left to the engine, unless onebit must understand it to admit it.
    """
    data = body.removeprefix(codecs.BOM_UTF8)
    if not _OBJECT_START.match(data):
        if required:
            raise ApiError(400, "The body must be a JSON object.")
        return body, {}
    if len(data) > _LARGE_BODY_BYTES:
        _check_parsing_cost(data)
    try:
        return body, orjson.loads(data)
    except orjson.JSONDecodeError as error:
        if "depth" in error.msg or "recursion" in error.msg:
            raise ApiError(400, f"The JSON is nested deeper than the limit of {MAX_JSON_DEPTH}.") from None
        if (mended := _with_whole_characters(data)) != data:
            return parse_object(mended, required)
        if required:
            raise ApiError(400, f"The body is not valid JSON: {error}.") from None
        return body, {}


def check_engine_headers(request: web.BaseRequest) -> None:
    if (count := len(request.raw_headers)) > MAX_ENGINE_HEADERS:
        raise ApiError(431, f"The request has {count} headers, and a model takes {MAX_ENGINE_HEADERS}.")
    for name, value in request.raw_headers:
        if len(name) + len(value) > MAX_ENGINE_HEADER_BYTES and name.lower() not in _NEVER_PASSED_ON:
            raise ApiError(
                431,
                f"The header {name[:60].decode(errors='replace')} is over the {MAX_ENGINE_HEADER_BYTES:,} bytes "
                "that a model takes.",
            )
