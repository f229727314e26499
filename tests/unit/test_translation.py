"""The answers of other servers, as the gateway gets them."""

import asyncio
import json
import weakref
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onebit.engines.chat_server.translation import CHAT, Habits, Translation, read_events
from onebit.engines.running import EngineAnswer, EngineRequest, NoAnswerError
from onebit.plan.values import Limits
from onebit.wire import Event
from tests.support.serving import events

PLAN = SimpleNamespace(name="public", limits=Limits(1, 100, 100, 100))
USAGE = {"prompt_tokens": 9, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 4}}


async def pieces(data, step=1 << 20):
    for at in range(0, len(data), step):
        yield data[at : at + step]


def chunk(finish=None, **delta):
    return {"model": "/private/path", "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def stream(*documents):
    text = "".join(each if isinstance(each, str) else f"data: {json.dumps(each)}\n\n" for each in documents)
    return EngineAnswer(200, [("content-type", "text/event-stream")], pieces(text.encode()))


def whole(status, document):
    return EngineAnswer(status, [("Content-Type", "application/json")], pieces(json.dumps(document).encode()))


def exchange(server, path=CHAT, habits=Habits(), **document):  # noqa: B008 (it is frozen)
    """`server` makes an answer of a request. Gives the status, the text, the requests and the count of progress."""
    request, seen = EngineRequest(path, document, None), SimpleNamespace(requests=[], progress=0)

    async def send_again(body):
        seen.requests.append(json.loads(body))
        return server(seen.requests[-1])

    def note_progress():
        seen.progress += 1

    async def run():
        translation, link = Translation(PLAN, request, habits), SimpleNamespace()
        link.send_again, link.note_progress = send_again, note_progress
        answer = await translation.translate(await send_again(request.body), link)
        seen.status, seen.text = answer.status, b"".join([each async for each in answer.body]).decode()

    asyncio.run(run())
    return seen


def hello(_):
    parts = (
        chunk(role="assistant", content=""),
        ": keep-alive\n\n",
        chunk(content="He"),
        chunk(content="llo"),
    )
    return stream(*parts, chunk("stop"), {"choices": [], "usage": USAGE})


def test_a_stream_ends_with_its_cost_and_only_output_counts_as_progress():
    seen = exchange(hello, stream=True)
    assert (
        seen.text.endswith("data: [DONE]\n\n")
        and "keep-alive" not in seen.text
        and "private" not in seen.text
    )
    assert events(seen.text)[-1]["timings"] == {"cache_n": 4, "prompt_n": 5, "predicted_n": 2}
    assert json.loads(exchange(hello).text)["timings"]["predicted_ms"] > 0
    assert all(each["choices"] for each in events(seen.text)) and seen.progress == 2
    assert (
        events(exchange(hello, stream=True, stream_options={"include_usage": True}).text)[-1]["usage"]
        == USAGE
    )


def test_an_unstreamed_request_is_streamed_and_put_together_with_its_tool_calls():
    def call(**fields):
        return chunk(tool_calls=[{"index": 0, **fields}])

    parts = [
        chunk(role="assistant", reasoning_content="Hm"),
        call(id="a", type="function", function={"name": "f", "arguments": '{"x"'}),
        call(function={"arguments": ": 1}"}),
        call(id="b", type="function", function={"name": "g", "arguments": "{}"}),
    ]
    seen = exchange(lambda _: stream(*parts, chunk("tool_calls", role="assistant")), max_completion_tokens=7)
    assert seen.requests == [{"max_tokens": 7, "stream": True, "stream_options": {"include_usage": True}}]
    answer = json.loads(seen.text)
    assert (answer["object"], answer["choices"][0]["finish_reason"]) == ("chat.completion", "tool_calls")
    assert answer["choices"][0]["message"] == {
        "role": "assistant",
        "content": "",
        "reasoning_content": "Hm",
        "tool_calls": [
            {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}},
            {"id": "b", "type": "function", "function": {"name": "g", "arguments": "{}"}},
        ],
    }


