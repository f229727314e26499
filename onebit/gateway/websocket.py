"""Passing a WebSocket through to the engine."""

import asyncio
from contextlib import suppress

import aiohttp
from aiohttp import web
from yarl import URL

from onebit.gateway.auth import KEY_PROTOCOL
from onebit.gateway.errors import ApiError
from onebit.gateway.relay import broken
from onebit.runtime.engine import LINK_ERRORS, Engine

_PATIENCE_SECONDS = 60
"""For the engine's handshake, and between pings to the client, who has half as long to answer one."""


async def relay_websocket(
    request: web.BaseRequest, engine: Engine, limit: int, log_path: str
) -> web.StreamResponse:
    offered = (each.strip() for each in request.headers.get("Sec-WebSocket-Protocol", "").split(","))
    protocols = [each for each in offered if each and not each.startswith(KEY_PROTOCOL)]
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            upstream = await engine.session.ws_connect(
                URL(engine.origin + request.rel_url.raw_path_qs, encoded=True),
                protocols=protocols,
                max_msg_size=limit,
            )
    except aiohttp.WSServerHandshakeError as error:
        raise ApiError(max(error.status, 400), "The engine refused the WebSocket.") from None
    except LINK_ERRORS:
        raise await broken(engine, log_path) from None
    client = web.WebSocketResponse(
        protocols=[upstream.protocol] if upstream.protocol else (),
        max_msg_size=limit,
        heartbeat=_PATIENCE_SECONDS,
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
