"""A small home folder that the release wrote, stored as if its user's home were /home/user."""

import json
import shutil
import sys
from pathlib import Path

from tests.support import headers, projects, tiny_models
from tests.support.release import FOLDER
from tests.support.release.tour import SWAP_FILE, run
from tests.support.standin import standin

HOME = "/home/user"
PYTHON = f"{HOME}/.venv/bin/python"
MODEL = "models/small.gguf"
STORED = (
    ".config/onebit/**/*.yaml",
    ".config/systemd/user/*",
    ".local/share/onebit/engines/current.json",
    ".local/share/onebit/engines/records/*.json",
    ".local/share/applications/*",
    ".local/share/icons/**/*.svg",
    ".local/state/onebit/reports/*/*",
)
READINGS = ("config get", "profile show coder", "profile show team", "profile show swapped", "engine list")
"""Commands whose JSON is made of what was stored."""


def _must(*words):
    done = run(*words)
    assert done.returncode == 0, done.stderr
    return done.stdout


def write(home, engine):
    """Uses onebit as its owner would, and gives what the readings then print."""
    (home / MODEL).parent.mkdir()
    shutil.copy(tiny_models.model(), home / MODEL)
    (home / "keys").write_text("k3y\n")
    source = projects.project(home / "fork")
    patch = projects.patch(home / "faster.patch", "one", "two")
    _must("build", "--device", "cpu", "--source", source, "--patch", patch, "--name", "fork")
    _must("engine", "add", "main", "--binary", engine, "--family", "upstream")
    _must("engine", "use", "main")
    _must("config", "set", "default_model", home / MODEL)
    _must("config", "set", "allow_origin", "https://chat.example.com", "https://wiki.example.com")
    _must("config", "set", "memory_floor", "1G")
    sizes = ("--device", "cpu", "--threads", 1, "-np", 2, "--ctx-per-slot", "1k", "--cache-type", "q8_0")
    more = ("--alias", "coder", "--env", "MY_FLAG=1", "--keep-cache", "--idle-unload", "10m", "--port", 8123)
    more += ("--description", "Für Code: 'fast'", "--", "--seed", 7)
    _must("profile", "save", "coder", home / MODEL, *sizes, *more)
    _must("profile", "save", "team", "--profile", "coder", "-np", 3, "--api-key-file", home / "keys")
    command = "MY_FLAG=1 /usr/bin/env serve {model} --host {host} --port {port}"
    _must("engine", "add", "other", "--kind", "openai", "--command", command)
    (home / "swap.yaml").write_text(SWAP_FILE.replace("MODEL", str(home / MODEL)))
    _must("import", home / "swap.yaml")
    _must("service", "install", "coder")
    _must("service", "install", "team", "--socket")
    _must("launcher", "install", "coder")
    lane = ("--depth", 32, "--tokens", 4, "--lanes", "greedy", "--prompts", "cold", "--repeats", 2)
    _must("bench", "--profile", "coder", *lane, "--concurrency", 1)
    return {words: json.loads(_must(*words.split(), "--json")) for words in READINGS}


def stored_files(home):
    return sorted(path for pattern in STORED for path in home.glob(pattern))


def moved(text, home):
    return text.replace(PYTHON, sys.executable).replace(HOME, str(home))


def unpack(home, version):
    """Copies the folder, with stand-ins for its engines and its model.

    Units and launchers keep their bytes, and with them their seals.
    """
    source = FOLDER / version / "home"
    for path in stored_files(source):
        target, text = home / path.relative_to(source), path.read_text()
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(moved(text, home) if path.suffix in (".yaml", ".json") else text)
    engines = home / ".local/share/onebit/engines"
    for name in ("fork", "main"):
        standin(Path(engines, json.loads((engines / f"records/{name}.json").read_text())["binary"]).parent)
    headers.model(home / MODEL)
    (home / "keys").write_text("k3y\n")