@pytest.mark.parametrize("streams", [True, False])
def test_a_stream_that_stops_short_is_never_taken_for_a_whole_answer(streams):
    with pytest.raises(NoAnswerError):
        exchange(lambda _: stream(chunk(content="He"), 'data: {"cho'), stream=streams)
    seen = exchange(
        lambda _: stream(chunk(content="He"), {"error": "lost"}, "data: [DONE]\n\n"), stream=streams
    )
    assert "lost" in seen.text and "[DONE]" not in seen.text and seen.status == (200 if streams else 500)


def test_a_server_that_cannot_stream_still_serves_both_kinds_of_client():
    answer = {"choices": [{"message": {"content": "Hello"}, "finish_reason": "stop"}]}

    def refusing(request):
        return (
            whole(422, {"detail": "stream is not supported"}) if "stream" in request else whole(200, answer)
        )

    assert json.loads(exchange(refusing).text) == answer
    streamed = exchange(lambda _: whole(200, answer), stream=True).text
    assert events(streamed)[0]["choices"][0]["delta"] == {"content": "Hello"} and "[DONE]" in streamed


@pytest.mark.parametrize(
    ("wording", "fitted"),
    [
        ("maximum context length is 100 tokens. However, you requested 1 tokens ({} in the messages, 1", 30),
        ("prompt + max_tokens exceeds context window", 25),
    ],
)
def test_a_limit_is_lowered_to_the_room_that_the_prompt_leaves(wording, fitted):
    def server(prompt):
        refusal = {"error": {"message": wording.format(prompt)}}
        return lambda request: whole(400, refusal) if prompt + request["max_tokens"] > 100 else hello(request)

    seen = exchange(server(70), habits=Habits(needs_a_limit=True), n_predict=-1)
    assert (seen.status, seen.requests[-1]["max_tokens"]) == (200, fitted)
    seen = exchange(server(100), habits=Habits(needs_a_limit=True))
    assert (seen.status, json.loads(seen.text)["error"]["type"]) == (400, "exceed_context_size_error")


_LINE = st.binary(max_size=12).map(lambda data: data.translate(None, b"\r\n"))


@given(
    st.lists(st.builds(Event, st.lists(_LINE, min_size=1, max_size=3).map(b"\n".join), _LINE), max_size=5),
    st.sampled_from([b"\n", b"\r\n"]),
    st.integers(1, 40),
)
def test_events_are_read_back_however_the_bytes_are_cut(sent, line_end, step):
    data = b": comment\n\n".join(each.encode() for each in sent).replace(b"\n", line_end) + b"data: cut"

    async def read():
        return [each async for each in read_events(pieces(data, step))]

    assert asyncio.run(read()) == sent


_KEYS = st.sampled_from(
    "choices delta message content tool_calls index id usage finish_reason error code text".split()
)
_JSON = st.recursive(
    st.none() | st.booleans() | st.integers(0, 2) | st.sampled_from(["", "a"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_KEYS, inner, max_size=3),
    max_leaves=8,
)
_CHUNK = _JSON | st.builds(lambda key, part: {"choices": [{"delta": {key: part}}]}, _KEYS, _JSON)


@given(st.lists(_CHUNK, max_size=4), st.booleans())
def test_chunks_of_any_shape_give_an_answer(chunks, streams):
    seen = exchange(
        lambda _: stream(
            *[json.loads(json.dumps(each)) for each in chunks if not isinstance(each, str)],
            "data: [DONE]\n\n",
        ),
        stream=streams,
    )
    assert seen.text.endswith("\n\n") if streams else json.loads(seen.text)


@pytest.mark.parametrize(
    ("path", "fields", "silent"),
    [
        (CHAT, {}, 0),
        (CHAT, {"stream": True, "tools": [{}], "max_tokens": 60}, 60),
        ("/v1/embeddings", {"max_tokens": 500}, 0),
    ],
)
def test_an_engine_may_be_silent_for_as_long_as_it_writes_what_it_cannot_stream(path, fields, silent):
    request = EngineRequest(path, fields, None)
    assert Translation(PLAN, request, Habits()).silent_tokens == silent


def test_a_translated_request_is_freed_as_soon_as_it_ends():
    request = EngineRequest("/v1/chat/completions", {"messages": []}, None)
    request.translator = Translation(PLAN, request, Habits())
    remains = weakref.ref(request)
    del request
    assert remains() is None
