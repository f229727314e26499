"""A launcher entry, started by GLib as on a desktop, serves on the real engine."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.support import tiny_models
from tests.support.cli import onebit, onebit_json
from tests.support.desktop import (
    assert_runs_the_plan,
    awkward_setup,
    click,
    desktop_programs,
    validate,
    write_profile,
)
from tests.support.serving import until


@pytest.fixture(autouse=True)
def desk(tmp_path, monkeypatch):
    return desktop_programs(tmp_path, monkeypatch)


@pytest.fixture
def settings(tmp_path, monkeypatch, engine):
    yield awkward_setup(tmp_path, monkeypatch, engine, tiny_models.model())
    onebit("stop", code=None)


@pytest.fixture
def entry():
    return Path.home() / ".local/share/applications/onebit-chat.desktop"


def servers(profile):
    found = []
    for process in psutil.process_iter(["cmdline", "environ"]):
        ours = (process.info["environ"] or {}).get("ONEBIT_HOME") == os.environ["ONEBIT_HOME"]
        if ours and (process.info["cmdline"] or [])[-2:] == ["--profile", profile]:
            found.append(process)
    return [each for each in found if each.parent() not in found]


def test_clicks_start_one_server_show_it_and_stop_it(settings, entry, desk):
    write_profile("chat", **settings | {"port": 0}, description="Daily chat")
    assert onebit("launcher", "install", "chat").stderr == ""
    validate(entry)
    assert "\nComment=Daily chat\n" in entry.read_text()

    with ThreadPoolExecutor() as pool:
        list(pool.map(click, [entry] * 2))
    until(lambda: len(desk["xdg-open"]()) == 2)
    until(lambda: onebit_json("status", code=None).get("ready"))
    status = onebit_json("status")
    assert [each.pid for each in servers("chat")] == [status["pid"]]
    assert desk["xdg-open"]() == [[f"{status['url']}/onebit/"]] * 2
    assert_runs_the_plan("chat")

    click(entry, "logs")
    until(lambda: desk["xdg-open"]()[-1] == [f"{status['url']}/onebit/#log"])
    click(entry, "stop")
    assert until(desk["notify-send"])[0][-2] == "chat (onebit) has stopped"
    until(lambda: not servers("chat"))
    assert len(desk["notify-send"]()) == 1
