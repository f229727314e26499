"""The request handler: guard every request, answer onebit's own routes, and hand the rest to the traffic."""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from onebit.errors import OnebitError
from onebit.gateway import pages, status
from onebit.gateway.apis import ApiError, Route, route_of
from onebit.gateway.call import MAX_HEADER_BYTES, MAX_HEADERS, Call, parse_object, read_body
from onebit.gateway.guard import Guard, cors_headers, preflight_headers
from onebit.gateway.metrics import CONTENT_TYPE
from onebit.gateway.reply import Reply, json_response
from onebit.gateway.traffic import Traffic
from onebit.runtime.fleet import Fleet
from onebit.runtime.log import Log
from onebit.runtime.supervisor import State


@dataclass(frozen=True)
class Controls:
    """What only the layers above can do."""

    reload: Callable[[], Awaitable[dict[str, Any]]]
    pause: Callable[[int], Awaitable[None]]
    resume: Callable[[], Awaitable[None]]


class Front:
    def __init__(self, fleet: Fleet, guard: Guard, controls: Controls, log: Log, url: str, port: int) -> None:
        self.guard, self.traffic = guard, Traffic(fleet, log)
        self._fleet, self._controls, self._log = fleet, controls, log
        self._address = {"url": url, "port": port, "log": str(log.path)}

    def server(self, trusted: bool) -> web.Server:
        """`trusted` is for the private control socket, where the file system has done the guarding."""

        async def handle(request: web.BaseRequest) -> web.StreamResponse:
            return await self._handle(request, trusted)

        # aiohttp would log the bytes of a malformed request, which may hold a key.
        silent = logging.Logger("onebit.http", logging.CRITICAL + 1)
        return web.Server(
            handle,
            handler_cancellation=True,
            access_log=None,
            logger=silent,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
            max_headers=MAX_HEADERS,
        )

    async def _handle(self, request: web.BaseRequest, trusted: bool) -> web.StreamResponse:
        route = route_of(request.method, request.path)
        reply, headers = Reply(request, route.dialect), request.headers
        try:
            try:
                if not trusted:
                    self.guard.check_host(headers.get("Host"))
                if origin := headers.get("Origin"):
                    self.guard.check_origin(origin, headers.get("Host"))
                    reply.headers.update(cors_headers(origin))
                return await self._dispatch(request, route, reply, trusted or self.guard.has_key(headers))
            except ApiError as error:
                return await reply.fail(error)
            except OnebitError as error:
                return await reply.fail(ApiError.from_onebit(error))
            except ConnectionError:
                raise
            except Exception as error:
                self._log.error(f"Unexpected {type(error).__name__} in a request. This is a bug in onebit.")
                return await reply.fail(ApiError(500, f"onebit met an unexpected {type(error).__name__}."))
        except ConnectionError:
            return web.Response(status=499) if reply.stream is None else reply.stream

    async def _dispatch(
        self, request: web.BaseRequest, route: Route, reply: Reply, has_key: bool
    ) -> web.StreamResponse:
        response = None if request.method == "POST" else await self._open_route(request, has_key)
        if response is None and not has_key:
            reply.headers["WWW-Authenticate"] = "Bearer"
            raise ApiError(
                401, "A valid API key is needed, as `Authorization: Bearer KEY` or `x-api-key: KEY`."
            )
        if response is None:
            body = await read_body(request, self._fleet.server.max_body << 20)
            call = Call(request, route, body, parse_object(body, required=bool(route.limit_keys)))
            response = await self._own_route(call) if not route.uses_slot else None
            if response is None:
                return await self.traffic.serve(call, reply)
        response.headers.update(reply.headers)
        return response

    async def _open_route(self, request: web.BaseRequest, has_key: bool) -> web.Response | None:
        if request.method == "OPTIONS":
            return web.Response(status=204, headers=preflight_headers(request.headers))
        if request.path in ("/health", "/v1/health"):
            if (reason := status.unready_reason(self._fleet)) is None:
                return json_response({"status": "ok"})
            error = ApiError(503, reason, type="unavailable_error").document("openai")
            return json_response({"status": "unavailable", **error}, 503, [("Retry-After", "2")])
        if request.path == "/" and not (has_key and await self._engine_has_page()):
            return pages.to_dashboard()
        return pages.page(request.path)

    async def _engine_has_page(self) -> bool:
        first, *others = self._fleet.members.values()
        if others or first.supervisor.state is not State.READY or not (engine := first.supervisor.engine):
            return False
        # 415 is how an engine says that it has the page, but only compressed.
        return (await engine.call("/", timeout=2))[0] in (200, 415)

    async def _own_route(self, call: Call) -> web.Response | None:
        request, fleet = call.request, self._fleet
        path = request.path
        if request.method == "POST":
            return json_response(await self._control(call)) if path.startswith("/onebit/") else None
        if path in ("/v1/models", "/models"):
            return json_response(status.model_list(fleet))
        if path.startswith("/v1/models/"):
            name = path.removeprefix("/v1/models/")
            return json_response(status.model_card(self.traffic.find(name), name))
        if path == "/metrics":
            models = [status.model_status(member, self.traffic) for member in fleet.members.values()]
            body = await self.traffic.metrics.render(fleet, models)
            return web.Response(
                body=body,
                headers={"Content-Type": CONTENT_TYPE, "Process-Start-Time-Unix": str(int(status.STARTED))},
            )
        if path == "/onebit/status":
            return json_response(status.instance_status(fleet, self.traffic, self._address))
        if path == "/onebit/log":
            asked = request.query.get("lines", "200")
            count = int(asked) if asked.isascii() and asked.isdigit() and len(asked) < 9 else 200
            return json_response({"lines": list(self._log.recent)[-count:] if count else []})
        if path.startswith("/onebit/") or path == "/favicon.ico":
            raise ApiError(404, "onebit has no such route.")
        return None

    async def _control(self, call: Call) -> dict[str, Any]:
        action, fleet = call.request.path.removeprefix("/onebit/"), self._fleet
        if action == "reload":
            return await self._controls.reload()
        if action == "pause" and isinstance(pid := call.document.get("pid"), int):
            await self._controls.pause(pid)
        elif action == "resume":
            await self._controls.resume()
        elif action in ("load", "unload", "restart"):
            member = self.traffic.find(call.model, fall_back=False)
            await {"load": fleet.load, "unload": fleet.unload, "restart": fleet.restart}[action](member)
        else:
            raise ApiError(
                404, "onebit has no such control. They are load, unload, restart, reload, pause and resume."
            )
        return {"ok": True}
