"""Streams through the relay, however the engine's bytes are cut into pieces."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onebit.gateway.apis.ollama.answers import GenerationRewriter, Lines
from onebit.gateway.apis.ollama.api import Rewritten
from tests.support.apis import ScriptedEngine, call_to, relayed
from tests.support.conversations import WRITERS
from tests.support.serving import events

CHAT, MESSAGES, RESPONSES = WRITERS
ERROR = {"code": 500, "message": "Compute error.", "type": "server_error"}
TRAPS = [
    "\n\n",
    "data: [DONE]",
    'data: {"error"',
    "event: error\n",
    "response.completed",
    "function_call",
    "🙂",
]
texts = st.lists(
    st.sampled_from(TRAPS) | st.text('a "\\\n\u2028é', min_size=1, max_size=5), min_size=1, max_size=6
)
cuts = st.lists(st.integers(0, 2000), max_size=12)


def data(document):
    return f"data: {json.dumps(document, ensure_ascii=False, separators=(',', ':'))}\n\n".encode()


def named(name, **more):
    return f"event: {name}\n".encode() + data({"type": name, **more})


def delta(**fields):
    return data({"choices": [{"index": 0, "delta": fields}]})


def chat_ending(reason="stop"):
    timings = {"cache_n": 2, "prompt_n": 3, "predicted_n": 4}
    return (
        data({"choices": [{"finish_reason": reason, "delta": {}}], "timings": timings}) + b"data: [DONE]\n\n"
    )


def completed(written=4, total=9, output=()):
    usage = {"output_tokens": written, "total_tokens": total}
    return named("response.completed", response={"status": "completed", "output": output, "usage": usage})


def stream(path, words):
    """Gives the events up to the last word, then the ending, then an error in its place."""
    if path == CHAT:
        return [delta(content=word) for word in words], chat_ending(), data({"error": ERROR})
    if path == MESSAGES:
        said = [named("content_block_delta", delta={"text": word}) for word in words]
        return [named("message_start"), *said], named("message_stop"), b"event: error\n" + data(ERROR)
    said = [named("response.output_text.delta", delta=word) for word in words]
    return [named("response.created", response={"id": "resp_1"}), *said], completed(), data({"error": ERROR})


def cut(whole, places):
    edges = sorted({0, len(whole), *(each % len(whole) for each in places)})
    return [whole[start:end] for start, end in pairwise(edges)]


@settings(max_examples=50)
@given(st.sampled_from(list(WRITERS)), texts, cuts)
def test_an_answer_that_needs_no_change_arrives_byte_for_byte(path, words, places):
    said, ending, _ = stream(path, words)
    whole = b"".join(said) + ending
    assert relayed(call_to(path, {}), cut(whole, places)) == (whole, None)


@settings(max_examples=50)
@given(st.sampled_from(list(WRITERS)), texts, cuts)
def test_an_error_comes_after_every_event_before_it(path, words, places):
    said, _, failure = stream(path, words)
    sent, error = relayed(call_to(path, {}), cut(b"".join(said) + failure, places))
    assert (sent, error.status, error.message) == (b"".join(said), 500, "Compute error.")


@settings(max_examples=50)
@given(st.sampled_from(list(WRITERS)), texts, cuts, st.integers(0, 60))
def test_a_stream_that_stops_early_is_an_error_and_passes_no_half_event(path, words, places, more):
    said, ending, _ = stream(path, words)
    half = ending[: min(more, ending.index(b"\n\n"))]
    sent, error = relayed(call_to(path, {}), cut(b"".join(said) + half, places))
    assert error and (sent, error.status) == (b"".join(said), 502)


@pytest.mark.parametrize("path", WRITERS)
def test_text_takes_the_fast_path(path):
    said, ending, _ = stream(path, ["word"] * 10)
    engine, group = (
        ScriptedEngine(),
        {"type": "namespace", "name": "a", "tools": [{"type": "function", "name": "b"}]},
    )
    relayed(call_to(path, {"tools": [group]}), [*said, ending], engine=engine)
    assert engine.link.fast_pieces >= 9


@pytest.mark.parametrize(
    ("asked", "written", "total", "status"),
    [
        (5, 4, 9, "completed"),
        (4, 4, 9, "incomplete"),
        (-1, 4, 9, "completed"),
        (None, 400, 1000, "incomplete"),
    ],
)
def test_a_response_is_incomplete_at_its_limit_or_at_the_end_of_the_context(asked, written, total, status):
    sent, _ = relayed(call_to(RESPONSES, {"max_output_tokens": asked}), [completed(written, total)])
    assert sent.startswith(f"event: response.{status}\n".encode())
    assert events(sent.decode())[0]["response"]["status"] == status


@settings(max_examples=50)
@given(cuts)
def test_a_custom_tools_call_comes_back_with_its_free_text(places):
    item = {"type": "function_call", "id": "fc_1", "name": "patch", "arguments": '{"input":"*** Begin"}'}
    whole = (
        named("response.output_item.added", item=item | {"arguments": ""})
        + named("response.function_call_arguments.delta", item_id="fc_1", delta=item["arguments"])
        + named("response.output_item.done", item=item)
        + completed(output=[item])
    )
    sent, _ = relayed(
        call_to(RESPONSES, {"tools": [{"type": "custom", "name": "patch"}]}), cut(whole, places)
    )
    added, done, last = events(sent.decode())
    declared = {"type": "custom_tool_call", "id": "fc_1", "name": "patch", "input": "*** Begin"}
    assert (added["item"]["type"], done["item"], last["response"]["output"]) == (
        "custom_tool_call",
        declared,
        [declared],
    )


def through_ollama(pieces):
    lines = Lines("m:latest", is_chat=True)
    api = Rewritten(CHAT, lambda: GenerationRewriter(lines, call.record, None), lines.make)
    call = call_to("/api/chat", {}, api)
    sent, error = relayed(call, pieces)
    assert error is None and sent.endswith(b"\n")
    return [json.loads(line) for line in (api.keep_alive() + sent).split(b"\n")[:-1]]


@settings(max_examples=50)
@given(texts, cuts, cuts)
def test_ollamas_lines_hold_the_text_and_each_call_whole(words, argument_cuts, places):
    arguments = json.dumps({"words": words})
    calls = [delta(tool_calls=[{"index": 0, "id": "c1", "function": {"name": "say"}}])]
    calls += [
        delta(tool_calls=[{"index": 0, "function": {"arguments": each}}])
        for each in cut(arguments, argument_cuts)
    ]
    whole = b":\n\n".join([*stream(CHAT, words)[0], *calls, chat_ending("tool_calls")])
    *lines, called, last = through_ollama(cut(whole, places))
    assert "".join(each["message"]["content"] for each in lines) == "".join(words)
    assert all(each["model"] == "m:latest" and each["done"] is False for each in (*lines, called))
    function = {"index": 0, "name": "say", "arguments": {"words": words}}
    assert called["message"]["tool_calls"] == [{"id": "c1", "index": 0, "function": function}]
    assert [last[key] for key in ("done", "done_reason", "prompt_eval_count", "eval_count")] == [
        True,
        "stop",
        5,
        4,
    ]


def test_ollama_is_not_given_a_call_that_the_limit_cut():
    half = delta(tool_calls=[{"index": 0, "function": {"name": "say", "arguments": '{"wor'}}])
    _, last = through_ollama([half, chat_ending("length")])
    assert last["done_reason"] == "length" and "tool_calls" not in last["message"]


@pytest.mark.parametrize(
    ("message", "status"),
    [
        (
            "\n------------\nWhile executing X at line 1 in source:\n{{ y }}\nError: Jinja Exception: Not SECRET.",
            400,
        ),
        ("Failed to parse messages: Missing 'role' in message: SECRET", 400),
        ("decode() failed: vk::Queue::submit: ErrorDeviceLost", 500),
    ],
)
def test_only_a_failure_of_the_engines_own_makes_it_suspect(message, status):
    call, engine = call_to(MESSAGES, {}), ScriptedEngine()
    _, error = relayed(call, [json.dumps({"error": ERROR | {"message": message}}).encode()], 500, engine)
    assert (error.status, engine.suspect.is_set()) == (status, status == 500)
    assert "SECRET" not in (call.record.cause or "")


def test_an_engines_empty_refusal_gets_a_reason():
    _, error = relayed(call_to(CHAT, {}), [], 413)
    assert error.status == 413 and "larger than the engine takes" in error.message
