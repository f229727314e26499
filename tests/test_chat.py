"""`onebit chat`: on the real engine, in pipes and on a terminal, and against scripted streams for faults."""

import io
import json
import os
import pty
import re
import select
import signal
import subprocess
import time

import httpx
import psutil
import pytest
from rich.console import Console

from onebit.app.chat import Conversation, pick_model
from onebit.cli import chat_view
from onebit.errors import NotNowError, OnebitError, UsageError
from tests.cli import ONEBIT, onebit, onebit_json
from tests.serving import serving, until

FRANCE = "What is the capital of France?"
SHORT = ("--temperature", "0", "--max-tokens", "8")
DOCUMENT = """# Title

Some **bold** text, a `vector<int>` and a <div>.

1. one

2. two
   more

```python
a = 1

b = 2
```

| x | y |
|---|---|
| 1 | 2 |

The end \x1b]0;title\x07 &#27;[2J.
"""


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


def test_without_a_server_it_says_how_to_start_one():
    done = onebit("chat", "Hello", code=None)
    assert done.returncode
    assert "onebit serve" in done.stderr


def event(**delta):
    return f"data: {json.dumps({'choices': [{'delta': delta}]}, ensure_ascii=False)}\n\n"


def scripted(*replies):
    """Each reply is a status and a body, which arrives a byte at a time."""
    sent, left = [], list(replies)

    def answer(request):
        sent.append(json.loads(request.content)["messages"])
        status, body = left.pop(0)
        return httpx.Response(status, content=(bytes([byte]) for byte in body.encode()))

    client = httpx.Client(transport=httpx.MockTransport(answer), base_url="http://onebit")
    return Conversation(client, "m", "Be brief."), sent


WHOLE = (200, ": ping\n\n" + event(reasoning_content="Hm.") + event(content="😀\u2028a") + "data: [DONE]\n\n")


@pytest.mark.parametrize(
    ("reply", "kind", "cause"),
    [
        ((200, event(content="Half")), OnebitError, "broke off"),
        (
            (200, event(content="Half") + 'data: {"error": {"message": "It died."}}\n\n'),
            OnebitError,
            "It died",
        ),
        ((503, '{"error": {"message": "Paused."}}'), NotNowError, "Paused"),
        ((502, "<html>"), OnebitError, "502"),
    ],
)
def test_a_failed_turn_is_an_error_and_leaves_the_history_alone(reply, kind, cause):
    conversation, sent = scripted(WHOLE, reply, WHOLE)
    answer = conversation.ask("one", lambda *_: None)
    assert (answer.content, answer.reasoning, answer.tokens_per_second) == ("😀\u2028a", "Hm.", None)
    with pytest.raises(kind, match=cause):
        conversation.ask("two", lambda *_: None)
    conversation.ask("three", lambda *_: None)
    assert [each["content"] for each in sent[-1]] == ["Be brief.", "one", "😀\u2028a", "three"]


def test_an_interrupted_answer_stays_in_the_history():
    def interrupt(*_):
        raise KeyboardInterrupt

    conversation, _ = scripted((200, event(content="Half") + event(content=" and more")))
    with pytest.raises(KeyboardInterrupt):
        conversation.ask("one", interrupt)
    assert [each["content"] for each in conversation.history] == ["one", "Half"]


def test_which_model_is_asked():
    def status(**states):
        plans = {name: {"mode": "embedding" if name == "e" else "chat"} for name in states}
        common = [{"name": n, "profile": f"p{n}", "aliases": [n * 2], "plan": plans[n]} for n in states]
        return {"models": [each | {"state": states[each["name"]]} for each in common]}

    assert pick_model(status(a="unloaded", e="ready"), None) == "a"
    assert pick_model(status(a="unloaded", b="ready"), None) == "b"
    assert pick_model(status(a="unloaded", b="ready"), None, "pa") == "a"
    assert pick_model(status(a="unloaded", b="ready"), "aa") == "a"
    for models, asked in ((status(a="ready", b="ready"), None), (status(a="ready", e="ready"), "e")):
        with pytest.raises(UsageError):
            pick_model(models, asked)


def shown(pieces):
    console = Console(file=io.StringIO(), width=60)
    with chat_view.markdown(console) as listener:
        for piece in pieces:
            listener(piece, False)
        early = console.file.getvalue()
    return early, [line.rstrip() for line in console.file.getvalue().split("\n") if line.strip()]


def test_markdown_is_drawn_the_same_however_it_arrives():
    early, lines = shown(DOCUMENT)
    assert lines == shown([DOCUMENT.replace("\n", "\r\n")])[1]
    assert "b = 2" in early
    assert "Some bold text, a vector<int> and a <div>." in lines
    assert " 2 two more" in lines
    assert not re.search("[\x1b\x07]", "".join(lines))
