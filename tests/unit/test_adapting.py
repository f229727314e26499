"""Adapting a request to what its engine and template take."""

import asyncio
import json
import random
import re
from dataclasses import fields
from itertools import groupby

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onebit.engines.capabilities import Template
from onebit.gateway.body import parse_object
from onebit.gateway.errors import ApiError
from tests.support import conversations, histories
from tests.support.apis import ScriptedEngine, adapted, call_to, request_for
from tests.support.conversations import WRITERS

CHAT, MESSAGES, RESPONSES = WRITERS
STRICT = Template(several_instructions=False, late_instructions=False, reasoning_outlasts_user=False)
TEXT_ONLY = {"media": frozenset()}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}

SWITCHES = [each.name for each in fields(Template) if each.name not in ("efforts", "user_text", "tools")]
templates = st.builds(Template, **dict.fromkeys(SWITCHES, st.booleans()))
chances = st.integers().map(random.Random)
STEPS = ["user", "system", "developer", "assistant", "call result", "call developer result"]
steps = st.lists(st.sampled_from(STEPS), max_size=6).map(lambda found: " ".join(found).split())
openings = st.sampled_from(["user", "system user", "system developer user", "developer developer user"])


def marked(roles):
    return [(role, f"Mark{at}.") for at, role in enumerate(roles)]


def messages_for(path, turns, template):
    body = json.loads(json.dumps(histories.written(path, turns, tools=True)).replace(r"\ud83d", ""))
    return adapted(path, body | {"model": "m"}, template)[0]["messages"]


@settings(max_examples=200)
@given(st.sampled_from(list(histories.WRITERS)), templates, chances)
def test_no_text_is_lost_doubled_or_moved_and_every_call_has_its_result(path, template, chance):
    turns = histories.history(chance)
    sent = messages_for(path, turns, template)
    found = histories.markers(json.dumps(sent))
    assert sorted(found) == sorted(histories.markers_of(turns))
    in_order = histories.markers_of(each for each in turns if not each.calls)
    assert [each for each in found if each in in_order] == in_order
    asked = [call["id"] for each in sent for call in each.get("tool_calls", ())]
    assert [each["tool_call_id"] for each in sent if each["role"] == "tool"] == asked


@settings(max_examples=200)
@given(st.sampled_from(list(histories.WRITERS)), templates, chances)
def test_a_conversation_that_goes_on_is_adapted_as_it_was_before(path, template, chance):
    turns = [*histories.history(chance), histories.Turn("user", "Go on.")]
    later = [histories.Turn("assistant", "Yes."), *histories.history(chance)]
    before, after = messages_for(path, turns, template), messages_for(path, turns + later, template)
    assert after[: len(before)] == before


@settings(max_examples=50)
@given(openings, steps)
def test_a_chat_request_that_needs_nothing_keeps_its_bytes(opening, more):
    roles = [role for role, _ in groupby([*opening.split(), *more])]
    call = call_to(CHAT, conversations.chat(marked(roles)))
    request = asyncio.run(request_for(call, ScriptedEngine()))
    assert request.body is call.body and not call.record.adaptations


KEYS = """role content type text tool_calls tool_call_id refusal tool definition input name namespace tools
source output summary id call_id function format"""
WORDS = """user system assistant tool text input_text image document tool_use tool_result namespace custom
function function_call function_call_output custom_tool_call reasoning search_result content
compaction tool_addition thinking allowed_tools additional_tools refusal"""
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
TOP = """system instructions tools tool_choice extra_params reasoning thinking output_config text
response_format reasoning_effort chat_template_kwargs"""


@settings(max_examples=300)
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
        await asyncio.gather(*(request_for(call, engine) for call in calls))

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


def test_no_adapt_leaves_a_chat_as_it_came_and_only_translates_another_api():
    turns = marked(["system", "user", "system"])
    body = conversations.chat(turns) | {"top_p": None, "audio": {}}
    assert adapted(CHAT, body, STRICT, adapt=False) == (body, [])
    sent, names = adapted(RESPONSES, conversations.responses(turns), STRICT, adapt=False)
    assert (sent, names) == (conversations.chat(turns), [])


