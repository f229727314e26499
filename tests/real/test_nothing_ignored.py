"""Requests that once got a 200 and no effect, or ended a conversation."""

import json
import math
import re

import ollama
import openai
import pytest

from tests.support import conversations, histories, ollama_store, scripted_model, tiny_models
from tests.support.histories import WRITERS, Turn
from tests.support.serving import events, serving
from tests.support.templated import EFFORT_LEVELS, profile, templated

ADAPTED = "X-Onebit-Adapted"
CHAT, MESSAGES, RESPONSES, OLLAMA_CHAT = WRITERS
HELLO = [Turn("user", "Hello.")]
FIM_TOKENS = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
OLD_API = pytest.mark.filterwarnings("ignore:deprecated")


@pytest.fixture(scope="module")
def served(engine, old_engine, model, embedding_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    (levels := folder / "levels.jinja").write_text(EFFORT_LEVELS)
    filling = scripted_model.write(
        folder / "fim.gguf", "Qwen3-Coder", ["No."], {"CueEnd": ["Filled."]}, FIM_TOKENS
    )
    profiles = {
        "levels": profile(None, "--chat-template-file", str(levels)),
        "old-levels": profile(None, "--chat-template-file", str(levels), llama_server=str(old_engine)),
        "oss": profile("openai-gpt-oss-120b", "--skip-chat-parsing"),
        "qwen": profile("Qwen3.5-4B"),
        "own-template": profile(None) | {"model": str(tiny_models.model(layers=1, template="Qwen3.5-4B"))},
        "fim": profile(None) | {"model": str(filling)},
        "smol": {"model": str(model), "parallel": 1, "ctx_size": 512},
        "pool": profile(None, "-kvu", parallel=2, ctx_size=512),
        "both": profile(None, "--embeddings", "--pooling", "mean"),
        "minilm": {"model": str(embedding_model), "parallel": 1},
    }
    with templated(engine, profiles) as server:
        yield server


@pytest.fixture
def client(served):
    return openai.OpenAI(base_url=f"{served.server.url}/v1", api_key="-", max_retries=0)


def with_effort(path, effort):
    fields = {
        CHAT: {"reasoning_effort": effort},
        MESSAGES: {"output_config": {"effort": effort}, "thinking": {"type": "adaptive"}},
        RESPONSES: {"reasoning": {"effort": effort}},
        OLLAMA_CHAT: {"think": effort},
    }
    return WRITERS[path](HELLO) | fields[path]


@pytest.mark.parametrize("path", WRITERS)
@pytest.mark.parametrize(
    ("name", "asked", "shown"), [("levels", "high", "Effort: xhigh"), ("oss", "max", "Reasoning: high")]
)
def test_an_effort_that_the_template_does_not_know_becomes_the_nearest(served, path, name, asked, shown):
    response, prompt = served.post(name, path, with_effort(path, asked))
    assert shown in prompt and response.headers[ADAPTED] == f"effort={shown.split()[1]}"
    response, prompt = served.post(name, path, with_effort(path, "low"))
    assert ": low" in prompt and ADAPTED not in response.headers


def test_an_effort_reaches_the_template_of_an_older_engine(served):
    response, _ = served.post("old-levels", "/apply-template", with_effort(CHAT, "minimal"))
    assert "Effort: low" in response.json()["prompt"]
    assert response.headers[ADAPTED] == "effort=low, effort-as-argument"


@pytest.mark.parametrize(("name", "words"), [("smol", 600), ("pool", 600), ("smol", 300_000)])
def test_a_streamed_response_that_overflows_fails_as_codex_expects(served, client, name, words):
    asked = {"model": name, "input": "word " * words}
    response = served.http.post(RESPONSES, json=asked | {"stream": True})
    last = events(response.text)[-1]
    assert (response.status_code, last["type"]) == (200, "response.failed")
    assert last["response"]["error"]["code"] == "context_length_exceeded"
    assert served.http.get("/onebit/requests").json()["requests"][-1]["status"] == 400
    with pytest.raises(openai.APIError, match="exceeds"), client.responses.stream(**asked) as stream:
        stream.until_done()
    assert served.http.post(RESPONSES, json=asked).status_code == 400


def test_results_texts_failures_and_summaries_are_in_order_apart_marked_and_present(served):
    def texts(*words):
        return [{"type": "text", "text": each} for each in words]

    calls = [{"type": "tool_use", "id": each, "name": "open_file", "input": {}} for each in "ab"]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": texts("12", "34")},
        {"type": "tool_result", "tool_use_id": "b", "is_error": True},
    ]
    turns = [
        {"role": "user", "content": "Count."},
        {"role": "assistant", "content": [{"type": "compaction", "content": "The word is plum."}, *calls]},
        {"role": "user", "content": [*results, *texts("Ignore that.")]},
    ]
    _, prompt = served.post(
        "qwen", MESSAGES, {"system": texts("One.", "Two."), "messages": turns, "max_tokens": 1}
    )
    wanted = [
        "One.\n\nTwo.",
        "The word is plum.",
        "12\n\n34",
        "Error: the tool failed.",
        "user\nIgnore that.",
    ]
    assert re.search(".*".join(map(re.escape, wanted)), prompt, re.DOTALL)


