"""Ollama's own Python client and command line, with nothing changed but the address."""

import json
import math
import re

import httpx
import ollama
import pytest

from scripts import testbed
from tests.support.isolated import run_isolated
from tests.support.serving import until
from tests.support.templated import profile, pushed_to_call, templated

FRANCE = "What is the capital of France? One sentence."
PARIS = "The capital of France is Paris."
HELLO = [{"role": "user", "content": "Hello."}]
GREEDY = {"temperature": 0, "num_predict": 24}
TOOLS = [
    {"type": "function", "function": {"name": "now", "parameters": {"type": "object", "properties": {}}}}
]


@pytest.fixture(scope="module")
def served(engine, model, embedding_model):
    presets = {"smol:exact": {"defaults": {"temperature": 0, "max_tokens": 16}}}
    profiles = {
        "smol": {"model": str(model), "parallel": 1, "ctx_size": 512, "presets": presets},
        "minilm": {"model": str(embedding_model), "parallel": 1},
        "qwen": profile("Qwen3.5-4B"),
        "coder": profile("Qwen3-Coder"),
    }
    with templated(engine, profiles) as server:
        yield server


@pytest.fixture
def client(served):
    return ollama.Client(served.server.url)


def test_the_command_line_lists_shows_runs_and_stops(served):
    def run(*words, status=0):
        done = run_isolated([testbed.ollama(), *words], served.server.port, OLLAMA_HOST=served.server.url)
        assert done.returncode == status, done.stderr
        return done.stderr if status else done.stdout

    assert re.search(r"smol:latest +[0-9a-f]{12} +14\d MB", run("list"))
    assert re.search(r"parameters +134\.5\dM\s+context length +512", run("show", "smol"))
    assert PARIS in run("run", "smol:exact", FRANCE)
    assert re.search(r"smol:latest .* 100% CPU +512 +Forever", run("ps"))
    run("stop", "smol")
    assert "smol" not in run("ps")
    run("pull", "smol")
    assert "onebit pull" in run("run", "absent", "Hello.", status=1)
    assert "onebit models remove" in run("rm", "smol", status=1)


def test_chat_and_generate_give_the_same_text_streamed_or_whole(client):
    asked = [{"role": "user", "content": FRANCE}]
    whole = client.chat("SMOL:latest", asked, options=GREEDY)
    *pieces, last = client.generate("smol", FRANCE, options=GREEDY, stream=True)
    assert whole.message.content == "".join(each.response for each in pieces) == PARIS
    assert (whole.model, whole.done_reason, last.done, last.done_reason) == (
        "SMOL:latest",
        "stop",
        True,
        "stop",
    )
    # The second was read from the cache, and still counts its whole prompt.
    assert last.prompt_eval_count == whole.prompt_eval_count > 20
    assert last.eval_count == whole.eval_count > 5 and last.total_duration > last.eval_duration > 0


def test_raw_skips_the_template_and_a_limit_is_the_reason(served):
    served.http.post("/onebit/load", json={"model": "coder"})
    body = {"prompt": "One, two,", "raw": True, "options": {"num_predict": 3}, "logprobs": True}
    response, prompt = served.post("coder", "/api/generate", body)
    *pieces, last = map(json.loads, response.text.splitlines())
    assert (prompt, response.headers["Content-Type"]) == ("One, two,", "application/x-ndjson")
    assert (last["done_reason"], last["eval_count"]) == ("length", 3)
    assert [each["logprobs"][0]["token"] for each in pieces] == [each["response"] for each in pieces]


def test_a_schema_shapes_the_answer(client):
    schema = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
    assert json.loads(client.generate("smol", FRANCE, format=schema, options=GREEDY).response) == {
        "city": "Paris"
    }


def test_thinking_comes_apart_from_the_text_and_can_be_turned_off(client):
    thought = client.chat("qwen", HELLO, options=GREEDY).message
    plain = client.chat("qwen", HELLO, options=GREEDY, think=False).message
    assert thought.thinking and not thought.content and plain.content and not plain.thinking
    for lacking in ({"think": True}, {"tools": TOOLS}):
        with pytest.raises(ollama.ResponseError, match="does not support") as caught:
            client.chat("smol", HELLO, **lacking)
        assert caught.value.status_code == 400


def test_a_penalty_may_reach_over_the_whole_context_and_a_suffix_needs_the_ability(client):
    assert client.generate("coder", "Hello.", options=GREEDY | {"repeat_last_n": -1}).done
    with pytest.raises(ollama.ResponseError, match="does not support `suffix`") as caught:
        client.generate("coder", "def f(", suffix="):")
    assert caught.value.status_code == 400


def test_text_streams_while_tools_are_offered(client):
    assert (
        sum(
            bool(each.message.content)
            for each in client.chat("coder", HELLO, tools=TOOLS, options=GREEDY, stream=True)
        )
        > 10
    )


