"""Work on which the prompt cache must compute no more than the engine's own would."""

import base64
import random
from contextlib import contextmanager

import pytest

from onebit.bench.token_counts import engine_counter
from onebit.verify.target import discover
from scripts.bench.agents import client_of
from tests.support import given_costs, scripted_model, tiny_models
from tests.support.serving import serving, until
from tests.support.templated import bitmap

WORDS = "the of and in is that for with on as are this from have not will all can more one".split()
FOR_A_SHARED_START = 4
"""The tokens that it costs to compute a long system prompt apart."""


def said(role, seed, words):
    return {"role": role, "content": f"{seed}: " + " ".join(random.Random(seed).choices(WORDS, k=words))}


def ask(client, messages):
    body = {"messages": messages, "max_tokens": 8, "temperature": 0, "ignore_eos": True}
    return client.post("/v1/chat/completions", body)["choices"][0]["message"]


def take_turn(client, messages, name, words):
    messages.append(said("user", f"{name} {len(messages)}", words))
    messages.append({"role": "assistant", "content": ask(client, messages)["content"]})


@contextmanager
def served(engine, model, slots, *more, context=8192):
    setup = (model, "--llama-server", engine, "--device", "cpu", "--threads", 1, "--no-self-check")
    with serving(*setup, "-np", slots, "-c", context * slots, *more, command=given_costs.COMMAND) as server:
        yield server


@pytest.fixture
def excess(engine):
    """Gives how many more tokens onebit computes than the bare engine, and what its records say."""

    def measure(shape, slots, work):
        model, counts = tiny_models.model(shape), []
        bare = [engine, "-m", model, "--metrics", "-t", 1, "-np", slots, "-c", 8192 * slots]
        with client_of(bare) as theirs, served(engine, model, slots) as server:
            for client in (theirs, discover(server.http).client):
                before = engine_counter(client)
                work(client)
                counts.append(engine_counter(client) - before)
            records = server.http.get("/onebit/requests", params={"limit": 1000}).json()["requests"]
        return counts[1] - counts[0], {each["cache"] for each in records}

    return measure


@pytest.mark.parametrize("slots", [1, 4])
def test_a_side_request_that_quotes_the_chat_in_one_message_reuses_the_last_one(excess, slots):
    def work(client):
        chat = [said("system", "rules", 300)]
        for _ in range(7):
            take_turn(client, chat, "chat", 300)
            quoted = "\n".join(each["content"] for each in chat[1:])
            ask(client, [{"role": "user", "content": f"This is a chat.\n{quoted}\nSuggest questions."}])

    assert excess("hybrid", slots, work)[0] <= FOR_A_SHARED_START


@pytest.mark.parametrize("has_clock", [False, True])
def test_requests_that_never_return_push_no_conversation_out(excess, has_clock):
    def work(client):
        chats = {name: [said("system", f"rules {name}", 400)] for name in "abc"}
        for name, chat in [*chats.items()] * 2:
            take_turn(client, chat, name, 300)
        for number in range(36):
            start = [said("system", f"It is {number} o'clock", 400)] if has_clock else []
            ask(client, [*start, said("user", f"one-off {number}", 150)])
        for name, chat in chats.items():
            take_turn(client, chat, name, 50)

    more, words = excess("hybrid", 1, work)
    assert more <= 3 * FOR_A_SHARED_START and "evicted" not in words


@pytest.mark.parametrize(("shape", "system"), [("plain", 0), ("plain", 400), ("hybrid", 0)])
def test_short_conversations_that_take_turns_are_parked(excess, shape, system):
    def work(client):
        chats = {name: [said("system", "rules", system)] if system else [] for name in "abc"}
        for name, chat in [*chats.items()] * 4:
            take_turn(client, chat, name, 30)

    more, words = excess(shape, 2, work)
    assert more <= 0 and not any("evicted" in (each or "") for each in words)


def test_a_conversation_that_was_not_worth_parking_is_not_called_evicted(engine):
    with served(engine, tiny_models.model(), 1) as server:
        client, chat = discover(server.http).client, []
        chat += [{"role": "user", "content": "a"}]
        client.post("/v1/chat/completions", {"messages": chat, "max_tokens": 1})
        ask(client, [said("user", "another", 5)])
        ask(client, [*chat, {"role": "assistant", "content": "b"}, said("user", "more", 5)])
        last = server.http.get("/onebit/requests").json()["requests"][-1]
    assert last["cache"].startswith("computed again")


def test_filling_in_takes_the_slot_that_onebit_chose(engine, tmp_path):
    tokens = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
    model = scripted_model.write(tmp_path / "fim.gguf", "Qwen3-Coder", ["No."], {}, tokens)
    with served(engine, model, 2) as server:
        chat = [said("user", "chat", 300)]
        ask(discover(server.http).client, chat)
        for lines in (200, 210):
            body = {"input_prefix": "x = 1\n" * lines, "input_suffix": "", "n_predict": 2}
            answer = server.http.post("/infill", json=body).json()
            record = server.http.get("/onebit/requests").json()["requests"][-1]
            assert answer["id_slot"] == record["slot"] == 1
    assert record["cache"] == "continued in its slot"


def test_a_hang_up_on_a_large_image_is_not_taken_for_a_long_conversation(engine):
    image = base64.b64encode(bitmap(100, side=1200)).decode()
    parts = [{"type": "image_url", "image_url": {"url": f"data:image/bmp;base64,{image}"}}]
    body = {"messages": [{"role": "user", "content": parts}], "stream": True, "ignore_eos": True}
    with served(engine, tiny_models.model(), 1, "--mmproj", tiny_models.projector(), context=32768) as server:
        with server.http.stream("POST", "/v1/chat/completions", json=body) as answer:
            assert next(answer.iter_lines()).startswith("data:")
        (slot,) = until(lambda: not (model := server.model())["busy"] and model["cache"]["slots"])
    assert 0 < slot["tokens"] < 1000
