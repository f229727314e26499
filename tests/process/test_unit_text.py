"""Unit text, judged by systemd's own parser. No manager is started or spoken to."""

import re
import subprocess
import sys
from dataclasses import replace

import pytest

from onebit.manage.service import unit_files
from tests.support.desktop import AWKWARD_WORDS, command_of, environment_of, random_words, verified

UNIT = unit_files.Unit("onebit-t", "A test", [sys.executable, "serve"], {}, "127.0.0.1", 8000, 30)


def written(folder, unit):
    for name, text in unit_files.render(unit).items():
        (folder / name).write_text(text)
    return [folder / name for name in unit_files.render(unit)]


def test_any_argument_and_variable_reaches_the_process_unchanged(tmp_path):
    command = [sys.executable, *AWKWARD_WORDS, *random_words(300, "\x01\x7f\udcff")]
    environment = {
        f"V{number}": value for number, value in enumerate(AWKWARD_WORDS + random_words(300, "\x01"))
    }
    dump = verified(*written(tmp_path, replace(UNIT, command=command, environment=environment)))
    assert command_of(dump) == command
    assert environment_of(dump) == environment


@pytest.mark.parametrize("folder", ["my env é 5%", "it's $x"])
def test_an_interpreter_in_an_awkward_folder(tmp_path, folder):
    program = tmp_path / folder / "python"
    program.parent.mkdir()
    program.symlink_to(sys.executable)
    command = command_of(
        verified(*written(tmp_path, replace(UNIT, command=[str(program), "-c", "print(7)"])))
    )
    assert subprocess.run(command, capture_output=True, env={}).stdout == b"7\n"


def test_a_description_cannot_add_a_line(tmp_path):
    dump = verified(*written(tmp_path, replace(UNIT, description="5% of %h\nExecStart=/bin/false \\")))
    assert "Description: 5% of %h ExecStart=/bin/false\n" in dump
    assert command_of(dump) == UNIT.command


def test_the_lifecycle_settings(tmp_path):
    (path,) = written(tmp_path, replace(UNIT, drain_seconds=210))
    dump = verified(path)
    for setting in ("Type: notify", "Restart: on-failure", "KillMode: mixed", "OOMPolicy: continue"):
        assert f"\t{setting}\n" in dump
    assert "TimeoutStopSec: 5min\n" in dump
    assert "WatchdogSec: 1min\n" in dump
    assert "\nRestartPreventExitStatus=2 3 4\n" in path.read_text()
    assert "\nLimitMEMLOCK=infinity\n" in path.read_text()
    # Each of these stops a user unit from starting, or needs a user namespace.
    assert not re.search(r"^(User|SupplementaryGroups|Capability|Protect|Private)", path.read_text(), re.M)


def test_a_system_unit_leaves_gpus_models_and_caches_reachable(tmp_path):
    account = unit_files.Account(
        "daemon", groups=("video",), key_file="/keys/it's 5%", writable=("/usr/a b",)
    )
    (path,) = written(tmp_path, replace(UNIT, account=account, port=80))
    dump = verified(path, system=True)
    for setting in (
        "User: daemon",
        "SupplementaryGroups: video",
        "ProtectSystem: full",
        "ProtectHome: no",
        "PrivateTmp: no",
        "PrivateDevices: no",
        "ProtectClock: no",
        "DevicePolicy: auto",
        "MemoryDenyWriteExecute: no",
        "ReadWritePaths: -/usr/a b",
        "AmbientCapabilities: cap_net_bind_service",
    ):
        assert f"\t{setting}\n" in dump
    assert "DeviceAllow" not in dump
    assert "\nLoadCredential=onebit-api-key:/keys/it's 5%%\n" in path.read_text()


@pytest.mark.parametrize(
    ("host", "address"), [("localhost", "127.0.0.1:8000"), ("0.0.0.0", "0.0.0.0:8000"), ("::1", "[::1]:8000")]
)
def test_a_socket_unit(tmp_path, host, address):
    service, socket = written(tmp_path, replace(UNIT, host=host, socket=True))
    assert f"ListenStream: {address}\n" in verified(socket, service)
    assert "WantedBy" not in service.read_text()