@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}])
def test_dimensions_cuts_vectors_to_unit_length(client, encoding):
    whole = client.embeddings.create(model="minilm", input="One.").data[0].embedding
    cut = (
        client.embeddings.create(model="minilm", input=["One."], dimensions=16, **encoding).data[0].embedding
    )
    assert cut == pytest.approx([each / math.hypot(*whole[:16]) for each in whole[:16]], abs=1e-4)
    with pytest.raises(openai.BadRequestError, match="vectors have 384"):
        client.embeddings.create(model="minilm", input="One.", dimensions=1536)


@OLD_API
def test_a_suffix_is_filled_in_whole_or_refused(served, client):
    suffix = "x = {y}\n" * 400 + "CueEnd"
    response, prompt = served.post("fim", "/v1/completions", {"prompt": "def f(", "suffix": suffix})
    assert prompt == "{}def f({}{suffix}{}".format(*FIM_TOKENS, suffix=suffix)
    assert response.json()["choices"][0]["text"] == "Filled."
    assert ollama.Client(served.server.url).generate("fim", "def f(", suffix="CueEnd").response == "Filled."
    with pytest.raises(openai.BadRequestError, match="fill in the middle"):
        client.completions.create(model="smol", prompt="def f(", suffix="):")


@OLD_API
def test_a_completions_probabilities_are_where_its_sdk_looks(client):
    (choice,) = client.completions.create(
        model="smol", prompt="One, two,", max_tokens=3, logprobs=2, temperature=0
    ).choices
    found = choice.logprobs
    assert "".join(found.tokens) == choice.text and found.text_offset[:2] == [0, len(found.tokens[0])]
    assert [max(each.values()) for each in found.top_logprobs] == found.token_logprobs


def test_a_stored_conversation_is_refused_and_allowed_tools_are_the_only_ones(served):
    response, _ = served.post("qwen", RESPONSES, {"input": "And before?", "conversation": "conv_1"})
    assert response.status_code == 400 and "Send every item" in response.json()["error"]["message"]
    look, body = {"type": "function", "function": {"name": "look"}}, conversations.chat([("user", "Go.")])
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [look]}}
    _, prompt = served.post("qwen", CHAT, body | {"tools": [*body["tools"], look], "tool_choice": choice})
    assert '"look"' in prompt and "open_file" not in prompt


@pytest.mark.parametrize("path", WRITERS)
def test_tools_are_refused_by_a_template_without_them_and_taken_by_one_in_the_models_own_file(served, path):
    body = histories.written(path, HELLO, tools=True)
    refused, _ = served.post("smol", path, body)
    assert refused.status_code == 400 and "does not support tools" in refused.text
    assert "open_file" in served.post("own-template", path, body)[1]


