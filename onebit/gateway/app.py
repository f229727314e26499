"""The one request handler: it guards and records every request, and passes it to its route."""

import asyncio

from aiohttp import web

from onebit.config.keys import Role
from onebit.errors import OnebitError
from onebit.gateway.auth import Guard, Keyring, cors_headers, end_user_in
from onebit.gateway.body import BodyReader, parse_object, size_when_held
from onebit.gateway.call import Call
from onebit.gateway.connections import Connections
from onebit.gateway.errors import ApiError, not_allowed
from onebit.gateway.limits import check_size
from onebit.gateway.own_handlers import Context, Controls
from onebit.gateway.proxy import Proxy
from onebit.gateway.records import HUNG_UP, ID_HEADER, Record, clipped
from onebit.gateway.reply import Reply, json_response
from onebit.gateway.request_log import RequestLog
from onebit.gateway.routes import Route, route_of
from onebit.runtime.fleet import Fleet
from onebit.runtime.log import Log
from onebit.runtime.tasks import describe_bug
from onebit.scheduler.request import Task


def _new_record(request: web.BaseRequest, trusted: bool) -> Record:
    """The query string is left out, since some clients put a key there."""
    client = "local socket" if trusted else request.remote or "unknown"
    program = clipped(request.headers.get("User-Agent", ""))
    return Record(method=request.method, path=clipped(request.path), client=client, program=program)


class Gateway:
    def __init__(
        self, fleet: Fleet, controls: Controls, log: Log, url: str, port: int, is_trial: bool
    ) -> None:
        address = {"url": url, "port": port, "log": str(log.path)}
        request_log = RequestLog(fleet, log, keeps_usage=not is_trial)
        self.context = Context(fleet, Proxy(fleet, log), request_log, Keyring(log), controls, log, address)
        self._is_trial = is_trial
        self._missed_keys: set[str] = set()
        self._with_a_key: dict[str, Call] = {}
        self._bodies = BodyReader()
        self._servers: list[Connections] = []

    def apply_settings(self, must_ask_for_keys: bool) -> None:
        """Those that say who may call, before it listens and at each reload. A check's own server asks for no key."""
        settings = self.context.fleet.server
        self._guard = Guard(settings)
        self.context.keyring.read_from(settings.api_key_file, not self._is_trial, must_ask_for_keys)

    def server(self, trusted: bool) -> web.Server:
        """`trusted` is for the private control socket, where the file system has done the guarding."""

        async def handle(request: web.BaseRequest) -> web.StreamResponse:
            return await self._handle(request, trusted)

        self._servers.append(Connections(handle, self.context.log, private=trusted))
        return self._servers[-1]

    async def tick(self) -> None:
        """Books requests, sends keep-alives, and closes connections that have gone quiet. Call it often."""
        self.context.request_log.catch_up()
        self._bodies.end_overdue()
        self._hang_up_on_removed_keys()
        await self.context.proxy.tick()
        for server in self._servers:
            server.close_overdue()

    def _hang_up_on_removed_keys(self) -> None:
        """Only at the second look, since an editor empties a file for a moment as it saves."""
        (keyring := self.context.keyring).refresh(retry=True)
        in_use = {call.caller.key_id for call in self._with_a_key.values() if keyring.asks_for_keys}
        missed_before, self._missed_keys = self._missed_keys, in_use - keyring.by_id.keys()
        removed = missed_before & self._missed_keys
        for call in self._with_a_key.values():
            if call.caller.key_id in removed and call.request.transport:
                call.record.cause = "Its key was removed."
                call.request.transport.abort()

    async def drain(self, seconds: float) -> None:
        """Waits, for at most that long, until slow clients have read the answers that are already whole."""
        deadline = asyncio.get_running_loop().time() + seconds
        while asyncio.get_running_loop().time() < deadline and any(each.sending for each in self._servers):
            await asyncio.sleep(0.05)

    async def _handle(self, request: web.BaseRequest, trusted: bool) -> web.StreamResponse:
        route, record = route_of(request.method, request.path), _new_record(request, trusted)
        reply = Reply(request, route.api)
        reply.headers[ID_HEADER] = record.id
        call = Call(request, reply, record, route.api, route.task, route.purpose, route.loads_model)
        if not (is_poll := call.is_poll):  # Or monitors would push all other records out.
            self.context.request_log.open(record)
        try:
            return await self._answer(call, route, trusted)
        except ConnectionError:
            record.abandon()
            return web.Response(status=HUNG_UP) if reply.stream is None else reply.stream
        except asyncio.CancelledError:
            record.abandon()
            raise
        finally:
            self._with_a_key.pop(record.id, None)
            if not is_poll or record.outcome == "rejected":
                self.context.request_log.close(record, route.task is not None)

    async def _answer(self, call: Call, route: Route, trusted: bool) -> web.StreamResponse:
        """Turns whatever goes wrong into an error in the client's API."""
        record = call.record
        try:
            response = await self._dispatch(call, route, trusted)
        except ApiError as caught:
            error = caught
        except OnebitError as caught:
            error = ApiError.from_onebit(caught)
        except ConnectionError:
            raise
        except RecursionError:
            error = ApiError(400, "A schema or a tool's input is nested too deeply.")
        except MemoryError:
            error = ApiError(503, "onebit has too little memory for this request just now.", 5)
        except Exception as caught:
            self.context.log.error(describe_bug(caught))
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
            return await call.reply.fail(error)
        finally:
            del error  # Its traceback holds this frame, and that cycle would keep the request's body alive.

    async def _dispatch(self, call: Call, route: Route, trusted: bool) -> web.StreamResponse:
        guard, headers, reply = self._guard, call.request.headers, call.reply
        if not trusted:
            guard.check_host(headers.get("Host"))
        if origin := headers.get("Origin"):
            guard.check_origin(origin, headers.get("Host"))
            reply.headers.update(cors_headers(origin))
        call.record.caller = caller = self.context.keyring.caller(headers, is_private_socket=trusted)
        if caller.key:
            self._with_a_key[call.record.id] = call
        if caller.role < route.role:
            if caller.role is not Role.ANONYMOUS:
                raise not_allowed("This route", route.role)
            reply.headers["WWW-Authenticate"] = "Bearer"
            raise ApiError(
                401, "A valid API key is needed, as `Authorization: Bearer KEY` or `x-api-key: KEY`."
            )
        if route.role is not Role.ANONYMOUS:  # No body is taken from those who need no key.
            await self._read_body(call)
        answer = await route.handler(self.context, call)
        response = json_response(answer) if isinstance(answer, dict) else answer
        if not response.prepared:
            response.headers.update(reply.headers)
        return response

    async def _read_body(self, call: Call) -> None:
        call.body = await self._bodies.read(call.request, self.context.fleet.server.max_body << 20)
        body, call.document = parse_object(call.body, required=call.task is Task.GENERATE)
        if body is not call.body:
            call.body, call.record.adaptations = body, ("text-mended",)
        call.held_bytes = size_when_held(call.body) if call.document else len(call.body)
        record = call.record
        record.streams = call.streams
        if user := end_user_in(call.request.headers, call.document):
            record.caller = record.caller._replace(user=user)
        if isinstance(asked := call.document.get("model"), str):
            record.asked_model = clipped(asked)
        check_size(call.document, call.api.conversation_key)
