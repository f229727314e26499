"""Streams through the relay, however the engine's bytes are cut into pieces."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onebit.engines.usage import Usage
from onebit.gateway.apis.responses.answers import Response
from onebit.wire import dig
from tests.support import conversations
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


def delta(**fields):
    return data({"choices": [{"index": 0, "delta": fields}]})


def chat_ending(reason="stop"):
    timings = {"cache_n": 2, "prompt_n": 3, "predicted_n": 4}
    return (
        data({"choices": [{"finish_reason": reason, "delta": {}}], "timings": timings}) + b"data: [DONE]\n\n"
    )


def stream(words):
    """Gives the engine's events up to the last word, then its ending, then an error in its place."""
    said = [delta(role="assistant"), *(delta(content=word) for word in words)]
    return said, chat_ending(), data({"error": ERROR})


def streamed(path, **more):
    return call_to(path, {"stream": True, "input" if path == RESPONSES else "messages": [], **more})


def text_in(sent):
    """The text that the client of any API reads."""
    deltas = [
        dig(each, "choices", 0, "delta") or each.get("delta")
        for each in events(sent.decode().replace("\u2028", "\\u2028"))
    ]
    return "".join(
        each if isinstance(each, str) else each.get("content") or each.get("text", "")
        for each in deltas
        if each
    )


def cut(whole, places):
    edges = sorted({0, len(whole), *(each % len(whole) for each in places)})
    return [whole[start:end] for start, end in pairwise(edges)]


@settings(max_examples=50)
@given(texts, cuts)
def test_an_answer_that_needs_no_change_arrives_byte_for_byte(words, places):
    said, ending, _ = stream(words)
    whole = b"".join(said) + ending
    assert relayed(streamed(CHAT), cut(whole, places)) == (whole, None)


@settings(max_examples=50)
@given(st.sampled_from(list(WRITERS)), texts, cuts)
def test_every_api_gives_the_whole_text_and_its_own_ending(path, words, places):
    said, ending, _ = stream(words)
    sent, error = relayed(streamed(path), cut(b"".join(said) + ending, places))
    last = {CHAT: b"data: [DONE]", MESSAGES: b"event: message_stop", RESPONSES: b"event: response.completed"}
    assert (text_in(sent), error) == ("".join(words), None) and sent.split(b"\n\n")[-2].startswith(last[path])


@settings(max_examples=50)
@given(st.sampled_from(list(WRITERS)), texts, cuts)
def test_an_error_comes_after_every_event_before_it(path, words, places):
    said, _, failure = stream(words)
    sent, error = relayed(streamed(path), cut(b"".join(said) + failure, places))
    assert (text_in(sent), error.status, error.message) == ("".join(words), 500, "Compute error.")


@settings(max_examples=50)
@given(st.sampled_from(list(WRITERS)), texts, cuts, st.integers(0, 60))
def test_a_stream_that_stops_early_is_an_error_and_passes_no_half_event(path, words, places, more):
    said, ending, _ = stream(words)
    half = ending[: min(more, ending.index(b"\n\n"))]
    sent, error = relayed(streamed(path), cut(b"".join(said) + half, places))
    assert error and (text_in(sent), sent[-2:], error.status) == ("".join(words), b"\n\n", 502)


@pytest.mark.parametrize("path", WRITERS)
def test_text_takes_the_fast_path(path):
    said, ending, _ = stream(["word"] * 10)
    relayed(streamed(path), [*said, ending], engine=(engine := ScriptedEngine()))
    assert engine.link.fast_pieces >= 9


def calling(index, name, *pieces):
    opening = delta(tool_calls=[{"index": index, "id": f"c{index}", "function": {"name": name}}])
    return opening + b"".join(
        delta(tool_calls=[{"index": index, "function": {"arguments": each}}]) for each in pieces
    )


