"""Adapting a request to what its engine and template take."""

import asyncio
import json
import re
from dataclasses import fields

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onebit.engines.capabilities import Template
from onebit.gateway.errors import ApiError
from tests.support import conversations
from tests.support.apis import ScriptedEngine, adapted, call_to
from tests.support.conversations import WRITERS

CHAT, MESSAGES, RESPONSES = WRITERS
STRICT = Template(several_instructions=False, late_instructions=False, reasoning_outlasts_user=False)
TEXT_ONLY = {"media": frozenset()}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}

SWITCHES = [each.name for each in fields(Template) if each.name not in ("media", "user_text", "results")]
templates = st.builds(Template, **dict.fromkeys(SWITCHES, st.booleans()))
STEPS = ["user", "system", "developer", "assistant", "call result", "call developer result"]
steps = st.lists(st.sampled_from(STEPS), max_size=6).map(lambda found: " ".join(found).split())
openings = st.sampled_from(["user", "system user", "system developer user", "developer developer user"])


def marked(roles):
    return [(role, f"Mark{at}.") for at, role in enumerate(roles)]


def turns_of(document):
    return document.get("messages") or document["input"]


@settings(max_examples=50)
@given(st.sampled_from(list(WRITERS)), templates, openings, steps)
def test_no_text_is_lost_or_doubled_and_only_instructions_move(path, template, opening, more):
    turns = marked([*opening.split(), *more])
    sent, _ = adapted(path, WRITERS[path](turns), template)
    found = re.findall(
        r"Mark\d+\.", json.dumps([sent.get("system"), sent.get("instructions"), turns_of(sent)])
    )
    assert sorted(found) == sorted(text for _, text in turns)
    staying = [text for role, text in turns if role not in ("system", "developer")]
    assert [text for text in found if text in staying] == staying


@settings(max_examples=50)
@given(st.sampled_from(list(WRITERS)), templates, openings, steps, steps)
def test_a_conversation_that_goes_on_is_adapted_as_it_was_before(path, template, opening, first, later):
    roles = [*opening.split(), *first]
    before, _ = adapted(path, WRITERS[path](marked(roles)), template)
    after, _ = adapted(path, WRITERS[path](marked([*roles, "assistant", *later])), template)
    assert turns_of(after)[: len(turns_of(before))] == turns_of(before)
    assert [after.get(key) for key in ("system", "instructions")] == [
        before.get(key) for key in ("system", "instructions")
    ]


@settings(max_examples=50)
@given(st.sampled_from(list(WRITERS)), openings, steps)
def test_a_request_that_needs_nothing_keeps_its_bytes(path, opening, more):
    call = call_to(path, WRITERS[path](marked([*opening.split(), *more])))
    request = asyncio.run(call.adapted_for(ScriptedEngine()))
    assert request.body is call.body and not call.record.adaptations


KEYS = (
    "role content type text tool_calls name namespace tools source output summary id call_id function format"
)
WORDS = (
    "user system assistant tool text input_text image document tool_use tool_result namespace custom function "
    "function_call function_call_output custom_tool_call reasoning search_result content"
)
junk = st.recursive(
    st.none() | st.integers(0, 2) | st.sampled_from(WORDS.split()),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=4)
    ),
    max_leaves=12,
)
messages = st.fixed_dictionaries(
    {"role": st.sampled_from(WORDS.split()[:4])}, optional={"content": junk, "type": junk}
)
TOP = "system instructions tools tool_choice extra_params reasoning thinking output_config"


@settings(max_examples=50)
@given(
    st.sampled_from(list(WRITERS)),
    templates,
    st.lists(messages | junk, max_size=4),
    st.dictionaries(st.sampled_from(TOP.split()), junk),
)
def test_a_malformed_request_is_left_to_the_engine_or_refused(path, template, items, more):
    try:
        adapted(path, {"messages": items, "input": items, **more}, template, **TEXT_ONLY)
    except ApiError as error:
        assert error.status == 400


def test_the_engine_is_asked_about_its_template_once_and_not_for_a_lone_message():
    async def send(*bodies):
        calls = [call_to(CHAT, body) for body in bodies]
        await asyncio.gather(*(call.adapted_for(engine) for call in calls))

    engine = ScriptedEngine()
    asyncio.run(send(conversations.chat(marked(["user"]), tools=False)))
    assert engine.times_asked == 0
    asyncio.run(send(*[conversations.chat(marked(["system", "user"]))] * 5))
    assert engine.times_asked == 1


