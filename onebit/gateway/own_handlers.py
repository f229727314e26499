"""The handlers of onebit's own routes, such as health, status and the controls. `routes.py` has the table."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from aiohttp import web

from onebit.config import keys
from onebit.config.keys import OWNER, Role
from onebit.gateway import model_cards, status
from onebit.gateway.apis.base import ANY_API
from onebit.gateway.auth import Keyring, preflight_headers
from onebit.gateway.call import Call
from onebit.gateway.errors import ApiError
from onebit.gateway.metrics import CONTENT_TYPE, KeyUsage
from onebit.gateway.model_names import find_model
from onebit.gateway.proxy import Proxy
from onebit.gateway.reply import json_response
from onebit.gateway.request_log import KEPT_REQUESTS, RequestLog
from onebit.host.usage_log import day_of
from onebit.runtime.fleet import Fleet
from onebit.runtime.log import Log
from onebit.runtime.served_model import ServedModel
from onebit.wire import Json

_MOST_LOG_LINES = 1000
_DAYS_OF_USAGE = 30
_STATIC = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_OK = {"ok": True}


@dataclass(frozen=True)
class Controls:
    """The daemon's callbacks."""

    reload: Callable[[], Awaitable[dict[str, Any]]]
    pause: Callable[[int], Awaitable[None]]
    resume: Callable[[], Awaitable[None]]


@dataclass
class Context:
    """What every handler is given, beside its call."""

    fleet: Fleet
    proxy: Proxy
    request_log: RequestLog
    keyring: Keyring
    controls: Controls
    log: Log
    address: dict[str, Any]
    searching_log: asyncio.Lock = field(default_factory=asyncio.Lock)


async def relay(context: Context, call: Call) -> web.StreamResponse:
    return await context.proxy.serve(call)


async def preflight(_: Context, call: Call) -> web.Response:
    return web.Response(status=204, headers=preflight_headers(call.request.headers))


async def health(context: Context, _: Call) -> web.Response | Json:
    if (reason := status.unready_reason(context.fleet)) is None:
        return {"status": "ok"}
    error = ANY_API.error_document(ApiError(503, reason, type="unavailable_error"))
    return json_response({"status": "unavailable", **error}, 503, [("Retry-After", "2")])


async def front_page(context: Context, call: Call) -> web.StreamResponse:
    """Ollama's clients ask `/` whether a server is there. A browser gets a lone engine's page, or the dashboard."""
    if "text/html" not in call.request.headers.get("Accept", ""):
        return web.Response(text="Ollama is running", headers={"Vary": "Accept"})
    first, *others = context.fleet.models.values()
    engine = None if others else first.supervisor.serving
    if engine and engine.capabilities.has_page and call.caller.role >= Role.ADMIN:
        return await relay(context, call)
    return await to_dashboard(context, call)


async def to_dashboard(*_: object) -> web.Response:
    return web.Response(status=302, headers={"Location": "/onebit/"})


async def dashboard_file(_: Context, call: Call) -> web.Response:
    """The files hold no data, so they need no key."""
    name = call.request.path.removeprefix("/onebit/").removeprefix("static/") or "index.html"
    file = next((each for each in _STATIC.iterdir() if each.name == name and each.suffix in _TYPES), None)
    if file is None:
        raise ApiError(404, "The dashboard has no such file.")
    return web.Response(
        body=file.read_bytes(), content_type=_TYPES[file.suffix], charset="utf-8", headers=_PAGE_HEADERS
    )


async def model_list(context: Context, call: Call) -> Json:
    return model_cards.model_list(context.fleet, call.caller)


async def model_card(context: Context, call: Call) -> Json:
    name = call.request.path.removeprefix("/v1/models/")
    return model_cards.model_card(find_model(context.fleet, call.caller, name), name)


def _key_names(context: Context) -> dict[str, str]:
    """By id."""
    return {OWNER: OWNER} | {key.id: key.name for key in context.keyring.by_id.values()}


