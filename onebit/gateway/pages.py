"""The dashboard's files. They hold no data, so they need no key."""

from pathlib import Path

from aiohttp import web

from onebit.gateway.errors import ApiError

_FOLDER = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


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
