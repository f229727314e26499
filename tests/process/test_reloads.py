"""Reloads of a running server, on the stand-in engine. tests/unit/test_fleet.py has the transaction's logic."""

import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from onebit.host import instances
from tests.support import headers
from tests.support.cli import ONEBIT, onebit
from tests.support.planning import call, refusal
from tests.support.serving import serving, until
from tests.support.standin import behave, journal, standin
from tests.support.three_profiles import BOTH, add, states, three_profiles


@pytest.fixture
def fake(tmp_path, home):
    return three_profiles(tmp_path, home)


def test_a_reload_that_changes_the_set_of_models_applies_whole_or_not_at_all(fake, home):
    a, b, c = (home / "profiles" / f"{name}.yaml" for name in "abc")
    sound_b, later_c = b.read_text(), c.rename(c.with_suffix(".later"))
    with serving("--all") as server, ThreadPoolExecutor() as pool:

        def answering(name):
            return server.chat(model=name).json().get("model")

        assert [answering(name) for name in "abc"] == ["a", "b", None]
        add(home, "b", "paralel: 2")
        assert "Did you mean parallel" in refusal(2, command="reload")

        a.unlink()
        later_c.rename(c)
        b.write_text(f"{sound_b}args: --bad\n")
        behave(fake, dies_with="error: invalid argument: --bad", dies_if="--bad")
        assert "Nothing has changed" in refusal(4, command="reload")
        assert states(server) == {"a": "ready", "b": "ready"}
        assert [answering(name) for name in "abc"] == ["a", "b", None]

        b.write_text(f"{sound_b}args: --slow\n")
        behave(fake, never_loads_with="--slow")
        reload = pool.submit(server.instance.post, "/onebit/reload")
        until(lambda: "--slow" in journal(fake, "start")[-1]["argv"])
        early = pool.submit(answering, "c")
        until(lambda: server.model("c")["queued"])
        behave(fake)
        assert reload.result() == {
            "restarted": ["b"],
            "added": ["c"],
            "removed": ["a"],
            "cut": [],
            "left_out": [],
        }
        assert [early.result(), answering("a")] == ["c", None]


def test_reloads_that_are_asked_for_during_another_become_one(fake, home):
    with serving("--profile", "a") as server:
        add(home, "a", "args: --slow")
        behave(fake, never_loads_with="--slow")
        server.process.send_signal(signal.SIGHUP)
        until(lambda: len(journal(fake, "start")) == 2)
        for _ in range(8):
            server.process.send_signal(signal.SIGHUP)
            server.status()
        behave(fake)
        server.instance.post("/onebit/reload")
        assert server.http.get("/onebit/log").text.count("Reloaded") <= 3


def test_a_reload_applies_new_weights_a_repointed_engine_and_a_lower_budget(fake, home, tmp_path):
    link, other = tmp_path / "current", standin(tmp_path / "other")
    link.symlink_to(fake)
    with serving(*BOTH, "--llama-server", link) as server:
        assert call("load", "a", "b")[1]["loaded"] == ["a", "b"]
        assert call("reload")[1]["restarted"] == []
        headers.model(tmp_path / "retrained.gguf", gib=1).replace(tmp_path / "b.gguf")
        assert call("reload")[1]["restarted"] == ["b"]
        link.unlink()
        link.symlink_to(other)
        assert (call("reload")[1]["restarted"], len(journal(other, "start"))) == (["a", "b"], 2)
        onebit("config", "set", "memory_budget", "1.5G")
        call("reload")
        assert states(server) == {"a": "unloaded", "b": "ready"}


def test_systemd_is_told_why_a_start_or_a_reload_failed_and_root_finds_the_unit(
    fake, home, sysroot, monkeypatch
):
    folder, heard = os.environ["XDG_RUNTIME_DIR"], []
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager, ThreadPoolExecutor() as pool:
        manager.bind(f"{folder}/notify")
        pool.submit(lambda: heard.extend(iter(lambda: manager.recv(4096).decode(), "")))
        unit = {"NOTIFY_SOCKET": f"{folder}/notify", "RUNTIME_DIRECTORY": folder}
        try:
            with serving("--profile", "a", env=unit) as server:
                add(home, "a", "paralel: 2")
                assert "paralel" in refusal(2, "--pid", server.process.pid, command="reload")
                until(
                    lambda: any(
                        x.startswith("STATUS=The last reload failed") and "paralel" in x for x in heard
                    )
                )

                (sysroot / "run").mkdir()
                (sysroot / "run/onebit.run").symlink_to(folder)
                with monkeypatch.context() as root:
                    root.setenv("ONEBIT_HOME", str(home / "another"))
                    root.setattr(os, "geteuid", lambda: 0)
                    assert instances.find().log == server.instance.log

            with (home / "journal").open("w+") as stream:
                found = os.fstat(stream.fileno())
                unit["JOURNAL_STREAM"] = f"{found.st_dev}:{found.st_ino}"
                command = [ONEBIT, "serve", "--profile", "a"]
                assert subprocess.run(command, env=os.environ | unit, stderr=stream).returncode == 2
            assert (home / "journal").read_text().startswith("<3>error: ")
            until(lambda: heard[-1].startswith("STATUS=Failed: ") and "paralel" in heard[-1])
        finally:
            manager.sendto(b"", f"{folder}/notify")


@pytest.mark.parametrize("args", ["--lora-scaled {}:0.5", "--chat-template-file {}", "--lora other,{}"])
def test_replacing_any_file_that_the_engine_reads_restarts_it_and_a_growing_log_does_not(
    fake, home, tmp_path, args
):
    read, written = tmp_path / "input.j2", tmp_path / "engine.log"
    read.write_text("one")
    add(home, "a", f"args: {args.format(read)} --log-file {written}")
    with serving("--profile", "a"):
        written.write_text("a line")
        assert call("reload")[1]["restarted"] == []
        read.write_text("another")
        assert call("reload")[1]["restarted"] == ["a"]


def test_a_reload_says_that_it_cut_an_answer(fake, home):
    with serving("--profile", "a", "--drain-timeout", 0.1) as server, server.stream("do:wait") as answer:
        add(home, "a", "threads: 3")
        assert "Running requests of a were cut" in onebit("reload").stderr
        assert b"[DONE]" not in answer.read()
