"""Unit text, judged by systemd's own parser. No manager is started or spoken to."""

import os
import random
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from onebit.desktop import owned, units
from onebit.errors import UsageError

AWKWARD = ['{"a": "it\'s 5% $x"}', "My Models/é.gguf", "%h %% ${HOME} $$", "a\\", "\\n", ";", "", "#x", "`a`"]
UNIT = units.Unit("onebit-t", "A test", [sys.executable, "serve"], {}, "127.0.0.1", 8000, 30)
_ESCAPES = {b"a": b"\a", b"b": b"\b", b"f": b"\f", b"n": b"\n", b"r": b"\r", b"t": b"\t", b"v": b"\v"}


def random_words(count, extra=""):
    chance, alphabet = random.Random(5), "ab \t\n\r\"'\\%$;#{}=~`&<é😀\u2028" + extra
    return ["".join(chance.choices(alphabet, k=chance.randint(1, 8))) for _ in range(count)]


def verified(*paths, system=False):
    """systemd's dump of the first unit. It must have no complaint about any of them."""
    command = ["systemd-analyze", "--system" if system else "--user", "verify", "--man=no", *map(str, paths)]
    env = {name: os.environ[name] for name in ("PATH", "HOME", "XDG_RUNTIME_DIR")}
    quiet = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    complaints = [line for line in quiet.stderr.split("\n") if any(path.name in line for path in paths)]
    assert (quiet.returncode, complaints) == (0, []), quiet.stderr
    env["SYSTEMD_LOG_LEVEL"] = "debug"
    dump = os.fsdecode(subprocess.run(command, env=env, capture_output=True, timeout=60).stdout)
    return dump.split("\t-> Unit ")[1]


def command_of(dump):
    """ExecStart as the process gets it. The dump has C escapes, and `$$` is undone only at the start."""

    def unescape(match):
        return bytes([int(match[1], 8)]) if len(match[1]) == 3 else _ESCAPES.get(match[1], match[1])

    line = os.fsencode(re.search(r"-> ExecStart:\n\s+Command Line: ([^\n]*)", dump)[1])
    words = [
        each.removeprefix(b'"').removesuffix(b'"') for each in re.findall(rb'"(?:\\.|[^"\\])*"|[^ ]+', line)
    ]
    words = [os.fsdecode(re.sub(rb"\\([0-7]{3}|.)", unescape, word)) for word in words]
    assert not any("$" in word.replace("$$", "") for word in words)
    return [word.replace("$$", "$") for word in words]


def environment_of(dump):
    return dict(re.findall(r"\t\tEnvironment: (\w+)=(.*?)\n(?=\t\t[A-Z]\w+: )", dump, re.DOTALL))


def written(folder, unit):
    for name, text in units.render(unit).items():
        (folder / name).write_text(text)
    return [folder / name for name in units.render(unit)]


def test_any_argument_and_variable_reaches_the_process_unchanged(tmp_path):
    command = [sys.executable, *AWKWARD, *random_words(300, "\x01\x7f\udcff")]
    environment = {f"V{number}": value for number, value in enumerate(AWKWARD + random_words(300, "\x01"))}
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
    account = units.Account("daemon", groups=("video",), key_file="/keys/it's 5%", writable=("/usr/a b",))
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


@pytest.mark.parametrize(
    "change", [{"port": 0}, {"host": "example.invalid"}, {"environment": {"ONEBIT_HOME": "/\udcff"}}]
)
def test_what_a_unit_cannot_say_is_refused(change):
    with pytest.raises(UsageError):
        units.render(replace(UNIT, socket=True, **change))


def test_the_seal_tells_whose_a_file_is(tmp_path):
    path, text = tmp_path / "a", owned.sealed("[Unit]\n")
    assert owned.state(path) == "absent"
    cases = {
        text: "ours",
        text + "#\n": "edited",
        "#\n" + text: "edited",
        "[Unit]\n": "foreign",
        "": "foreign",
    }
    for content, expected in cases.items():
        path.write_text(content)
        assert owned.state(path) == expected
    path.write_text(text.replace("format 1", "format 2"))
    with pytest.raises(UsageError, match="format 2"):
        owned.state(path)


def test_different_names_get_different_files():
    names = ["é", "è", "a b", "a+b", "a_b", "x" * 90, "x" * 91]
    slugs = {owned.slug(name) for name in names}
    assert len(slugs) == len(names)
    assert all(re.fullmatch(r"[a-z0-9_.-]{1,90}", each) for each in slugs)