@pytest.mark.parametrize("path", [MESSAGES, RESPONSES])
def test_fields_that_no_sdk_knows_pass_on_and_extra_params_win(path):
    body = WRITERS[path](marked(["user"])) | {
        "min_p": 0.5,
        "seed": 1,
        "extra_params": {"seed": 2, "max_tokens": 9},
    }
    sent, _ = adapted(path, body | {"metadata": {"a": "b"}})
    assert (sent["min_p"], sent["seed"], sent["max_tokens"]) == (0.5, 2, 9)
    assert not sent.keys() & {"metadata", "extra_params", "input"}


@pytest.mark.parametrize(
    "system",
    [
        "x-anthropic-billing-header: cc_version=2.1.9.abc; cc_entrypoint=cli; cch=a5145;Be brief.\nVery.",
        "x-anthropic-billing-header: cc_version=2.1.9.abc; cc_entrypoint=cli;\n\nBe brief.\nVery.",
        "x-anthropic-billing-header: another form\nBe brief.\nVery.",
    ],
)
def test_only_the_billing_line_is_taken_from_a_system_text(system):
    sent, names = adapted(MESSAGES, {"system": system, "messages": []})
    assert (sent["messages"], names) == (
        [{"role": "system", "content": "Be brief.\nVery."}],
        ["billing-line-removed"],
    )


def test_only_an_image_that_has_had_no_answer_is_refused():
    shown, text = {"role": "user", "content": [IMAGE]}, {"role": "user", "content": "And now?"}
    with pytest.raises(ApiError, match="cannot read images"):
        adapted(CHAT, {"messages": [text, shown, {"role": "system", "content": "Mind."}]}, **TEXT_ONLY)
    sent, names = adapted(CHAT, {"messages": [shown, text]}, **TEXT_ONLY)
    assert "left out" in sent["messages"][0]["content"][0]["text"] and names == ["image-replaced"]
    assert adapted(CHAT, {"messages": [shown]}, media={"image"})[1] == []


def test_a_text_document_and_an_unknown_block_reach_the_model():
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Buy milk."}}
    blocks = [document, {"type": "odd\r\nSet-Cookie: é", "said": "Eggs too.", "picture": "A" * 600}]
    sent, names = adapted(MESSAGES, {"messages": [{"role": "user", "content": blocks}]})
    text = sent["messages"][0]["content"]
    assert text.startswith("Notes\n\nBuy milk.\n\n") and "Eggs too." in text and "AAA" not in text
    assert names == ["document-as-text", "block-as-text=odd__Set-Cookie___"]


def test_a_template_without_tools_takes_earlier_calls_as_text_and_refuses_an_offer():
    turns, template = marked(["user", "call", "result"]), Template(tools=False, results=False)
    sent, names = adapted(CHAT, conversations.chat(turns) | {"tool_choice": "none"}, template)
    assert [each["role"] for each in sent["messages"]] == ["user", "assistant", "user"]
    assert names == ["tools-dropped", "call-as-text", "result-as-text"]
    with pytest.raises(ApiError, match="does not support tools"):
        adapted(CHAT, conversations.chat(turns), template)


def calling(*ids):
    return histories.Turn("assistant", calls=tuple((each, "{}") for each in ids))


def result(call_id):
    return histories.Turn("tool", f"{call_id}'s", call_id=call_id)


@pytest.mark.parametrize("path", WRITERS)
def test_calls_in_several_turns_keep_their_own_results(path):
    turns = [
        histories.Turn("user", "Go."),
        calling("a"),
        calling("b"),
        histories.Turn("assistant", "Both."),
        result("a"),
    ]
    _, asked, first, second = messages_for(path, turns, Template())
    assert ([each["id"] for each in asked["tool_calls"]], asked["content"]) == (["a", "b"], "Both.")
    assert (first["tool_call_id"], first["content"]) == ("a", "a's") and "no result" in second["content"]


def test_a_late_result_is_never_taken_for_another_calls():
    turns = [calling("a"), histories.Turn("user", "Go."), calling("b"), result("a")]
    *_, missing, late = messages_for(CHAT, turns, Template())
    assert "no result" in missing["content"] and late == {
        "role": "user",
        "content": "<tool_result>\na's\n</tool_result>",
    }


def test_an_item_between_calls_does_not_part_them_from_their_results():
    items = histories.responses([calling("a", "b"), result("a"), result("b")])["input"]
    items.insert(1, {"type": "shell_call_output", "stdout": "a.txt\n" * 200 + "漢" * 600})
    asked, *results = adapted(RESPONSES, {"input": items})[0]["messages"]
    assert [each["content"] for each in results] == ["a's", "b's"]
    assert asked["content"].count("a.txt") == 200 and "漢" * 600 in asked["content"]