def test_an_instruction_joins_a_result_only_where_a_user_turn_would_cost_the_reasoning():
    body = conversations.chat([("user", "Go."), ("call", "a"), ("result", "Done."), ("system", "Mind.")])
    sent, names = adapted(CHAT, body, STRICT)
    assert (sent["messages"][-1]["content"], names) == (
        "Done.\n\n<system>\nMind.\n</system>",
        ["instruction-in-result"],
    )
    sent, _ = adapted(CHAT, body, Template(late_instructions=False))
    assert sent["messages"][-1] == {"role": "user", "content": "<system>\nMind.\n</system>"}


def test_no_adapt_changes_nothing_but_a_limit_that_a_shared_pool_must_see():
    body = conversations.responses(marked(["system", "user", "system"])) | {
        "top_p": None,
        "extra_params": {"n_predict": 9},
    }
    assert adapted(RESPONSES, body, STRICT, adapt=False) == (body, [])
    sent, names = adapted(RESPONSES, body, STRICT, adapt=False, slots=4)
    assert (sent["max_output_tokens"], sent["input"], names) == (9, body["input"], ["limit-lifted"])


@pytest.mark.parametrize(
    ("path", "top", "extra", "lifted"),
    [
        (
            MESSAGES,
            {"max_tokens": 5},
            {"n_predict": 900, "seed": 1},
            {"max_tokens": 900, "extra_params": {"seed": 1}},
        ),
        (MESSAGES, {"n_predict": 5}, {"max_tokens": 900}, {"n_predict": 5, "max_tokens": 900}),
        (MESSAGES, {}, {"n": 4, "id_slot": 2}, {"n": 4, "id_slot": 2, "extra_params": {"n": 4}}),
        (RESPONSES, {"max_output_tokens": 5}, {"max_completion_tokens": -1}, {"max_output_tokens": -1}),
        (RESPONSES, {"n_predict": 5}, {"max_tokens": 900}, {"max_output_tokens": 5}),
        (RESPONSES, {}, {"n_cmpl": 4}, {"n_cmpl": 4}),
    ],
)
def test_the_limit_that_the_engine_would_obey_is_where_the_scheduler_looks(path, top, extra, lifted):
    assert adapted(path, top | {"extra_params": extra})[0] == lifted


@pytest.mark.parametrize(
    "system",
    [
        "x-anthropic-billing-header: cc_version=2.1.9.abc; cc_entrypoint=cli; cch=a5145;Be brief.\nVery.",
        "x-anthropic-billing-header: cc_version=2.1.9.abc; cc_entrypoint=cli;\n\nBe brief.\nVery.",
        "x-anthropic-billing-header: another form\nBe brief.\nVery.",
    ],
)
def test_only_the_billing_line_is_taken_from_a_system_text(system):
    assert adapted(MESSAGES, {"system": system}) == ({"system": "Be brief.\nVery."}, ["billing-line-removed"])


def test_only_an_image_that_has_had_no_answer_is_refused():
    shown, text = {"role": "user", "content": [IMAGE]}, {"role": "user", "content": "And now?"}
    with pytest.raises(ApiError, match="cannot read images"):
        adapted(CHAT, {"messages": [text, shown, {"role": "system", "content": "Mind."}]}, **TEXT_ONLY)
    sent, names = adapted(CHAT, {"messages": [shown, text]}, **TEXT_ONLY)
    assert "left out" in sent["messages"][0]["content"][0]["text"] and names == ["image-replaced"]
    assert adapted(CHAT, {"messages": [shown]}, media={"image"})[1] == []


def test_a_text_document_reaches_the_model_and_an_unknown_block_is_reported():
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Buy milk."}}
    blocks = [document, {"type": "odd\r\nSet-Cookie: é"}]
    sent, names = adapted(MESSAGES, {"messages": [{"role": "user", "content": blocks}]})
    assert sent["messages"][0]["content"][0] == {"type": "text", "text": "Notes\n\nBuy milk."}
    assert names == ["document-as-text", "block-dropped=odd__Set-Cookie___"]


def test_what_a_template_cannot_show_of_tools_is_reported_or_refused():
    body = conversations.chat(marked(["user", "call", "result"]))
    assert adapted(CHAT, body, Template(tools=False, calls=False))[1] == [
        "tools-dropped",
        "tool-calls-dropped",
    ]
    with pytest.raises(ApiError, match="no place for a tool's result"):
        adapted(CHAT, body, Template(results=False))