def test_a_tool_call_arrives_whole_and_its_result_reaches_the_model(served, engine):
    pushed = {"logit_bias": pushed_to_call(served.http, "coder"), "tool_choice": "required", "seed": 1}
    with templated(engine, {"coder": profile("Qwen3-Coder", presets={"coder": {"force": pushed}})}) as own:
        client = ollama.Client(own.server.url)
        whole = client.chat("coder", HELLO, tools=TOOLS, options={"num_predict": 200})
        lines = list(client.chat("coder", HELLO, tools=TOOLS, options={"num_predict": 200}, stream=True))
    streamed = [call for each in lines for call in each.message.tool_calls or ()]
    assert streamed == whole.message.tool_calls and lines[-1].done_reason == "stop"
    assert (streamed[0].function.name, streamed[0].function.arguments) == ("now", {})
    history = [*HELLO, whole.message.model_dump(), {"role": "tool", "content": "Noon."}]
    _, prompt = served.post("coder", "/api/chat", {"messages": history, "tools": TOOLS, "options": GREEDY})
    assert "<function=now>" in prompt and "<tool_response>\nNoon." in prompt


def test_embeddings_have_unit_length_also_when_cut(served, client):
    full, cut = client.embed("minilm", ["One.", "Two."]), client.embed("minilm", "One.", dimensions=16)
    assert [len(each) for each in (*full.embeddings, *cut.embeddings)] == [384, 384, 16]
    assert math.hypot(*cut.embeddings[0]) == pytest.approx(1) and full.prompt_eval_count == 8
    assert client.embeddings("minilm", "Two.").embedding == pytest.approx(full.embeddings[1], abs=0.01)
    nulls = {"model": "minilm", "input": "One.", "encoding_format": None}
    assert served.http.post("/v1/embeddings", json=nulls).status_code == 200


@pytest.mark.parametrize("path", ["/api/embed", "/v1/embeddings"])
def test_a_text_too_long_to_embed_is_a_400_with_both_counts(served, path):
    response = served.http.post(path, json={"model": "minilm", "input": "word " * 3000, "truncate": False})
    assert response.status_code == 400 and re.search(r"3002 tokens\) is too large.* 512", response.text)


def test_an_empty_prompt_loads_and_keep_alive_unloads(served, client):
    def loaded():
        return {each.model: each for each in client.ps().models}

    assert client.generate("qwen", keep_alive=0).done_reason == "unload"
    assert client.show("qwen").capabilities == ["completion", "tools", "thinking"]
    assert "qwen:latest" not in loaded()
    assert client.chat("qwen", keep_alive="1h").done_reason == "load"
    assert served.http.get("/onebit/requests").json()["requests"][-1]["load_seconds"] > 0
    expiry = loaded()["qwen:latest"].expires_at
    assert 3000 < (expiry - expiry.now(expiry.tzinfo)).total_seconds() <= 3600
    assert client.chat("qwen", HELLO, options=GREEDY, keep_alive=0).done
    until(lambda: "qwen:latest" not in loaded())


def test_num_ctx_neither_reloads_nor_trims(served, client):
    client.generate("smol")
    pid = served.server.model("smol")["engine_pid"]
    body = {"prompt": "Hello.", "stream": False, "options": {"num_ctx": 65536, "num_predict": 1}}
    response, _ = served.post("smol", "/api/generate", body)
    assert response.headers["X-Onebit-Adapted"] == "option-ignored=num_ctx"
    assert served.server.model("smol")["engine_pid"] == pid
    with pytest.raises(ollama.ResponseError, match=r"exceeds.*512") as caught:
        client.generate("smol", "word " * 600, options={"num_ctx": 65536})
    assert caught.value.status_code == 400


def test_a_mistyped_name_does_not_unload_the_fallback_model(engine):
    profiles = {"one": profile(None), "two": profile(None)}
    with templated(engine, profiles, flags=("--fallback-model", "one")) as own:
        client = ollama.Client(own.server.url)
        assert client.generate("tow").done_reason == "load"
        with pytest.raises(ollama.ResponseError, match="not found"):
            client.generate("tow", keep_alive=0)
        assert own.server.model("one")["state"] == "ready"


def test_keys_and_origins_are_checked_and_a_browser_reaches_the_dashboard(engine):
    with templated(engine, {"tiny": profile(None)}, env={"ONEBIT_API_KEY": "secret"}) as keyed:
        url, key = keyed.server.url, {"Authorization": "Bearer secret"}
        with pytest.raises(ollama.ResponseError, match="API key") as caught:
            ollama.Client(url).list()
        assert caught.value.status_code == 401
        assert ollama.Client(url, headers=key).list().models[0].model.endswith(":latest")
        for header in ({"Origin": "http://elsewhere.example"}, {"Host": "elsewhere.example"}):
            refused = keyed.http.get("/api/tags", headers=key | header)
            assert refused.status_code == 403 and isinstance(refused.json()["error"], str)
        assert httpx.get(url).text == "Ollama is running"
        assert httpx.get(url, headers={"Accept": "text/html,*/*"}).headers["Location"] == "/onebit/"
