"""What goes wrong around onebit, and not in its engine, costs no engine and is named with its path."""

import os
import resource
import sys
from pathlib import Path

import pytest

from onebit.host import instances
from tests.support import machines
from tests.support.cli import onebit
from tests.support.planning import refusal
from tests.support.serving import remove_at_once, serving, until
from tests.support.standin import journal, standin

_UNLIMITED = resource.RLIM_INFINITY
_WITH_A_BROKEN_CHORE = """
from onebit.cli.main import main
from onebit.gateway.app import Gateway
async def broken(self): raise LookupError
Gateway.tick = broken
main()
"""


@pytest.fixture
def fake(tmp_path):
    return standin(tmp_path / "engine")


@pytest.fixture
def options(tiny, fake):
    return (tiny, "--llama-server", fake, "--device", "cpu", "-np", "1")


def _no_room_for_files():
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, _UNLIMITED))


def test_a_chore_that_raises_is_logged_and_stops_no_other(options, sysroot, tmp_path):
    machines.no_gpu(sysroot)
    command = (sys.executable, "-c", _WITH_A_BROKEN_CHORE)
    with (
        (tmp_path / "stderr").open("w") as stderr,
        serving(*options, "--memory-floor", "8G", command=command, stderr=stderr) as server,
    ):
        until(lambda: "Unexpected LookupError" in (tmp_path / "stderr").read_text())
        machines.set_memory(sysroot, 32, available=7)
        assert server.process.wait(60) == 5
    assert (tmp_path / "stderr").read_text().count("LookupError") == 1


def test_removed_folders_cost_no_engine(options, fake, home):
    with serving(*options) as server:
        runtime = Path(os.environ["XDG_RUNTIME_DIR"])
        # First onebit's own folder, which it can make again; then the one above, as at a logout.
        for folder in (runtime / "onebit", runtime):
            remove_at_once(folder)
            remove_at_once(home / "state")
            server.instance = until(
                lambda: next((each for each in instances.running() if each.is_ready()), None)
            )
            assert server.chat().status_code == 200
        until(lambda: not server.model()["engine_socket"].startswith(str(runtime)))
        assert len(journal(fake, "start")) == 1
        server.chat("do:lose")
        until(lambda: server.model()["restarts"])
        assert server.chat().status_code == 200
        until(lambda: "device-lost" in server.instance.log.read_text())


def test_without_descriptors_the_engine_is_kept_and_a_restart_waits(options, fake):
    with serving(*options, "--stall-timeout", "1", "--max-restarts", "1", ticks=True) as server:
        pid, limits = server.process.pid, resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)
        engine = server.model()["engine_pid"]
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
        server.wait_ticks(10)
        assert instances.start_mark(engine)
        os.kill(engine, 9)
        until(lambda: "Too many open files" in server.output().partition("waiting")[2])
        resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
        assert server.chat().status_code == 200
        assert server.model()["restarts"] == {"killed": 1}


def test_a_model_file_that_is_gone_at_a_restart_is_named_and_waited_for(options, tiny):
    with serving(*options) as server:
        away = tiny.rename(tiny.with_suffix(".away"))
        server.chat("do:lose")
        until(lambda: server.model()["detail"] == f"{tiny}: No such file or directory.")
        assert str(tiny) in server.http.get("/health").text
        away.rename(tiny)
        assert server.chat().status_code == 200


def test_a_disk_without_room_is_named_with_the_path_and_nothing_is_lost(options, home):
    config = home / "config.yaml"
    config.write_text("threads: 1\n")
    full = {"code": 5, "preexec_fn": _no_room_for_files}
    assert f"{config}: File too large" in onebit("config", "set", "threads", "2", **full).stderr
    assert (config.read_text(), list(home.glob(".*"))) == ("threads: 1\n", [])
    assert f"error: {home}/state/instances" in onebit("serve", *options, "--port", "0", **full).stderr

    with serving(*options) as server:
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (0, _UNLIMITED))
        config.write_text("threads: 1\ndrain_timeout: 7\n")
        assert f"{home}/state/instances" in refusal(5, command="reload")
        assert server.chat().status_code == 200
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (_UNLIMITED, _UNLIMITED))
        server.instance.post("/onebit/reload")
        until(lambda: "Reloaded" in server.instance.log.read_text())
