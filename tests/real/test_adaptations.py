"""What coding agents send, on the real engine and the real templates that once failed it."""

import re

import anthropic
import openai
import pytest

from tests.support import conversations
from tests.support.conversations import WRITERS
from tests.support.serving import events
from tests.support.templated import profile, pushed_to_call, templated

ADAPTED = "X-Onebit-Adapted"
CHAT, MESSAGES, RESPONSES = WRITERS
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAgAAAAICAAAAADhZOFXAAAADElEQVR4nGNgoA4AAABIAAEuuDx+AAAAAElFTkSuQmCC"
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
LATE = [("system", "Rule one."), ("developer", "Rule two."), ("user", "Hello."), ("system", "Rule three.")]
HELLO = [("user", "Hello.")]
PRESETS = {
    "quick": {"force": {"enable_thinking": False, "max_tokens": 3}},
    "seeded": {"defaults": {"seed": 7, "temperature": 2, "max_tokens": 6}},
}


@pytest.fixture(scope="module")
def served(engine, old_engine):
    profiles = {
        "qwen": profile("Qwen3.5-4B", presets=PRESETS),
        "coder": profile("Qwen3-Coder"),
        "oss": profile("openai-gpt-oss-120b", "--skip-chat-parsing"),
        "old": profile("Qwen3.5-4B", llama_server=str(old_engine), presets={"aged": PRESETS["seeded"]}),
        "unadapted": profile("Qwen3.5-4B", adapt=False),
        "pool": profile(None, "-kvu", parallel=4, ctx_size=1024),
    }
    with templated(engine, profiles) as server:
        yield server


def record_of(served, response):
    records = served.http.get("/onebit/requests").json()["requests"]
    return next(each for each in records if each["id"] == response.headers["X-Request-Id"])


@pytest.mark.parametrize("path", WRITERS)
@pytest.mark.parametrize("model", ["qwen", "oss"])
def test_a_late_instruction_reaches_the_model_where_it_stands(served, model, path):
    response, prompt = served.post(model, path, WRITERS[path](LATE))
    assert response.status_code == 200
    places = [prompt.index(text) for _, text in LATE]
    assert places == sorted(places)
    assert response.headers[ADAPTED] == "instructions-merged, instruction-as-user"
    assert record_of(served, response)["adaptations"] == ["instructions-merged", "instruction-as-user"]


@pytest.mark.parametrize("path", WRITERS)
def test_a_template_that_takes_late_instructions_gets_them_as_they_came(served, path):
    response, prompt = served.post("coder", path, WRITERS[path](LATE))
    assert "<|im_start|>system\nRule three." in prompt
    assert ADAPTED not in response.headers


@pytest.mark.parametrize("path", WRITERS)
def test_a_conversation_that_grows_keeps_its_prompt_as_a_prefix(served, path):
    turns, earlier = list(LATE), ""
    for at in range(3):
        turns += [("call", f"file{at}"), ("result", f"Text {at}."), ("system", f"Reminder {at}.")]
        _, prompt = served.post("qwen", path, WRITERS[path](turns))
        assert prompt.startswith(earlier) and f"Reminder {at}." in prompt
        earlier = prompt


@pytest.mark.parametrize("path", WRITERS)
def test_a_template_that_raises_gives_a_400_with_its_reason_and_no_probe(served, path):
    assert served.post("unadapted", path, WRITERS[path](HELLO))[0].status_code == 200
    response, prompt = served.post("unadapted", path, WRITERS[path](LATE))
    reason = "The model's chat template refuses this request: System message must be at the beginning."
    assert (response.status_code, response.json()["error"]["message"]) == (400, reason)
    assert record_of(served, response)["cause"] == reason
    assert prompt is None and ADAPTED not in response.headers
    again, _ = served.post("unadapted", path, WRITERS[path](HELLO))
    assert record_of(served, again)["reused_tokens"] > 0


def test_parts_that_a_template_runs_together_are_kept_apart(served):
    parts = [{"type": "text", "text": text} for text in ("One", "two")]
    response, prompt = served.post(
        "qwen", CHAT, {"messages": [{"role": "user", "content": parts}], "max_tokens": 1}
    )
    assert "One\n\ntwo" in prompt and response.headers[ADAPTED] == "parts-joined"


def test_a_prompt_is_counted_as_it_would_be_sent(served):
    body = conversations.messages(LATE)
    usage = served.post("qwen", MESSAGES, body)[0].json()["usage"]
    counted, _ = served.post("qwen", f"{MESSAGES}/count_tokens", body)
    assert counted.json()["input_tokens"] == usage["input_tokens"] + usage["cache_read_input_tokens"]


