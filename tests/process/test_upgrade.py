"""`onebit upgrade` on real servers and a pin that real git and CMake build. systemd is a stand-in."""

import json
import os
import pty
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from onebit.builds import pins, store
from onebit.cli.main import run
from onebit.host import instances
from onebit.manage.service import owned, systemd
from onebit.manage.upgrade import outdated, servers
from tests.support import faulty, projects
from tests.support.cli import onebit
from tests.support.desktop import desktop_programs, recorder, write_profile
from tests.support.release import home as stored
from tests.support.serving import free_port, serving
from tests.support.standin import standin

UNITS = ".config/systemd/user"
STARTS = "#include <unistd.h>\nint main(int count, char **words) { return execv(%s, words); }\n"


@pytest.fixture(autouse=True)
def _isolated(home, tmp_path, monkeypatch):
    projects.isolate(tmp_path, monkeypatch)
    monkeypatch.delenv("ONEBIT_ENGINE_SOURCE")
    of_system, real = systemd.Manager(system=True, folder=tmp_path, running=False), systemd.find_manager
    monkeypatch.setattr(systemd, "find_manager", lambda system: of_system if system else real(False))
    yield
    for instance in instances.running():
        instance.stop(force=True)


@pytest.fixture
def command(capsys):
    def running(*args, code=0):
        status = run(list(map(str, args)))
        printed = capsys.readouterr()
        assert status == code, printed.out + printed.err
        return printed.out + printed.err

    return running


@pytest.fixture
def move_pin(tmp_path, monkeypatch):
    """Moves the pin, in this process, to a commit whose llama-server is a toy with the given behaviour."""
    table, tree = pins.all_pins(), projects.project(tmp_path / "tree")
    monkeypatch.setattr(pins, "all_pins", lambda: table)

    def move(**behaviour):
        toy = faulty.program(tmp_path / f"toy{len(list(tmp_path.glob('toy*')))}", **behaviour)
        commit = projects.commit(tree, {"server.c": STARTS % json.dumps(str(toy))})
        moved = {"repository": pins.Repository(url=str(tree), commit=commit), "mirror": None, "patches": ()}
        table["upstream"] = table["upstream"].model_copy(update=moved)

    return move


@pytest.fixture
def settings(tiny):
    return {"model": str(tiny), "device": "cpu", "parallel": 1, "ctx_per_slot": 512, "port": free_port()}


@pytest.fixture
def chat(tmp_path, settings):
    """A profile on an engine that is not onebit's."""
    settings["llama_server"] = str(standin(tmp_path / "engine"))
    return write_profile("chat", **settings)


def record_old_engine(tmp_path, **behaviour):
    binary = faulty.program(tmp_path / "old", **behaviour)
    store.save_engine(
        store.EngineRecord("old", binary, pin="upstream", commit="0" * 40, recipe="0", cmake={"EXTRA": "ON"})
    )


def as_of_an_earlier_release():
    """Its record has no digest of the code."""
    (instance,) = instances.running()
    (path,) = instance.record_files
    path.write_text(json.dumps(json.loads(path.read_text()) | {"code": None}))
    return instance


@contextmanager
def old_server(*args, port, **options):
    with serving("--profile", "chat", *args, port=port, **options) as server:
        as_of_an_earlier_release()
        yield server


def engine_served():
    return instances.find().status()["models"][0]["plan"]["engine"]["name"]


def test_engine_and_server_are_noticed_replaced_and_then_up_to_date(tmp_path, settings, move_pin, command):
    write_profile("chat", **settings)
    record_old_engine(tmp_path)
    move_pin()
    with old_server(
        "--alias", "mine", "--", "--seed", "7", port=0, env={"MINE": "1"}, cwd=tmp_path
    ) as server:
        status = command("status")
        assert all(each in status for each in ("Engine old", f"port {server.port}", "`onebit upgrade`"))
        steps = command("upgrade", "--dry-run")
        assert "Verify chat" in steps and store.names() == ["old"] and server.instance.alive

        assert "Pausing" in command("upgrade", "--yes")
        new, now = store.current_engine("cpu"), instances.find(server.port)
        assert (new.cmake, engine_served(), server.process.wait(30)) == ({"EXTRA": "ON"}, new.name, 0)
        assert new.follows_pin and now.status()["models"][0]["name"] == "mine"
        process = psutil.Process(now.pid)
        assert process.cmdline()[-3:] == ["--", "--seed", "7"]
        assert (process.environ()["MINE"], process.cwd()) == ("1", str(tmp_path))
        assert server.output().count("Listening on") == 2
    assert "upgrade" not in command("status").replace(str(tmp_path), "")
    assert command("upgrade") == "Everything is up to date.\n"

    assert "leaves old alone" in command("engine", "rollback")
    assert command("upgrade") == "Everything is up to date.\n"


