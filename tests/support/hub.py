"""A stand-in for the Hugging Face hub on loopback. Like the real one, it sends downloads to another port."""

import hashlib
import json
import re
import threading
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from huggingface_hub import constants

REVISION = "1" * 40


@dataclass
class Hub:
    repos: dict[str, dict[str, bytes | Path]] = field(default_factory=dict)
    """A path stands for a file that is too large to hold, and that a test only reads the header of."""
    url: str = ""
    storage_url: str = ""
    token: str | None = None
    gated: bool = False
    """With `token`: anyone may list the files, as on the real hub."""
    status: int | None = None
    """Answers every request with this."""
    busy: dict[str, str] | None = None
    """The first request for each address gets a 429 with these headers."""
    turned_away: set = field(default_factory=set)
    ranges: bool = True
    largest_answer: int | None = None
    """A request for more than this gets 400, as one for over 50 GB does on the real hub."""
    corrupt: bool = False
    claimed_size: int | None = None
    cut_after: int | None = None
    """Every download breaks off after this many bytes."""
    hold: threading.Event | None = None
    """With `cut_after`: a download hangs there until this is set."""
    downloads: list[dict] = field(default_factory=list)
    """The requests for all the rest of a file."""
    parts: list[tuple[str, int]] = field(default_factory=list)
    """The name and the bytes sent, for each other request."""


def _size(content):
    return content.stat().st_size if isinstance(content, Path) else len(content)


def _slice(content, start, end):
    if not isinstance(content, Path):
        return content[start:end]
    with content.open("rb") as file:
        file.seek(start)
        return file.read(min(end - start, 16 << 20))


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _send(self, status, headers=(), body=b""):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | dict(headers)).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            with suppress(OSError):
                self.wfile.write(body)

    def do_GET(self):
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        repo, _, name = path.removeprefix("/storage").removeprefix("/api/models")[1:].partition("/resolve/")
        files, name = hub.repos.get(repo.partition("/revision/")[0]), name.partition("/")[2]
        if hub.busy and (asked := (self.command, path)) not in hub.turned_away:
            hub.turned_away.add(asked)
            return self._send(429, hub.busy)
        if hub.status or files is None or (name and name not in files):
            return self._send(hub.status or 404)
        if path.startswith("/storage"):
            return self._download(hub, name, files[name])
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}" and (name or not hub.gated):
            return self._send(401)
        if not name:
            listing = {"id": repo, "sha": REVISION, "siblings": [{"rfilename": each} for each in files]}
            return self._send(200, body=json.dumps(listing).encode())
        headers = {
            "Location": f"{hub.storage_url}/storage{quote(path)}",
            "X-Repo-Commit": REVISION,
            "X-Linked-Etag": f'"{hashlib.sha256(b"" if isinstance(files[name], Path) else files[name]).hexdigest()}"',
            "X-Linked-Size": hub.claimed_size or _size(files[name]),
        }
        return self._send(302, headers)

    do_HEAD = do_GET

    def _download(self, hub, name, content):
        size, asked = _size(content), re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        to_the_end = not asked or int(asked[2]) + 1 == (hub.claimed_size or size)
        ranged = asked and hub.ranges
        start, end = (int(asked[1]), min(int(asked[2]) + 1, size)) if ranged else (0, size)
        if hub.largest_answer and end - start > hub.largest_answer:
            self._send(400)
            return
        headers = {"Content-Length": end - start}
        if ranged:
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        body = _slice(content[::-1] if hub.corrupt else content, start, end)
        if not to_the_end:
            hub.parts.append((name, len(body)))
            self._send(206 if ranged else 200, headers, body)
            return
        proxied = self.path.startswith("http")
        hub.downloads.append(
            {"name": name, "start": start, "token": self.headers["Authorization"], "proxied": proxied}
        )
        self._send(206 if ranged else 200, headers, body[: hub.cut_after])
        if hub.hold:
            hub.hold.wait(120)


@contextmanager
def serving_hub(monkeypatch):
    hub = Hub()
    with ExitStack() as stack:
        for attribute in ("url", "storage_url"):
            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), _Handler))
            server.hub = hub
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
            stack.callback(server.shutdown)
            setattr(hub, attribute, f"http://127.0.0.1:{server.server_port}")
        for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy", "hf_token", "hf_hub_offline"):
            monkeypatch.delenv(name, raising=False)
            monkeypatch.delenv(name.upper(), raising=False)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        # For commands that run in this process: the library reads its environment only when it is imported.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield hub