def test_claude_codes_billing_line_does_not_spoil_the_cache(served):
    def converse(stamp):
        texts = (f"x-anthropic-billing-header: cc_version=2.1.{stamp}; cc_entrypoint=cli;", "Be brief. " * 40)
        system = [{"type": "text", "text": text} for text in texts]
        return served.post("qwen", MESSAGES, conversations.messages(HELLO, False) | {"system": system})

    (_, first), (response, second) = converse("aaa"), converse("bbb")
    assert first == second and "billing" not in second
    assert response.json()["usage"]["cache_read_input_tokens"] > 100
    assert response.headers[ADAPTED] == "billing-line-removed"


@pytest.mark.parametrize("stream", [False, True])
def test_a_namespaced_tool_is_offered_and_its_call_comes_back_as_declared(served, stream):
    function = {"type": "function", "name": "list_notes", "parameters": {"type": "object", "properties": {}}}
    tools = [{"type": "namespace", "name": "notes", "tools": [function]}, {"type": "web_search"}]
    pushed = pushed_to_call(served.http, "coder")
    body = {"input": "List.", "tools": tools, "tool_choice": "required", "logit_bias": pushed, "seed": 1}
    response, prompt = served.post("coder", RESPONSES, body | {"stream": stream, "max_output_tokens": 200})
    assert "notes__list_notes" in prompt
    assert response.headers[ADAPTED] == "namespace-flattened, tool-dropped=web_search"
    answer = events(response.text)[-1]["response"] if stream else response.json()
    call = answer["output"][-1]
    assert (answer["status"], call["namespace"], call["name"]) == ("completed", "notes", "list_notes")
    assert "notes__" not in response.text
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "None."}
    history = [{"role": "user", "content": "List."}, call, result]
    _, prompt = served.post("coder", RESPONSES, {"input": history, "tools": tools, "max_output_tokens": 1})
    assert "<function=notes__list_notes>" in prompt


def test_an_image_in_a_result_becomes_a_note_and_one_from_the_user_is_refused(served):
    body = conversations.messages([*HELLO, ("call", "shot.png"), ("result", "")])
    body["messages"][-1]["content"][0]["content"] = [IMAGE]
    response, prompt = served.post("qwen", MESSAGES, body)
    assert (response.status_code, response.headers[ADAPTED]) == (200, "image-replaced")
    assert "<tool_response>\n[image left out" in prompt
    for model in ("qwen", "unadapted"):
        refused, _ = served.post(model, MESSAGES, {"messages": [{"role": "user", "content": [IMAGE]}]})
        assert refused.status_code == 400 and "image" in refused.json()["error"]["message"]


def test_the_messages_apis_thinking_switch_and_schema_reach_the_model(served):
    form = {"type": "json_schema", "schema": {"enum": ["yes"]}}
    options = {"thinking": {"type": "disabled"}, "output_config": {"format": form}, "temperature": 0}
    body = conversations.messages(HELLO, False) | options | {"max_tokens": 64}
    response, prompt = served.post("qwen", MESSAGES, body)
    assert prompt.endswith("</think>\n\n")
    assert response.json()["content"][0]["text"].strip() == '"yes"'


@pytest.mark.parametrize("model", ["qwen", "oss"])
@pytest.mark.parametrize(("path", "key"), [(MESSAGES, "system"), (RESPONSES, "instructions")])
def test_an_empty_first_instruction_does_not_hide_the_next(served, model, path, key):
    body = WRITERS[path]([("developer", "Rule one."), *HELLO]) | {key: ""}
    response, prompt = served.post(model, path, body)
    assert response.status_code == 200 and "Rule one." in prompt


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
@pytest.mark.parametrize("arguments", ["", '{"path": "half'])
def test_a_call_that_was_cut_short_does_not_fail_the_turns_after_it(served, path, arguments):
    body = WRITERS[path]([*HELLO, ("call", "a"), ("result", "Those are no arguments.")])
    call = body["input"][1] if path == RESPONSES else body["messages"][1]["tool_calls"][0]["function"]
    call["arguments"] = arguments
    response, prompt = served.post("qwen", path, body)
    assert (response.status_code, response.headers[ADAPTED]) == (200, "arguments-mended")
    assert arguments in prompt


@pytest.mark.parametrize("model", ["qwen", "coder"])
def test_a_tool_that_a_search_found_is_named_in_its_result(served, model):
    body = conversations.messages([*HELLO, ("call", "a"), ("result", "")])
    body["messages"][-1]["content"][0]["content"] = [{"type": "tool_reference", "tool_name": "open_file"}]
    body["tools"][0]["defer_loading"] = True
    response, prompt = served.post(model, MESSAGES, body)
    assert response.headers[ADAPTED] == "tool-reference-as-text"
    assert "MarkTool" in prompt and "You can call open_file." in prompt


