"""Each field that the table calls honoured changes the real engine's prompt, or its answer."""

import base64
import json

import pytest

from onebit.gateway.apis.verdicts import VERDICTS, Verdict
from tests.support import scripted_model, tiny_models
from tests.support.templated import bitmap, profile, templated

PICTURE = base64.b64encode(bitmap(9)).decode()
PICTURE_URL, MEDIA = f"data:image/bmp;base64,{PICTURE}", "<__media"
HELLO = [{"role": "user", "content": "Hello."}]
PARAMETERS = {"type": "object", "properties": {"SeenParameter": {"type": "boolean"}}}
FUNCTION = {"name": "SeenTool", "description": "SeenAbout", "parameters": PARAMETERS}
SCHEMA = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
ARGUMENTS = {"path": "SeenArgument"}
TOOLS = {
    "chat": [{"type": "function", "function": FUNCTION}],
    "responses": [{"type": "function", **FUNCTION}],
    "messages": [
        {"type": "custom", "name": "SeenTool", "description": "SeenAbout", "input_schema": PARAMETERS}
    ],
}
TOOLS["ollama"] = TOOLS["chat"]
PLAIN = {
    "chat": ("/v1/chat/completions", {"messages": HELLO, "max_tokens": 24}),
    "completions": ("/v1/completions", {"prompt": "Hello.", "max_tokens": 24}),
    "embeddings": ("/v1/embeddings", {"input": "Hello."}),
    "responses": ("/v1/responses", {"input": "Hello.", "max_output_tokens": 24}),
    "messages": ("/v1/messages", {"messages": HELLO, "max_tokens": 24}),
    "ollama": ("/api/chat", {"messages": HELLO, "stream": False, "max_tokens": 24}),
}
# Each API passes on fields that it does not know, and these make answers repeatable.
REPEATABLE = {
    "seed": 1,
    "temperature": 1,
    "cache_prompt": False,
    "chat_template_kwargs": {"enable_thinking": False},
}
VARYING = """id item_id call_id created created_at completed_at timings total_duration load_duration eval_duration
prompt_eval_duration tools tool_choice parallel_tool_calls""".split()
"""What differs from one answer to the next, and what an answer only repeats of its request."""


def text(type_name, words):
    return {"type": type_name, "text": words}


