"""Several requests on one engine: counts of passes, of drafted tokens and of who goes first. None needs a clock."""

import random
import re
from collections import Counter
from pathlib import Path

import pytest

from scripts import check_patches
from scripts.check_architectures import compiled
from tests.support import given_costs, scripted_model, tiny_drafts, tiny_models
from tests.support.cli import onebit_json
from tests.support.serving import events, serving, until

EXACT = ("--cache-type", "f32", "--flash-attn", "off")


def options(engine, model, *more, slots=4, context=4096):
    quiet = ("--device", "cpu", "--threads", 1, "--no-self-check")
    return (model, "--llama-server", engine, *quiet, "-np", slots, "--ctx-per-slot", context, *more)


def prompt(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(300, 3000), k=length)


def body(text, tokens, **more):
    return {
        "prompt": text,
        "n_predict": tokens,
        "temperature": 0,
        "ignore_eos": True,
        "return_tokens": True,
    } | more


def complete(server, text, tokens, **more):
    answer = server.http.post("/completion", json=body(text, tokens, **more))
    assert answer.status_code == 200, answer.text
    return answer.json()


def streamed(server, prompts, tokens, **more):
    """The events of one request's prompts, which the engine takes up together, in the order that it wrote them."""
    return events(server.http.post("/completion", json=body(prompts, tokens, stream=True, **more)).text)


def finishing_order(server, prompts):
    return [event["index"] for event in streamed(server, prompts, 1) if event.get("stop")]


def steps_of(found, index):
    """How many tokens of that prompt each step computed."""
    done = [
        each["prompt_progress"]["processed"]
        for each in found
        if each["index"] == index and "prompt_progress" in each
    ]
    return [after - before for before, after in zip([0, *done], done, strict=False) if after > before]


@pytest.fixture(scope="module")
def gaps_program(engine, tmp_path_factory):
    return compiled(check_patches.SOURCE.resolve(), engine.parent, tmp_path_factory.mktemp("gaps"))


@pytest.mark.parametrize("shape", tiny_models.SHAPES)
def test_slots_with_gaps_take_one_pass_and_get_the_logits_that_each_gets_alone(gaps_program, shape):
    """Its steps also take drafts back, which a hybrid model must do from its own slot's snapshots."""
    found = check_patches.compare(gaps_program, tiny_models.model(shape))
    assert found["difference"] < 1e-3
    assert found["passes"] == found["steps"]


def test_streams_in_slots_0_and_2_share_every_pass_of_the_server(engine):
    logged = ("--env", "LLAMA_BATCH_DEBUG=1", "--", "-v")
    with serving(*options(engine, tiny_models.model("hybrid"), *EXACT, *logged, context=32768)) as server:
        assert server.model()["engine_patches"] == ["decodes_across_gaps", "max_pause"]
        alone = complete(server, prompt(40), 32, id_slot=1)["tokens"]
        with server.http.stream(
            "POST", "/completion", json=body(prompt(30), -1, id_slot=0, stream=True)
        ) as endless:
            next(lines := endless.iter_lines())
            assert complete(server, prompt(40), 32, id_slot=2)["tokens"] == alone
            del lines

        def passes():
            return Counter(re.findall(r"seq_id_unq = \[ ([\d ]+) \]", Path(server.instance.log).read_text()))

        until(lambda: passes()["0 2"] >= 31, what=passes)


@pytest.mark.parametrize(("pause", "order"), [(1, [2, 1, 0]), (0, [0, 1, 2])], ids=["patched", "as upstream"])
def test_the_shortest_prompt_finishes_first(engine, pause, order):
    with serving(*options(engine, tiny_models.model(), "--max-pause", pause)) as server:
        for slot in range(4):  # The engine then takes them in this order.
            complete(server, prompt(8, slot), 1, id_slot=slot)
        assert finishing_order(server, [prompt(3500), prompt(2500), prompt(20)]) == order


def test_a_long_prompt_is_not_starved_by_short_ones(engine):
    with serving(*options(engine, tiny_models.model(), "--max-pause", 1000)) as server:
        order = finishing_order(server, [prompt(2000), *(prompt(500, seed) for seed in range(40))])
    assert 3 < order.index(0) < 30


def test_a_long_prompt_is_not_starved_by_a_later_stream_that_cannot_share_its_batch(engine, tmp_path):
    tokens = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
    model = scripted_model.write(tmp_path / "fim.gguf", "Qwen3-Coder", ["No."], {}, tokens)
    long = body("word " * 3000, 1, stream=True, id_slot=0)
    endless = {"input_prefix": "a", "input_suffix": "", "ignore_eos": True, "stream": True, "id_slot": 1}
    with (
        serving(*options(engine, model, "--max-pause", 1000, context=32768)) as server,
        server.http.stream("POST", "/completion", json=long | {"return_progress": True}) as reading,
    ):
        next(lines := reading.iter_lines())
        with server.http.stream("POST", "/infill", json=endless):
            assert events("\n".join(lines))[-1]["stop"]
            assert server.http.get("/slots").json()[1]["is_processing"]


@pytest.mark.parametrize("shape", ["plain", "hybrid"])
def test_beside_a_stream_a_step_is_cut_to_the_pause_and_alone_it_is_not(engine, shape):
    """No step is as short as this pause, so each holds the least that a step may."""
    with serving(*options(engine, tiny_models.model(shape), *EXACT, "--max-pause", "0.000001")) as server:
        long = prompt(1600)
        alone = streamed(server, [long], 8, return_progress=True, cache_prompt=False)
        assert steps_of(alone, 0)[:2] == [512, 512]
        shared = streamed(server, [prompt(8), long], 200, return_progress=True, cache_prompt=False)
        assert max(steps_of(shared, 1)[1:]) == 16
        written = [
            [
                token
                for each in found
                if each["index"] == at and "prompt_progress" not in each
                for token in each["tokens"]
            ]
            for found, at in ((alone, 0), (shared, 1))
        ]
        assert written[0] == written[1][:8]


