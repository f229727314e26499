"""Clients' connections: how many there may be, and how long a quiet one may stay."""

import asyncio
import logging
import resource
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, cast

from aiohttp import web

from onebit.gateway.apis.base import ANY_API
from onebit.gateway.body import MAX_HEADER_BYTES, MAX_HEADERS
from onebit.gateway.errors import ApiError
from onebit.gateway.reply import STUCK_READER_SECONDS
from onebit.runtime.log import Log
from onebit.wire import dumps

FIRST_REQUEST_SECONDS = 30
IDLE_SECONDS = 120
"""Longer than clients and proxies keep an unused connection, so that they are the ones who close it."""
MAX_CONNECTIONS = 8192
_OWN_DESCRIPTORS = 96
"""For the log, the engines' pipes, the watchdog, the private socket and connections that are being refused."""
_MOST_BEING_REFUSED = 16
_REFUSAL_SECONDS = 1
_GRACE_SECONDS = 1
"""A connection that has been quiet for less than this is probably about to send its request."""
_WARNING_SECONDS = 60

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


def connection_limit(descriptors: int, private: bool = False) -> int:
    """Each connection may need a second descriptor, for its way to the engine."""
    if private:
        return min(max(descriptors // 32, 4), MAX_CONNECTIONS)
    spare = descriptors - _OWN_DESCRIPTORS - 2 * connection_limit(descriptors, private=True)
    return min(max(spare // 2, 4), MAX_CONNECTIONS)


@dataclass(slots=True)
class _Quiet:
    """A connection with no request under way. It may still have an answer to deliver."""

    transport: asyncio.Transport
    since: float
    patience: float
    unsent_bytes: int = 0


class _Refusal(asyncio.Protocol):
    """Answers 503 unasked. It stays open for a moment, since closing on unread data would lose the answer."""

    def __init__(self, limit: int, open_refusals: set["_Refusal"]) -> None:
        self._limit, self._open = limit, open_refusals

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        message = f"onebit has no room for more than {self._limit} connections at once."
        body = dumps(ANY_API.error_document(ApiError(503, message)))
        cast(asyncio.Transport, transport).write(
            b"HTTP/1.1 503 Service Unavailable\r\nRetry-After: 2\r\nConnection: close\r\n"
            b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
        )
        if len(self._open) >= _MOST_BEING_REFUSED:
            transport.close()
        else:
            self._open.add(self)
            asyncio.get_running_loop().call_later(_REFUSAL_SECONDS, transport.close)

    def connection_lost(self, exc: Exception | None) -> None:
        self._open.discard(self)


class Connections(web.Server):
    """aiohttp's server, which by itself takes any number of connections and waits on each for an hour."""

    def __init__(self, handle: Handler, log: Log, private: bool) -> None:
        super().__init__(
            self._handle,
            handler_cancellation=True,
            access_log=None,
            # aiohttp would log the bytes of a malformed request, which may hold a key.
            logger=logging.Logger("onebit.http", logging.CRITICAL + 1),
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
            max_headers=MAX_HEADERS,
        )
        self._handle_request, self._log = handle, log
        self.limit = connection_limit(resource.getrlimit(resource.RLIMIT_NOFILE)[0], private)
        self._open: set[web.RequestHandler] = set()
        self._quiet: dict[web.RequestHandler, _Quiet] = {}
        """In the order in which they fell quiet."""
        self._refusals: set[_Refusal] = set()
        self._swept_at = self._warned_at = float("-inf")

    def __call__(self) -> Any:
        """Makes the protocol for a connection that has just been accepted."""
        if len(self._open) < self.limit or self._close_longest_quiet():
            return super().__call__()
        if time.monotonic() - self._warned_at > _WARNING_SECONDS:
            self._warned_at = time.monotonic()
            self._log.warning(
                f"{self.limit} connections are open, so further ones are turned away. "
                f"A higher `ulimit -n` allows more, up to {MAX_CONNECTIONS}."
            )
        return _Refusal(self.limit, self._refusals)

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        self._open.add(handler)
        self._quiet[handler] = _Quiet(transport, time.monotonic(), FIRST_REQUEST_SECONDS)

    def connection_lost(self, handler: web.RequestHandler, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        self._open.discard(handler)
        self._quiet.pop(handler, None)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        connection, transport = request.protocol, request.transport
        self._quiet.pop(connection, None)
        try:
            response = await self._handle_request(request)
            if not request.content.is_eof() and "Content-Encoding" in request.headers:
                # aiohttp would read on to the end of a refused body, and a compressed one may be endless.
                request.content.set_exception(ConnectionAbortedError())
                response.force_close()
            return response
        finally:
            if transport and connection in self._open:
                self._quiet[connection] = _Quiet(transport, time.monotonic(), IDLE_SECONDS)

    def _close(self, connection: web.RequestHandler) -> None:
        self._open.discard(connection)
        self._quiet.pop(connection).transport.abort()

    def _close_longest_quiet(self) -> bool:
        """Makes room, so that connections which send nothing cannot lock out those that do."""
        now = time.monotonic()
        for connection, quiet in self._quiet.items():
            if now - quiet.since >= _GRACE_SECONDS and not quiet.transport.get_write_buffer_size():
                self._close(connection)
                return True
        return False

    def close_overdue(self) -> None:
        now = time.monotonic()
        if now - self._swept_at < 1:
            return
        self._swept_at = now
        for connection, quiet in list(self._quiet.items()):
            if (unsent := quiet.transport.get_write_buffer_size()) != quiet.unsent_bytes:
                quiet.since, quiet.unsent_bytes = now, unsent
            elif now - quiet.since > (STUCK_READER_SECONDS if unsent else quiet.patience):
                self._close(connection)

    @property
    def sending(self) -> bool:
        """Whether a client has yet to read some of an answer that is already whole."""
        return any(quiet.transport.get_write_buffer_size() for quiet in self._quiet.values())
