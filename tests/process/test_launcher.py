"""`onebit launcher`: entries judged by desktop-file-validate, and started by GLib as on a desktop."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from onebit.errors import UsageError
from onebit.manage.service import desktop, launcher
from tests.support.cli import onebit, onebit_json
from tests.support.desktop import (
    AWKWARD_WORDS,
    awkward_setup,
    click,
    desktop_programs,
    random_words,
    recorder,
    validate,
    write_profile,
)
from tests.support.programs import needed
from tests.support.serving import until
from tests.support.standin import standin


@pytest.fixture(autouse=True)
def desk(tmp_path, monkeypatch):
    return desktop_programs(tmp_path, monkeypatch)


@pytest.fixture
def settings(tmp_path, monkeypatch, tiny):
    yield awkward_setup(tmp_path, monkeypatch, standin(tmp_path / "engine"), tiny)
    onebit("stop", code=None)


@pytest.fixture
def entry():
    return Path.home() / ".local/share/applications/onebit-chat.desktop"


def test_any_argument_and_variable_reaches_the_process_unchanged(tmp_path):
    words, out = AWKWARD_WORDS + random_words(200), tmp_path / "out"
    script = "import json,os,sys; json.dump([sys.argv[2:], os.environ['V']], open(sys.argv[1] + '~', 'w'))"
    script += "; os.rename(sys.argv[1] + '~', sys.argv[1])"
    command = [sys.executable, "-c", script, str(out), *words]
    made = launcher.DesktopEntry(
        "a\nExec=x \\", "5% of\tit", "/a b/é.svg", command, "%f %U", {"V": "".join(words)}
    )
    path = tmp_path / "a.desktop"
    path.write_text(launcher.render(made))
    validate(path)
    click(path)
    until(out.exists)
    assert json.loads(out.read_text()) == [[*words, "open", "%f %U"], "".join(words)]


@pytest.mark.parametrize("word", ["a\x01", "a\udcff"])
def test_what_an_entry_cannot_hold_is_refused(word):
    with pytest.raises(UsageError):
        launcher.render(launcher.DesktopEntry("a", "b", "c", ["/bin/true"], word, {}))


def test_a_failed_start_is_one_notification_and_leaves_a_log(settings, entry, desk):
    write_profile("chat", **settings | {"model": "/nowhere/<b>&\\n.gguf"})
    assert "a click will fail" in onebit("launcher", "install", "chat").stderr
    assert "/nowhere/<b>" in onebit("launcher", "open", "chat", code=2).stderr
    ((*_, summary, body),) = desk["notify-send"]()
    assert summary == "chat (onebit) failed"
    assert "/nowhere/&lt;b&gt;&amp;\\\\n.gguf" in body
    assert desk["xdg-open"]() == []
    onebit("launcher", "logs", "chat")
    assert "/nowhere/<b>" in Path(desk["xdg-open"]()[0][0]).read_text()


def test_a_server_that_dies_later_is_reported(settings, desk):
    write_profile("chat", **settings)
    onebit("launcher", "open", "chat")
    os.kill(onebit_json("status")["pid"], signal.SIGKILL)
    assert "killed by signal 9" in until(desk["notify-send"])[0][-1]


def test_a_click_on_a_removed_profile_says_so(entry, desk):
    profile = write_profile("chat")
    onebit("launcher", "install", "chat")
    profile.unlink()
    click(entry)
    assert "no profile named 'chat'" in until(desk["notify-send"])[0][-1]
    onebit("launcher", "uninstall", "chat")
    assert not entry.exists()


def test_uninstall_removes_only_what_onebit_wrote(entry):
    for name in ("chat", "code"):
        write_profile(name)
        onebit("launcher", "install", name)
    assert entry.read_text() == onebit("launcher", "print", "chat").stdout
    icon = Path(re.search("^Icon=(.*)", entry.read_text(), re.M)[1])
    assert ElementTree.parse(icon).getroot().tag.endswith("svg")
    edited = entry.read_text().replace("Terminal=false", "Terminal=true")
    entry.write_text(edited)
    for verb in ("install", "uninstall"):
        assert "edited" in onebit("launcher", verb, "chat", code=2).stderr
    assert entry.read_text() == edited

    assert onebit_json("launcher", "uninstall", "chat", "--force")["removed"] == [str(entry)]
    assert str(icon) in onebit_json("launcher", "uninstall", "code")["removed"]
    icon.write_text("<svg>mine</svg>")
    onebit("launcher", "install", "chat")
    onebit("launcher", "uninstall", "chat")
    assert icon.read_text() == "<svg>mine</svg>"
    assert "no launcher entry" in onebit("launcher", "uninstall", "chat", code=2).stderr


def test_without_notify_send_the_notification_goes_over_a_real_bus(tmp_path):
    needed("gio")  # gdbus comes with it.
    recorder(tmp_path / "bin", "notify-send", status=1)
    address, seen = os.environ["DBUS_SESSION_BUS_ADDRESS"], tmp_path / "seen"
    config = tmp_path / "bus.conf"
    config.write_text(
        f'<busconfig><listen>{address}</listen><policy context="default">'
        '<allow send_destination="*" eavesdrop="true"/><allow eavesdrop="true"/></policy></busconfig>'
    )
    running = [subprocess.Popen([needed("dbus-daemon"), f"--config-file={config}", "--nofork"])]
    try:
        until(Path(address.partition("=")[2]).exists)
        with seen.open("w") as file:
            running.append(subprocess.Popen(["dbus-monitor", "--address", address], stdout=file))
        until(lambda: "NameLost" in seen.read_text())
        # Nothing on this bus shows notifications, and the caller is told so.
        assert desktop.notify('it\'s "5%" é', "a\\b <c>\n[1]", urgent=True) is False
        until(lambda: "int32 -1" in seen.read_text())
    finally:
        for process in reversed(running):
            process.terminate()
            process.wait(10)
    call = seen.read_text().partition("member=Notify\n")[2]
    types = " ".join(re.findall(r"^   (\w+)", call, re.M)[:8])
    assert types == "string uint32 string string string array array int32"
    assert 'string "it\'s "5%" é"\n   string "a\\b &lt;c&gt;\n[1]"\n' in call
    assert "byte 2" in call
