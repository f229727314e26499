"""Who may call: keys, and the Host and Origin checks that keep web pages away from a local server."""

import hashlib
import hmac
import ipaddress
import re
import socket
from collections.abc import Mapping, Sequence
from typing import Any

from onebit.config.schema import Settings
from onebit.config.values import is_loopback
from onebit.gateway.errors import ApiError
from onebit.scheduler.request import Caller, Role
from onebit.wire import dig

_LONGEST_USER = 256
_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:/@\s]+))(?::\d+)?")
# A browser cannot set headers on a WebSocket, so OpenAI's clients pass the key as a subprotocol.
KEY_PROTOCOL = "openai-insecure-api-key."


def _host_name(authority: str) -> str:
    match = _AUTHORITY.fullmatch(authority.lower())
    return (match[1] or match[2]).rstrip(".") if match else ""


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()


class Guard:
    def __init__(self, server: Settings, keys: Sequence[str]) -> None:
        self.keys = keys
        self._digests = [_digest(key) for key in keys]
        own = socket.gethostname().lower()
        names = ("localhost", own, f"{own}.local", server.host, *server.allow_host)
        self._hosts = {_host_name(name.rpartition("://")[2].rstrip("/")) for name in names} - {""}
        self._origins = {origin.lower().rstrip("/") for origin in server.allow_origin}
        self._accepted_host = ""

    def check_host(self, host: str | None) -> None:
        """Stops DNS rebinding, which needs a name; so any IP address passes."""
        if host is None or host == self._accepted_host:
            return
        name = _host_name(host)
        if not (name in self._hosts or "*" in self._hosts or name.endswith(".localhost")):
            try:
                ipaddress.ip_address(name)
            except ValueError:
                raise ApiError(403, f"The host {name!r} is not allowed. Add it with --allow-host.") from None
        self._accepted_host = host

    def check_origin(self, origin: str, host: str | None) -> None:
        scheme, _, authority = origin.lower().partition("://")
        local = scheme in ("http", "https") and (
            authority == (host or "").lower() or is_loopback(_host_name(authority))
        )
        if not (local or origin.lower() in self._origins or "*" in self._origins):
            raise ApiError(403, f"The origin {origin[:200]!r} is not allowed. Add it with --allow-origin.")

    def caller(self, headers: Mapping[str, str], is_private_socket: bool) -> Caller:
        """Every key is an administrator's, and on a server without keys so is everyone."""
        key = self._check_key(headers)
        if is_private_socket:
            return Caller(Role.OWNER, key)
        return Caller(Role.ADMIN if key or not self.keys else Role.ANONYMOUS, key)

    def _check_key(self, headers: Mapping[str, str]) -> int | None:
        """The place, from 1, of the request's key among the server's. None when it has none of them."""
        if not self._digests:
            return None
        scheme, _, bearer = headers.get("Authorization", "").partition(" ")
        protocol = headers.get("Sec-WebSocket-Protocol", "").partition(KEY_PROTOCOL)[2].partition(",")[0]
        offered = (bearer if scheme.lower() == "bearer" else "", headers.get("X-Api-Key", ""), protocol)
        for digest in [_digest(key.strip()) for key in offered if key]:
            for number, ours in enumerate(self._digests, 1):
                if hmac.compare_digest(digest, ours):
                    return number
        return None


def end_user_in(document: dict[str, Any]) -> str | None:
    """As OpenAI's and Anthropic's clients name the person behind a request."""
    named = document.get("safety_identifier") or document.get("user") or dig(document, "metadata", "user_id")
    return named[:_LONGEST_USER] if isinstance(named, str) else None


def cors_headers(origin: str) -> dict[str, str]:
    return {"Access-Control-Allow-Origin": origin, "Access-Control-Expose-Headers": "*", "Vary": "Origin"}


def preflight_headers(headers: Mapping[str, str]) -> dict[str, str]:
    asked = re.findall(r"[\w-]+", headers.get("Access-Control-Request-Headers", ""), re.ASCII)
    return {
        "Access-Control-Allow-Methods": "GET, POST, DELETE, OPTIONS",
        "Access-Control-Allow-Headers": ", ".join(asked or ("Authorization", "Content-Type", "X-Api-Key")),
        "Access-Control-Max-Age": "600",
    }
