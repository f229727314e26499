"""Passing one request to the engine and its answer back. Bytes pass as they are, unless the API needs them."""

import asyncio
import time

from aiohttp import web

from onebit import wire
from onebit.config.keys import Role
from onebit.engines.running import EngineRequest
from onebit.gateway.call import Call
from onebit.gateway.errors import ApiError, EngineGoneError
from onebit.runtime.engine import ActiveRequest, Engine
from onebit.runtime.links import Link, LinkBrokenError
from onebit.scheduler.request import Task

_HOP_BY_HOP = {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "content-length"}
_OWN = (
    "host",
    "cookie",
    "authorization",
    "proxy-authorization",
    "x-api-key",
    "expect",
    "origin",
    "content-encoding",
)
_NOT_FOR_ENGINE = {name.encode() for name in (*_HOP_BY_HOP, *_OWN)}
_NOT_FOR_ENGINE_FROM_USERS = _NOT_FOR_ENGINE | {b"x-conversation-id"}
"""With it the engine ends any other stream of that id, and keeps this one's text and slot after a hang-up."""
_ERROR_STARTS = (b'data: {"error"', b"event: error\n", b"error: ")
_PING_BYTES = 3


def _request_head(call: Call, path: str, length: int) -> bytes:
    """The server's parser has refused any line break in what is copied here."""
    request = call.request
    kept_back = _NOT_FOR_ENGINE if call.caller.role >= Role.ADMIN else _NOT_FOR_ENGINE_FROM_USERS
    line = f"{request.method} {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n"
    passed = [b"%b: %b\r\n" % each for each in request.raw_headers if each[0].lower() not in kept_back]
    return b"".join([line.encode(errors="surrogateescape"), *passed, b"\r\n"])


def _may_be_more_than_text(data: bytes) -> bool:
    return b"error" in data or b'_tokens"' in data or b'"timings"' in data or wire.DONE in data


async def broken(engine: Engine, log_path: str) -> ApiError:
    failure = await engine.why_broken()
    return ApiError(502, f"{failure.text} The log is {log_path}.", cause=failure.cause, hint=failure.hint)