@pytest.mark.parametrize("path", WRITERS)
def test_a_shortened_call_id_is_the_same_in_the_call_and_its_result(path):
    body = json.loads(
        json.dumps(WRITERS[path](marked(["user", "call", "result"]))).replace("call00000", "call_1")
    )
    sent, names = adapted(path, body, Template(any_call_id=False))
    first, second = re.findall(r'id": "(\w+)"', json.dumps(sent))
    assert first == second and re.fullmatch("[0-9a-f]{9}", first) and names == ["call-ids-shortened"]


def test_tools_of_one_name_in_different_namespaces_stay_apart():
    read = {"type": "function", "name": "read"}
    groups = [
        {"type": "namespace", "name": name, "description": "Long.", "tools": [read]}
        for name in ("a", "mcp__b__")
    ]
    sent, _ = adapted(
        RESPONSES, {"input": "Hi.", "tools": [read, {"type": "function", "name": "a__read"}, *groups]}
    )
    assert [tool["name"] for tool in sent["tools"]] == ["read", "a__read", "a__read_2", "mcp__b__read"]
    assert "Long." in sent["tools"][3]["description"]


@pytest.mark.parametrize(
    ("path", "other", "choice", "required"),
    [
        (
            CHAT,
            {"type": "function", "function": {"name": "b"}},
            {"type": "function", "function": {"name": "b"}},
            "required",
        ),
        (MESSAGES, {"name": "b"}, {"type": "tool", "name": "b"}, {"type": "any"}),
        (RESPONSES, {"type": "custom", "name": "b"}, {"type": "custom", "name": "b"}, "required"),
    ],
)
def test_a_named_tool_is_the_only_one_offered_and_must_be_called(path, other, choice, required):
    body = WRITERS[path](marked(["user"]))
    sent, names = adapted(path, body | {"tools": [*body["tools"], other], "tool_choice": choice})
    assert (len(sent["tools"]), sent["tool_choice"], names[-1]) == (1, required, "tool-choice-narrowed")
    assert "open_file" not in str(sent["tools"])


SCHEMA = {"type": "json_schema", "schema": {"type": "object"}}


@pytest.mark.parametrize(
    ("given", "added", "name"),
    [
        (
            {"thinking": {"type": "disabled"}},
            {"chat_template_kwargs": {"enable_thinking": False}},
            "thinking-off",
        ),
        ({"tool_choice": {"type": "none"}}, {"extra_params": {"tool_choice": "none"}}, "tool-choice-none"),
        (
            {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}},
            {"extra_params": {"parallel_tool_calls": False}},
            "one-call-a-turn",
        ),
        (
            {"output_config": {"format": SCHEMA}},
            {"extra_params": {"response_format": {"type": "json_schema", "json_schema": SCHEMA}}},
            "schema-applied",
        ),
        ({"output_format": SCHEMA, "tools": [{"name": "a"}]}, {}, "schema-dropped"),
    ],
)
def test_an_option_of_the_messages_api_that_the_engine_would_skip_is_moved_or_reported(given, added, name):
    assert adapted(MESSAGES, given) == (given | added, [name])


def test_a_tool_that_anthropic_would_run_is_reported_and_cannot_be_required():
    body = conversations.messages(marked(["user"]))
    searching = body | {"tools": [*body["tools"], {"type": "web_search_20250305", "name": "web_search"}]}
    assert adapted(MESSAGES, searching) == (body, ["tool-dropped=web_search_20250305"])
    with pytest.raises(ApiError, match="built-in"):
        adapted(MESSAGES, searching | {"tool_choice": {"type": "tool", "name": "web_search"}})


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
def test_a_tool_choice_that_the_engine_takes_for_auto_is_reported(path):
    body = WRITERS[path](marked(["user"])) | {"tool_choice": {"type": "allowed_tools", "tools": []}}
    assert adapted(path, body) == (body, ["tool-choice-ignored=allowed_tools"])


@pytest.mark.parametrize("key", ["summary", "content"])
def test_every_part_of_earlier_reasoning_is_in_the_one_that_the_engine_reads(key):
    thought = {"type": "reasoning", "summary": []} | {key: [{"text": "First."}, {"text": "Second."}]}
    sent, names = adapted(RESPONSES, {"input": [thought]})
    assert (sent["input"][0]["content"][0]["text"], names) == ("First.\n\nSecond.", ["reasoning-completed"])


def test_one_text_beside_an_image_is_not_called_joined():
    body = {"messages": [{"role": "user", "content": [{"type": "text", "text": "What?"}, IMAGE]}]}
    assert adapted(CHAT, body, Template(several_parts=False)) == (body, [])
