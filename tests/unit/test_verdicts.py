"""Every field that an official SDK knows has one verdict, and those that need no engine are kept."""

import json
from collections import Counter

import pytest

from onebit.gateway.apis.verdicts import SCOPES, VERDICTS, Verdict
from onebit.gateway.errors import ApiError
from tests.support.apis import adapted
from tests.support.sdk_fields import REQUESTS, known_to_sdk, row_of

HELLO = {"role": "user", "content": "Hello."}
ROUTES = {
    "chat": ("/v1/chat/completions", {"messages": [HELLO]}),
    "completions": ("/v1/completions", {"prompt": "Hello."}),
    "embeddings": ("/v1/embeddings", {"input": "Hello."}),
    "responses": ("/v1/responses", {"input": [HELLO]}),
    "messages": ("/v1/messages", {"messages": [HELLO]}),
    "ollama": ("/api/generate", {"prompt": "Hello."}),
}


def names(*verdicts):
    rows = [(api, row) for api, table in VERDICTS.items() for row in table.rows if row.verdict in verdicts]
    return [(api, name) for api, row in rows for name in row.names]


def asking_for(api, name, value="Asked."):
    """A request with that field, or with an object of that type whose `said` is the value."""
    field, _, type_name = name.removesuffix("]").partition("[")
    first, *deeper = field.split(".")
    if type_name:
        value = {"role" if first == "message" else "type": type_name.replace("*", "1"), "said": value}
    for key in reversed(deeper):
        value = {key: value}
    path, body = ROUTES[api]
    key = "input" if api == "responses" else "messages"
    if first == "block":
        kind = {"type": "document", "source": {"type": "text", "data": "Text."}} if deeper else {}
        body = {key: [{"role": "user", "content": [kind | value]}]}
    elif first == "call":
        body = {key: [{"role": "assistant", "tool_calls": [value]}]}
    elif first in ("message", "item"):
        body = {key: [HELLO | value if deeper else value]}
    else:
        body = body | ({"tools": [value]} if first == "tool" else {first: value})
    return adapted(path, body | {"model": "m"})


@pytest.mark.parametrize("api", REQUESTS)
def test_every_field_and_type_of_the_sdk_has_one_verdict(api):
    assert [name for name in known_to_sdk(api) if row_of(api, name) is None] == []
    listed = Counter(name for row in VERDICTS[api].rows for name in row.names)
    assert [name for name, count in listed.items() if count > 1] == []


@pytest.mark.parametrize(("api", "name"), names(Verdict.REFUSED))
def test_a_refusal_names_the_field_and_says_what_to_do(api, name):
    with pytest.raises(ApiError) as caught:
        asking_for(api, name)
    assert caught.value.status == 400 and f"`{name}`" in caught.value.message
    assert caught.value.message.endswith(".") and row_of(api, name).note in caught.value.message


@pytest.mark.parametrize(("api", "name"), names(Verdict.LEFT_OUT))
def test_what_is_left_out_is_named(api, name):
    sent, noted = asking_for(api, name)
    assert f"option-ignored={name.removeprefix('options.')}" in noted and "Asked." not in json.dumps(sent)


@pytest.mark.parametrize(
    ("api", "name", "value"),
    [
        ("chat", "modalities", ["text"]),
        ("chat", "functions", []),
        ("completions", "echo", False),
        ("completions", "best_of", 1),
        ("responses", "previous_response_id", None),
        ("responses", "reasoning.mode", "standard"),
        ("ollama", "template", ""),
    ],
)
def test_a_value_that_asks_for_nothing_is_not_refused(api, name, value):
    assert asking_for(api, name, value)[1] == []


def names_beside(api, name):
    return [(api, each) for each in row_of(api, name).names]


@pytest.mark.parametrize(
    ("api", "name"),
    names_beside("responses", "item[web_search_call]") + names_beside("messages", "block[server_tool_use]"),
)
def test_what_chat_has_no_place_for_reaches_the_model_as_text(api, name):
    sent, noted = asking_for(api, name)
    assert "Asked." in sent["messages"][0]["content"] and noted == [name.replace("[", "-as-text=")[:-1]]


@pytest.mark.parametrize(
    ("api", "name"),
    names_beside("responses", "tool[web_search]") + names_beside("messages", "tool[mcp_toolset]"),
)
def test_a_built_in_tool_is_named_and_not_refused(api, name):
    sent, noted = asking_for(api, name)
    assert "tools" not in sent and noted == [f"tool-dropped={name[5:-1].replace('*', '1')}"]


def test_the_walk_reaches_into_every_scope():
    found = {name.replace("[", ".").partition(".")[0] for api in REQUESTS for name in known_to_sdk(api)}
    assert found >= set(SCOPES)
    assert {"block.is_error", "block[compaction]", "output_config.effort"} <= known_to_sdk("messages")
