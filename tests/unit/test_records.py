"""A request's record, and the figures that it reads from each API's answer."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onebit.engines.usage import Usage
from onebit.gateway.errors import ApiError
from onebit.gateway.records import Record, clipped, log_line
from onebit.gateway.request_log import History

ANSWERS = {
    "timings": {"timings": {"cache_n": 4000, "prompt_n": 96, "predicted_n": 7}},
    "chat": {
        "usage": {
            "prompt_tokens": 4096,
            "completion_tokens": 7,
            "prompt_tokens_details": {"cached_tokens": 4000},
        }
    },
    "transcription": {
        "usage": {"input_tokens": 4096, "output_tokens": 7, "input_tokens_details": {"cached_tokens": 4000}}
    },
}


def answered(document):
    usage = Usage()
    usage.read_body(json.dumps(document).encode())
    usage.succeeded = True
    return usage


@pytest.mark.parametrize("api", ANSWERS)
def test_every_api_gives_the_same_counts_and_no_false_warning(api):
    usage, history = answered(ANSWERS[api]), History()
    assert (usage.computed_tokens, usage.cached_tokens, usage.completion_tokens) == (96, 4000, 7)
    assert [history.add(Record(usage=usage))[1] for _ in range(5)] == [[]] * 5


def test_an_answer_that_is_silent_about_the_cache_is_not_taken_for_a_miss():
    usage, history = answered({"usage": {"prompt_tokens": 4096}, "data": [0.125] * 5000}), History()
    assert [history.add(Record(usage=usage))[1] for _ in range(5)] == [[]] * 5
    entry = Record(usage=usage).to_json()
    assert (entry["computed_tokens"], entry["reused_tokens"]) == (4096, None)


@given(st.text() | st.just('"cache_n": 9, "prompt_n": 9'), st.sampled_from(list(ANSWERS)))
def test_what_the_model_writes_never_changes_a_figure(text, api):
    usage = answered({"before": text, **ANSWERS[api], "after": text})
    assert (usage.computed_tokens, usage.cached_tokens) == (96, 4000)


def test_a_tools_input_is_not_taken_for_the_usage():
    figures = {"completion_tokens": 999, "usage": {"output_tokens": 999}, "timings": {"prompt_n": 999}}
    ending = {"choices": [{"message": {"tool_calls": [figures]}}], **ANSWERS["chat"]}
    assert (answered(ending).computed_tokens, answered(ending).completion_tokens) == (96, 7)
    (usage := Usage()).read_event(f"event: x\ndata: {json.dumps(ending)}\n\n".encode(), 0)
    assert (usage.computed_tokens, usage.completion_tokens) == (96, 7)


def test_a_report_of_progress_is_not_the_first_token():
    usage, progress = Usage(), b'data: {"choices":[{"delta":{}}],"prompt_progress":{}}\n\n'
    usage.read_event(progress + b":\n\n", 1)
    usage.read_event(progress + b'data: {"choices":[{"delta":{"content":"a"}}]}\n\n', 2)
    assert usage.first_token_at == 2


def test_the_usage_beside_vectors_is_found_before_or_after_them():
    parts = [("usage", {"prompt_tokens": 12}), ("data", [0.125] * 5000)]
    for ordered in (parts, parts[::-1]):
        (usage := Usage()).read_beside_vectors(json.dumps(dict(ordered)).encode())
        assert usage.prompt_tokens == 12


@pytest.mark.parametrize(
    ("status", "code", "expected"),
    [
        (400, 20015, 400),
        (500, 200, 500),
        (503, 400, 503),
        (None, 400, 400),
        (None, 20015, 500),
        (None, 200, 500),
    ],
)
def test_an_engines_own_code_becomes_a_status_only_within_a_stream(status, code, expected):
    error = ApiError.from_engine(status, json.dumps({"error": {"code": code, "message": "No."}}).encode())
    assert (error.status, error.fields["code"]) == (expected, code)


def timed(document, first_token_at=None, streams=False):
    usage = answered(document)
    usage.arrived_at, usage.sent_at, usage.first_token_at = 99.5, 103.0, first_token_at
    record = Record(usage=usage, streams=streams, load_seconds=2, queue_seconds=1, ended_at=110.0)
    entry = record.to_json()
    assert entry["prepare_seconds"] == 0.5
    return [entry[f"{part}_seconds"] for part in ("total", "load", "queue", "engine", "prefill", "decode")]


def test_the_time_is_split_by_the_first_token_or_by_the_engines_figures():
    assert timed(ANSWERS["chat"], first_token_at=108.0, streams=True) == [10.5, 2, 1, 7, 5, 2]
    assert timed({"timings": {"prompt_n": 9, "predicted_n": 9, "predicted_ms": 3000}}) == [
        10.5,
        2,
        1,
        7,
        4,
        3,
    ]
    assert timed({}, streams=True) == [10.5, 2, 1, 7, 7, 0]
    assert timed(ANSWERS["chat"]) == [10.5, 2, 1, 7, None, None]


@pytest.mark.parametrize(
    ("document", "first_token_at", "wait"),
    [
        ({"timings": {"prompt_n": 9, "prompt_ms": 400, "predicted_n": 9, "predicted_ms": 3000}}, None, 7.5),
        (ANSWERS["chat"], 108.0, 8.5),
        (ANSWERS["chat"], None, None),
        ({"usage": {"prompt_tokens": 12}}, None, None),
    ],
)
def test_the_wait_for_the_first_token_is_all_the_time_before_decoding(document, first_token_at, wait):
    usage = answered(document)
    usage.arrived_at, usage.sent_at, usage.first_token_at = 99.5, 103.0, first_token_at
    assert History().add(Record(usage=usage, ended_at=110.0))[0]["ttft_seconds"] == wait


@pytest.mark.parametrize("message", ["Failed to parse: my secret", "Failed to parse 'my secret'"])
def test_what_an_engines_error_quotes_stays_off_the_record(message):
    record = Record(model="m")
    record.fail(ApiError.from_engine(500, json.dumps({"error": {"message": message}}).encode()))
    assert (record.outcome, record.cause) == ("failed", "Failed to parse")
    assert "secret" not in log_line(record.to_json())


def test_a_client_that_leaves_after_the_end_or_an_error_changes_nothing():
    whole, failed = Record(usage=answered(ANSWERS["chat"])), Record(model="m")
    failed.fail(ApiError(502, "The engine died."))
    for record in (whole, failed):
        record.abandon()
    assert [(each.status, each.outcome) for each in (whole, failed)] == [(200, "ok"), (502, "failed")]


@given(st.text(st.characters(), max_size=300))
def test_a_clients_text_is_bounded_and_can_be_written(text):
    assert len(clipped(text + "\udce9").encode().decode()) <= 120


def test_the_cause_names_the_field_that_the_engine_refused():
    body = {"error": {"code": 400, "message": "Field 'top_k': must be a number, but got 'private'"}}
    record = Record(model="m")
    record.fail(ApiError.from_engine(400, json.dumps(body).encode()))
    assert record.cause == "Field 'top_k'"


@pytest.mark.parametrize(
    ("body", "message", "fields"),
    [
        (b'{"error": {"code": 400, "message": ""}}', "", {"code": 400}),
        (b'{"message": "m", "detail": "d"}', "m", {"detail": "d"}),
        (b'{"detail": "d"}', "d", {}),
        (b'{"error": "e"}', "e", {}),
        (b"plain", "plain", {}),
    ],
)
def test_an_engines_error_is_read_in_each_usual_shape(body, message, fields):
    error = ApiError.from_engine(400, body)
    assert (error.message, error.fields) == (message, fields)
