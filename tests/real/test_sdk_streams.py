"""The official SDKs' stream helpers take every answer, wherever a limit or a stop sequence ends it.

The clients validate strictly, so an event or an answer that lacks a field of the SDK's types fails too.
"""

import json
from dataclasses import dataclass, field

import anthropic
import ollama
import openai
import pytest

from tests.support import scripted_model
from tests.support.scripted_model import xml_call
from tests.support.templated import profile, templated

FUNCTION = {
    "name": "look",
    "description": "Looks.",
    "parameters": {"type": "object", "properties": {"at": {"type": "string"}}, "required": ["at"]},
}
SCHEMA = {
    "type": "object",
    "properties": {"fruit": {"$ref": "#/$defs/fruit"}},
    "required": ["fruit"],
    "additionalProperties": False,
    "$defs": {"fruit": {"enum": ["plum", "pear"]}},
}
THOUGHT = ("Hm", ", so.\n", "</think>\n\n")
CALL = (
    "<tool_call>",
    "\n<function=look>\n",
    "<parameter=at>\n",
    "no",
    "te",
    "\n</parameter>\n</function>\n",
    "</tool_call>",
)
REPLIES = {
    "CueCall": ("Well.\n", "</think>", "\n\nI look.\n", *CALL),
    "CuePlum": (
        *THOUGHT,
        "<tool_call>",
        xml_call("final_answer", "answer", '{"fruit": "plum"}'),
        "</tool_call>",
    ),
    "CueApple": (
        *THOUGHT,
        "<tool_call>",
        xml_call("final_answer", "answer", '{"fruit": "fig"}'),
        "</tool_call>",
    ),
}
HARMONY = ("<|channel|>", "final", "<|message|>", "Hi", " there.")
SPLIT = "🦩 one END twö 🦩"


@dataclass
class Said:
    text: str
    calls: list = field(default_factory=list)
    ending: str = ""


@dataclass
class Asked:
    model: str
    text: str
    limit: int = 200
    stop: list | None = None
    tools: bool = False
    schema: dict | None = None
    extra: dict = field(default_factory=dict)

    @property
    def messages(self):
        return [{"role": "user", "content": self.text}]


def given(**fields):
    return {key: value for key, value in fields.items() if value}


def openai_client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0, _strict_response_validation=True)


def chat(url, asked, stream):
    fields = given(
        model=asked.model,
        messages=asked.messages,
        max_tokens=asked.limit,
        stop=asked.stop,
        tools=asked.tools and [{"type": "function", "function": FUNCTION}],
        extra_body=asked.extra
        | given(response_format=asked.schema and {"type": "json_schema", "schema": asked.schema}),
    )
    completions = openai_client(url).chat.completions
    if stream:
        with completions.stream(**fields) as helper:
            (choice,) = helper.until_done().current_completion_snapshot.choices
    else:
        (choice,) = completions.create(**fields).choices
    assert choice.message.role == "assistant"
    calls = [each.function.name for each in choice.message.tool_calls or ()]
    return Said(choice.message.content or "", calls, choice.finish_reason)


def responses(url, asked, stream):
    fields = given(
        model=asked.model,
        input=asked.messages,
        max_output_tokens=asked.limit,
        tools=asked.tools and [{"type": "function", "strict": False, **FUNCTION}],
        text=asked.schema and {"format": {"type": "json_schema", "name": "a", "schema": asked.schema}},
        extra_body=asked.extra | given(stop=asked.stop),
    )
    if stream:
        with openai_client(url).responses.stream(**fields) as helper:
            events = list(helper)
        response = events[-1].response
        assert [each.sequence_number for each in events] == list(range(len(events)))
        assert (
            "".join(each.delta for each in events if each.type == "response.output_text.delta")
            == response.output_text
        )
    else:
        response = openai_client(url).responses.create(**fields)
    calls = [each.name for each in response.output if each.type == "function_call"]
    return Said(response.output_text, calls, response.status)


def messages(url, asked, stream):
    fields = given(
        model=asked.model,
        messages=asked.messages,
        max_tokens=asked.limit,
        stop_sequences=asked.stop,
        tools=asked.tools and [{"name": "look", "input_schema": FUNCTION["parameters"]}],
        output_config=asked.schema and {"format": {"type": "json_schema", "schema": asked.schema}},
        extra_body=asked.extra,
    )
    client = anthropic.Anthropic(base_url=url, api_key="-", max_retries=0, _strict_response_validation=True)
    if stream:
        with client.messages.stream(**fields) as helper:
            opening, message = next(helper).message.usage.model_copy(), helper.get_final_message()
        assert opening.input_tokens == message.usage.input_tokens > 0
    else:
        message = client.messages.create(**fields)
    assert message.stop_sequence == (asked.stop[0] if message.stop_reason == "stop_sequence" else None)
    text = "".join(each.text for each in message.content if each.type == "text")
    return Said(text, [each.name for each in message.content if each.type == "tool_use"], message.stop_reason)


