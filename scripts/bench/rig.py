"""The servers that are compared, and a client that costs little."""

import http.client
import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support.serving import free_port, until

_NGINX = """daemon off; master_process off; pid {folder}/nginx.pid; error_log stderr;
events {{}}
http {{
  access_log off; client_body_temp_path {folder}; proxy_temp_path {folder}; keepalive_requests 1000000;
  fastcgi_temp_path {folder}; uwsgi_temp_path {folder}; scgi_temp_path {folder};
  upstream engine {{ server 127.0.0.1:{upstream}; keepalive 8; keepalive_timeout 2s; }}
  server {{
    listen 127.0.0.1:{port};
    proxy_http_version 1.1; proxy_set_header Connection ""; proxy_buffering off;
    location / {{ proxy_pass http://engine; }}
  }}
}}
"""


@dataclass(frozen=True)
class Rig:
    folder: Path
    engine: Path
    model: Path
    small_model: Path
    """So small that the engine's own time hardly hides the front's."""


class Client:
    def __init__(self, port: int) -> None:
        self._link = http.client.HTTPConnection("127.0.0.1", port, timeout=600)

    def post(self, path: str, body: dict[str, object] | bytes) -> bytes:
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self._link.request("POST", path, data, {"Content-Type": "application/json"})
        response = self._link.getresponse()
        answer = response.read()
        assert response.status == 200, answer[:300]
        return answer


@dataclass(frozen=True)
class Front:
    port: int
    pid: int

    def cpu_seconds(self) -> float:
        threads = Path(f"/proc/{self.pid}/task").glob("*/schedstat")
        return sum(int(path.read_text().split()[0]) for path in threads) / 1e9

    def resident_mib(self) -> float:
        return psutil.Process(self.pid).memory_info().rss / 2**20


def _healthy(port: int) -> bool:
    with suppress(OSError):
        link = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
        link.request("GET", "/health")
        return link.getresponse().status == 200
    return False


@contextmanager
def running(command: list[object], port: int | None = None) -> Iterator[Front]:
    words = list(map(str, command))
    if port is None:
        at = words.index("--") if "--" in words else len(words)
        words[at:at] = ["--port", str(port := free_port())]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            until(lambda: _healthy(port) or process.poll() is not None, 300, words)
            assert process.poll() is None, f"{words} exited with status {process.returncode}"
            yield Front(port, process.pid)
        finally:
            process.terminate()


def onebit(*words: object) -> list[str]:
    return [sys.executable, "-m", "onebit", *map(str, words)]


def planned_argv(options: list[object]) -> list[str]:
    return json.loads(subprocess.check_output(onebit("plan", "--json", *options)))["argv"]


@contextmanager
def nginx(folder: Path, upstream: Front) -> Iterator[Front]:
    port = free_port()
    (folder / "nginx.conf").write_text(_NGINX.format(folder=folder, upstream=upstream.port, port=port))
    with running([shutil.which("nginx") or "/usr/sbin/nginx", "-c", folder / "nginx.conf"], port) as front:
        yield front


def report(what: str, figure: str, met: bool | None = None, target: str = "") -> None:
    verdict = "" if met is None else f"  [{'met' if met else 'MISSED'}: {target}]"
    print(f"{what}: {figure}{verdict}", flush=True)
