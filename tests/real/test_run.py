"""`onebit run` from an empty library, on the real engine and a stand-in hub."""

import os
import pty
import subprocess
import threading

import pytest

from onebit.builds import store
from onebit.cli import fetching
from onebit.cli.main import run
from onebit.config import profiles
from onebit.errors import EngineError
from onebit.host import instances
from tests.support.cli import ONEBIT, onebit
from tests.support.hub import serving_hub
from tests.support.planning import write_profile
from tests.support.serving import free_port, serving, until

STARTER = "Qwen/Qwen3-4B-GGUF:Q4_K_M"
QUESTION = "What is the capital of France?"


@pytest.fixture
def hub(home, monkeypatch, model, sysroot):
    (home / "config.yaml").write_text(
        f"port: {free_port()}\nargs: --temp 0 -n 12\nctx_size: 512\nself_check: off"
    )
    with serving_hub(monkeypatch) as hub:
        weights = model.read_bytes()
        hub.repos["Qwen/Qwen3-4B-GGUF"] = {"Qwen3-4B-Q4_K_M.gguf": weights}
        hub.repos["Qwen/Qwen3-8B-GGUF"] = {"Qwen3-8B-Q4_K_M.gguf": weights}
        yield hub
    for each in instances.running():
        each.stop(force=True)


@pytest.fixture
def _built(hub, engine):
    store.save_engine(store.EngineRecord("mine", engine), make_current=True)


def test_one_question_then_a_download_during_the_build_and_an_answer(hub, engine, monkeypatch, capsys):
    def build(device):
        until(lambda: hub.downloads, what="the download to begin before the build has ended")
        store.save_engine(store.EngineRecord(device, engine), make_current=True)

    questions = []
    monkeypatch.setattr(fetching, "build_with_progress", build)
    monkeypatch.setattr("onebit.cli.output.is_interactive", lambda: True)
    monkeypatch.setattr("typer.confirm", lambda question, **_: questions.append(question) or True)
    assert run(["run", QUESTION]) == 0
    said = capsys.readouterr()
    assert "Paris" in said.out and len(questions) == 1
    assert f"build the engine for cpu (some minutes, once) and download {STARTER} (138 MiB)" in said.err
    port = instances.find().port
    assert f"until `onebit stop --port {port}`" in said.err

    assert "Paris" in onebit("run", "qwen3:4b", input=QUESTION).stdout and len(hub.downloads) == 1
    assert f"`onebit stop --port {port}`" in onebit("run", "qwen3:8b", "Hi", "--yes", code=5).stderr
    assert "no file" in onebit("run", "./no such.gguf", "Hi", code=2).stderr
    assert instances.find().is_ready() and len(hub.downloads) == 1

    onebit("pull", "qwen3:8b")
    assert "No engine needed a restart" in onebit("reload").stdout
    assert "Paris" in onebit("chat", "--model", "qwen3:4b", QUESTION).stdout


@pytest.mark.usefixtures("_built")
def test_a_profile_with_a_port_of_its_own_gets_its_own_server(hub, home, model):
    write_profile(home, "mine", f"model: {model}\nport: {free_port()}")
    with serving(model):
        for _ in range(2):
            assert "Paris" in onebit("run", "--profile", "mine", QUESTION).stdout
            assert len(instances.running()) == 2


def test_a_model_that_is_passed_through_is_not_replaced_by_the_starter(hub, model, monkeypatch):
    fetched = []
    monkeypatch.setattr(fetching, "fetch", lambda *args: fetched.append(args[1:3]))
    assert run(["serve", "--yes", "--", "-m", str(model)]) == 4
    assert fetched == [("cpu", [])]


def test_nothing_is_fetched_unasked(hub):
    assert "--yes" in onebit("run", QUESTION, code=2).stderr
    ours, theirs = pty.openpty()
    os.write(ours, b"n\n")
    done = subprocess.run([ONEBIT, "run"], stdin=theirs, capture_output=True, text=True, timeout=120)
    assert done.returncode == 2 and done.stderr.count("Go on?") == 1
    assert not hub.downloads and not store.names() and not instances.running()


def test_what_is_sure_to_fail_does_so_before_the_build(hub, monkeypatch):
    monkeypatch.setattr(fetching, "build_with_progress", pytest.fail)
    with pytest.raises(Exception, match="does not have"):
        fetching.fetch(profiles.stack(), "cpu", ["gpt-oss:20b"], yes=True)


def test_a_build_that_fails_does_not_wait_for_a_stalled_download(hub, monkeypatch):
    def build(device):
        until(lambda: hub.downloads)
        raise EngineError("No compiler.")

    hub.cut_after, hub.hold = 1 << 20, threading.Event()
    monkeypatch.setattr(fetching, "build_with_progress", build)
    with pytest.raises(EngineError):
        fetching.fetch(profiles.stack(), "cpu", ["qwen3:4b"], yes=True)
    hub.hold.set()
    assert len(hub.downloads) == 1


@pytest.mark.usefixtures("_built")
def test_what_is_added_beside_a_running_all_is_not_answered_by_another_model(hub, home, model):
    write_profile(home, "first", f"model: {model}")
    with serving("--all") as server:
        assert server.chat(model="first").status_code == 200
        engine_pid = server.model("first")["engine_pid"]
        assert f"`onebit reload --port {server.port}`" in onebit("pull", "qwen3:4b").stderr
        refused = server.chat(model="qwen3:4b")
        assert refused.status_code == 404 and "`onebit reload`" in refused.json()["error"]["message"]

        assert "Paris" in onebit("run", "qwen3:8b", QUESTION, "--yes").stdout
        assert server.chat(model="qwen3:4b").json()["choices"]
        assert server.model("first")["engine_pid"] == engine_pid
