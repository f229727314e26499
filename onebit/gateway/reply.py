"""The client's side of an exchange: an answer or an error in the right shape, and signs of life meanwhile."""

import asyncio
import time
from collections.abc import Iterable
from contextlib import suppress

from aiohttp import web

from onebit.gateway.apis.base import Api
from onebit.gateway.errors import ApiError
from onebit.wire import dumps

KEEP_ALIVE_SECONDS = 10
STUCK_READER_SECONDS = 120
_SMALL_ANSWER_BYTES = 32 << 10
"""Half of what a connection buffers before a write has to wait."""
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
Headers = Iterable[tuple[str, str]]


def json_response(document: object, status: int = 200, headers: Headers = ()) -> web.Response:
    return web.Response(
        body=dumps(document), status=status, headers=list(headers), content_type="application/json"
    )


class Reply:
    __slots__ = ("api", "headers", "is_events", "keep_alive", "request", "sent_at", "stream", "writing")

    def __init__(self, request: web.BaseRequest, api: Api) -> None:
        self.request, self.api = request, api
        self.headers: dict[str, str] = {}
        """onebit's own, added to whatever is sent."""
        self.is_events = False
        self.keep_alive = b""
        self.stream: web.StreamResponse | None = None
        self.sent_at = time.monotonic()
        self.writing = False

    async def send_body(self, status: int, headers: Headers, body: bytes) -> web.Response:
        """Sends a small answer at once, so that its client does not wait for the request to be wound up.

        A large one goes out after the handler has ended, so that a slow reader holds no slot.
        """
        response = web.Response(body=body, status=status, headers=[*headers, *self.headers.items()])
        transport = self.request.transport
        if len(body) <= _SMALL_ANSWER_BYTES and transport and not transport.get_write_buffer_size():
            await response.prepare(self.request)
            await response.write_eof()
        return response

    async def begin(self, status: int, headers: Headers) -> None:
        if self.stream is None:
            self.stream = web.StreamResponse(status=status, headers=list(headers))
            self.stream.headers.update(self.headers | _STREAM_HEADERS if self.is_events else self.headers)
            await self.stream.prepare(self.request)

    async def send(self, data: bytes) -> None:
        """Waits while the client is slow to read, which in turn stops the reading from the engine."""
        assert self.stream is not None
        self.sent_at, self.writing = time.monotonic(), True
        await self.stream.write(data)
        self.writing = False

    async def annotate(self, header: str, text: str) -> None:
        """Adds a header of onebit's own. A stream that keep-alives have already begun gets it as a comment."""
        self.headers[header] = text
        if self.stream is not None and (comment := self.api.comment(f"{header}: {text}")):
            await self.send(comment)

    def can_send_now(self) -> bool:
        """Whether a chunk of a stream that has begun needs no waiting."""
        request, transport = self.request, self.request.transport
        is_free = transport and not transport.is_closing() and not transport.get_write_buffer_size()
        return bool(is_free) and request.version >= (1, 1)

    def send_now(self, data: bytes) -> None:
        assert self.request.transport
        self.request.transport.write(b"%x\r\n%b\r\n" % (len(data), data))
        self.sent_at = time.monotonic()

    async def tick(self, now: float) -> None:
        """Called every so often for each open reply. It never waits on the client."""
        transport = self.request.transport
        if transport is None or transport.is_closing():
            return
        if self.writing:
            if now - self.sent_at > STUCK_READER_SECONDS:
                transport.abort()
        elif (
            self.is_events
            and now - self.sent_at >= KEEP_ALIVE_SECONDS
            and not transport.get_write_buffer_size()
        ):
            await self.begin(200, [("Content-Type", self.api.stream_type)])
            await self.send(self.keep_alive)

    async def fail(self, error: ApiError) -> web.StreamResponse:
        """With its real status while that is possible, and else in the stream."""
        if self.is_events and self.api.reports_in_stream(error):
            await self.begin(200, [("Content-Type", self.api.stream_type)])
        if self.stream is None:
            if error.retry_after:
                self.headers["Retry-After"] = str(error.retry_after)
            status = self.api.error_status(error)
            return json_response(self.api.error_document(error), status, self.headers.items())
        if self.is_events:
            with suppress(TimeoutError):
                async with asyncio.timeout(STUCK_READER_SECONDS):  # Nothing tends a reply that has failed.
                    await self.send(self.api.error_event(error))
                return self.stream
        if transport := self.request.transport:
            transport.abort()  # A body that just stopped must not look whole.
        return self.stream