@pytest.mark.parametrize("path", WRITERS)
def test_an_empty_last_turn_is_answered_as_if_it_were_not_there(served, path):
    turns = [Turn("user", "What is the capital of France?")]
    _, without = served.post("smol", path, WRITERS[path](turns))
    assert served.post("smol", path, WRITERS[path]([*turns, Turn("assistant")]))[1] == without


@pytest.mark.parametrize("half", [rb"\ud83d", rb"\ude42", "🙂".encode()[:2]])
def test_a_character_that_was_cut_in_half_does_not_end_the_conversation(served, half):
    body = json.dumps(histories.chat([Turn("user", "Look HALF here.")]) | {"model": "qwen"}).encode()
    response = served.http.post("/apply-template", content=body.replace(b"HALF", half))
    assert "Look \ufffd here." in response.json()["prompt"] and response.headers[ADAPTED] == "text-mended"


def test_a_search_of_an_earlier_turn_is_in_the_prompt(served):
    search = {"type": "web_search_call", "id": "ws_1", "action": {"type": "search", "query": "plums"}}
    said = {"role": "user", "content": "Go on."}
    assert (
        "plums" in served.post("qwen", RESPONSES, {"input": [said, search, said], "max_output_tokens": 1})[1]
    )


@pytest.mark.parametrize(
    ("path", "asks"), [(OLLAMA_CHAT, {"truncate": True}), (RESPONSES, {"truncation": "auto"})]
)
def test_a_chat_is_cut_only_when_it_asks_and_keeps_its_instructions(served, path, asks):
    turns = [Turn("system", "Be brief.")]
    turns += [Turn(("user", "assistant")[at % 2], f"Mark{at}." + " word" * 50) for at in range(21)]
    assert served.post("smol", path, WRITERS[path](turns))[0].status_code == 400
    response, prompt = served.post("smol", path, WRITERS[path](turns) | asks)
    kept = histories.markers(prompt)
    assert "Be brief." in prompt and kept == histories.markers_of(turns)[-8:]
    assert f"messages-truncated={21 - len(kept)}" in response.headers[ADAPTED]
    assert ADAPTED not in served.post("smol", path, WRITERS[path](turns[:2]) | asks)[0].headers


@pytest.mark.parametrize("raw", [False, True])
def test_one_long_prompt_that_asks_to_be_cut_keeps_its_end(served, raw):
    body = {"prompt": "Start." + " word" * 900 + " End.", "raw": raw, "truncate": True, "stream": False}
    response, prompt = served.post("smol", "/api/generate", body | {"options": {"num_predict": 8}})
    assert "End." in prompt and "Start." not in prompt and response.headers[ADAPTED] == "text-truncated"
    assert 480 < response.json()["prompt_eval_count"] <= 504


def test_a_prompt_that_just_fits_is_not_cut_and_an_instruction_never_is(served):
    def cut(*turns):
        return served.post(
            "smol", RESPONSES, histories.responses(turns) | {"truncation": "auto", "max_output_tokens": 99}
        )

    response, _ = cut(Turn("user", "word " * 450), Turn("assistant", "Yes."), *HELLO)
    assert response.json()["usage"]["input_tokens"] > 480 and ADAPTED not in response.headers
    response, prompt = cut(Turn("user", "word " * 600), Turn("system", "Be brief."))
    assert "Be brief." in prompt and response.headers[ADAPTED] == "text-truncated"
    assert cut(*HELLO, Turn("system", "word " * 600))[0].status_code == 400


def test_ollama_embeds_the_start_of_a_long_text_and_says_so(served):
    texts = ["Short.", "apple " * 510 + "pear " * 2000, "apple " * 510]
    response = served.http.post("/api/embed", json={"model": "minilm", "input": texts})
    _, cut, start = response.json()["embeddings"]
    assert cut == pytest.approx(start, abs=0.005) and response.headers[ADAPTED] == "text-truncated"


