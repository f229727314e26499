"""The model that `make run` starts with, against a stand-in hub."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from onebit.builds import store
from onebit.config import folders, profiles
from scripts import convert
from tests.support.hub import serving_hub


@pytest.fixture
def hub(home, monkeypatch):
    with serving_hub(monkeypatch) as hub:
        yield hub


def starter(*args):
    command = [sys.executable, "-m", "scripts.starter", *map(str, args)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.fixture
def _has_engine(hub, engine, tmp_path, monkeypatch):
    monkeypatch.setenv("ONEBIT_SYSROOT", str(tmp_path))
    store.save_engine(store.EngineRecord("mine", engine))


@pytest.mark.usefixtures("_has_engine")
def test_make_run_pulls_the_starter_only_when_no_model_is_chosen(hub, model):
    hub.repos["Qwen/Qwen3-4B-GGUF"] = {"Qwen3-4B-Q4_K_M.gguf": b"weights"}
    for args in ([model, "--", "-np", "2"], ["--help"], ["--no-such-option"]):
        assert starter(*args) == ""
    starter("--device", "cpu", "--port", "0")
    assert profiles.stack().settings.default_model == "qwen3:4b"
    folders.config_file().write_text("default_model: mine\n")
    assert starter() == "" and folders.config_file().read_text() == "default_model: mine\n"
    assert len(hub.downloads) == 1 and store.names() == ["mine"]


@pytest.mark.usefixtures("_has_engine")
def test_make_run_says_so_when_it_takes_the_small_model(hub, model, monkeypatch, capsys):
    from scripts import starter as script

    def link(original, target):
        assert original == convert.CHAT
        target.parent.mkdir(parents=True)
        os.symlink(model, target)

    hub.status = 403
    monkeypatch.setattr(convert, "download_and_convert", link)
    assert script.main([]) == 0
    said = capsys.readouterr().err
    assert "refuses Qwen/Qwen3-4B-GGUF" in said and f"Taking {convert.CHAT.repo} instead" in said
    assert profiles.stack().settings.default_model == "SmolLM2-135M-Instruct-Q8_0"
    assert starter() == ""
