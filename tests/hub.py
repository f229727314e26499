"""A stand-in for the Hugging Face hub on loopback. Like the real one, it sends downloads to another port."""

import hashlib
import json
import threading
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit

REVISION = "1" * 40


@dataclass
class Hub:
    repos: dict[str, dict[str, bytes]] = field(default_factory=dict)
    url: str = ""
    storage_url: str = ""
    token: str | None = None
    status: int | None = None
    """Answers every request with this."""
    ranges: bool = True
    corrupt: bool = False
    claimed_size: int | None = None
    cut_after: int | None = None
    """Every download breaks off after this many bytes."""
    hold: threading.Event | None = None
    """With `cut_after`: a download hangs there until this is set."""
    downloads: list[dict] = field(default_factory=list)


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
        if hub.status or files is None or (name and name not in files):
            return self._send(hub.status or 404)
        if path.startswith("/storage"):
            return self._download(hub, name, files[name])
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self._send(401)
        if not name:
            listing = {"id": repo, "sha": REVISION, "siblings": [{"rfilename": each} for each in files]}
            return self._send(200, body=json.dumps(listing).encode())
        headers = {
            "Location": f"{hub.storage_url}/storage{quote(path)}",
            "X-Repo-Commit": REVISION,
            "X-Linked-Etag": f'"{hashlib.sha256(files[name]).hexdigest()}"',
            "X-Linked-Size": hub.claimed_size or len(files[name]),
        }
        return self._send(302, headers)

    do_HEAD = do_GET

    def _download(self, hub, name, content):
        start = int((self.headers["Range"] or "bytes=0-")[6:-1]) if hub.ranges else 0
        proxied = self.path.startswith("http")
        hub.downloads.append(
            {"name": name, "start": start, "token": self.headers["Authorization"], "proxied": proxied}
        )
        rest = (content[::-1] if hub.corrupt else content)[start:]
        headers = {"Content-Length": len(rest)}
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        self._send(206 if start else 200, headers, rest[: hub.cut_after])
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
        yield hub
