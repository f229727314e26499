"""Units and launcher entries as systemd and the desktop read them, and setups that are awkward to quote."""

import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.cli import onebit_json
from tests.support.programs import needed
from tests.support.serving import free_port

AWKWARD = '{"a": "it\'s 5% $x"}'
AWKWARD_WORDS = [
    '{"a": "it\'s 5% $x"}',
    "My Models/é.gguf",
    "%h %% ${HOME} $$",
    "a\\",
    "\\n",
    ";",
    "",
    "#x",
    "`a`",
]
_ESCAPES = {b"a": b"\a", b"b": b"\b", b"f": b"\f", b"n": b"\n", b"r": b"\r", b"t": b"\t", b"v": b"\v"}


def random_words(count, extra=""):
    chance, alphabet = random.Random(5), "ab \t\n\r\"'\\%$;#{}=~`&<é😀\u2028" + extra
    return ["".join(chance.choices(alphabet, k=chance.randint(1, 8))) for _ in range(count)]


def verified(*paths, system=False):
    """systemd's dump of the first unit. It must have no complaint about any of them."""
    command = [
        needed("systemd-analyze"),
        "--system" if system else "--user",
        "verify",
        "--man=no",
        *map(str, paths),
    ]
    env = {name: os.environ[name] for name in ("PATH", "HOME", "XDG_RUNTIME_DIR")}
    quiet = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    complaints = [line for line in quiet.stderr.split("\n") if any(path.name in line for path in paths)]
    assert (quiet.returncode, complaints) == (0, []), quiet.stderr
    env["SYSTEMD_LOG_LEVEL"] = "debug"
    dump = os.fsdecode(subprocess.run(command, env=env, capture_output=True, timeout=60).stdout)
    return dump.split("\t-> Unit ")[1]


def command_of(dump, setting="ExecStart"):
    """A command as the process gets it. The dump has C escapes, and `$$` is undone only at the start."""

    def unescape(match):
        return bytes([int(match[1], 8)]) if len(match[1]) == 3 else _ESCAPES.get(match[1], match[1])

    line = os.fsencode(re.search(rf"-> {setting}:\n\s+Command Line: ([^\n]*)", dump)[1])
    words = [
        each.removeprefix(b'"').removesuffix(b'"') for each in re.findall(rb'"(?:\\.|[^"\\])*"|[^ ]+', line)
    ]
    words = [os.fsdecode(re.sub(rb"\\([0-7]{3}|.)", unescape, word)) for word in words]
    assert not any("$" in word.replace("$$", "") for word in words)
    return [word.replace("$$", "$") for word in words]


def environment_of(dump):
    return dict(re.findall(r"\t\tEnvironment: (\w+)=(.*?)\n(?=\t\t[A-Z]\w+: )", dump, re.DOTALL))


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


def desktop_programs(tmp_path, monkeypatch):
    """The desktop's programs only note their arguments, and the session bus is nowhere."""
    monkeypatch.setenv("DBUS_SESSION_BUS_ADDRESS", f"unix:path={os.environ['XDG_RUNTIME_DIR']}/bus")
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    return {name: recorder(tmp_path / "bin", name) for name in ("xdg-open", "notify-send")}


def validate(path):
    done = subprocess.run([needed("desktop-file-validate"), path], capture_output=True, text=True, timeout=30)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


def click(path, action=None):
    """gio starts only an entry's main command, so an action's takes its place in a copy."""
    if action:
        text = path.read_text()
        line = re.search(rf"\[Desktop Action {action}\]\n.*\n(Exec=.*)", text)[1]
        path = Path.home() / "action.desktop"
        path.write_text(re.sub("Exec=.*", lambda _: line, text, count=1))
    env = {name: os.environ[name] for name in ("PATH", "XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS")}
    subprocess.run([needed("gio"), "launch", path], env=env, cwd="/", check=True, timeout=30)
