"""`onebit service`. A unit's command is run as a manager would run it, and no manager is spoken to."""

import json
import os
import pwd
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest

from onebit.app import service
from onebit.app.service_probe import Target
from onebit.desktop import environment
from onebit.desktop.manager import Manager
from tests.cli import onebit, onebit_json
from tests.serving import free_port, until
from tests.test_service_units import command_of, environment_of, verified

AWKWARD = '{"a": "it\'s 5% $x"}'


def write_profile(name, **settings):
    path = Path(os.environ["ONEBIT_HOME"], "profiles", f"{name}.yaml")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(settings, ensure_ascii=False))
    return path


def recorder(folder, name, status=0):
    """A program that notes its arguments. Returns the function that reads them."""
    folder.mkdir(exist_ok=True)
    program, calls = folder / name, folder / f"{name}.calls"
    program.write_text(
        f"#!{sys.executable}\nimport json, sys\n"
        f"print(json.dumps(sys.argv[1:]), file=open({str(calls)!r}, 'a'), flush=True)\nsys.exit({status})\n"
    )
    program.chmod(0o755)
    calls.touch()
    return lambda: [json.loads(line) for line in calls.read_text().splitlines()]


def awkward_setup(tmp_path, monkeypatch, engine, model):
    """The settings of a real server, with awkward text in the home, the model's path and a flag."""
    monkeypatch.setenv("ONEBIT_HOME", str(tmp_path / 'it\'s "5%" $x \\ é'))
    link = tmp_path / "My Models/é.gguf"
    link.parent.mkdir()
    link.symlink_to(model)
    small = {"device": "cpu", "threads": 1, "ctx_size": 512, "port": free_port()}
    return small | {
        "model": str(link),
        "llama_server": str(engine),
        "args": ["--chat-template-kwargs", AWKWARD],
    }


def assert_runs_the_plan(profile):
    """The engine that is running has the command which the shell plans."""
    planned = onebit_json("plan", "--profile", profile)["argv"]
    running = psutil.Process(onebit_json("status")["models"][0]["engine_pid"]).cmdline()
    assert running[: len(planned)] == planned
    assert AWKWARD in running
    assert any(word.endswith("My Models/é.gguf") for word in running)


@pytest.fixture
def settings(tmp_path, monkeypatch, engine, model):
    return awkward_setup(tmp_path, monkeypatch, engine, model)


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
        unit.process.send_signal(signal.SIGHUP)
        unit.hear("RELOADING=1")
        unit.hear("READY=1")
        entry = onebit_json("status")["models"][0]
        assert entry["ctx_per_slot"] == 1024

        unit.process.terminate()
        unit.hear("STOPPING=1")
        assert unit.process.wait(60) == 0
        assert not psutil.pid_exists(entry["engine_pid"])


def test_the_first_connection_starts_it_and_is_answered(settings, folder):
    write_profile("chat", **settings)
    onebit("service", "install", "chat", "--socket")
    address = f"127.0.0.1:{settings['port']}"
    assert f"ListenStream: {address}\n" in verified(folder / "onebit-chat.socket")
    with started(folder / "onebit-chat.service", "systemd-socket-activate", "--listen", address) as unit:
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
    request = service.Request(Target(("chat",)), system=True, run_as=me)
    made = service.install(request, Manager(True, tmp_path / "etc", running=False))
    path = tmp_path / "etc/onebit-chat.service"
    assert "secret" not in path.read_text()
    assert f"\nLoadCredential=onebit-api-key:{tmp_path}/key 5%%\n" in path.read_text()
    assert f"\nUser={me}\n" in path.read_text()
    assert any("ONEBIT_API_KEY" in message for message, _ in made.warnings)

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


@pytest.mark.parametrize(
    ("change", "code", "cause"),
    [
        ({"model": "/nowhere/a.gguf"}, 2, "/nowhere/a.gguf"),
        ({"ctx_size": 2_000_000_000}, 3, "GiB"),
        ({"host": "0.0.0.0"}, None, "key"),
    ],
)
def test_install_refuses_what_cannot_start(settings, folder, change, code, cause):
    write_profile("chat", **settings | change)
    # A key in this shell does not reach the unit, so it must not make the plan pass.
    done = onebit("service", "install", "chat", code=code, env={"ONEBIT_API_KEY": "shell-secret"})
    assert done.returncode in (2, 3)
    assert cause in done.stderr
    assert not folder.exists()


def test_install_refuses_a_home_that_cannot_take_logs(home):
    (home / "state").touch()
    assert "cannot write its logs" in onebit("service", "install", code=2).stderr


def test_two_units_at_once_are_both_found_from_a_shell(settings, folder):
    ports = {"a": settings["port"], "b": free_port()}
    for name, port in ports.items():
        write_profile(name, **settings | {"port": port})
        onebit("service", "install", name)
    with started(folder / "onebit-a.service") as first, started(folder / "onebit-b.service") as second:
        first.hear("READY=1")
        second.hear("READY=1")
        assert {name: onebit_json("status", "--profile", name)["port"] for name in ports} == ports