CONVERSATIONS = {
    "chat": {
        "messages": [
            {"role": "system", "content": "SeenSystem"},
            {"role": "developer", "content": "SeenDeveloper"},
            {
                "role": "user",
                "content": [
                    text("text", "SeenUser"),
                    {"type": "image_url", "image_url": {"url": PICTURE_URL}},
                ],
            },
            {
                "role": "assistant",
                "content": "SeenAnswer",
                "tool_calls": [
                    {
                        "id": "a",
                        "type": "function",
                        "function": {"name": "SeenCall", "arguments": json.dumps(ARGUMENTS)},
                    }
                ],
            },
            {"role": "tool", "tool_call_id": "a", "content": "SeenResult"},
        ]
    },
    "responses": {
        "instructions": "SeenSystem",
        "input": [
            {
                "type": "message",
                "role": "user",
                "content": [
                    text("input_text", "SeenUser"),
                    {"type": "input_image", "image_url": PICTURE_URL},
                ],
            },
            {"type": "reasoning", "summary": [], "content": [text("reasoning_text", "SeenThought")]},
            {
                "role": "assistant",
                "content": [text("output_text", "SeenAnswer"), {"type": "refusal", "refusal": "SeenNo"}],
            },
            {"type": "function_call", "call_id": "a", "name": "SeenCall", "arguments": json.dumps(ARGUMENTS)},
            {"type": "function_call_output", "call_id": "a", "output": "SeenResult"},
        ],
    },
    "messages": {
        "system": "SeenSystem",
        "messages": [
            {"role": "system", "content": "SeenDeveloper"},
            {
                "role": "user",
                "content": [
                    text("text", "SeenUser"),
                    {
                        "type": "image",
                        "source": {"type": "base64", "media_type": "image/bmp", "data": PICTURE},
                    },
                ],
            },
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "SeenThought", "signature": ""},
                    text("text", "SeenAnswer"),
                    {"type": "tool_use", "id": "a", "name": "SeenCall", "input": ARGUMENTS},
                ],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "a", "content": "SeenResult"}],
            },
        ],
    },
    "ollama": {
        "messages": [
            {"role": "user", "content": "SeenUser", "images": [PICTURE]},
            {
                "role": "assistant",
                "thinking": "SeenThought",
                "tool_calls": [{"function": {"name": "SeenCall"}}],
            },
        ]
    },
}
IN_PROMPT = {
    "chat": {
        "messages message.content message[user] block[text] block.text message.role": "<|im_start|>user\nSeenUser",
        "message[system]": "SeenSystem",
        "message[developer]": "SeenDeveloper",
        "block[image_url] block.image_url block.image_url.url": MEDIA,
        "message[assistant]": "SeenAnswer",
        "message.tool_calls call[function] call.function": "<function=SeenCall>\n<parameter=path>\nSeenArgument",
        "message[tool]": "<tool_response>\nSeenResult",
        "tools tool[function] tool.function tool.function.name": "SeenTool",
        "tool.function.description": "SeenAbout",
        "tool.function.parameters": "SeenParameter",
    },
    "responses": {
        "input item[message] item.role item.content block[input_text] block.text": "<|im_start|>user\nSeenUser",
        "instructions": "SeenSystem",
        "block[input_image] block.image_url": MEDIA,
        "item[reasoning] block[reasoning_text]": "<think>\nSeenThought",
        "block[output_text]": "SeenAnswer",
        "block[refusal] block.refusal": "SeenNo",
        "item[function_call] item.name item.arguments": "<function=SeenCall>\n<parameter=path>\nSeenArgument",
        "item[function_call_output] item.output": "<tool_response>\nSeenResult",
        "tools tool[function] tool.name": "SeenTool",
        "tool.description": "SeenAbout",
        "tool.parameters": "SeenParameter",
    },
    "messages": {
        "messages message[user] message.role message.content block[text] block.text": "<|im_start|>user\nSeenUser",
        "system": "SeenSystem",
        "message[system]": "SeenDeveloper",
        "block[image] block.source": MEDIA,
        "block[thinking] block.thinking": "<think>\nSeenThought",
        "message[assistant]": "SeenAnswer",
        "block[tool_use] block.name block.input": "<function=SeenCall>\n<parameter=path>\nSeenArgument",
        "block[tool_result] block.content": "<tool_response>\nSeenResult",
        "tools tool[custom] tool.name": "SeenTool",
        "tool.description": "SeenAbout",
        "tool.input_schema": "SeenParameter",
    },
    "ollama": {
        "messages message.role message.content": "<|im_start|>user\nSeenUser",
        "message.images": MEDIA,
        "message.thinking": "<think>\nSeenThought",
        "message.tool_calls": "<function=SeenCall>",
        "tools tool.function": "SeenAbout",
    },
}


def offering(api, cue=""):
    """For the scripted model, which calls the tool twice at its cue, and otherwise says a word and stops."""
    key = "input" if api == "responses" else "messages"
    return {"model": "scripted", "tools": TOOLS[api], key: [{"role": "user", "content": f"Hello. {cue}"}]}


LOOPING = {"temperature": 0, "logit_bias": [[" the", 3]]}
GREEDY_WORDS = {"grammar": 'root ::= "one END two"'}
SAMPLING = {
    "temperature": ({}, {"temperature": 0}),
    "top_p": ({}, {"top_p": 0.01}),
    "stream": ({}, {"stream": True}),
}
OPENAI_SAMPLING = SAMPLING | {
    "seed": ({}, {"seed": 2}),
    "stop": (GREEDY_WORDS, {"stop": ["END"]}),
    "n": ({}, {"n": 2}),
    "max_tokens": ({}, {"max_tokens": 2}),
    "frequency_penalty": (LOOPING, {"frequency_penalty": 2}),
    "presence_penalty": (LOOPING, {"presence_penalty": 9}),
    "logit_bias": ({}, {"logit_bias": {"279": 100}}),
}
FORMAT = {"type": "json_schema", "name": "a", "schema": SCHEMA}
AS_JSON = {"type": "json_object"}
GENERATE = {"messages": None, "prompt": "Hello."}


