"""onebit in front of the real llama-server: the pin, and conda-forge's older build."""

import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import psutil
import pytest

from scripts import testbed
from tests.support import tiny_models
from tests.support.cli import onebit, onebit_json
from tests.support.planning import write_profile
from tests.support.serving import alive, chat_body, events, serving, until

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
SHARED_POOL = ("-np", "4", "-c", "1024", "--no-self-check", "--", "-kvu")


@pytest.fixture
def pinned(model, engine):
    return (model, "--llama-server", engine, "--device", "cpu", "--threads", "1")


@pytest.fixture(params=["engine", "old_engine"])
def either(request, model):
    return (
        model,
        "--llama-server",
        request.getfixturevalue(request.param),
        "--device",
        "cpu",
        "--threads",
        "1",
    )


def at_once(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(lambda call: call(), calls))


def test_the_official_sdks_chat_four_at_once(either):
    with serving(*either, "--parallel", "4", "--ctx-per-slot", "2048") as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", max_retries=0)
        claude = anthropic.Anthropic(base_url=server.url, api_key="-", max_retries=0)
        asked = {"model": "any", "messages": QUESTION, "max_tokens": 8, "extra_body": {"temperature": 0}}

        def claude_streamed():
            with claude.messages.stream(**asked) as stream:
                return stream.get_final_text()

        answers = at_once(
            lambda: client.chat.completions.create(**asked).choices[0].message.content,
            lambda: "".join(
                c.choices[0].delta.content or "" for c in client.chat.completions.create(**asked, stream=True)
            ),
            lambda: claude.messages.create(**asked).content[0].text,
            claude_streamed,
        )
        assert all(answer.startswith("The capital of France is Paris") for answer in answers), answers
        responded = client.responses.create(
            model="any", input=QUESTION, max_output_tokens=8, temperature=0, stream=True
        )
        assert "Paris" in "".join(
            each.delta for each in responded if each.type == "response.output_text.delta"
        )
        (card,) = client.models.list().data
        assert card.id == "SmolLM2-135M-Instruct-Q8_0"
        assert (card.meta["n_ctx"], card.meta["n_ctx_train"]) == (2048, 8192)
        assert [each.id for each in claude.models.list()] == [card.id]
        assert server.http.get("/props").json()["default_generation_settings"]["n_ctx"] == 2048
        metrics = server.http.get("/metrics")
        assert "llamacpp:" in metrics.text
        started = psutil.Process(server.instance.pid).create_time()
        assert int(metrics.headers["Process-Start-Time-Unix"]) == pytest.approx(started, abs=60)
        assert [each["completion_tokens"] for each in server.model()["recent"]] == [8] * 5
        pid = server.model()["engine_pid"]
        server.process.send_signal(signal.SIGINT)
        assert (server.process.wait(60), alive(pid)) == (0, False)


def test_no_request_makes_another_fail_on_a_shared_pool(either):
    # Wide enough that four answers overlap.
    with serving(tiny_models.model(width=512, ffn=2048), *either[1:], *SHARED_POOL) as server:

        def complete(seed):
            prompt = random.Random(seed).choices(range(1000, 4000), k=600)
            return server.http.post(
                "/completion", json={"prompt": prompt, "n_predict": 100, "ignore_eos": True}, timeout=500
            )

        answers = at_once(*(lambda seed=seed: complete(seed) for seed in range(4)))
        assert [each.json().get("tokens_predicted") for each in answers] == [100] * 4

        for stream in (False, True):
            refused = server.chat("word " * 2048, stream=stream)
            error = refused.json()["error"]
            assert (refused.status_code, error["n_ctx"]) == (400, 1024)
            assert f"{error['n_prompt_tokens']} tokens" in error["message"]
            assert error["n_prompt_tokens"] > 2048

        with ThreadPoolExecutor(4) as pool:
            agents = [
                pool.submit(server.chat, f"Story {n}", max_tokens=64000, ignore_eos=True) for n in range(4)
            ]
            until(lambda: sum(slot["is_processing"] for slot in server.http.get("/slots").json()) == 4)
            for answer in (each.result() for each in agents):
                assert (
                    answer.json()["choices"][0]["finish_reason"],
                    answer.json()["usage"]["total_tokens"],
                ) == ("length", 256)
                assert "share" in answer.headers["X-Onebit-Max-Tokens"]


def test_a_prompt_that_is_too_long_is_refused_and_prompts_stay_out_of_the_log(pinned):
    with serving(*pinned, "-c", "256") as server:
        refused = server.http.post("/v1/messages", json=chat_body("word " * 512, stream=True))
        assert (refused.status_code, refused.json()["type"]) == (400, "error")
        assert "(256 tokens)" in refused.json()["error"]["message"]
        assert server.http.post("/tokenize", content=b'{"content": "private words').status_code >= 400
        assert server.chat(grammar='root ::= (\n"private words"').status_code >= 400
        server.process.terminate()
        server.process.wait(60)
        assert "private words" not in server.instance.log.read_text()


def test_a_killed_engine_makes_the_sdk_raise(pinned):
    with serving(*pinned, "-c", "2048") as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", max_retries=0)
        stream = client.chat.completions.create(
            model="m", messages=QUESTION, stream=True, extra_body={"ignore_eos": True}
        )
        next(stream)
        os.kill(server.model()["engine_pid"], signal.SIGKILL)
        with pytest.raises(openai.APIError, match="SIGKILL"):
            list(stream)
        assert server.chat().status_code == 200
        assert onebit_json("status")["models"][0]["last_failure"]["cause"] == "killed"