class Relay:
    """One attempt. `engine_finished` says whether the engine is known to be done with the request."""

    def __init__(
        self, call: Call, engine: Engine, work: ActiveRequest, log_path: str, is_part: bool = False
    ) -> None:
        """The answer to a part of a batch is only given back, unless it is an error."""
        self._is_part = is_part
        self.call, self.reply, self.engine, self.work = call, call.reply, engine, work
        self.usage, self.log_path = call.record.usage, log_path
        self.engine_finished = False
        self._partial_event = b""
        """The start of an event whose end has not come."""
        self._last_events = b""
        """The latest whole events."""

    async def run(self, outgoing: EngineRequest) -> web.StreamResponse:
        try:
            return await self._exchange(outgoing)
        except LinkBrokenError:
            raise self._explained(await broken(self.engine, self.log_path)) from None
        except (asyncio.CancelledError, ConnectionError):
            # Clients leave as soon as they have the last event, which can be before the engine ends its body.
            if (ending := self.call.engine_api.last_event) and ending.search(self._last_events):
                self.engine_finished = self.usage.succeeded = True
            raise

    async def _exchange(self, outgoing: EngineRequest) -> web.StreamResponse:
        request, body = self.call.request, outgoing.body
        try:
            link = await self.engine.connect(outgoing, self.work)
        except OSError:
            self.engine_finished = True
            raise EngineGoneError from None
        reusable = False
        try:
            link.send(_request_head(self.call, outgoing.path, len(body)), body)
            await link.head()
            found = {name.lower(): value for name, value in link.headers}
            headers = [
                (name, value)
                for name, value in link.headers
                if (lower := name.lower()) not in _HOP_BY_HOP and not lower.startswith("access-control-")
            ]
            if (
                link.status == 200
                and "content-length" not in found
                and request.method != "HEAD"
                and not self._is_part
            ):
                self.reply.is_events = found.get("content-type", "").startswith(wire.EVENT_STREAM)
                own_type = self.call.api.stream_type
                if self.reply.is_events and own_type != wire.EVENT_STREAM:
                    headers = [("Content-Type", own_type)]
                if self.reply.is_events or self.call.task is not Task.GENERATE:
                    await self.reply.begin(link.status, headers)
                    return await self._relay_stream(link)
            pieces = []
            while request.method != "HEAD" and (piece := await link.read()):
                pieces.append(piece)
            # Never after a stream: some engines then close the connection without saying so.
            reusable = link.reusable and request.method != "HEAD"
            if self._is_part and link.status == 200:
                self.engine_finished, self.engine.progressed_at = True, time.monotonic()
                return web.Response(body=b"".join(pieces))
            return await self.relay_body(link.status, headers, b"".join(pieces))
        finally:
            if reusable:
                self.engine.links.keep(link)
            else:
                link.close()

    async def relay_body(
        self, status: int, headers: list[tuple[str, str]], body: bytes
    ) -> web.StreamResponse:
        self.engine_finished = True
        task, reply = self.call.task, self.reply
        if status >= 400:
            error = ApiError.from_engine(status, body)
            if status >= 500:
                self._check_who_failed(error)
            if not body or self.call.is_translated or reply.stream is not None:
                raise error
        else:
            if task is not None:
                (self.usage.read_body if task is Task.GENERATE else self.usage.read_beside_vectors)(body)
                self.usage.succeeded = True
            for rewriter in self.call.rewriters:
                body = rewriter.rewrite_body(body)
        if reply.stream is not None:
            await reply.send(body)
            return reply.stream
        return await reply.send_body(status, headers, body)

    def _check_who_failed(self, error: ApiError) -> None:
        """Raises a 400 for a server error that the request caused. After any other, the engine is probed."""
        engine = self.engine
        if refusal := engine.kind.refusal(engine.plan, error.message):
            self.call.record.cause = refusal.cause
            raise ApiError(400, refusal.message)
        if self.call.task is not None:
            engine.suspect.set()

    def _pass_token(self, data: bytes) -> bool:
        """The common case, with no task woken: whole events that hold only text, for a client that keeps up."""
        if self._partial_event or self.usage.first_token_at is None:
            return False
        plain = (
            len(data) > _PING_BYTES and data.endswith(wire.END_OF_EVENT) and not _may_be_more_than_text(data)
        )
        if not plain or not self.reply.can_send_now():
            return False
        self._last_events, self.engine.progressed_at = data, time.monotonic()
        if data := self._rewritten(data):
            self.reply.send_now(data)
        return True

    def _rewritten(self, events: bytes) -> bytes:
        for rewriter in self.call.rewriters:
            events = rewriter.rewrite_events(events)
        return events

    def _explained(self, error: ApiError) -> ApiError:
        for rewriter in self.call.rewriters:
            rewriter.explain(error)
        return error

    async def _relay_stream(self, link: Link) -> web.StreamResponse:
        reply, is_events = self.reply, self.reply.is_events
        link.shortcut = self._pass_token if is_events else None
        while data := await link.read():
            if is_events:
                data = await self._read_events(data)
            if data:
                self.work.waits_on_client = True
                await reply.send(data)
                self.work.waits_on_client = False

        if is_events and self._stopped_early():
            raise LinkBrokenError
        self.engine_finished = self.usage.succeeded = True
        if self._partial_event and not self.call.is_translated:
            await reply.send(self._partial_event)
        assert reply.stream is not None
        return reply.stream

    def _stopped_early(self) -> bool:
        ending = self.call.engine_api.last_event
        if ending is None or "response_fields" in self.call.document:
            return False
        return not (ending.search(self._last_events) or ending.fullmatch(self._partial_event.strip()))

    async def _read_events(self, data: bytes) -> bytes:
        """Takes the next bytes of a stream, and gives what the client is to get."""
        # Half an event is no use to a client, and would spoil an error or keep-alive sent after it.
        data, end, self._partial_event = (self._partial_event + data).rpartition(wire.END_OF_EVENT)
        data += end
        if len(data) > _PING_BYTES:
            self._last_events, self.engine.progressed_at = data, time.monotonic()
            await self._check_for_error(data)
            self.usage.read_event(data, self.engine.progressed_at)
            if self.usage.first_token_at is not None:
                self.work.unread_tokens = 0
        return self._rewritten(data) if data else data

    async def _check_for_error(self, data: bytes) -> None:
        """Sends the events that come before an error, and raises it."""
        at = 0
        for event in wire.split_events(data):
            if event.startswith(_ERROR_STARTS):
                if before := self._rewritten(data[:at]):
                    await self.reply.send(before)
                error = ApiError.from_engine(None, event[max(event.find(b"{"), 0) :])
                if error.status >= 500:
                    self.engine.suspect.set()
                raise self._explained(error)
            at += len(event)