def options(beside=None, **changed):
    base = {key: value for key, value in (beside or {}).items() if key != "options"}
    own = (beside or {}).get("options", {})
    return base | {"options": own}, {"options": own | changed}


MIROSTAT = {"options": {"mirostat": 2}}
CHANGES = {
    "chat": OPENAI_SAMPLING
    | {
        "max_completion_tokens": ({}, {"max_completion_tokens": 2}),
        "logprobs": ({}, {"logprobs": True}),
        "top_logprobs": ({"logprobs": True}, {"top_logprobs": 2}),
        "stream_options stream_options.include_usage": (
            {"stream": True},
            {"stream_options": {"include_usage": True}},
        ),
        "tool_choice": (offering("chat"), {"tool_choice": "required"}),
        "parallel_tool_calls": (offering("chat", "CueCalls"), {"parallel_tool_calls": False}),
        "response_format response_format[json_object]": ({}, {"response_format": AS_JSON}),
        "response_format[json_schema] response_format.json_schema response_format.json_schema.schema": (
            {"response_format": AS_JSON},
            {"response_format": {"type": "json_schema", "json_schema": FORMAT}},
        ),
    },
    "completions": OPENAI_SAMPLING | {"prompt": ({}, {"prompt": "Goodbye."})},
    "embeddings": {
        "input": ({}, {"input": "Goodbye."}),
        "encoding_format": ({}, {"encoding_format": "base64"}),
    },
    "responses": SAMPLING
    | {
        "max_output_tokens": ({}, {"max_output_tokens": 2}),
        "include": ({}, {"include": ["message.output_text.logprobs"]}),
        "top_logprobs": ({"include": ["message.output_text.logprobs"]}, {"top_logprobs": 2}),
        "tool_choice": (offering("responses"), {"tool_choice": "required"}),
        "parallel_tool_calls": (offering("responses", "CueCalls"), {"parallel_tool_calls": False}),
        "text text.format text.format[json_object]": ({}, {"text": {"format": AS_JSON}}),
        "text.format[json_schema] text.format.schema": (
            {"text": {"format": AS_JSON}},
            {"text": {"format": FORMAT}},
        ),
    },
    "messages": {
        "stream": ({}, {"stream": True}),
        "max_tokens": ({}, {"max_tokens": 2}),
        "stop_sequences": (GREEDY_WORDS, {"stop_sequences": ["END"]}),
        "tool_choice tool_choice[any]": (offering("messages"), {"tool_choice": {"type": "any"}}),
        "tool_choice[none]": (offering("messages", "CueCalls"), {"tool_choice": {"type": "none"}}),
        "tool_choice.disable_parallel_tool_use": (
            offering("messages", "CueCalls"),
            {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}},
        ),
        "thinking thinking[disabled]": ({"chat_template_kwargs": None}, {"thinking": {"type": "disabled"}}),
        "thinking[enabled]": (
            {"chat_template_kwargs": None, "model": "thoughtless"},
            {"thinking": {"type": "enabled"}},
        ),
        "thinking.budget_tokens": (
            {"chat_template_kwargs": None, "thinking": {"type": "enabled", "budget_tokens": 1024}},
            {"thinking": {"type": "enabled", "budget_tokens": 2}},
        ),
        "output_config output_config.format": ({}, {"output_config": {"format": FORMAT}}),
        "output_format": ({}, {"output_format": FORMAT}),
    },
    "ollama": {
        "prompt": (GENERATE, {"prompt": "Goodbye."}),
        "system": (GENERATE, {"system": "Be brief."}),
        "raw": (GENERATE | {"model": "thoughtless"}, {"raw": True}),
        "images": (GENERATE, {"images": [PICTURE]}),
        "input": ({"messages": None, "input": "Hello."}, {"input": "Goodbye."}),
        "stream": ({}, {"stream": True}),
        "format": ({}, {"format": "json"}),
        "think": ({}, {"think": True}),
        "logprobs": ({}, {"logprobs": True}),
        "top_logprobs": ({"logprobs": True}, {"top_logprobs": 2}),
        "options options.num_predict": options(num_predict=2),
        "options.temperature": options(temperature=0),
        "options.top_k": options(top_k=1),
        "options.top_p": options(top_p=0.01),
        "options.min_p": options(min_p=0.99),
        "options.typical_p": options(typical_p=0.01),
        "options.seed": options(seed=2),
        "options.stop": options(GREEDY_WORDS, stop=["END"]),
        "options.repeat_penalty": options(LOOPING, repeat_penalty=9),
        "options.repeat_last_n": options(LOOPING | {"options": {"repeat_penalty": 9}}, repeat_last_n=1),
        "options.presence_penalty": options(LOOPING, presence_penalty=9),
        "options.frequency_penalty": options(LOOPING, frequency_penalty=2),
        "options.mirostat": options(mirostat=2),
        "options.mirostat_tau": options(MIROSTAT, mirostat_tau=20),
        "options.mirostat_eta": options(MIROSTAT, mirostat_eta=1),
    },
}