def test_a_frozen_engine_is_replaced_busy_or_idle(either):
    with serving(*either, "-c", "2048", "--stall-timeout", "3") as server:
        with server.stream(max_tokens=1500, ignore_eos=True) as response:
            os.kill(pid := server.model()["engine_pid"], signal.SIGSTOP)
            assert events(response.read().decode())[-1]["error"]["cause"] in ("frozen", "stalled")
        assert (server.chat().status_code, alive(pid)) == (200, False)
        os.kill(server.model()["engine_pid"], signal.SIGSTOP)
        until(lambda: sum(server.model()["restarts"].values()) == 2)
        assert server.chat().status_code == 200


def test_a_real_prefill_far_longer_than_the_stall_limit_is_left_alone(either):
    with serving(*either, "-c", "4096", "--stall-timeout", "1.5") as server:
        assert (
            server.http.post("/v1/chat/completions", json=chat_body("word " * 1500), timeout=500).status_code
            == 200
        )
        assert server.model()["restarts"] == {}


def test_a_hang_up_frees_the_real_slot(pinned):
    with serving(*pinned, "-c", "8192") as server:
        for stream in (True, False):
            with server.send_raw(chat_body(stream=stream, max_tokens=8000, ignore_eos=True)):
                until(lambda: server.http.get("/slots").json()[0]["is_processing"])
            until(lambda: server.model()["busy"] == 0)
            (slot,) = server.http.get("/slots").json()
            assert not slot["is_processing"]
            assert slot["next_token"][0]["n_decoded"] < 2000


def test_no_request_meets_a_closed_connection(old_engine):
    chance, model = random.Random(6), tiny_models.model()
    with serving(
        model, "--llama-server", old_engine, "--device", "cpu", "--threads", "1", "-c", "256"
    ) as server:
        for at in range(300):
            body = {"prompt": "Hi", "n_predict": 1, "stream": chance.random() < 0.5}
            assert server.http.post("/completion", json=body).status_code == 200
            time.sleep({100: 1.99, 200: 5.0}.get(at, chance.choice([0, 0, 0.001, 0.02])))
        until(lambda: server.instance.log.read_text().count("stop processing") >= 301)
        assert server.instance.log.read_text().count("stop processing") == 301  # With the warm-up.


@pytest.mark.parametrize("kind", ["ngram", "narrow-ngram", "draft"])
def test_sampled_requests_speculate_in_concurrent_slots(pinned, model, kind):
    ngram = ("--spec", "ngram")
    chosen = {"ngram": ngram, "narrow-ngram": (*ngram, "--draft-max", "4"), "draft": ("--draft", model)}[kind]
    line = "The quick brown fox jumps over the lazy dog, and then runs far away into the dark forest.\n"
    with serving(
        *pinned, "-np", "2", "-c", "2048", "--no-self-check", *chosen, "--", "--no-spec-adaptive"
    ) as server:
        body = {
            "prompt": line * 12 + "The quick",  # A line of under 12 tokens would never be drafted.
            "n_predict": 40,
            "temperature": 0.1,
            "seed": 1,
        }
        answers = at_once(*[lambda: server.http.post("/completion", json=body).json()] * 2)
        assert all(each["timings"]["draft_n_accepted"] > 0 for each in answers)
        assert server.model()["acceptance"][0]["accepted"] > 0


def test_a_chat_and_an_embedding_profile_serve_together(home, model, embedding_model, engine):
    (home / "config.yaml").write_text(f"llama_server: {engine}\ndevice: cpu\nthreads: 1\nparallel: 1\n")
    write_profile(home, "chat", f"model: {model}")
    write_profile(home, "embed", f"model: {embedding_model}\nembedding: true")
    with serving("--profile", "chat", "--profile", "embed") as server:
        texts = ["A cat sleeps.", "A kitten naps.", "Interest rates rose. " * 100]
        answer, vectors = at_once(
            lambda: server.chat(QUESTION[0]["content"], model="chat"),
            lambda: server.http.post("/v1/embeddings", json={"model": "embed", "input": texts}),
        )
        assert "Paris" in answer.text
        cat, kitten, rates = (each["embedding"] for each in vectors.json()["data"])
        assert sum(map(float.__mul__, cat, kitten)) > 0.5 > sum(map(float.__mul__, cat, rates))
        assert [each["state"] for each in server.status()["models"]] == ["ready", "ready"]


def test_a_rerank_model_is_told_by_its_header_and_ranks(engine):
    options = (testbed.reranking_model(), "--llama-server", engine, "--device", "cpu", "--threads", "1")
    documents = ["Interest rates rose. " * 100, "Paris is the capital of France.", "A cat sleeps."]
    with serving(*options) as server:
        answer = server.http.post(
            "/v1/rerank", json={"query": QUESTION[0]["content"], "documents": documents}
        )
        scores = {each["index"]: each["relevance_score"] for each in answer.json()["results"]}
        # The original weights in float32, with every token in the first segment as llama.cpp has them.
        assert scores == pytest.approx({0: 4.47, 1: -0.2, 2: -9.47}, abs=0.3)
        checks = onebit_json("verify", "--url", server.url)["checks"]
        assert {each["name"]: each["result"] for each in checks}["reranking"] == "pass"


def test_lemonades_launch_line(model, engine):
    onebit("engine", "add", "mine", "--binary", engine)
    with serving("-m", model, "--device", "cpu", "--alias", "user.Smol", "--ctx-size", "512") as server:
        assert server.http.get("/health").json() == {"status": "ok"}
        assert server.chat(max_tokens=1).json()["model"] == "user.Smol"
        assert server.http.get("/", headers={"Accept": "text/html"}).headers["Location"] == "/onebit/"