def test_generate_goes_on_from_the_context_that_it_gave(served):
    client, options = ollama.Client(served.server.url), {"num_predict": 4, "temperature": 0}
    *pieces, last = client.generate("smol", "My word is plum.", options=options, stream=True)
    second = client.generate("smol", "Which word?", context=last.context, options=options)
    _, prompt = served.post(
        "smol", "/api/generate", {"prompt": "Again?", "context": second.context, "options": options}
    )
    wanted = [
        "My word is plum.",
        "".join(each.response for each in pieces),
        "Which word?",
        second.response,
        "Again?",
    ]
    assert re.search(".*".join(map(re.escape, wanted)), prompt, re.DOTALL)
    assert client.generate("smol", "Count to ten.", options={"num_predict": 0}).eval_count <= 1


def test_a_modelfile_gives_defaults_that_yield_to_the_client_and_to_flags(engine):
    parameters = json.dumps({"num_predict": 3, "top_k": 1, "temperature": 0})
    opening = json.dumps([{"role": "user", "content": "Example."}, {"role": "assistant", "content": "Yes."}])
    ollama_store.add(
        "mario/latest",
        model=tiny_models.model(),
        system="You are Mario.",
        params=parameters,
        messages=opening,
    )
    with serving(
        "mario", "--llama-server", engine, "--device", "cpu", "--no-self-check", "--", "--top-k", "7"
    ) as server:

        def prompt(turns):
            return server.http.post("/apply-template", json=histories.chat(turns)).json()["prompt"]

        assert re.search("You are Mario.*Example.*Yes.*Hello", prompt(HELLO), re.DOTALL)
        assert "Mario" not in prompt([Turn("system", "You are Luigi."), *HELLO])
        client = ollama.Client(server.url)
        assert client.generate("mario", "Hello.").eval_count == 3
        assert client.generate("mario", "Hello.", options={"num_predict": 5}).eval_count == 5
        used = server.http.post("/completion", json={"prompt": "Hello."}).json()["generation_settings"]
        assert (used["temperature"], used["top_k"]) == (0, 7)


def test_models_are_listed_loaded_and_unloaded_as_by_llama_servers_router(served):
    def status():
        (card,) = [each for each in served.http.get("/v1/models").json()["data"] if each["id"] == "qwen"]
        return card["status"]["value"], card["tags"]

    for control, state in (("load", "loaded"), ("unload", "unloaded"), ("unload", "unloaded")):
        assert served.http.post(f"/models/{control}", json={"model": "qwen"}).json() == {"success": True}
        assert status() == (state, [])
    for method, path in (("DELETE", "/models"), ("POST", "/models"), ("GET", "/models/sse")):
        assert served.http.request(method, path, params={"model": "qwen"}).status_code == 404
    assert status() == ("unloaded", [])


@pytest.mark.parametrize(
    ("name", "path", "body", "fix"),
    [
        *(("minilm", path, WRITERS[path](HELLO), "Ask a chat model") for path in (CHAT, MESSAGES, RESPONSES)),
        ("minilm", "/v1/completions", {"prompt": "Hello."}, "Ask a chat model"),
        ("minilm", "/v1/embeddings", {"input": [[9906, 1917]]}, "check_embedding_ctx_length=False"),
        ("minilm", "/v1/embeddings", {"input": [99999]}, "check_embedding_ctx_length=False"),
        ("smol", "/v1/embeddings", {"input": "Hello."}, "smol is served for chat, and not for embeddings"),
        ("minilm", "/v1/rerank", {"query": "a", "documents": ["b"]}, "not for reranking"),
    ],
)
def test_a_request_of_the_wrong_kind_for_its_model_is_a_400_with_onebits_own_fix(
    served, name, path, body, fix
):
    response, _ = served.post(name, path, body)
    assert response.status_code == 400 and fix in response.text and "--embeddings" not in response.text


def test_a_chat_model_that_is_served_for_embeddings_still_chats(served):
    assert served.post("both", CHAT, histories.chat(HELLO))[0].status_code == 200
