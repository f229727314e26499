"""Ollama's requests, as the engine gets them."""

import base64
import math
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onebit.gateway.apis.ollama import context, requests
from onebit.gateway.apis.ollama.api import OLLAMA
from onebit.gateway.errors import ApiError
from tests.support.apis import adapted


@pytest.mark.parametrize(
    ("given", "seconds"),
    [(None, None), (0, 0), ("0", 0), ("0s", 0), (1800, 1800), ("5m", 300), ("1h30m", 5400), ("1.5ms", 0.0015)]
    + [(each, math.inf) for each in (-1, "-1", "-1s", "-5m", 1e300)],
)
def test_keep_alive_is_seconds_or_a_go_duration(given, seconds):
    assert requests.keep_alive({"keep_alive": given}) == pytest.approx(seconds)


@pytest.mark.parametrize("given", ["", "soon", "5 m", "1d", True, [], "5m" * 1000])
def test_another_keep_alive_is_refused(given):
    with pytest.raises(ApiError, match="keep_alive"):
        requests.keep_alive({"keep_alive": given})


def test_results_without_ids_are_paired_by_name_and_then_by_order():
    calls = [{"function": {"name": name, "arguments": {"n": at}}} for at, name in enumerate("aba")]
    results = [{"role": "tool", "tool_name": "b"}, {"role": "tool"}, {"role": "tool", "tool_name": "a"}]
    history = [{"role": "assistant", "tool_calls": calls}, *results]
    asked, *answered = once = requests.chat({"messages": history})["messages"]
    ids = [call["id"] for call in asked["tool_calls"]]
    assert [(each["tool_call_id"], each["name"]) for each in answered] == [
        (ids[1], "b"),
        (ids[0], "a"),
        (ids[2], "a"),
    ]
    assert asked["tool_calls"][2]["function"]["arguments"] == '{"n":2}'
    twice = requests.chat({"messages": history * 2})["messages"]
    assert twice[:4] == once and not {call["id"] for call in twice[4]["tool_calls"]} & set(ids)


def test_a_request_full_of_nulls_is_one_with_nothing_set():
    nulls = dict.fromkeys(("stream", "format", "think", "keep_alive", "logprobs")) | {
        "options": {"stop": None}
    }
    message = {"role": "user", "content": "Hi.", "images": None, "tool_calls": None}
    assert adapted("/api/chat", {"model": "m", "messages": [message], "tools": [], **nulls})[0] == {
        "model": "m",
        "stream": True,
        "messages": [{"role": "user", "content": "Hi."}],
    }


@pytest.mark.parametrize(
    ("start", "named"),
    [
        (b"\x89PNG\r\n\x1a\n", "data:image/png"),
        (b"\xff\xd8\xff\xe0", "data:image/jpeg"),
        (b"RIFF\n\0\0\0WEBP", "data:image/webp"),
        (b"RIFF\n\0\0\0WAVE", "input_audio"),
    ],
)
def test_an_image_is_known_by_its_first_bytes_and_follows_the_text(start, named):
    sent = requests.generate({"prompt": "What?", "images": [base64.b64encode(start + bytes(20)).decode()]})
    text, media = sent["messages"][0]["content"]
    assert text["text"] == "What?" and named in str(media)


def test_base64_that_is_wrapped_in_lines_reaches_the_engine_in_one():
    image = b"\x89PNG" + bytes(200)
    sent = requests.generate({"images": [base64.encodebytes(image).decode().replace("\n", "\r\n")]})
    assert sent["messages"][0]["content"][1]["image_url"]["url"].endswith(base64.b64encode(image).decode())


@pytest.mark.parametrize(("given", "limit"), [(-2, -1), (-1, -1), (0, 0), (5, 5)])
def test_only_a_negative_num_predict_is_no_limit(given, limit):
    sent, _ = adapted("/api/generate", {"model": "m", "prompt": "Hi.", "options": {"num_predict": given}})
    assert sent["max_tokens"] == limit


@given(st.lists(st.text(), max_size=3))
def test_a_context_gives_back_the_turns_that_it_was_made_of(texts):
    turns = [{"role": "user", "content": text} for text in texts]
    numbers = context.pack(turns)
    assert context.unpack(numbers) == turns and all(abs(each) <= 1 << 31 for each in numbers)


@pytest.mark.parametrize(
    "more",
    [
        {"raw": True, "system": "x"},
        {"context": [1]},
        {"template": "x"},
        {"format": "xml"},
        {"think": "hard"},
        {"top_logprobs": 21},
        {"images": ["/etc/photo.png"]},
        {"images": ["http://localhost/a.png"]},
    ],
)
def test_what_cannot_be_passed_on_is_refused_by_name(more):
    with pytest.raises(ApiError, match=next(iter(more))):
        adapted("/api/generate", {"model": "m", "prompt": "Hi.", **more})


KEYS = (
    "messages role content images tool_calls function name arguments id tool_name tools options format think "
    "stream prompt raw keep_alive input num_predict top_logprobs context dimensions"
)
junk = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2) | st.sampled_from(["tool", "é", "json", "AAAA", ""]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=4)
    ),
    max_leaves=10,
)


@settings(max_examples=50)
@given(st.dictionaries(st.sampled_from(KEYS.split()), junk, max_size=4))
def test_any_json_is_rewritten_or_gets_a_400(document):
    readers = [partial(adapted, f"/api/{route}") for route in ("chat", "generate", "embed", "embeddings")]
    for read in (*readers, requests.keep_alive):
        for asked in (document, {"messages": [document]}):
            try:
                read({"model": "m", **asked})
            except ApiError as error:
                assert error.status == 400


def test_an_error_is_one_string_and_a_full_queue_is_a_503():
    error = ApiError(429, "The queue is full.", hint="Wait.")
    assert (OLLAMA.error_status(error), OLLAMA.error_event(error)) == (
        503,
        b'{"error":"The queue is full. Wait."}\n',
    )


def test_what_a_go_client_leaves_unset_in_a_tool_does_not_reach_the_engine():
    unset = {"type": "", "enum": None, "items": None, "default": None}
    parameters = {"required": None, "properties": {"type": unset, "b": {"anyOf": [unset]}}}
    sent = requests.chat({"tools": [{"type": "", "function": {"name": "f", "parameters": parameters}}]})
    cleaned = {"properties": {"type": {"default": None}, "b": {"anyOf": [{"default": None}]}}}
    assert sent["tools"] == [{"type": "function", "function": {"name": "f", "parameters": cleaned}}]
