"""The routes that onebit answers itself: health, models, metrics, status, the dashboard and the controls."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from aiohttp import web

from onebit.gateway import model_cards, status
from onebit.gateway.accounts import KEPT_REQUESTS, Accounts
from onebit.gateway.apis.ollama.handlers import greeting
from onebit.gateway.apis.openai import OPENAI
from onebit.gateway.call import Call
from onebit.gateway.errors import ApiError
from onebit.gateway.guard import preflight_headers
from onebit.gateway.metrics import CONTENT_TYPE
from onebit.gateway.model_names import find_member
from onebit.gateway.reply import json_response
from onebit.gateway.traffic import Traffic
from onebit.runtime.fleet import Fleet
from onebit.runtime.log import Log

_FOLDER = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_MOST_LOG_LINES = 1000


def to_dashboard() -> web.Response:
    return web.Response(status=302, headers={"Location": "/onebit/"})


def page(path: str) -> web.Response | None:
    """None for a path that is not the dashboard's."""
    if path == "/onebit":
        return to_dashboard()
    if path != "/onebit/" and not path.startswith("/onebit/static/"):
        return None
    name = path.removeprefix("/onebit/").removeprefix("static/") or "index.html"
    file = next((each for each in _FOLDER.iterdir() if each.name == name and each.suffix in _TYPES), None)
    if file is None:
        raise ApiError(404, "The dashboard has no such file.")
    return web.Response(
        body=file.read_bytes(), content_type=_TYPES[file.suffix], charset="utf-8", headers=_HEADERS
    )


@dataclass(frozen=True)
class Controls:
    """What only the layers above can do."""

    reload: Callable[[], Awaitable[dict[str, Any]]]
    pause: Callable[[int], Awaitable[None]]
    resume: Callable[[], Awaitable[None]]


def _count_in_query(request: web.BaseRequest, name: str, default: int) -> int:
    asked = request.query.get(name, "")
    return int(asked) if asked.isascii() and asked.isdigit() and len(asked) < 16 else default


def _search(log: Path, wanted: str, count: int) -> list[str]:
    """Gives the last lines that hold a text, in any letter case. The file reaches further back than memory."""
    wanted = wanted.casefold()
    try:
        with log.open(errors="replace") as file:
            return list(deque((line.rstrip("\n") for line in file if wanted in line.casefold()), count))
    except OSError as error:
        raise ApiError(503, f"The log cannot be read: {log}: {error.strerror}.") from None


@dataclass(frozen=True)
class OwnRoutes:
    """Its methods give None for a request that is the engine's to answer."""

    fleet: Fleet
    traffic: Traffic
    accounts: Accounts
    controls: Controls
    log: Log
    address: dict[str, Any]
    _searching: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def without_key(self, request: web.BaseRequest, has_key: bool) -> web.Response | None:
        """Answers the routes that anyone may ask for."""
        if request.method == "OPTIONS":
            return web.Response(status=204, headers=preflight_headers(request.headers))
        if request.path in ("/health", "/v1/health"):
            if (reason := status.unready_reason(self.fleet)) is None:
                return json_response({"status": "ok"})
            error = OPENAI.error_document(ApiError(503, reason, type="unavailable_error"))
            return json_response({"status": "unavailable", **error}, 503, [("Retry-After", "2")])
        if (hello := greeting(request)) is not None:
            return hello
        if request.path == "/" and not (has_key and await self._engine_has_page()):
            return to_dashboard()
        return page(request.path)

    async def _engine_has_page(self) -> bool:
        first, *others = self.fleet.members.values()
        if others or not (engine := first.supervisor.serving):
            return False
        return await engine.kind.has_page(engine)

    async def with_key(self, call: Call) -> web.Response | None:
        request, fleet = call.request, self.fleet
        path = request.path
        if request.method == "POST":
            return json_response(await self._control(call)) if path.startswith("/onebit/") else None
        if path in ("/v1/models", "/models"):
            return json_response(model_cards.model_list(fleet))
        if path.startswith("/v1/models/"):
            name = path.removeprefix("/v1/models/")
            return json_response(model_cards.model_card(find_member(fleet, name), name))
        if path == "/metrics":
            return await self._metrics()
        if path.startswith("/onebit/") or path == "/favicon.ico":
            return json_response(await self._report(request))
        return None

    async def _metrics(self) -> web.Response:
        members = self.fleet.members.values()
        models = [status.model_status(member, self.traffic, self.accounts) for member in members]
        return web.Response(
            body=await self.accounts.metrics.render(self.fleet, models),
            headers={"Content-Type": CONTENT_TYPE, "Process-Start-Time-Unix": str(int(status.STARTED))},
        )

    async def _report(self, request: web.BaseRequest) -> dict[str, Any]:
        if request.path == "/onebit/status":
            return status.instance_status(self.fleet, self.traffic, self.accounts, self.address)
        if request.path == "/onebit/requests":
            after = _count_in_query(request, "after", 0)
            return self.accounts.requests(after, _count_in_query(request, "limit", KEPT_REQUESTS))
        if request.path == "/onebit/log":
            return {"lines": await self._log_lines(request)}
        raise ApiError(404, "onebit has no such route.")

    async def _log_lines(self, request: web.BaseRequest) -> list[str]:
        count = min(_count_in_query(request, "lines", 200), _MOST_LOG_LINES)
        if wanted := request.query.get("match"):
            async with self._searching:
                return await asyncio.to_thread(_search, self.log.path, wanted, count)
        return list(self.log.recent)[-count:] if count else []

    async def _control(self, call: Call) -> dict[str, Any]:
        action, fleet = call.request.path.removeprefix("/onebit/"), self.fleet
        if action == "reload":
            return await self.controls.reload()
        if action == "pause" and isinstance(pid := call.document.get("pid"), int):
            await self.controls.pause(pid)
        elif action == "resume":
            await self.controls.resume()
        elif action in ("load", "unload", "restart"):
            member = find_member(fleet, call.model, fall_back=False)
            call.record.model = member.name
            began = time.monotonic()
            try:
                await {"load": fleet.load, "unload": fleet.unload, "restart": fleet.restart}[action](member)
            finally:
                if action != "unload":
                    call.record.load_seconds = time.monotonic() - began
        else:
            raise ApiError(
                404, "onebit has no such control. They are load, unload, restart, reload, pause and resume."
            )
        return {"ok": True}
