"""Passing one request to the engine and its answer back. Only errors are rewritten."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress
from io import BytesIO

import aiohttp
from aiohttp import web
from yarl import URL

from onebit.gateway.apis import ApiError
from onebit.gateway.call import Call
from onebit.gateway.guard import KEY_PROTOCOL
from onebit.gateway.reply import Reply
from onebit.gateway.reservation import EngineGoneError
from onebit.gateway.usage import Usage
from onebit.runtime.engine import LINK_ERRORS, ORIGIN, Engine, Work

_HOP_BY_HOP = {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "content-length"}
_NOT_FOR_ENGINE = _HOP_BY_HOP | {
    "host", "authorization", "proxy-authorization", "x-api-key", "expect", "origin", "content-encoding",
}  # fmt: skip
_EVENT_END = b"\n\n"
_ERROR_STARTS = (b'data: {"error"', b"event: error\n", b"error: ")
_PIECE = 1 << 20


def _for_client(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    return [
        (name, value)
        for name, value in headers.items()
        if (lower := name.lower()) not in _HOP_BY_HOP and not lower.startswith("access-control-")
    ]


def _url(request: web.BaseRequest) -> URL:
    return URL(ORIGIN + request.rel_url.raw_path_qs, encoded=True)


async def _broken(engine: Engine, log_path: str) -> ApiError:
    failure = await engine.why_broken()
    return ApiError(502, f"{failure.text} The log is {log_path}.", cause=failure.cause, hint=failure.hint)


class Relay:
    """One attempt. `whole` says whether the engine is known to be done with the request."""

    __slots__ = ("call", "engine", "log_path", "reply", "usage", "whole", "work")

    def __init__(
        self, call: Call, reply: Reply, engine: Engine, work: Work, usage: Usage, log_path: str
    ) -> None:
        self.call, self.reply, self.engine, self.work, self.usage = call, reply, engine, work, usage
        self.log_path = log_path
        self.whole = False

    async def run(self, body: bytes) -> web.StreamResponse:
        call, engine, request = self.call, self.engine, self.call.request
        headers = [
            (name, value) for name, value in request.headers.items() if name.lower() not in _NOT_FOR_ENGINE
        ]
        session = engine.single_use if call.streams else engine.pooled
        try:
            upstream = await session.request(
                request.method,
                _url(request),
                data=body if len(body) < _PIECE else aiohttp.BytesIOPayload(BytesIO(body)),
                headers=headers,
                allow_redirects=False,
            )
        except aiohttp.ClientConnectorError:
            self.whole = True
            raise EngineGoneError from None
        except LINK_ERRORS:
            raise await _broken(engine, self.log_path) from None
        engine.answers.add(upstream.content)
        try:
            if upstream.content_length is not None or upstream.status != 200 or request.method == "HEAD":
                return await self._at_once(upstream)
            return await self._as_it_comes(upstream)
        finally:
            engine.answers.discard(upstream.content)
            upstream.close()

    async def _at_once(self, upstream: aiohttp.ClientResponse) -> web.StreamResponse:
        try:
            body = await upstream.read()
        except LINK_ERRORS:
            raise await _broken(self.engine, self.log_path) from None
        self.whole = True
        route, reply = self.call.route, self.reply
        if upstream.status < 400:
            self.usage.read(body[-4096:])
            self.usage.succeeded = True
        elif upstream.status >= 500 and route.uses_slot:
            self.engine.suspect.set()
        if upstream.status >= 400 and (route.dialect == "anthropic" or reply.stream is not None):
            raise ApiError.from_engine(upstream.status, body)
        if reply.stream is not None:
            await reply.send(body)
            return reply.stream
        return reply.whole(upstream.status, _for_client(upstream.headers), body)

    async def _as_it_comes(self, upstream: aiohttp.ClientResponse) -> web.StreamResponse:
        reply, engine, work, usage = self.reply, self.engine, self.work, self.usage
        reply.is_events = events = upstream.content_type == "text/event-stream"
        await reply.begin(upstream.status, _for_client(upstream.headers))
        held = last = b""
        while True:
            try:
                data = await upstream.content.readany()
            except LINK_ERRORS:
                raise await _broken(engine, self.log_path) from None
            if not data:
                break
            if events and (held or not data.endswith(_EVENT_END)):
                # Half an event is no use to a client, and would spoil an error or keep-alive sent after it.
                data, end, held = (held + data).rpartition(_EVENT_END)
                if not (data := data + end):
                    continue
            if events and len(data) > 3:  # Not the engine's own ping.
                last, engine.progressed_at = data, time.monotonic()
                if b"error" in data:
                    await self._check_for_error(data)
                if usage.first_token_at is None or b'_tokens"' in data or b'"timings"' in data:
                    usage.read_event(data, engine.progressed_at)
                    work.unread_tokens *= usage.first_token_at is None
            work.waits_on_client = True
            await reply.send(data)
            work.waits_on_client = False

        marks = () if "response_fields" in self.call.document else self.call.route.last_event
        if events and marks and not any(mark in last + held for mark in marks):
            raise await _broken(engine, self.log_path)
        self.whole = usage.succeeded = True
        if held:
            await reply.send(held)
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


async def relay_websocket(
    request: web.BaseRequest, engine: Engine, limit: int, log_path: str
) -> web.StreamResponse:
    offered = (each.strip() for each in request.headers.get("Sec-WebSocket-Protocol", "").split(","))
    protocols = [each for each in offered if each and not each.startswith(KEY_PROTOCOL)]
    try:
        upstream = await engine.single_use.ws_connect(_url(request), protocols=protocols, max_msg_size=limit)
    except aiohttp.WSServerHandshakeError as error:
        raise ApiError(max(error.status, 400), "The engine refused the WebSocket.") from None
    except LINK_ERRORS:
        raise await _broken(engine, log_path) from None
    client = web.WebSocketResponse(
        protocols=[upstream.protocol] if upstream.protocol else (), max_msg_size=limit
    )

    Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse

    async def pump(source: Socket, sink: Socket) -> None:
        with suppress(*LINK_ERRORS):
            async for message in source:
                if message.type is aiohttp.WSMsgType.TEXT:
                    await sink.send_str(message.data)
                elif message.type is aiohttp.WSMsgType.BINARY:
                    await sink.send_bytes(message.data)
        orderly = source.close_code not in (None, 0, 1005, aiohttp.WSCloseCode.ABNORMAL_CLOSURE)
        await sink.close(
            code=source.close_code if orderly and source.close_code else aiohttp.WSCloseCode.INTERNAL_ERROR
        )

    async with upstream:
        await client.prepare(request)
        await asyncio.gather(pump(client, upstream), pump(upstream, client))
    return client
