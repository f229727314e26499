"""The terminal chat: scripted streams for faults, the choice of a model, and drawing Markdown."""

import io
import json
import re

import httpx
import pytest
from rich.console import Console

from onebit.cli import chat_view
from onebit.cli.chat_session import ChatSession
from onebit.cli.served_models import pick_chat_model
from onebit.errors import NotNowError, OnebitError, UsageError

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
    return ChatSession(client, "m", "Be brief."), sent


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
        return {"models": [each | {"state": states[each["name"]], "presets": []} for each in common]}

    assert pick_chat_model(status(a="unloaded", e="ready"), None) == "a"
    assert pick_chat_model(status(a="unloaded", b="ready"), None) == "b"
    assert pick_chat_model(status(a="unloaded", b="ready"), None, "pa") == "a"
    assert pick_chat_model(status(a="unloaded", b="ready"), "aa") == "a"
    with_preset = {"models": [each | {"presets": ["a-fast"]} for each in status(a="ready")["models"]]}
    assert pick_chat_model(with_preset, "a-fast") == pick_chat_model(with_preset, "A-Fast:latest") == "a-fast"
    assert pick_chat_model(with_preset, "AA:latest") == "a"
    for models, asked in ((status(a="ready", b="ready"), None), (status(a="ready", e="ready"), "e")):
        with pytest.raises(UsageError):
            pick_chat_model(models, asked)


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
