"""Passing one request to the engine and its answer back. Only errors are rewritten."""

import time

from aiohttp import web

from onebit.gateway.apis import ApiError
from onebit.gateway.call import Call
from onebit.gateway.reply import Reply
from onebit.gateway.reservation import EngineGoneError
from onebit.gateway.usage import Usage
from onebit.runtime.engine import Engine, Work
from onebit.runtime.links import Link, LinkBrokenError

_HOP_BY_HOP = {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "content-length"}
_OWN = ("host", "authorization", "proxy-authorization", "x-api-key", "expect", "origin", "content-encoding")
_NOT_FOR_ENGINE = {name.encode() for name in (*_HOP_BY_HOP, *_OWN)}
_EVENT_END = b"\n\n"
_ERROR_STARTS = (b'data: {"error"', b"event: error\n", b"error: ")
_PING_BYTES = 3


def _request_head(request: web.BaseRequest, length: int) -> bytes:
    """The server's parser has refused any line break in what is copied here."""
    line = f"{request.method} {request.rel_url.raw_path_qs} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n"
    passed = [b"%b: %b\r\n" % each for each in request.raw_headers if each[0].lower() not in _NOT_FOR_ENGINE]
    return b"".join([line.encode(errors="surrogateescape"), *passed, b"\r\n"])


def _needs_a_look(events: bytes) -> bool:
    return b"error" in events or b'_tokens"' in events or b'"timings"' in events


async def broken(engine: Engine, log_path: str) -> ApiError:
    failure = await engine.why_broken()
    return ApiError(502, f"{failure.text} The log is {log_path}.", cause=failure.cause, hint=failure.hint)


class Relay:
    """One attempt. `whole` says whether the engine is known to be done with the request."""

    __slots__ = ("_held", "_last", "call", "engine", "log_path", "reply", "usage", "whole", "work")

    def __init__(
        self, call: Call, reply: Reply, engine: Engine, work: Work, usage: Usage, log_path: str
    ) -> None:
        self.call, self.reply, self.engine, self.work, self.usage = call, reply, engine, work, usage
        self.log_path = log_path
        self.whole = False
        self._held = self._last = b""

    async def run(self, body: bytes) -> web.StreamResponse:
        request, links = self.call.request, self.engine.links
        try:
            link = await links.take()
        except OSError:
            self.whole = True
            raise EngineGoneError from None
        reusable = False
        try:
            link.send(_request_head(request, len(body)), body)
            await link.head()
            found = {name.lower(): value for name, value in link.headers}
            headers = [
                (name, value)
                for name, value in link.headers
                if (lower := name.lower()) not in _HOP_BY_HOP and not lower.startswith("access-control-")
            ]
            if link.status == 200 and "content-length" not in found and request.method != "HEAD":
                self.reply.is_events = found.get("content-type", "").startswith("text/event-stream")
                await self.reply.begin(link.status, headers)
                return await self._as_it_comes(link)
            pieces = []
            while request.method != "HEAD" and (piece := await link.read()):
                pieces.append(piece)
            # Never after a stream: some engines then close the connection without saying so.
            reusable = link.reusable and request.method != "HEAD"
            return await self._at_once(link.status, headers, b"".join(pieces))
        except LinkBrokenError:
            raise await broken(self.engine, self.log_path) from None
        finally:
            if reusable:
                links.keep(link)
            else:
                link.close()

    async def _at_once(self, status: int, headers: list[tuple[str, str]], body: bytes) -> web.StreamResponse:
        self.whole = True
        route, reply = self.call.route, self.reply
        if status < 400 and route.uses_slot:
            self.usage.read(body[-4096:])
            self.usage.succeeded = True
        elif status >= 500 and route.uses_slot:
            self.engine.suspect.set()
        if status >= 400 and (route.dialect == "anthropic" or reply.stream is not None):
            raise ApiError.from_engine(status, body)
        if reply.stream is not None:
            await reply.send(body)
            return reply.stream
        return reply.whole(status, headers, body)

    def _pass_token(self, data: bytes) -> bool:
        """The common case, with no task woken: whole events that hold only text, for a client that keeps up."""
        plain = len(data) > _PING_BYTES and data.endswith(_EVENT_END) and not _needs_a_look(data)
        if not plain or self._held or self.usage.first_token_at is None or not self.reply.send_now(data):
            return False
        self._last, self.engine.progressed_at = data, self.reply.sent_at
        return True

    async def _as_it_comes(self, link: Link) -> web.StreamResponse:
        reply, engine, work, usage = self.reply, self.engine, self.work, self.usage
        events = reply.is_events
        link.shortcut = self._pass_token if events else None
        while data := await link.read():
            if events:
                # Half an event is no use to a client, and would spoil an error or keep-alive sent after it.
                data, end, self._held = (self._held + data).rpartition(_EVENT_END)
                if not (data := data + end):
                    continue
            if events and len(data) > _PING_BYTES:
                self._last, engine.progressed_at = data, time.monotonic()
                await self._check_for_error(data)
                usage.read_event(data, engine.progressed_at)
                if usage.first_token_at is not None:
                    work.unread_tokens = 0
            work.waits_on_client = True
            await reply.send(data)
            work.waits_on_client = False

        marks = () if "response_fields" in self.call.document else self.call.route.last_event
        if events and marks and not any(mark in self._last + self._held for mark in marks):
            raise LinkBrokenError
        self.whole = usage.succeeded = True
        if self._held:
            await reply.send(self._held)
        assert reply.stream is not None
        return reply.stream

    async def _check_for_error(self, data: bytes) -> None:
        at = 0
        for event in data.split(_EVENT_END):
            if event.startswith(_ERROR_STARTS):
                if at:
                    await self.reply.send(data[:at])
                error = ApiError.from_engine(500, event[max(event.find(b"{"), 0) :])
                if error.status >= 500:
                    self.engine.suspect.set()
                raise error
            at += len(event) + len(_EVENT_END)
