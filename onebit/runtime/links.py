"""Connections to an engine, for relayed requests.

A general HTTP client costs as much for each request as the rest of the gateway, and wakes a task for each
token. This one speaks only what engines do, and can hand a token on from the socket's own callback.
"""

import asyncio
import socket
import struct
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import cast

import httptools

from onebit.engines.running import LOOPBACK, Address, Port

# The engine closes an idle connection after 5 s. A request on one that it is closing could not be retried safely.
_KEEP_ALIVE_SECONDS = 2
_CONNECT_SECONDS = 10
_MOST_UNREAD = 256 * 1024
_LONGEST_HEAD = 256 * 1024
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)
_NO_PARSER = httptools.HttpResponseParser(None)
_FRAMING = ("content-length", "transfer-encoding")


class LinkBrokenError(Exception):
    """The connection ended before the answer did."""


class Link(ABC):
    """One request at a time: `send`, `head`, then `read` until it gives nothing."""

    def __init__(self) -> None:
        self.closed = self.reusable = False
        self.idle_since = 0.0
        self.status = 0
        self.headers: list[tuple[str, str]] = []
        self.shortcut: Callable[[bytes], bool] | None = None
        """May be offered a piece of the body that a waiting `read` would get. True means that it took it."""

    @abstractmethod
    def send(self, head: bytes, body: bytes) -> None: ...

    @abstractmethod
    async def head(self) -> None:
        """Waits for `status` and `headers`."""

    @abstractmethod
    async def read(self) -> bytes: ...

    @abstractmethod
    def close(self) -> None: ...


class Connection(Link, asyncio.Protocol):
    """A link that gives the answer as the engine sends it."""

    def __init__(self, links: set[Link]) -> None:
        super().__init__()
        self._links = links
        self._parser = httptools.HttpResponseParser(self)
        self._waiter: asyncio.Future[None] | None = None
        self._unread: list[bytes] = []
        self._unread_bytes = self._head_bytes = 0
        self._ends_at_close = self.complete = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._links.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed, self.shortcut = True, None
        self._links.discard(self)
        self._parser = _NO_PARSER  # Its own refers back here, and would keep the link until a collection.
        self._wake()

    def eof_received(self) -> None:
        """An answer that states neither a length nor chunks ends with its connection."""
        if self._ends_at_close:
            self.complete = True

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.close()
        if not self.status:
            self._head_bytes += len(data)
            if self._head_bytes > _LONGEST_HEAD:
                self.close()
        if self._unread_bytes > _MOST_UNREAD and not self.closed:
            self._transport.pause_reading()

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # Later ones are trailers.
            self.headers.append((name.decode("latin-1"), value.decode(errors="replace")))

    def on_headers_complete(self) -> None:
        self.status, self._head_bytes = self._parser.get_status_code(), 0
        self._ends_at_close = not any(name.lower() in _FRAMING for name, _ in self.headers)
        self._wake()

    def on_body(self, body: bytes) -> None:
        if not (self._waiter and self.shortcut and self.shortcut(body)):
            self._unread.append(body)
            self._unread_bytes += len(body)
            self._wake()

    def on_message_complete(self) -> None:
        self.complete, self.reusable = True, self._parser.should_keep_alive()
        self._wake()

    def _wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter and not waiter.done():
            waiter.set_result(None)

    async def _more(self) -> None:
        if self.closed:
            raise LinkBrokenError
        self._waiter = asyncio.get_running_loop().create_future()
        await self._waiter

    def send(self, head: bytes, body: bytes) -> None:
        self.status, self.headers, self.complete, self.reusable, self.shortcut = 0, [], False, False, None
        self._ends_at_close = False
        if not self._transport.is_closing():
            self._transport.writelines((head, body) if body else (head,))

    async def head(self) -> None:
        while not self.status:
            await self._more()

    async def read(self) -> bytes:
        while not self._unread and not self.complete:
            await self._more()
        data = b"".join(self._unread)
        if self._unread_bytes > _MOST_UNREAD and not self.closed:
            self._transport.resume_reading()
        self._unread, self._unread_bytes = [], 0
        return data

    def reset_on_close(self) -> None:
        """Some servers take an orderly close for a client that has finished sending, and go on with its request."""
        if not self.closed and (connection := self._transport.get_extra_info("socket")):
            with suppress(OSError):
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)

    def close(self) -> None:
        self._transport.abort()
        self.connection_lost(None)


class Links:
    def __init__(self, address: Address) -> None:
        self.address = address
        self._open: set[Link] = set()
        self._idle: list[Link] = []
        self._closed = False

    async def take(self) -> Link:
        """Raises OSError if the engine takes no connection, in which case nothing has been sent."""
        while self._idle:
            link = self._idle.pop()
            if not link.closed and time.monotonic() - link.idle_since < _KEEP_ALIVE_SECONDS:
                return link
            link.close()
        return await self.connect()

    async def connect(self) -> Connection:
        link = Connection(self._open)
        if not self._closed:
            loop = asyncio.get_running_loop()
            async with asyncio.timeout(_CONNECT_SECONDS):
                if isinstance(self.address, Port):
                    await loop.create_connection(lambda: link, LOOPBACK, self.address.number)
                else:
                    await loop.create_unix_connection(lambda: link, str(self.address))
            if not self._closed:
                return link
            link.close()
        raise ConnectionRefusedError

    def keep(self, link: Link) -> None:
        link.idle_since = time.monotonic()
        self._idle.append(link)

    def close(self) -> None:
        """Wakes every reader, even if the process is stuck and its sockets stay open."""
        self._closed = True
        for link in list(self._open):
            link.close()