def ollama_chat(url, asked, stream):
    answer = ollama.Client(url).chat(
        asked.model,
        asked.messages,
        stream=stream,
        options=given(num_predict=asked.limit, stop=asked.stop) | asked.extra,
        **given(tools=asked.tools and [{"type": "function", "function": FUNCTION}], format=asked.schema),
    )
    lines = list(answer) if stream else [answer]
    calls = [call.function.name for each in lines for call in each.message.tool_calls or ()]
    return Said("".join(each.message.content for each in lines), calls, lines[-1].done_reason)


ENDINGS = {
    chat: {"end": "stop", "stop": "stop", "limit": "length", "call": "tool_calls"},
    responses: {"end": "completed", "stop": "completed", "limit": "incomplete", "call": "completed"},
    messages: {"end": "end_turn", "stop": "stop_sequence", "limit": "max_tokens", "call": "tool_use"},
    ollama_chat: {"end": "stop", "stop": "stop", "limit": "length", "call": "stop"},
}
pytestmark = [pytest.mark.parametrize("ask", ENDINGS), pytest.mark.parametrize("stream", [True, False])]


@pytest.fixture(scope="module")
def url(engine, old_engine, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted")
    qwen = scripted_model.write(folder / "qwen.gguf", "Qwen3.5-4B", (*THOUGHT, "Hello."), REPLIES)
    markers = ("<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|end|>")
    harmony = scripted_model.write(folder / "oss.gguf", "openai-gpt-oss-120b", HARMONY, {}, markers)
    profiles = {
        "random": profile(None),
        "old": profile(None, llama_server=str(old_engine)),
        "qwen": profile(None, "--temp", "0") | {"model": str(qwen)},
        "oss": profile(None, "--temp", "0") | {"model": str(harmony)},
    }
    with templated(engine, profiles) as served:
        yield served.server.url


def at_every_limit(url, ask, stream, asked):
    """Gives the answers that a limit cut, and then the whole one."""
    for limit in range(1, 100):
        asked.limit = limit
        yield (said := ask(url, asked, stream))
        if said.ending != ENDINGS[ask]["limit"]:
            return


@pytest.mark.parametrize("model", ["random", "old"])
def test_characters_that_are_split_across_tokens_arrive_whole_at_any_limit(url, ask, stream, model):
    asked = Asked(model, "Hello.", extra={"grammar": f'root ::= "{SPLIT}"', "seed": 1})
    *cut, whole = at_every_limit(url, ask, stream, asked)
    assert whole == Said(SPLIT, [], ENDINGS[ask]["end"]) and len(cut) > 8
    assert [each.text for each in cut if not SPLIT.startswith(each.text.rstrip("\ufffd"))] == []


@pytest.mark.parametrize(("stop", "text"), [("END", "🦩 one "), ("🦩", ""), ("ö 🦩", "🦩 one END tw")])
def test_a_stop_sequence_ends_the_text_and_is_named(url, ask, stream, stop, text):
    asked = Asked("random", "Hello.", stop=[stop], extra={"grammar": f'root ::= "{SPLIT}"'})
    assert ask(url, asked, stream) == Said(text, [], ENDINGS[ask]["stop"])


def test_thinking_text_and_a_call_may_be_cut_anywhere(url, ask, stream):
    *cut, whole = at_every_limit(url, ask, stream, Asked("qwen", "CueCall", tools=True))
    assert (whole.text.strip(), whole.calls, whole.ending) == ("I look.", ["look"], ENDINGS[ask]["call"])
    assert len(cut) == len(REPLIES["CueCall"])


def test_the_channels_of_gpt_oss_may_be_cut_anywhere(url, ask, stream):
    *cut, whole = at_every_limit(url, ask, stream, Asked("oss", "Hello."))
    assert whole == Said("Hi there.", [], ENDINGS[ask]["end"]) and len(cut) == len(HARMONY)


def test_beside_a_schema_a_tool_can_be_called_and_the_final_text_follows_the_schema(url, ask, stream):
    def answer(cue):
        return ask(url, Asked("qwen", cue, tools=True, schema=SCHEMA), stream)

    assert answer("CueCall") == Said("", ["look"], ENDINGS[ask]["call"])
    *_, whole = at_every_limit(url, ask, stream, Asked("qwen", "CuePlum", tools=True, schema=SCHEMA))
    assert (json.loads(whole.text), whole.calls, whole.ending) == ({"fruit": "plum"}, [], ENDINGS[ask]["end"])
    assert "fig" not in answer("CueApple").text, "the grammar keeps the model from what it would write"