async def metrics(context: Context, _: Call) -> web.Response:
    models = status.model_statuses(context.fleet, context.proxy, context.request_log)
    of_keys = KeyUsage(context.request_log.usage, _key_names(context))
    return web.Response(
        body=await context.request_log.metrics.render(context.fleet, models, of_keys),
        headers={"Content-Type": CONTENT_TYPE, "Process-Start-Time-Unix": str(int(status.STARTED))},
    )


async def instance_status(context: Context, _: Call) -> Json:
    context.keyring.refresh()
    about = context.address | {
        "asks_for_keys": context.keyring.asks_for_keys,
        "api_key_file": context.fleet.server.api_key_file,
    }
    return status.instance_status(context.fleet, context.proxy, context.request_log, about)


def _count_in_query(call: Call, name: str, default: int) -> int:
    asked = call.request.query.get(name, "")
    return int(asked) if asked.isascii() and asked.isdigit() and len(asked) < 16 else default


async def requests(context: Context, call: Call) -> Json:
    after, limit = _count_in_query(call, "after", 0), _count_in_query(call, "limit", KEPT_REQUESTS)
    return context.request_log.requests(call.caller, after, limit)


async def usage(context: Context, call: Call) -> Json:
    """`onebit key list` asks through the private socket, and then reads the files."""
    caller, names = call.caller, _key_names(context)
    if caller.role is Role.OWNER:
        await context.request_log.save_usage()
    first_day = day_of(time.time() - (_DAYS_OF_USAGE - 1) * 86400)
    rows = [
        {"key": names[key_id]} | row
        for key_id, of_key in context.request_log.usage.rows_by_key(since=first_day).items()
        if key_id in names and caller.may_see(key_id)
        for row in of_key
    ]
    return {
        "key": caller.key and caller.key.name,
        "admin": caller.role >= Role.ADMIN,
        "started": status.STARTED,
        "today": day_of(),
        "usage": rows,
    }


def _search(log: Path, wanted: str, count: int) -> list[str]:
    """Gives the last lines that hold a text, in any letter case. The file reaches further back than memory."""
    wanted = wanted.casefold()
    try:
        with log.open(errors="replace") as file:
            return list(deque((line.rstrip("\n") for line in file if wanted in line.casefold()), count))
    except OSError as error:
        raise ApiError(503, f"The log cannot be read: {log}: {error.strerror}.") from None


async def log_lines(context: Context, call: Call) -> Json:
    count = min(_count_in_query(call, "lines", 200), _MOST_LOG_LINES)
    if wanted := call.request.query.get("match"):
        async with context.searching_log:
            return {"lines": await asyncio.to_thread(_search, context.log.path, wanted, count)}
    return {"lines": list(context.log.recent)[-count:] if count else []}


async def key_for_agent(*_: object) -> Json:
    return {"key": await asyncio.to_thread(keys.add_agent_secret)}


def _named_model(context: Context, call: Call) -> ServedModel:
    model = find_model(context.fleet, call.caller, call.model, fall_back=False)
    call.record.model = model.name
    return model


async def load(context: Context, call: Call) -> Json:
    await call.wait_for_load(context.fleet.load, _named_model(context, call))
    return _OK


async def restart(context: Context, call: Call) -> Json:
    await call.wait_for_load(context.fleet.restart, _named_model(context, call))
    return _OK


async def unload(context: Context, call: Call) -> Json:
    await context.fleet.unload(_named_model(context, call))
    return _OK


async def as_router(
    control: Callable[[Context, Call], Awaitable[Json]], context: Context, call: Call
) -> Json:
    await control(context, call)
    return {"success": True}


async def reload(context: Context, _: Call) -> Json:
    return await context.controls.reload()


async def pause(context: Context, call: Call) -> Json:
    if not isinstance(pid := call.document.get("pid"), int):
        return await no_such_control()
    await context.controls.pause(pid)
    return _OK


async def resume(context: Context, _: Call) -> Json:
    await context.controls.resume()
    return _OK


async def no_such_control(*_: object) -> NoReturn:
    raise ApiError(
        404, "onebit has no such control. They are load, unload, restart, reload, pause and resume."
    )


async def no_such_route(*_: object) -> NoReturn:
    raise ApiError(404, "onebit has no such route.")