@pytest.fixture(scope="module")
def served(engine, embedding_model, tmp_path_factory):
    call = scripted_model.xml_call("SeenTool", "SeenParameter", "true")
    twice = ("<tool_call>", call, "</tool_call>", f"\n<tool_call>{call}</tool_call>")
    scripted = tmp_path_factory.mktemp("scripted") / "scripted.gguf"
    scripted_model.write(scripted, "Qwen3-Coder", ["Hello."], {"CueCalls": twice})
    profiles = {
        "scripted": profile(None) | {"model": str(scripted)},
        "qwen": profile("Qwen3.5-4B", mmproj=str(tiny_models.projector())) | {"parallel": 2},
        "thoughtless": profile("Qwen3.5-4B", "--reasoning", "off"),
        "minilm": {"model": str(embedding_model), "parallel": 1},
    }
    with templated(engine, profiles) as server:
        yield server


def steady(value):
    if isinstance(value, dict):
        return {key: steady(each) for key, each in value.items() if key not in VARYING}
    return list(map(steady, value)) if isinstance(value, list) else value


def outcome(served, api, fields):
    """The prompt that the engine made, and each object of the answer."""
    path, body = PLAIN[api]
    body = body | REPEATABLE | fields
    if api == "ollama" and not body["messages"]:
        path = "/api/generate" if "prompt" in body else "/api/embed"
    response, prompt = served.post("minilm" if "embed" in path else body.get("model", "qwen"), path, body)
    assert response.status_code == 200, response.text
    lines = (line.removeprefix("data: ") for line in response.text.split("\n"))
    return prompt, [steady(json.loads(line)) for line in lines if line.startswith("{")]


@pytest.mark.parametrize("api", VERDICTS)
def test_every_honoured_field_has_its_case_here(api):
    shown = " ".join([*IN_PROMPT.get(api, ()), *CHANGES[api]]).split()
    assert set(shown) == {
        name for name, row in VERDICTS[api].by_name.items() if row.verdict is Verdict.HONOURED
    }


@pytest.mark.parametrize("api", IN_PROMPT)
def test_each_part_of_a_conversation_is_in_the_prompt(served, api):
    plain, _ = outcome(served, api, {})
    prompt, _ = outcome(served, api, CONVERSATIONS[api] | {"tools": TOOLS[api]})
    assert [names for names, seen in IN_PROMPT[api].items() if seen not in prompt or seen in plain] == []


@pytest.mark.parametrize(("api", "names"), [(api, names) for api in CHANGES for names in CHANGES[api]])
def test_an_option_changes_an_answer_that_is_otherwise_the_same_each_time(served, api, names):
    base, change = CHANGES[api][names]
    before, changed, again = (outcome(served, api, base | each) for each in ({}, change, {}))
    assert before == again != changed