def test_without_its_empty_last_turn_a_chat_is_not_continued():
    body = conversations.chat([("user", "Go."), ("assistant", "")], tools=False)
    sent, _ = adapted(CHAT, body | {"continue_final_message": True, "add_generation_prompt": False})
    assert sent == conversations.chat([("user", "Go.")], tools=False)


@pytest.mark.parametrize("media", [frozenset(), None])
def test_a_file_that_comes_with_a_result_becomes_a_note(media):
    body = conversations.messages(marked(["user", "call", "result"]))
    body["messages"][-1]["content"].append({"type": "document", "source": {"type": "base64", "data": "AAAA"}})
    assert adapted(MESSAGES, body, media=media)[1] == ["file-replaced"]


def test_text_under_a_wrong_name_is_not_answered_as_if_there_were_none():
    for path, key in ((RESPONSES, "input"), (MESSAGES, "messages")):
        with pytest.raises(ApiError, match=f"`{key}` is required"):
            adapted(path, {"prompt_text": "Hello."})
    body = {"messages": [{"role": "user", "text": "Hello."}]}
    assert adapted(CHAT, body) == (body, [])


@pytest.mark.parametrize("path", WRITERS)
@pytest.mark.parametrize(("named", "mode"), [("auto", "auto"), ("any", "required"), ("none", "none")])
def test_a_mode_of_calling_may_be_an_object_on_every_api(path, named, mode):
    body = WRITERS[path](marked(["user"])) | {"tool_choice": {"type": named}}
    assert adapted(path, body)[0]["tool_choice"] == mode


def test_results_are_put_in_the_order_of_their_calls():
    calls = histories.Turn("assistant", calls=(("a", "{}"), ("b", "{}"), ("c", "{}")))
    results = [histories.Turn("tool", text, call_id=text[0]) for text in ("c's", "lost id", "a's")]
    sent = messages_for(CHAT, [histories.Turn("user", "Go."), calls, *results], Template())
    assert [(each["tool_call_id"], each["content"]) for each in sent[2:]] == [
        ("a", "a's"),
        ("b", "lost id"),
        ("c", "c's"),
    ]


@pytest.mark.parametrize(
    ("levels", "asked", "sent", "names"),
    [
        (("low", "medium", "xhigh"), "high", "xhigh", ["effort=xhigh"]),
        (("low", "medium", "xhigh"), "minimal", "low", ["effort=low"]),
        (("low", "high"), "low", "low", []),
        (("low", "high"), "none", "none", []),
        ((), "high", "high", ["option-ignored=effort"]),
    ],
)
def test_an_effort_becomes_the_nearest_level(levels, asked, sent, names):
    document, noted = adapted(CHAT, {"reasoning_effort": asked}, Template(efforts=levels))
    assert (document["reasoning_effort"], noted) == (sent, names)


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
    assert [tool["function"]["name"] for tool in sent["tools"]] == [
        "read",
        "a__read",
        "a__read_2",
        "mcp__b__read",
    ]
    assert "Long." in sent["tools"][3]["function"]["description"]


B = {"type": "function", "function": {"name": "b"}}
CUSTOM_B = {"type": "custom", "name": "b"}


@pytest.mark.parametrize(
    ("path", "other", "choice", "mode"),
    [
        (CHAT, B, B, "required"),
        (CHAT, B, {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [B]}}, "auto"),
        (MESSAGES, {"name": "b"}, {"type": "tool", "name": "b"}, "required"),
        (RESPONSES, CUSTOM_B, CUSTOM_B, "required"),
        (RESPONSES, CUSTOM_B, {"type": "allowed_tools", "mode": "required", "tools": [CUSTOM_B]}, "required"),
    ],
)
def test_only_the_tools_that_may_be_called_are_offered(path, other, choice, mode):
    body = WRITERS[path](marked(["user"]))
    sent, names = adapted(path, body | {"tools": [*body["tools"], other], "tool_choice": choice})
    assert (len(sent["tools"]), sent["tool_choice"], names[-1]) == (1, mode, "tool-choice-narrowed")
    assert "open_file" not in str(sent["tools"])
    with pytest.raises(ApiError, match="among the request's"):
        adapted(path, body | {"tool_choice": choice})