def test_short_steps_do_not_push_out_a_hybrid_models_checkpoints(engine):
    with serving(*options(engine, tiny_models.model("hybrid"), "--max-pause", "0.000001", slots=2)) as server:
        long = prompt(1600)
        slot = next(
            each["id_slot"]
            for each in streamed(server, [prompt(8), long], 200)
            if each["index"] and each.get("stop")
        )
        changed = complete(server, long[:-300] + prompt(50), 1, id_slot=slot)
    assert changed["timings"]["cache_n"] == 1600 - 516


def drafting(engine, rates, *more):
    model = tiny_drafts.target("hybrid-mtp")
    return serving(*options(engine, model, "--spec", "mtp", "--", "--spec-synth-rates", rates, *more))


def test_a_draft_that_is_never_accepted_rests_and_is_tried_again(engine):
    with drafting(engine, "0,0", "--no-spec-adaptive") as server:
        assert complete(server, prompt(20), 100)["timings"]["draft_n"] > 190
    with drafting(engine, "0,0") as server:
        assert "spec_adaptive" in server.model()["engine_patches"]
        first, second = (complete(server, prompt(20, seed), 600)["timings"]["draft_n"] for seed in (1, 2))
    assert first < 200 and 0 < second < 80


def test_a_draft_that_is_accepted_never_rests(engine):
    with drafting(engine, "1,1") as server:
        assert complete(server, prompt(20), 600)["timings"]["draft_n_accepted"] >= 395
        assert (
            "draft_n" not in complete(server, prompt(20), 9, n_probs=2, post_sampling_probs=True)["timings"]
        )


def test_a_seed_gives_the_same_text_whenever_drafts_rest(engine):
    texts = []
    for spec in (("--spec", "none"), ("--spec", "mtp")):
        with serving(*options(engine, tiny_drafts.target("hybrid-mtp"), *EXACT, *spec)) as server:
            answer = complete(server, prompt(20), 200, temperature=1, top_k=4, seed=7)
            texts.append(answer["tokens"])
    assert 0 < answer["timings"]["draft_n"] < 300
    assert texts[0] == texts[1]


def test_without_the_patches_a_long_prompt_takes_a_high_slot_and_a_short_one_a_low_slot(old_engine):
    with serving(*options(old_engine, tiny_models.model()), command=given_costs.COMMAND) as server:
        model = server.model()
        assert (model["engine_patches"], model["plan"]["batch_size"]) == ([], 512)
        slots = [complete(server, "word " * words, 1)["id_slot"] for words in (2000, 3)]
    assert slots == [3, 0]


def test_an_engine_that_cannot_rest_its_useless_draft_is_restarted_without_it(engine):
    more = ("--spec", "mtp", "--", "--spec-synth-rates", "0,0", "--no-spec-adaptive")
    setup = options(engine, tiny_drafts.target("hybrid-mtp"), *more)
    with serving(*setup, command=given_costs.COMMAND) as server:
        before = server.model()["plan"]
        for seed in range(4):
            assert complete(server, prompt(20, seed), 256)["timings"]["draft_n"]
        after = until(
            lambda: (plan := server.model()["plan"])["speculation"] is None and plan, what=server.output
        )
        assert "draft_n" not in complete(server, prompt(20), 16)["timings"]
        assert (after["slots"], after["ctx_size"]) == (before["slots"], before["ctx_size"])
        assert "restarted without its draft" in server.output()
        assert "draft-dropped" in [each["id"] for each in server.model()["warnings"]]

        assert onebit_json("reload", "--port", server.port)["restarted"]
        assert server.model()["plan"]["speculation"] == "draft-mtp"
        assert "draft-dropped" not in [each["id"] for each in server.model()["warnings"]]


def test_an_engine_that_cannot_cut_its_steps_is_restarted_with_a_smaller_batch(old_engine):
    setup = options(old_engine, tiny_models.model(), "--max-pause", "0.000001", context=32768)
    with serving(*setup, command=given_costs.COMMAND) as server:
        with server.http.stream("POST", "/completion", json=body(prompt(8), -1, stream=True)) as endless:
            next(lines := endless.iter_lines())
            for seed in range(3):
                complete(server, prompt(600, seed), 1)
            assert server.model()["plan"]["batch_size"] == 512
            del lines
        until(lambda: server.model()["plan"]["batch_size"] == 32, what=server.output)
        assert complete(server, prompt(600), 1)["tokens"]
        assert "restarted with a batch of 32" in server.output()


def test_bench_measures_the_shared_workload(engine):
    work = ("--workload", "shared", "--unit", 20, "--turns", 1, "--tokens", 16)
    report = onebit_json("bench", *options(engine, tiny_models.model()), *work)
    (shape,) = report["shapes"]
    (run,) = shape["samples"]
    assert (report["workload"], shape["label"]) == ("shared", "3 agents at once, a chat")
    assert sorted(each["completion_tokens"] for each in run["requests"]) == [8, 8, 16, 16, 16]
    times = {
        tokens: [
            each["ended_seconds"] - each["started_seconds"]
            for each in run["requests"]
            if each["completion_tokens"] == tokens
        ]
        for tokens in (8, 16)
    }
    assert run["agent_turn"] == pytest.approx(sum(times[16]) / 3, abs=1e-4)
    assert run["chat_turn"] == pytest.approx(sum(times[8]) / 2, abs=1e-4)
    assert "Chat's turn s" in Path(report["files"]["markdown"]).read_text()
