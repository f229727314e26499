"""A stream that fails half way makes each official client raise, after the text that came before."""

import os
import signal

import anthropic
import ollama
import openai
import pytest

from tests.support.serving import events
from tests.support.templated import profile, templated

MESSAGES = [{"role": "user", "content": "Hello."}]


@pytest.fixture(scope="module")
def served(engine):
    # The engine reports an error at the end of an answer that is not in gpt-oss's format, as random words are not.
    profiles = {
        "killed": profile(None, ctx_size=65536, max_restarts=50),
        "unparsed": profile("openai-gpt-oss-120b"),
    }
    with templated(engine, profiles) as server:
        yield server


def chat(url, model, limit):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0)
    for chunk in client.chat.completions.create(
        model=model, messages=MESSAGES, max_tokens=limit, stream=True
    ):
        yield chunk.choices[0].delta.content


def responses(url, model, limit):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0)
    for event in client.responses.create(model=model, input=MESSAGES, max_output_tokens=limit, stream=True):
        yield event.type == "response.output_text.delta" and event.delta


def messages(url, model, limit):
    client = anthropic.Anthropic(base_url=url, api_key="-", max_retries=0)
    for event in client.messages.create(model=model, messages=MESSAGES, max_tokens=limit, stream=True):
        yield event.type == "content_block_delta" and event.delta.text


def ollama_chat(url, model, limit):
    for line in ollama.Client(url).chat(model, MESSAGES, stream=True, options={"num_predict": limit}):
        yield line.message.content


CLIENTS = [
    (chat, openai.APIError),
    (responses, openai.APIError),
    (messages, anthropic.APIStatusError),
    (ollama_chat, ollama.ResponseError),
]


@pytest.mark.parametrize(("stream", "error"), CLIENTS)
def test_an_engine_that_dies_half_way_makes_the_client_raise(served, stream, error):
    texts = filter(None, stream(served.server.url, "killed", 60000))
    assert next(texts)
    os.kill(served.server.model("killed")["engine_pid"], signal.SIGKILL)
    with pytest.raises(error, match="The log is"):
        list(texts)


@pytest.mark.parametrize(("stream", "error"), CLIENTS)
def test_an_error_that_the_engine_puts_in_a_stream_makes_the_client_raise(served, stream, error):
    with pytest.raises(error, match="does not match the expected"):
        list(stream(served.server.url, "unparsed", 8))
    assert list(stream(served.server.url, "killed", 8)), "without the fault, the same request ends well"


def test_a_responses_stream_that_fails_ends_with_response_failed(served):
    body = {"input": "Hello.", "stream": True, "max_output_tokens": 8}
    response, _ = served.post("unparsed", "/v1/responses", body)
    first, *_, last = events(response.text)
    assert (response.status_code, first["type"], last["type"]) == (200, "response.created", "response.failed")
    assert (last["response"]["id"], last["response"]["status"]) == (first["response"]["id"], "failed")
    assert "does not match the expected" in last["response"]["error"]["message"]
