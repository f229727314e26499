"""A unit's commands, run on the real engine as a manager would run them. No manager is spoken to."""

import os
import pwd
import queue
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest

from onebit.manage.service import environment, systemd
from onebit.manage.service.setups import Selection
from tests.support import tiny_models
from tests.support.cli import onebit, onebit_json
from tests.support.desktop import (
    assert_runs_the_plan,
    awkward_setup,
    command_of,
    environment_of,
    verified,
    write_profile,
)
from tests.support.programs import needed
from tests.support.serving import free_port, until


@pytest.fixture
def settings(tmp_path, monkeypatch, engine):
    return awkward_setup(tmp_path, monkeypatch, engine, tiny_models.model())


@pytest.fixture
def folder():
    return Path.home() / ".config/systemd/user"


class Started:
    """A unit's process, with its variables alone, from `/`, without a terminal, and a real notify socket."""

    def __init__(self, path, before=(), system=False, **extra):
        dump, runtime = verified(path, system=system), Path(os.environ["XDG_RUNTIME_DIR"])
        self.inbox = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.inbox.bind(str(runtime / f"{path.stem}.notify"))
        self.inbox.settimeout(120)
        own = runtime / f"{path.stem}.run"
        own.mkdir(0o700)
        env = {"PATH": environment.DEFAULT_PATH, "NOTIFY_SOCKET": self.inbox.getsockname()}
        env |= {"RUNTIME_DIRECTORY": str(own), "WATCHDOG_USEC": "2000000", **environment_of(dump), **extra}
        self._dump, self._env = dump, env
        passed = [f"--setenv={name}" for name in env] if before else []
        self.heard, self.unread = [], queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()
        self.process = subprocess.Popen(
            [*before, *passed, *command_of(dump)],
            env=env,
            cwd="/",
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )

    def reload(self):
        command = command_of(self._dump.replace("\\$MAINPID", str(self.process.pid)), "ExecReload")
        return subprocess.run(command, env=self._env, cwd="/", capture_output=True, text=True, timeout=120)

    def _listen(self):
        """Reads at once, as a manager does: the socket's queue holds few messages."""
        with suppress(OSError):
            while True:
                for line in self.inbox.recv(65536).decode().split("\n"):
                    self.unread.put(line)

    def hear(self, line):
        start, deadline = len(self.heard), time.monotonic() + 120
        while line not in self.heard[start:]:
            assert time.monotonic() < deadline, self.heard
            self.heard.append(self.unread.get(timeout=120))


@contextmanager
def started(path, *before, **extra):
    unit = Started(path, before, **extra)
    try:
        yield unit
    finally:
        unit.inbox.close()
        unit.process.terminate()
        try:
            unit.process.wait(60)
        finally:
            unit.process.kill()


def complete(port, **options):
    body = {"prompt": "The capital of France is", "n_predict": 3, "temperature": 0}
    return httpx.post(
        f"http://127.0.0.1:{port}/completion", json=body, timeout=120, trust_env=False, **options
    )


def test_the_unit_serves_what_the_shell_plans_and_is_ready_only_then(settings, folder):
    write_profile("chat", **settings)
    assert "enable --now onebit-chat.service" in onebit("service", "install", "CHAT").stderr
    with started(folder / "onebit-chat.service") as unit:
        unit.hear("READY=1")
        assert httpx.get(f"http://127.0.0.1:{settings['port']}/health", trust_env=False).status_code == 200
        assert any(line.startswith("STATUS=") for line in unit.heard)
        assert any(line.startswith("EXTEND_TIMEOUT_USEC=") for line in unit.heard)
        assert complete(settings["port"]).json()["tokens_predicted"] == 3
        assert_runs_the_plan("chat")
        unit.hear("WATCHDOG=1")

        write_profile("chat", **settings | {"ctx_size": 1024})
        assert unit.reload().returncode == 0
        unit.hear("RELOADING=1")
        unit.hear("READY=1")
        entry = onebit_json("status")["models"][0]
        assert entry["ctx_per_slot"] == 1024

        write_profile("chat", **settings | {"ctx_sise": 2048})
        refused = unit.reload()
        assert refused.returncode == 2 and "ctx_sise" in refused.stderr

        unit.process.terminate()
        unit.hear("STOPPING=1")
        assert unit.process.wait(60) == 0
        assert not psutil.pid_exists(entry["engine_pid"])


def test_the_first_connection_starts_it_and_is_answered(settings, folder):
    write_profile("chat", **settings)
    onebit("service", "install", "chat", "--socket")
    address = f"127.0.0.1:{settings['port']}"
    assert f"ListenStream: {address}\n" in verified(folder / "onebit-chat.socket")
    with started(
        folder / "onebit-chat.service", needed("systemd-socket-activate"), "--listen", address
    ) as unit:
        until(lambda: psutil.Process(unit.process.pid).net_connections("tcp"))
        assert complete(settings["port"]).json()["tokens_predicted"] == 3
        unit.hear("READY=1")

    onebit("service", "install", "chat")
    assert [path.name for path in folder.iterdir()] == ["onebit-chat.service"]


def test_a_system_unit_gets_its_key_as_a_credential(settings, tmp_path, monkeypatch):
    keys = tmp_path / "key 5%"
    keys.write_text("file-secret\n")
    write_profile("chat", **settings, api_key_file=str(keys))
    monkeypatch.setenv("ONEBIT_API_KEY", "shell-secret")
    me = pwd.getpwuid(os.getuid()).pw_name
    request = systemd.UnitOptions(Selection(("chat",)), system=True, run_as=me)
    made = systemd.install(request, systemd.Manager(True, tmp_path / "etc", running=False))
    path = tmp_path / "etc/onebit-chat.service"
    assert "secret" not in path.read_text()
    assert f"\nLoadCredential=onebit-api-key:{tmp_path}/key 5%%\n" in path.read_text()
    assert f"\nUser={me}\n" in path.read_text()
    assert any("ONEBIT_API_KEY" in message for message, _ in made.cautions)

    (tmp_path / "credentials").mkdir()
    keys.rename(tmp_path / "credentials/onebit-api-key")
    with started(path, system=True, CREDENTIALS_DIRECTORY=str(tmp_path / "credentials")) as unit:
        unit.hear("READY=1")
        assert complete(settings["port"]).status_code == 401
        assert complete(settings["port"], headers={"x-api-key": "file-secret"}).status_code == 200


def test_a_worker_unit(engine, folder):
    port = free_port()
    write_profile("lend", device="cpu", llama_server=str(engine), port=port, threads=1)
    onebit("service", "install", "lend", "--worker")
    assert "ExecReload" not in (folder / "onebit-worker-lend.service").read_text()
    with started(folder / "onebit-worker-lend.service") as unit:
        unit.hear("READY=1")
        socket.create_connection(("127.0.0.1", port), 5).close()
        unit.hear("WATCHDOG=1")


def test_two_units_at_once_are_both_found_from_a_shell(settings, folder):
    ports = {"a": settings["port"], "b": free_port()}
    for name, port in ports.items():
        write_profile(name, **settings | {"port": port})
        onebit("service", "install", name)
    with started(folder / "onebit-a.service") as first, started(folder / "onebit-b.service") as second:
        first.hear("READY=1")
        second.hear("READY=1")
        assert {name: onebit_json("status", "--profile", name)["port"] for name in ports} == ports
