"""Images through a real projector, on every API, in conversations that onebit adapts."""

import base64
import re

import ollama
import pytest

from scripts import testbed
from tests.support import conversations, tiny_models
from tests.support.conversations import WRITERS
from tests.support.isolated import run_isolated
from tests.support.templated import bitmap, profile, templated

CHAT, MESSAGES, RESPONSES = WRITERS
IMAGE_TOKENS = 16
PLACE = "An image goes here."


def image_part(path, image):
    data = base64.b64encode(image).decode()
    url = f"data:image/bmp;base64,{data}"
    return {
        CHAT: {"type": "image_url", "image_url": {"url": url}},
        MESSAGES: {"type": "image", "source": {"type": "base64", "media_type": "image/bmp", "data": data}},
        RESPONSES: {"type": "input_image", "image_url": url},
    }[path]


def holding(value, parts):
    """Puts the parts wherever a conversation has PLACE as a content."""
    if value == PLACE or (isinstance(value, list) and len(value) == 1 and value[0].get("text") == PLACE):
        return parts
    if isinstance(value, dict):
        return {key: each if key == "required" else holding(each, parts) for key, each in value.items()}
    return [holding(each, parts) for each in value] if isinstance(value, list) else value


@pytest.fixture(scope="module")
def served(engine):
    sees = {"mmproj": str(tiny_models.projector())}
    profiles = {
        "qwen": profile("Qwen3.5-4B", **sees),
        "pool": profile("Qwen3.5-4B", "-kvu", **sees) | {"parallel": 2},
        "blind": profile("Qwen3.5-4B"),
    }
    with templated(engine, profiles) as server:
        yield server


def prompt_tokens(served, response):
    records = served.http.get("/onebit/requests").json()["requests"]
    record = next(each for each in records if each["id"] == response.headers["X-Request-Id"])
    return record["computed_tokens"] + record["reused_tokens"]


@pytest.mark.parametrize("model", ["qwen", "pool"])
@pytest.mark.parametrize("path", WRITERS)
def test_images_reach_the_model_from_turns_that_an_instruction_joins(served, path, model):
    turns = [
        ("user", PLACE),
        ("system", "Rule one."),
        ("call", "a"),
        ("result", PLACE),
        ("system", "Rule two."),
    ]
    body, sizes = WRITERS[path](turns), []
    for count in (1, 2):
        response, prompt = served.post(model, path, holding(body, [image_part(path, bitmap(9))] * count))
        assert response.status_code == 200, response.text
        assert "instruction-as-user" in response.headers["X-Onebit-Adapted"]
        assert "Rule one." in prompt and "Rule two." in prompt and "left out" not in prompt
        sizes.append(prompt_tokens(served, response))
    assert sizes[1] - sizes[0] >= 2 * IMAGE_TOKENS


@pytest.mark.parametrize("model", ["qwen", "pool"])
def test_a_broken_image_is_a_400(served, model):
    body = holding(conversations.chat([("user", PLACE)]), [image_part(CHAT, bitmap(9)[:20])])
    response, _ = served.post(model, CHAT, body)
    assert response.status_code == 400 and "image" in response.text


def test_the_images_of_ollamas_client_reach_the_model(served):
    client, options = ollama.Client(served.server.url), {"num_predict": 1, "temperature": 0}
    assert "vision" in client.show("qwen").capabilities

    def look(image):
        return client.generate("qwen", "What is this?", images=[image], options=options, logprobs=True)

    dark, light = look(bitmap(0)), look(bitmap(255))
    assert dark.logprobs[0].logprob != light.logprobs[0].logprob
    said = {"role": "user", "content": "What is this?"}
    plain = client.chat("qwen", [said], options=options)
    assert dark.prompt_eval_count >= plain.prompt_eval_count + IMAGE_TOKENS
    wrapped = said | {"images": [base64.encodebytes(bitmap(0)).decode()]}
    body = {"messages": [wrapped], "options": options, "stream": False, "logprobs": True}
    answer = served.post("qwen", "/api/chat", body)[0].json()
    assert answer["logprobs"][0]["logprob"] == pytest.approx(dark.logprobs[0].logprob, abs=1e-4)
    with pytest.raises(ollama.ResponseError, match="cannot read images"):
        client.generate("blind", "What is this?", images=[bitmap(0)])


def test_ollamas_command_shows_the_projector(served):
    done = run_isolated([testbed.ollama(), "show", "qwen"], served.server.port, OLLAMA_HOST=served.server.url)
    assert done.returncode == 0, done.stderr
    assert re.search(r"Projector\s+architecture +clip\s+parameters +\d", done.stdout)


@pytest.mark.parametrize("model", ["qwen", "pool"])
@pytest.mark.parametrize("path", WRITERS)
def test_a_broken_image_earlier_on_becomes_a_note_and_a_whole_one_beside_it_stays(served, path, model):
    turns = [("user", PLACE), ("call", "a"), ("result", PLACE)]
    images = [image_part(path, each) for each in (bitmap(9)[:20], bitmap(9))]
    for _ in range(2):
        response, prompt = served.post(model, path, holding(WRITERS[path](turns), images))
        assert response.status_code == 200 and response.headers["X-Onebit-Adapted"] == "image-replaced"
        assert prompt.count("[image left out: it is damaged") == prompt.count("<__media") == 2
