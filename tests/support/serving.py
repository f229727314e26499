"""A real `onebit serve` process for a test, and ways to talk to it."""

import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from onebit.host import instances
from tests.support.cli import ONEBIT


def until(condition, seconds=60, what=None):
    """Poll until a condition gives something true, and give that. The deadline is no speed target."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, (
            f"timed out waiting for {what() if callable(what) else what or condition}"
        )
        time.sleep(0.03)
    return result


def alive(pid):
    return instances.start_mark(pid) is not None


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def remove_at_once(folder):
    """File by file, a running onebit could put one back in between, and the folder would stay."""
    shutil.rmtree(folder.rename(f"{folder}.removed"), ignore_errors=True)


def chat_body(text="Hello", **more):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 8, "temperature": 0, **more}


def events(text):
    return [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]


class Serving:
    def __init__(self, process, output, heartbeat):
        self.process, self._output, self._heartbeat = process, output, heartbeat
        self.instance = until(self._registered, what=self.output)
        self.url, self.port = self.instance.url, self.instance.port
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False, verify=False)

    def _registered(self):
        assert self.process.poll() is None, self.output()
        return next((each for each in instances.running() if each.pid == self.process.pid), None)

    def output(self):
        return Path(self._output.name).read_text()

    def status(self):
        return self.instance.status()

    def model(self, name=None):
        return next(each for each in self.status()["models"] if name in (None, each["name"]))

    def wait_ready(self):
        def ready():
            assert self.process.poll() is None, self.output()
            return self.instance.is_ready()

        until(ready, 240, self.output)

    def wait_ticks(self, count):
        """Waits until the server has done its chores, a quarter of a second apart, that many more times.

        This proves that it had its chance to do what it must not, which a sleep does not. It needs `ticks=True`.
        """
        with suppress(BlockingIOError):
            self._heartbeat.setblocking(False)
            while True:
                self._heartbeat.recv(4096)
        self._heartbeat.settimeout(60)
        while count:
            if self._heartbeat.recv(4096) == b"WATCHDOG=1":
                count -= 1

    def chat(self, text="Hello", **more):
        return self.http.post("/v1/chat/completions", json=chat_body(text, **more))

    def stream(self, text="Hello", **more):
        return self.http.stream("POST", "/v1/chat/completions", json=chat_body(text, stream=True, **more))

    def send_raw(self, body, path="/v1/chat/completions", key=None):
        """A request on a socket of the test's own, to hang up or to stop reading."""
        data = json.dumps(body).encode()
        link = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\n" + (f"X-Api-Key: {key}\r\n" if key else "")
        link.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
        return link


@contextmanager
def serving(*args, env=None, wait=True, port=0, command=(ONEBIT,), ticks=False, **options):
    with (
        tempfile.NamedTemporaryFile() as output,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as heartbeat,
    ):
        if ticks:  # The beats that it sends to systemd.
            heartbeat.bind(f"\0{output.name}")
            env = {"NOTIFY_SOCKET": f"@{output.name}", "WATCHDOG_USEC": "30000000", **(env or {})}
        process = subprocess.Popen(
            [*command, "serve", "--port", str(port), *map(str, args)],
            env=os.environ | (env or {}),
            stdin=subprocess.DEVNULL,
            **{"stdout": output, "stderr": output, **options},
        )
        try:
            server = Serving(process, output, heartbeat)
            with server.http:
                if wait:
                    server.wait_ready()
                yield server
        finally:
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGKILL):
                process.send_signal(number)
                try:
                    process.wait(10)
                    break
                except subprocess.TimeoutExpired:
                    continue
        text = Path(output.name).read_text()
        assert "Traceback" not in text and "Unexpected" not in text, text
