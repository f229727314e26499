"""The request handler: guard and record every request, and pass it to onebit's own routes or to a model."""

import asyncio

from aiohttp import web

from onebit.errors import OnebitError
from onebit.gateway.accounts import Accounts
from onebit.gateway.apis.ollama.api import OLLAMA
from onebit.gateway.apis.ollama.handlers import OllamaApi
from onebit.gateway.call import BodyReader, Call, check_engine_headers, parse_object, size_when_held
from onebit.gateway.connections import Connections
from onebit.gateway.errors import ApiError
from onebit.gateway.guard import Guard, cors_headers
from onebit.gateway.limits import check_size
from onebit.gateway.own_routes import Controls, OwnRoutes
from onebit.gateway.records import HUNG_UP, ID_HEADER, Record, clipped
from onebit.gateway.reply import Reply, json_response
from onebit.gateway.routes import Route, route_of
from onebit.gateway.traffic import Traffic
from onebit.runtime.fleet import Fleet
from onebit.runtime.log import Log
from onebit.runtime.tasks import describe_bug

_READING_METHODS = ("GET", "HEAD", "OPTIONS")


def _new_record(request: web.BaseRequest, trusted: bool) -> Record:
    """The query string is left out, since some clients put a key there."""
    client = "local socket" if trusted else request.remote or "unknown"
    return Record(
        request.method, clipped(request.path), client, clipped(request.headers.get("User-Agent", ""))
    )


def _is_poll(request: web.BaseRequest) -> bool:
    """A request that only reads is recorded only if it is refused, or monitors would push all others out."""
    return request.method in _READING_METHODS and "Upgrade" not in request.headers


class Front:
    def __init__(self, fleet: Fleet, guard: Guard, controls: Controls, log: Log, url: str, port: int) -> None:
        self.guard, self._fleet, self._log = guard, fleet, log
        self.accounts = Accounts(fleet, log)
        self.traffic = Traffic(fleet, log)
        address = {"url": url, "port": port, "log": str(log.path)}
        self._own = OwnRoutes(fleet, self.traffic, self.accounts, controls, log, address)
        self._ollama = OllamaApi(fleet, self.traffic)
        self._bodies = BodyReader()
        self._servers: list[Connections] = []

    def server(self, trusted: bool) -> web.Server:
        """`trusted` is for the private control socket, where the file system has done the guarding."""

        async def handle(request: web.BaseRequest) -> web.StreamResponse:
            return await self._handle(request, trusted)

        self._servers.append(Connections(handle, self._log, private=trusted))
        return self._servers[-1]

    async def tend(self) -> None:
        """Books requests, sends keep-alives, and closes connections that have gone quiet. Call it often."""
        self.accounts.catch_up()
        self._bodies.end_overdue()
        await self.traffic.tend()
        for server in self._servers:
            server.close_overdue()

    async def drain(self, seconds: float) -> None:
        """Waits, for at most that long, until slow clients have read the answers that are already whole."""
        deadline = asyncio.get_running_loop().time() + seconds
        while asyncio.get_running_loop().time() < deadline and any(each.sending for each in self._servers):
            await asyncio.sleep(0.05)

    async def _handle(self, request: web.BaseRequest, trusted: bool) -> web.StreamResponse:
        route, record = route_of(request.method, request.path), _new_record(request, trusted)
        reply, is_poll = Reply(request, route.dialect), _is_poll(request)
        reply.headers[ID_HEADER] = record.id
        if not is_poll:
            self.accounts.open(record)
        try:
            return await self._answer(request, route, reply, record, trusted)
        except ConnectionError:
            record.abandon()
            return web.Response(status=HUNG_UP) if reply.stream is None else reply.stream
        except asyncio.CancelledError:
            record.abandon()
            raise
        finally:
            if not is_poll or record.outcome == "rejected":
                self.accounts.close(record, route.uses_slot)

    async def _answer(
        self, request: web.BaseRequest, route: Route, reply: Reply, record: Record, trusted: bool
    ) -> web.StreamResponse:
        """Turns whatever goes wrong into an error in the client's dialect."""
        try:
            response = await self._dispatch(request, route, reply, record, trusted)
        except ApiError as caught:
            error = caught
        except OnebitError as caught:
            error = ApiError.from_onebit(caught)
        except ConnectionError:
            raise
        except MemoryError:
            error = ApiError(503, "onebit has too little memory for this request just now.", 5)
        except Exception as caught:
            self._log.error(describe_bug(caught))
            error = ApiError(500, f"onebit met an unexpected {type(caught).__name__}.")
        else:
            body = response.body if isinstance(response, web.Response) else None
            if response.status >= 400 and record.model:
                record.fail(ApiError.from_engine(response.status, body if isinstance(body, bytes) else b""))
            else:
                record.succeed(response.status)
            return response
        try:
            record.fail(error)
            return await reply.fail(error)
        finally:
            del error  # Its traceback holds this frame, and that cycle would keep the request's body alive.

    async def _dispatch(
        self, request: web.BaseRequest, route: Route, reply: Reply, record: Record, trusted: bool
    ) -> web.StreamResponse:
        headers = request.headers
        if not trusted:
            self.guard.check_host(headers.get("Host"))
        if origin := headers.get("Origin"):
            self.guard.check_origin(origin, headers.get("Host"))
            reply.headers.update(cors_headers(origin))
        record.key = self.guard.key_number(headers)
        has_key = trusted or record.key is not None or not self.guard.needs_key

        response = None if request.method == "POST" else await self._own.without_key(request, has_key)
        if trusted and request.path == "/onebit/key":
            # For `onebit agent`: the caller's own key if it is a valid one, and else the first.
            keys = self.guard.keys
            response = json_response({"key": keys[(record.key or 1) - 1] if keys else None})
        if response is None and not has_key:
            reply.headers["WWW-Authenticate"] = "Bearer"
            raise ApiError(
                401, "A valid API key is needed, as `Authorization: Bearer KEY` or `x-api-key: KEY`."
            )
        if response is None:
            call = await self._read(request, route, record)
            if route.dialect is OLLAMA:
                return await self._ollama.answer(call, reply)
            response = None if route.uses_slot else await self._own.with_key(call)
            if response is None:
                check_engine_headers(request)
                return await self.traffic.serve(call, reply)
        response.headers.update(reply.headers)
        return response

    async def _read(self, request: web.BaseRequest, route: Route, record: Record) -> Call:
        body = await self._bodies.read(request, self._fleet.server.max_body << 20)
        document = parse_object(body, required=bool(route.limit_keys))
        call = Call(request, route, body, document, record, size_when_held(body) if document else len(body))
        record.streams = call.streams
        if isinstance(asked := call.document.get("model"), str):
            record.asked_model = clipped(asked)
        check_size(call)
        return call
