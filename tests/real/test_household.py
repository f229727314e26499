"""Several keys and several models on the real engine."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from onebit.config import keys
from onebit.engines import audio
from scripts import testbed
from tests.real.test_prompt_cache import options, text
from tests.support import given_costs, sound, tiny_models
from tests.support import serving as support
from tests.support.cli import onebit, onebit_json
from tests.support.planning import plan, write_profile
from tests.support.serving import until

serving = partial(support.serving, command=given_costs.COMMAND)
CHAT = "/v1/chat/completions"
SECRET = [{"role": "system", "content": text("rules", 400)}, {"role": "user", "content": text("diary")}]


@pytest.fixture
def ann():
    return {"X-Api-Key": keys.add("ann", False, ())}


@pytest.fixture
def bob():
    return {"X-Api-Key": keys.add("bob", False, ())}


def reused(server, key, messages=SECRET, path=CHAT, **more):
    body = {"max_tokens": 4, "temperature": 0, **({"messages": messages} if path == CHAT else {}), **more}
    answer = server.http.post(path, json=body, headers=key).raise_for_status().json()
    ahead = server.http.get("/onebit/requests", headers=key).json()["requests"][-1]["reused_tokens"]
    # The engine also counts the shared start that onebit had it compute for this very request.
    return max(each["timings"]["cache_n"] for each in answer) if isinstance(answer, list) else ahead


def going_on(messages):
    return [*messages, {"role": "assistant", "content": "Yes."}, {"role": "user", "content": "And then?"}]


@pytest.mark.parametrize(
    ("shape", "slots", "more"),
    [
        ("plain", 1, ()),
        ("plain", 3, ()),
        ("plain", 3, ("--no-adapt", "--", "-kvu")),
        ("plain", 1, ("--park-ram", "0")),
        ("plain", 2, ("--cache-ram", "64")),
        ("hybrid", 1, ("--keep-cache",)),
    ],
)
def test_one_keys_prompt_is_never_reused_for_another_and_each_keeps_its_own(
    engine, ann, bob, shape, slots, more
):
    with serving(*options(engine, shape, *more, slots=slots)) as server:
        assert [reused(server, ann), reused(server, bob)] == [0, 0]
        if "--park-ram" not in more:
            assert min(reused(server, key, going_on(SECRET)) for key in (ann, bob)) > 600
        short = [{"role": "user", "content": "the of and in is that for with on as"}]
        reused(server, ann, short, id_slot=0)
        assert reused(server, bob, short, id_slot=(1 << 32) * slots) == 0
        assert (
            "changed" not in server.http.get("/onebit/requests", headers=bob).json()["requests"][0]["cache"]
        )


@pytest.mark.parametrize("which", ["engine", "old_engine"])
def test_requests_whose_slots_the_engine_picks_meet_no_other_keys_prompt(which, request, ann, bob):
    with serving(*options(request.getfixturevalue(which), slots=3)) as server:
        prompts = [text(at) for at in range(3)]
        for first, second in (
            ({"prompt": prompts}, {"prompt": prompts}),
            ({"prompt": prompts[0], "n": 3}, None),
        ):
            reused(server, ann, path="/completion", **first)
            asked = [second] if second else [{"prompt": prompts[0], "id_slot": slot} for slot in range(3)]
            assert [reused(server, bob, path="/completion", **each) for each in asked] == [0] * len(asked)
            reused(server, bob, path="/completion", prompt=["the", "of", "and"])


@pytest.mark.parametrize("slots", [1, 2])
def test_a_recording_sent_to_a_chat_model_meets_no_other_keys_either(engine, ann, bob, slots):
    with serving(
        *options(engine, "plain", "--mmproj", sound.listener(), "--", "-n", "2", slots=slots)
    ) as server:
        answers = [
            server.http.post("/v1/audio/transcriptions", files={"file": audio.silence()}, headers=key).json()
            for key in (ann, ann, bob)
        ]
        assert [bool(each["usage"]["input_tokens_details"]["cached_tokens"]) for each in answers] == [
            False,
            True,
            False,
        ]


def test_a_request_that_the_model_cannot_serve_costs_no_other_key_its_cache(engine, ann, bob):
    with serving(*options(engine, "plain", "--park-ram", "0")) as server:
        reused(server, ann)
        assert server.http.post("/v1/embeddings", json={"input": "a"}, headers=bob).status_code == 400
        assert reused(server, ann, going_on(SECRET)) > 600


def test_an_engine_that_began_with_its_own_cache_and_no_keys_keeps_later_keys_apart(engine):
    with serving(*options(engine, "plain", "--cache-ram", "64", slots=1)) as server:
        ann, bob = ({"X-Api-Key": keys.add(name, False, ())} for name in ("ann", "bob"))
        reused(server, ann)
        reused(server, bob, [{"role": "user", "content": text("other")}])
        assert reused(server, bob) == 0
        assert onebit_json("reload")["restarted"]
        assert reused(server, bob, going_on(SECRET)) > 600


def test_a_large_batch_yields_and_gives_what_it_would_give_whole(engine, embedding_model, ann, bob):
    texts = [text(at, 6) for at in range(600)]
    flags = ("--llama-server", engine, "--device", "cpu", "--threads", "1", "-np", "1")
    with serving(embedding_model, *flags) as server, ThreadPoolExecutor() as pool:

        def embed(key, inputs, path="/v1/embeddings", **more):
            return (
                server.http.post(path, json={"input": inputs, **more}, headers=key).raise_for_status().json()
            )

        batch = pool.submit(embed, ann, texts)
        until(lambda: server.model()["busy"])
        alone = embed(bob, texts[-1])
        assert not batch.done()
        whole = batch.result()
        assert [each["index"] for each in whole["data"]] == list(range(600))
        assert np.allclose(whole["data"][-1]["embedding"], alone["data"][0]["embedding"], atol=1e-4)
        some = embed(bob, texts[:200], dimensions=8, encoding_format="base64")
        counts = [embed(bob, texts[at : at + 20])["usage"]["prompt_tokens"] for at in range(0, 200, 20)]
        assert (len(some["data"]), some["usage"]["prompt_tokens"]) == (200, sum(counts))
        assert embed(bob, texts[:200], "/embeddings")[199]["index"] == 199
        assert len(embed(bob, texts[:200], "/api/embed", model=embedding_model.stem)["embeddings"]) == 200
        failed = server.http.post(
            "/v1/embeddings", json={"input": [*texts[:200], "word " * 600]}, headers=bob
        )
        assert failed.status_code == 400
        record = server.http.get("/onebit/requests", headers=ann).json()["requests"][0]
        assert record["computed_tokens"] == whole["usage"]["prompt_tokens"]


def test_many_documents_are_ranked_in_parts_as_one_list(engine):
    documents = [text(at, 8) for at in range(150)]
    documents[140] = "Paris is the capital of France."
    with serving(testbed.reranking_model(), "--llama-server", engine, "--device", "cpu") as server:
        body = {"query": "What is the capital of France?", "documents": documents, "top_n": 3}
        results = server.http.post("/v1/rerank", json=body).json()["results"]
        assert (len(results), results[0]["index"]) == (3, 140)


@pytest.fixture
def profiles(engine, home):
    common = (
        f"llama_server: {engine}\ndevice: cpu\nthreads: 1\nself_check: off\nparallel: 1\nctx_per_slot: 4k\n"
    )
    (home / "config.yaml").write_text(common)
    return lambda name, model, more="": write_profile(home, name, f"model: {model}\n{more}")


def loads(server):
    return server.instance.log.read_text().count("] loading")


def test_models_that_must_swap_do_so_seldom_keep_their_caches_and_ignore_a_monitor(profiles):
    for seed, name in enumerate("ab"):
        profiles(name, tiny_models.model(seed=seed), "park_ram: 64")
    budget = sum(pool["needed_bytes"] for pool in plan("--profile", "a")["memory"]["pools"]) * 3 // 2 >> 20
    with (
        serving("--profile", "a", "--profile", "b", "--memory-budget", budget) as server,
        ThreadPoolExecutor() as pool,
    ):
        assert reused(server, {}, model="a") == 0
        assert [server.http.get(f"/props?model={name}").status_code for name in "ab"] == [200, 503]
        assert loads(server) == 1
        assert [reused(server, {}, model=name) > 600 for name in "bab"] == [False, True, True]
        before = loads(server)
        list(pool.map(lambda name: [server.chat(model=name).raise_for_status() for _ in range(10)], "ab"))
        assert loads(server) - before <= 4
        onebit("unload", "--all")
        until(lambda: not any(each["cache"]["parked"] for each in server.status()["models"]))


def test_each_kind_of_request_finds_its_model_and_names_stay(profiles, embedding_model, tmp_path):
    tools = tiny_models.model(name="large", template="Qwen-Qwen3-0.6B", layers=6)
    profiles("coder", tools)
    with serving("--profile", "coder") as server:
        (old_name,) = [each["id"] for each in server.http.get("/v1/models").json()["data"]]
    profiles("family", tiny_models.model(), "purpose: chat")
    profiles("editor", shutil.copy(tiny_models.model(vocabulary="starcoder"), tmp_path / "coder-base.gguf"))
    profiles("embed", embedding_model, "ctx_per_slot: 512")
    profiles("rank", testbed.reranking_model(), "ctx_per_slot: 512")
    with serving("--all") as server:

        def served_by(path, **body):
            server.http.post(path, json=body | {"max_tokens": 2, "n_predict": 2}).raise_for_status()
            return server.http.get("/onebit/requests").json()["requests"][-1]["model"]

        assert served_by("/infill", input_prefix="def f(", input_suffix=")") == "editor"
        assert served_by("/v1/completions", prompt="def f(", suffix=")") == "editor"
        assert served_by(CHAT, messages=SECRET) == "family"
        assert served_by("/v1/embeddings", input="a") == "embed"
        assert served_by("/v1/rerank", query="a", documents=["b"]) == "rank"
        assert onebit_json("agent", "claude")["env"]["ANTHROPIC_MODEL"] == "coder"
        assert onebit_json("chat", "Hi", "--max-tokens", "2")["model"] == "family"
        assert (old_name, served_by(CHAT, messages=SECRET, model=old_name)) == ("large", "coder")
        assert server.http.post("/v1/embeddings", json={"input": "a", "model": "other"}).status_code == 404