def test_an_engine_that_does_worse_is_not_switched_to(tmp_path, settings, move_pin, command):
    write_profile("chat", **settings)
    record_old_engine(tmp_path)
    move_pin(faults=["nan"])
    with old_server(port=0) as server:
        said = command("upgrade", "--yes", code=1)
        assert "chat does worse" in said and "no server was restarted" in said
        assert store.current_names() == {"cpu": "old"} and server.chat().status_code == 200


def test_a_weak_model_blocks_nothing_and_a_current_server_is_only_reloaded(
    tmp_path, settings, move_pin, command
):
    record_old_engine(tmp_path, faults=["random-weights"])
    move_pin(faults=["random-weights"])
    with serving(settings["model"], "-np", 1, "-c", 512) as server:
        assert "tiny cannot show" in command("upgrade", "--yes")
        assert server.instance.alive and engine_served() == store.current_names()["cpu"] != "old"


def test_a_server_that_fails_on_the_new_engine_is_put_back(tmp_path, settings, move_pin, command):
    write_profile("chat", **settings)
    record_old_engine(tmp_path)
    move_pin(when={"--seed 7": {"dies": "error: no such seed"}})
    with old_server("--max-restarts", 0, "--", "--seed", "7", port=0) as server:
        assert "serves again" in command("upgrade", "--yes", code=4)
        assert engine_served() == store.current_names()["cpu"] == "old"
        assert instances.find().port == server.port and instances.find().is_ready()


def test_ctrl_c_during_a_restart_leaves_one_server_up(chat, command, monkeypatch):
    def interrupt_once(*args):
        monkeypatch.setattr(servers, "wait_for", real)
        signal.raise_signal(signal.SIGINT)

    real = servers.wait_for
    monkeypatch.setattr(servers, "wait_for", interrupt_once)
    with old_server(port=0) as server:
        assert "serves again" in command("upgrade", code=130)
        assert instances.find(server.port).is_ready() and not server.instance.alive


def test_a_server_is_not_stopped_if_this_onebit_refuses_its_keys(chat, command, tmp_path):
    (keys := tmp_path / "keys").write_text("k3y\n")
    with old_server("--api-key-file", keys, port=0) as server:
        keys.write_text("two words\n")
        assert "would not start again" in command("upgrade", code=2)
        assert server.instance.alive


def test_a_server_in_a_terminal_is_left_to_its_user(chat, command):
    leader, terminal = pty.openpty()
    with open(leader), open(terminal, "w") as stream, old_server(port=0, stderr=stream) as server:
        assert "`onebit serve --port 0 --profile chat`" in command("upgrade", code=1)
        assert server.instance.alive


def test_a_server_that_a_click_started_gets_a_keeper_again(chat, command, tmp_path, monkeypatch):
    desktop_programs(tmp_path, monkeypatch)
    onebit("launcher", "open", "chat")
    before = as_of_an_earlier_release()
    command("upgrade")
    assert not before.alive
    assert "launcher" in psutil.Process(instances.find(before.port).pid).parent().cmdline()[3]


