"""What a user of any release stored opens whole, and what it installed still runs and is still onebit's."""

import json
import re
import shlex
import subprocess

import pytest

from tests.support.planning import call, plan, value
from tests.support.release import FOLDER, VERSIONS, recorded, tour
from tests.support.release import home as stored
from tests.support.release.shapes import lost_values
from tests.support.serving import serving

UNITS, APPLICATIONS = ".config/systemd/user", ".local/share/applications"


@pytest.fixture(params=VERSIONS)
def version(request):
    return request.param


@pytest.fixture
def user(home, tmp_path, monkeypatch, version):
    monkeypatch.delenv("ONEBIT_HOME")
    stored.unpack(tmp_path / "user", version)
    return tmp_path / "user"


def commands_in(path, key, user):
    lines = re.findall(rf"^{key}=(.*)", path.read_text(), re.MULTILINE)
    return [shlex.split(stored.moved(line, user)) for line in lines]


def test_config_profiles_and_engines_read_as_they_did_and_stay_unchanged(user, version):
    before = {path: path.read_bytes() for path in stored.stored_files(user)}
    readings = json.loads(stored.moved(json.dumps(recorded(f"{version}/readings")), user))
    for words, was in readings.items():
        code, now = call(*words.split())
        assert (code, lost_values(was, now)) == (0, []), words
    assert {path: path.read_bytes() for path in stored.stored_files(user)} == before
    assert len(before) == len(stored.stored_files(FOLDER / version / "home")) >= 14


def test_a_profile_that_extends_another_plans_what_it_says(user):
    planned = plan("--profile", "team")
    assert (planned["slots"], planned["ctx_per_slot"], planned["engine"]["name"]) == (3, 1024, "main")
    assert [value(planned, flag) for flag in ("-t", "-ctk", "--seed")] == ["1", "q8_0", "7"]
    assert (planned["env"]["MY_FLAG"], planned["name"]) == ("1", "coder")


def test_the_history_of_engines_can_be_rolled_back(user):
    assert call("engine", "rollback") == (0, {"current": {"cpu": "fork"}})


def test_a_units_command_serves_and_the_launchers_stops_it(user):
    (start,) = commands_in(user / UNITS / "onebit-coder.service", "ExecStart", user)
    at = start.index("serve")
    with serving(*start[at + 1 :], command=start[:at]) as server:
        assert server.chat(model="coder").status_code == 200
        clicks = commands_in(user / APPLICATIONS / "onebit-coder.desktop", "Exec", user)
        subprocess.run(next(each for each in clicks if "stop" in each), check=True, timeout=60)
        assert server.process.wait(60) == 0


def test_units_and_launchers_are_replaced_and_removed_without_force(user):
    for words in ("service install coder", "launcher install coder"):
        done = tour.run(*words.split())
        assert done.returncode == 0, done.stderr
    for words in ("service uninstall coder", "service uninstall team", "launcher uninstall coder"):
        assert call(*words.split())[0] == 0
    assert not [
        path
        for folder in (UNITS, APPLICATIONS, ".local/share/icons")
        for path in (user / folder).rglob("*.*")
    ]