def test_files_that_are_not_as_onebit_wrote_them_are_kept(settings, folder, tmp_path):
    write_profile("chat", **settings)
    path = folder / "onebit-chat.service"
    onebit("service", "install", "chat")
    onebit("service", "install", "chat")
    assert path.read_text() == onebit("service", "print", "chat").stdout
    for content, cause in ((path.read_text() + "Nice=5\n", "edited"), ("[Unit]\n", "not written by onebit")):
        path.write_text(content)
        for verb in ("install", "uninstall"):
            assert cause in onebit("service", verb, "chat", code=2).stderr
        assert path.read_text() == content
    path.rename(tmp_path / "dotfile")
    path.symlink_to(tmp_path / "dotfile")
    onebit("service", "install", "chat", "--force")
    assert "Type=notify" in path.read_text()
    assert (tmp_path / "dotfile").read_text() == "[Unit]\n"


def test_uninstall_stops_disables_and_removes_only_its_own(settings, folder, tmp_path):
    profile = write_profile("chat", **settings)
    calls = recorder(tmp_path / "bin", "systemctl")
    manager = Path(os.environ["XDG_RUNTIME_DIR"], "systemd/private")
    manager.parent.mkdir()
    manager.touch()
    env = {"PATH": str(tmp_path / "bin")}
    onebit("service", "install", "chat", "--socket", env=env)
    (folder / "sockets.target.wants").mkdir()
    (folder / "sockets.target.wants/onebit-chat.socket").symlink_to(folder / "onebit-chat.socket")
    (folder / "onebit-chat.service.d").mkdir()
    (folder / "onebit-chat.service.d/override.conf").write_text("[Service]\nNice=5\n")
    profile.unlink()
    assert "onebit-chat" in onebit("service", "uninstall", "other", code=2, env=env).stderr

    assert len(onebit_json("service", "uninstall", "chat", env=env)["removed"]) == 2
    assert [path.name for path in folder.rglob("*") if not path.is_dir()] == ["override.conf"]
    assert calls() == [
        ["--user", "daemon-reload"],
        ["--user", "stop", "onebit-chat.socket", "onebit-chat.service"],
        ["--user", "daemon-reload"],
    ]


def printed(tmp_path, *args, **options):
    made = onebit_json("service", "print", *args, **options)
    for name, text in made["files"].items():
        (tmp_path / name).write_text(text)
    return made, verified(*(tmp_path / name for name in made["files"]))


@pytest.mark.parametrize(
    ("args", "name", "words"),
    [
        ((), "onebit", ["serve"]),
        (("a", "b", "a"), "onebit-a-b", ["serve", "--profile", "a", "--profile", "b"]),
        (("--all", "--name", "llm.service"), "llm", ["serve", "--all"]),
        (("--worker",), "onebit-worker", ["worker"]),
    ],
)
def test_names_and_commands(tmp_path, args, name, words):
    write_profile("a")
    write_profile("b")
    made, dump = printed(tmp_path, *args)
    assert made["name"] == name
    assert command_of(dump) == [sys.executable, "-P", "-m", "onebit", *words]
    assert f"\nRuntimeDirectory={name}.run\n" in made["files"][f"{name}.service"]


def test_the_unit_carries_what_finds_things_and_no_secret(tmp_path):
    recorder(tmp_path / "bin", "my-server")
    (tmp_path / "my é.yaml").write_text("llama_server: my-server\n")
    kept = {
        "XDG_DATA_HOME": "/data 5%",
        "HSA_OVERRIDE_GFX_VERSION": "11.5.1",
        "GGML_HRX_DISABLE_DISPATCH": "",
    }
    secret = dict.fromkeys(("HF_TOKEN", "ONEBIT_API_KEY", "AMD_API_KEY", "HTTPS_PROXY"), "secret")
    relative = {"ONEBIT_HOME": "here", "HF_HUB_CACHE": "~/hub", "PATH": f"{tmp_path}/bin:/usr/bin:/unrelated"}
    made, dump = printed(tmp_path, "my é.yaml", env=kept | secret | relative, cwd=tmp_path)
    carried = environment_of(dump)
    assert carried.items() >= kept.items()
    assert carried["ONEBIT_HOME"] == f"{tmp_path}/here"
    assert carried["HF_HUB_CACHE"] == f"{Path.home()}/hub"
    assert carried["PATH"] == f"{tmp_path}/bin:{environment.DEFAULT_PATH}"
    assert command_of(dump)[-1] == f"{tmp_path}/my é.yaml"
    assert "secret" not in json.dumps(made)


def test_a_unit_for_another_user_can_be_printed():
    made = onebit_json("service", "print", "--system", "--run-as", "daemon", env={"ONEBIT_HOME": "/nowhere"})
    text = made["files"]["onebit.service"]
    for line in ("User=daemon", "CapabilityBoundingSet=", "WantedBy=multi-user.target"):
        assert f"\n{line}\n" in text
    assert "Environment=HOME=" not in text


def test_another_user_does_not_get_the_callers_own_folders(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    monkeypatch.setenv("HF_HOME", "/srv/hf")
    carried = environment.carried(pwd.getpwnam("nobody"))
    assert carried["HF_HOME"] == "/srv/hf"
    assert not {"XDG_CACHE_HOME", "HOME"} & carried.keys()


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (("missing",), "no profile named"),
        (("--worker", "--socket"), "worker"),
        (("--system",), "--run-as"),
        (("--run-as", "nobody"), "--system"),
        (("--system", "--run-as", "no\nbody"), "no user"),
        (("--name", "../up"), "name of a unit"),
        (("a", "--socket"), "fixed port"),
    ],
)
def test_bad_usage(args, cause):
    write_profile("a", port=0)
    assert cause in onebit("service", "print", *args, code=2).stderr