def test_a_schema_beside_tools_keeps_its_references_and_takes_no_tools_name():
    schema = {"properties": {"a": {"$ref": "#/$defs/a"}, "more": {"$ref": "#"}}, "$defs": {"a": {"const": 1}}}
    body = {"tools": [{"function": {"name": "final_answer"}}], "json_schema": schema}
    sent, _ = adapted(CHAT, body | {"messages": [{"role": "user", "content": "Go."}]})
    assert "by calling final_answer_," in sent["messages"][0]["content"]
    added = sent["tools"][1]["function"]
    assert (added["name"], sent["tool_choice"], "json_schema" in sent) == ("final_answer_", "required", False)
    validator = jsonschema.Draft202012Validator(added["parameters"])
    assert validator.is_valid({"answer": {"more": {"a": 1}}}) and not validator.is_valid(
        {"answer": {"more": {"a": 2}}}
    )
    assert adapted(CHAT, body | {"tool_choice": "none"})[0]["json_schema"] == schema
    assert adapted(CHAT, body | {"tool_choice": "required"})[0] == {
        "tools": body["tools"],
        "tool_choice": "required",
    }


@pytest.mark.parametrize("choice", [{"type": "tool", "name": "web_search"}, {"type": "any"}])
def test_a_tool_that_anthropic_would_run_is_reported_and_cannot_be_required(choice):
    body = {"messages": [], "tools": [{"type": "web_search_20250305", "name": "web_search"}]}
    sent, names = adapted(MESSAGES, body)
    assert "tools" not in sent and names == ["tool-dropped=web_search_20250305"]
    with pytest.raises(ApiError, match="tool_choice"):
        adapted(MESSAGES, body | {"tool_choice": choice})


def test_messages_may_change_the_tools_and_the_effort_and_be_cleared():
    def system(*blocks, **more):
        return {"role": "system", "content": list(blocks), **more}

    added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "new"}}}
    removed = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "old"}}
    user, once = {"role": "user", "content": "Go."}, {"clear_at": "next_user_message"}
    turns = [
        user,
        system({"type": "text", "text": "Gone."}, **once),
        system(added, removed, output_config={"effort": "low"}),
    ]
    turns += [user, system({"type": "text", "text": "Here."}, **once)]
    sent, _ = adapted(
        MESSAGES, {"messages": turns, "tools": [{"name": "old"}], "output_config": {"effort": "max"}}
    )
    assert [each["content"] for each in sent["messages"]] == ["Go.", "Go.", "Here."]
    assert ([each["function"]["name"] for each in sent["tools"]], sent["reasoning_effort"]) == (
        ["new"],
        "low",
    )


def test_items_may_add_tools_and_change_the_effort():
    items = [
        {"type": "additional_tools", "role": "developer", "tools": [{"type": "function", "name": "new"}]},
        {"type": "configuration_update", "reasoning": {"effort": "low"}},
    ]
    sent, _ = adapted(RESPONSES, {"input": items, "reasoning": {"effort": "max"}})
    assert (sent["tools"][0]["function"]["name"], sent["reasoning_effort"], sent["messages"]) == (
        "new",
        "low",
        [],
    )


@pytest.mark.parametrize("key", ["summary", "content"])
def test_every_part_of_earlier_reasoning_reaches_the_template(key):
    parts = [{"type": "reasoning_text", "text": text} for text in ("First.", "Second.")]
    sent, _ = adapted(RESPONSES, {"input": [{"type": "reasoning", "summary": [], key: parts}]})
    assert sent["messages"][0]["reasoning_content"] == "First.\n\nSecond."


@given(st.text(), st.integers(0, 40), st.booleans())
def test_json_whose_text_was_cut_anywhere_is_read_with_all_its_whole_characters(text, length, as_escapes):
    units = f"\\ud83d{text}🙂".encode("utf-16-le" if as_escapes else "utf-8")[: 2 * length]
    if as_escapes:
        body = json.dumps({"a": units.decode("utf-16-le", "surrogatepass")}).encode()
    else:
        body = json.dumps({"a": units.decode(errors="surrogateescape")}, ensure_ascii=False).encode(
            errors="surrogateescape"
        )
    mended, document = parse_object(body, required=True)
    assert (
        document
        == json.loads(mended)
        == {"a": units.decode("utf-16-le" if as_escapes else "utf-8", "replace")}
    )


def test_one_text_beside_an_image_is_not_called_joined():
    body = {"messages": [{"role": "user", "content": [{"type": "text", "text": "What?"}, IMAGE]}]}
    assert adapted(CHAT, body, Template(several_parts=False)) == (body, [])