@pytest.fixture
def systemctl(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    projects.write(Path(os.environ["XDG_RUNTIME_DIR"]), {"systemd/private": ""})
    return recorder(tmp_path / "bin", "systemctl")


def from_another_python(path):
    text = path.read_text().partition("\n")[2].replace(sys.executable, "/gone/bin/python")
    path.write_text(owned.sealed(text))


def test_files_of_the_first_release_are_rewritten_with_their_options(tmp_path, systemctl, command):
    stored.unpack(tmp_path / "user", "0.1")
    unit, socket = (tmp_path / "user" / UNITS / f"onebit-team.{kind}" for kind in ("service", "socket"))
    entry = tmp_path / "user/.local/share/applications/onebit-coder.desktop"
    before = {path: path.read_text() for path in (unit, socket, entry)}
    (edited := unit.with_name("onebit-coder.service")).write_text(edited.read_text() + "Nice=5\n")
    warned = [each for each in json.loads(command("doctor", "--json"))["checks"] if each["name"] == "upgrade"]
    assert [each["result"] for each in warned] == ["warn"] * 3

    assert "You have edited it" in command("upgrade", code=1)
    assert edited.read_text().endswith("Nice=5\n")
    for path, text in before.items():
        text = text.replace(stored.PYTHON, sys.executable)
        text = text.replace("kill -HUP", f"{sys.executable} -P -m onebit reload --pid")
        assert (path.read_text().split("\n")[1:], owned.state(path)) == (text.split("\n")[1:], "ours")
    assert systemctl() == [["--user", "daemon-reload"]]
    command("upgrade", "--force")
    assert outdated.find().lines() == []


@pytest.mark.parametrize(
    "edit", [("RestartSec=10", "RestartSec=1"), ("--profile chat", "--profile chat -np 2")]
)
def test_an_edit_does_not_make_a_unit_old(chat, command, edit):
    command("service", "install", "chat")
    (path := Path.home() / UNITS / "onebit-chat.service").write_text(path.read_text().replace(*edit))
    assert (owned.state(path), outdated.find().lines()) == ("edited", [])


def test_a_units_service_is_restarted_by_systemd_and_put_back_if_that_fails(
    chat, systemctl, command, tmp_path
):
    command("service", "install", "chat", "--socket")
    from_another_python(path := Path.home() / UNITS / "onebit-chat.service")
    before, restart = path.read_text(), ["--user", "restart", "onebit-chat.service"]
    (folder := Path(os.environ["XDG_RUNTIME_DIR"], "onebit-chat.run")).mkdir()
    program = tmp_path / "bin/systemctl"
    program.write_text(program.read_text().replace("sys.exit(0)", "sys.exit('restart' in sys.argv)"))
    with serving("--profile", "chat", env={"RUNTIME_DIRECTORY": str(folder)}) as server:
        assert "could not all be put back" in command("upgrade", code=1)
        assert systemctl()[1:] == [["--user", "daemon-reload"], restart] * 2
        assert path.read_text() == before and server.instance.alive


def test_a_worker_unit_that_runs_is_restarted_with_its_file(chat, systemctl, command):
    (path := Path.home() / UNITS / "lend.service").parent.mkdir(parents=True)
    path.write_text(command("service", "print", "--worker", "--name", "lend"))
    from_another_python(path)
    command("upgrade")
    assert systemctl()[-1] == ["--user", "restart", "lend.service"]


def test_a_system_unit_names_sudo(command, tmp_path, monkeypatch):
    text = onebit("service", "print", "--system", "--run-as", os.getuid()).stdout
    (path := tmp_path / "onebit.service").write_text(text)
    from_another_python(path)
    with monkeypatch.context() as ordinary:
        ordinary.setattr(os, "access", lambda *_: False)
        assert f"`sudo {sys.executable} -P -m onebit upgrade`" in command("upgrade", code=1)
    assert "can run this onebit" in command("upgrade")
    assert path.read_text() == text


@pytest.mark.skipif(os.geteuid() != 0, reason="It is what root does.")
def test_root_checks_a_system_units_server_with_that_servers_groups(chat, tmp_path):
    (tmp_path / "llm.service").write_text(owned.sealed("[Service]\n"))
    with serving("--profile", "chat", env={"RUNTIME_DIRECTORY": "/run/llm.run"}, extra_groups=[7]) as server:
        found = servers.inspect(server.instance)
        assert (found.unit[0].system, found.unit[1], found.process["extra_groups"]) == (
            True,
            "llm.service",
            [7],
        )
        found.rehearse()
