"""Who may call: keys, and the Host and Origin checks that keep web pages away from a local server."""

import ipaddress
import re
import socket
from collections.abc import Mapping
from typing import Any

from onebit.config import keys
from onebit.config.files import Stamp, stamp_of
from onebit.config.keys import Key, Role
from onebit.config.schema import Settings
from onebit.config.values import is_loopback
from onebit.gateway.errors import ApiError
from onebit.runtime.log import Log
from onebit.scheduler.request import Caller
from onebit.wire import dig

_LONGEST_USER = 256
_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:/@\s]+))(?::\d+)?")
# A browser cannot set headers on a WebSocket, so OpenAI's clients pass the key as a subprotocol.
KEY_PROTOCOL = "openai-insecure-api-key."


def _host_name(authority: str) -> str:
    match = _AUTHORITY.fullmatch(authority.lower())
    return (match[1] or match[2]).rstrip(".") if match else ""


class Keyring:
    """The keys as their files are now. Once it has asked for a key, no removal makes it stop asking."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._numbers: dict[str, int] = {}
        self.read_from(None, enabled=False, must_ask=False)

    def read_from(self, key_file: str | None, enabled: bool, must_ask: bool) -> None:
        """At the start, and at each reload."""
        self._key_file, self._files = key_file, keys.files_of_keys(key_file) if enabled else []
        self._stamps: list[Stamp | None] = []
        self._problems: list[str] = []
        self._by_digest: dict[str, Key] = {}
        self.by_id: dict[str, Key] = {}
        self.asks_for_keys = must_ask
        self.refresh()

    def refresh(self, retry: bool = False) -> None:
        """Costs a `stat` of each file, so every request can afford it. `retry` reads again what could not be read."""
        stamps = [stamp_of(path) for path in self._files]
        if stamps == self._stamps and not (retry and self._problems):
            return
        found, self._stamps = keys.read_keys(self._key_file), stamps
        known, self._problems = self._problems, [f"{each.message} {each.hint}" for each in found.problems]
        for problem in self._problems if self._problems != known else ():
            self._log.warning(problem)
        self.asks_for_keys |= found.are_asked_for
        # Of two keys with one secret, the earlier counts.
        self._by_digest = {digest: key for key in reversed(found.keys) for digest in key.digests}
        self.by_id = {key.id: key for key in self._by_digest.values()}
        for key in found.keys:
            self._numbers.setdefault(key.id, len(self._numbers) + 1)

    def caller(self, headers: Mapping[str, str], is_private_socket: bool) -> Caller:
        if is_private_socket:
            return Caller(Role.OWNER)
        self.refresh()
        if not self.asks_for_keys:
            return Caller(Role.ADMIN)
        scheme, _, bearer = headers.get("Authorization", "").partition(" ")
        protocol = headers.get("Sec-WebSocket-Protocol", "").partition(KEY_PROTOCOL)[2].partition(",")[0]
        for offered in (bearer if scheme.lower() == "bearer" else "", headers.get("X-Api-Key", ""), protocol):
            # The time of a lookup by digest tells nothing of a secret.
            if key := self._by_digest.get(keys.digest_of(offered.strip())):
                return Caller(key.role, key, self._numbers[key.id])
        return Caller()


class Guard:
    def __init__(self, server: Settings) -> None:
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


def end_user_in(headers: Mapping[str, str], document: dict[str, Any]) -> str | None:
    """As Open WebUI, and OpenAI's and Anthropic's clients, name the person behind a request."""
    named = (
        headers.get("X-OpenWebUI-User-Id")
        or document.get("safety_identifier")
        or document.get("user")
        or dig(document, "metadata", "user_id")
    )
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