@settings(max_examples=50)
@given(cuts)
def test_a_custom_tools_call_comes_back_with_its_free_text(places):
    whole = calling(0, "patch", '{"input":', '"*** Begin"}') + chat_ending("tool_calls")
    sent, _ = relayed(streamed(RESPONSES, tools=[{"type": "custom", "name": "patch"}]), cut(whole, places))
    _, _, added, _, done, last = events(sent.decode())
    assert added["item"]["type"] == done["item"]["type"] == "custom_tool_call"
    assert done["item"]["input"] == "*** Begin" and last["response"]["output"] == [done["item"]]


@pytest.mark.parametrize(
    ("said", "reason", "text", "calls", "ending"),
    [
        (calling(0, "final_answer", '{"answer"', ': {"a": 1} }'), "tool_calls", '{"a": 1}', [], "stop"),
        (calling(0, "final_answer", '{"answer":{"a":'), "length", '{"a":', [], "length"),
        (calling(0, "final_answer", '{"answer":{"a":1}'), "tool_calls", '{"a":1}', [], "stop"),
        (
            calling(0, "final_answer", '{"answer":{}}') + calling(1, "look", "{}"),
            "tool_calls",
            "",
            [0, 0],
            "tool_calls",
        ),
    ],
)
def test_beside_tools_only_the_answer_to_a_schema_is_text(said, reason, text, calls, ending):
    asked = conversations.chat([("user", "Go.")]) | {"response_format": {"type": "json_object"}}
    sent, _ = relayed(streamed(CHAT, **asked), [delta(content="Let me see.") + said + chat_ending(reason)])
    choices = [each["choices"][0] for each in events(sent.decode())]
    assert (text_in(sent), choices[-1]["finish_reason"]) == (text, ending)
    assert [call["index"] for each in choices for call in each["delta"].get("tool_calls", ())] == calls
    assert choices[0]["delta"]["reasoning_content"] == "Let me see." and b"final_answer" not in sent


def test_an_unstreamed_response_has_the_probabilities_of_its_text_and_not_of_its_thinking():
    entries = [{"token": each, "logprob": -1} for each in ("Say", " Hi", "</think>", "\n", "Hi", ".")]
    choice = {"message": {"reasoning_content": "Say Hi", "content": "Hi."}, "logprobs": {"content": entries}}
    answer = json.loads(Response(Usage(), {}, {}).rewrite_body(json.dumps({"choices": [choice]}).encode()))
    assert [each["token"] for each in answer["output"][1]["content"][0]["logprobs"]] == ["Hi", "."]


def through_ollama(pieces):
    call = call_to("/api/chat", {"model": "m:latest"})
    sent, error = relayed(call, pieces)
    assert error is None and sent.endswith(b"\n")
    return [json.loads(line) for line in (call.api.keep_alive(call.document) + sent).split(b"\n")[:-1]]


@settings(max_examples=50)
@given(texts, cuts, cuts)
def test_ollamas_lines_hold_the_text_and_each_call_whole(words, argument_cuts, places):
    arguments = json.dumps({"words": words})
    calls = [delta(tool_calls=[{"index": 0, "id": "c1", "function": {"name": "say"}}])]
    calls += [
        delta(tool_calls=[{"index": 0, "function": {"arguments": each}}])
        for each in cut(arguments, argument_cuts)
    ]
    whole = b":\n\n".join([*stream(words)[0], *calls, chat_ending("tool_calls")])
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
    call, engine = streamed(MESSAGES), ScriptedEngine()
    _, error = relayed(call, [json.dumps({"error": ERROR | {"message": message}}).encode()], 500, engine)
    assert (error.status, engine.suspect.is_set()) == (status, status == 500)
    assert "SECRET" not in (call.record.cause or "")


def test_an_engines_empty_refusal_gets_a_reason():
    _, error = relayed(call_to(CHAT, {}), [], 413)
    assert error.status == 413 and "larger than the engine takes" in error.message
