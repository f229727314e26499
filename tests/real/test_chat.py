"""`onebit chat` on the real engine, in pipes and on a terminal."""

import os
import pty
import re
import select
import signal
import subprocess
import time

import psutil
import pytest

from onebit.cli.main import run
from tests.support.cli import ONEBIT, onebit, onebit_json
from tests.support.serving import serving, until

FRANCE = "What is the capital of France?"
SHORT = ("--temperature", "0", "--max-tokens", "8")


@pytest.fixture
def server(engine, model):
    args = (model, "--llama-server", engine, "--device", "cpu", "--threads", "1", "-c", "512")
    with serving(*args, env={"ONEBIT_API_KEY": "secret"}) as running:
        yield running


def test_a_prompt_from_an_argument_a_pipe_or_both(server, home):
    done = onebit("chat", FRANCE, *SHORT)
    assert done.stdout.startswith("The capital of France is Paris.")
    assert re.fullmatch(r"8 tokens, [\d.]+ tok/s, first token after [\d.]+ s, cut off .*\n", done.stderr)
    piped = onebit_json("chat", *SHORT, input=FRANCE)
    assert piped["content"] + "\n" == done.stdout
    both = onebit_json("chat", "Answer", "briefly.", *SHORT, input=FRANCE)
    assert both["prompt_tokens"] > piped["prompt_tokens"]

    assert "512" in onebit("chat", input="word " * 2000, code=2).stderr
    assert "no prompt" in onebit("chat", code=2).stderr
    assert "UTF-8" in onebit("chat", "caf\udce9", code=2).stderr
    assert "no chat model named" in onebit("chat", "Hi", "--model", "other", code=2).stderr
    assert not any(b"France" in path.read_bytes() for path in home.rglob("*") if path.is_file())


def test_a_conversation_on_a_terminal(server):
    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm", "NO_COLOR": "1"}
    command = [ONEBIT, "chat", "--temperature", "0", "--max-tokens", "12"]
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=env)
    everything = b""

    def reply(typed):
        nonlocal everything
        os.write(ours, typed.encode())
        seen, deadline = b"", time.monotonic() + 120
        while not re.search(rb"\n(\x1b\S*)?> $", seen):
            assert time.monotonic() < deadline, seen
            seen += os.read(ours, 65536) if select.select([ours], [], [], 1)[0] else b""
        everything += seen
        return seen.decode()

    try:
        assert "/clear" in reply("")
        assert "tok/s" in reply("Hello, my name is Zoltan.\n")
        assert "Zoltan" in reply("What is my name?\n")
        reply("/clear\n")
        assert "Zoltan" not in reply("What is my name?\n")
        assert reply("Two lines,\npasted at once.\n").count("tok/s") == 1
        # Python's readline loop sees a signal only once it waits for a key.
        until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_SLEEPING)
        process.send_signal(signal.SIGINT)
        reply("")
        os.write(ours, b"\x04")
        assert process.wait(30) == 0
        assert not re.search(rb"\x1b\[(\d+;)*(3\d|9[0-7])(;\d+)*m", everything)
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)


def test_without_a_server_it_says_how_to_start_one(monkeypatch, capsys):
    """Another user's server on this machine would get another hint, so no process is to be seen."""
    monkeypatch.setattr(psutil, "process_iter", lambda *_, **__: iter(()))
    assert run(["chat", "Hello"]) == 1
    assert "onebit serve" in capsys.readouterr().err