def test_a_tool_with_a_faulty_schema_is_a_400(served):
    tool = {"type": "function", "function": {"name": "look", "parameters": {"properties": 1}}}
    response, _ = served.post("qwen", CHAT, conversations.chat(HELLO) | {"tools": [tool]})
    assert response.status_code == 400 and "properties must be an object" in response.text


def test_the_sdk_sees_a_response_that_its_limit_cut_as_incomplete(served):
    client = openai.OpenAI(base_url=f"{served.server.url}/v1", api_key="-")
    asked = {"model": "coder", "input": "Hello.", "max_output_tokens": 4}
    last = list(client.responses.create(**asked, stream=True))[-1]
    assert last.type == "response.incomplete"
    for response in (last.response, client.responses.create(**asked)):
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_history_as_the_sdks_write_it_is_accepted(served):
    said = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Earlier answer."}]
    thought = {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "abc"}
    history = [said[0], thought, said[1], said[0]]
    response, prompt = served.post(
        "qwen", RESPONSES, {"input": history, "tools": None, "max_output_tokens": 1}
    )
    assert response.status_code == 200 and "Earlier answer." in prompt
    dumped = said[1] | dict.fromkeys(("name", "refusal", "tool_calls", "reasoning_content"))
    body = {"messages": [said[0], dumped, said[0]], "reasoning_format": None, "max_tokens": 1}
    assert served.post("unadapted", CHAT, body)[0].status_code == 400
    assert served.post("qwen", CHAT, body)[0].headers[ADAPTED] == "nulls-removed"


@pytest.mark.parametrize("path", [MESSAGES, RESPONSES])
@pytest.mark.parametrize("key", ["n_predict", "max_tokens"])
def test_a_limit_among_the_extra_parameters_is_capped_on_a_shared_pool(served, path, key):
    response, _ = served.post("pool", path, WRITERS[path](HELLO, False) | {"extra_params": {key: 900}})
    cap = int(response.headers["X-Onebit-Max-Tokens"].partition(";")[0])
    assert 1 < response.json()["usage"]["output_tokens"] == cap < 256


@pytest.mark.parametrize("path", WRITERS)
def test_a_preset_overrides_the_client_without_a_second_engine(served, path):
    body = WRITERS[path](HELLO, False) | {"chat_template_kwargs": {"enable_thinking": True}}
    _, thinking = served.post("qwen", path, body)
    pid = served.server.model("qwen")["engine_pid"]
    response, quick = served.post("Quick:latest", path, body)
    assert thinking.endswith("<think>\n") and quick.endswith("</think>\n\n")
    assert (response.headers[ADAPTED], record_of(served, response)["written_tokens"]) == ("preset=quick", 3)
    assert served.server.model("qwen")["engine_pid"] == pid


def test_a_presets_defaults_give_the_same_answer_on_every_api_and_yield_to_the_client(served):
    url, asked = served.server.url, {"model": "seeded", "messages": [{"role": "user", "content": "Hello."}]}
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="-")
    chat = client.chat.completions.create(**asked).choices[0].message.reasoning_content
    claude = anthropic.Anthropic(base_url=url, api_key="-").messages.create(**asked, max_tokens=6)
    responded = client.responses.create(model="seeded", input="Hello.")
    ollama = served.http.post("/api/chat", json=asked | {"stream": False}).json()
    assert {
        claude.content[0].thinking,
        responded.output[0].content[0].text,
        ollama["message"]["thinking"],
    } == {chat}
    assert client.chat.completions.create(**asked, seed=8).choices[0].message.reasoning_content != chat
    assert {"qwen", *PRESETS} <= {each.id for each in client.models.list()}


@pytest.mark.parametrize("path", WRITERS)
def test_an_older_engine_takes_a_presets_fields_and_is_counted_on_every_api(served, path):
    body = {key: value for key, value in WRITERS[path](LATE).items() if not key.startswith("max_")}
    first, second = (served.post("aged", path, body)[0] for _ in range(2))
    assert first.headers[ADAPTED] == "preset=aged, instructions-merged, instruction-as-user"
    thoughts = [
        re.findall(r'"(?:reasoning_content|thinking|text)":"(.*?)"', each.text) for each in (first, second)
    ]
    assert thoughts[0] == thoughts[1] != [] and record_of(served, second)["written_tokens"] == 6
    if path != CHAT:
        counter = f"{path}/{'count_tokens' if path == MESSAGES else 'input_tokens'}"
        record = record_of(served, second)
        counted = served.post("aged", counter, body)[0].json()["input_tokens"]
        assert counted == record["computed_tokens"] + record["reused_tokens"]
