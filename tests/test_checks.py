"""Each check catches its fault, and calls nothing else a fault."""

import random
from dataclasses import replace

import pytest

from onebit.checks import distribution, gpu, markers, suite, workloads
from onebit.checks.client import Client, ServerError, connect
from onebit.checks.results import Check, needless, regressions
from onebit.checks.selfcheck import self_check
from onebit.checks.target import Target, discover
from onebit.config import folders
from onebit.errors import OnebitError, RefusedError
from tests import faulty


def run(toy, only=None, **known):
    with connect(toy.url) as http:
        target = replace(discover(http), **known)
        return {check.name: check for check in suite.run(suite.probes(target, None), print, only)}


def test_a_sound_server_passes():
    with faulty.running("draft") as toy:
        found = run(toy, device="cpu")
    assert {name for name, check in found.items() if check.result != "pass"} == {"gpu-offload", "gpu-scaling"}
    assert int(found["recall"].detail.split()[-2]) > 4096


@pytest.mark.parametrize(
    ("fault", "name", "result", "evidence"),
    [
        ("nan", "output", "fail", "NaN"),
        ("one-character", "output", "fail", "GGGGGGGG"),
        ("leak", "isolation", "fail", "is another prompt's"),
        ("cached-leak", "isolation", "pass", "8 of 8"),
        ("cached-leak", "isolation-cached", "fail", "is another prompt's"),
        ("crowd-garbage", "isolation", "fail", "when sent alone"),
        ("stale-cache", "cache-answers", "fail", "is another prompt's"),
        ("rotten-cache", "cache-answers", "fail", "lost a marker"),
        ("no-cache", "cache-reuse", "fail", "processed again"),
        ("greedy-cache", "cache-reuse", "fail", "cannot have seen"),
        ("forgetful-cache", "cache-reuse", "warn", "forgotten"),
        ("long-run", "recall", "fail", "////////"),
        ("long-garbage", "recall", "fail", "at the very end"),
        ("ubatch", "recall", "fail", "stops at the micro-batch"),
        ("trim", "recall", "fail", "the server read 2048"),
        ("short-memory", "recall", "skip", "too weak"),
        ("tool-text", "tool-calls", "fail", "came as text"),
        ("tool-json", "tool-calls", "fail", "malformed"),
        ("tool-unforced", "tool-calls", "warn", "only when one is required"),
        ("tool-shy", "tool-calls", "skip", "no tool call"),
        ("draft-deep", "draft-acceptance", "fail", "0.75, 0.75 at about 200 tokens; 0.00, 0.00"),
        ("draft-never", "draft-acceptance", "fail", "never accepted"),
        ("error", "output", "fail", "ErrorDeviceLost"),
    ],
)
def test_a_fault_is_caught(fault, name, result, evidence):
    with faulty.running(fault) as toy:
        check = run(toy, [name])[name]
    assert (check.result, evidence in check.detail) == (result, True), check.detail
    assert check.hint or result != "fail"


@pytest.mark.parametrize("model", ["weak", "random-weights"])
def test_a_model_without_ability_neither_passes_nor_fails_on_its_answers(model):
    with faulty.running(model, "draft-never") as toy:
        found = run(toy, device="cpu")
    assert {name: check.result for name, check in found.items() if check.result != "skip"} == {
        "cache-reuse": "pass"
    }


@pytest.mark.parametrize(
    ("faults", "failed"),
    [(["draft"], set()), (["leak", "draft-deep"], {"isolation", "isolation-cached", "draft-acceptance"})],
)
def test_a_server_with_only_the_chat_route(faults, failed):
    with faulty.running(*faults, chat_only=True) as toy:
        found = run(toy)
    assert {name for name, check in found.items() if check.result == "fail"} == failed
    assert (found["recall"].result, found["cache-reuse"].result) == ("pass", "skip")
    assert int(found["recall"].detail.split()[-2]) > 4096


@pytest.mark.parametrize("context", [128, 256, 512, 1024])
def test_every_probe_fits_a_small_slot(context):
    with faulty.running("draft", context=context) as toy:
        found = run(toy, device="vulkan", slots=1)
        sizes = [
            len(toy.tokenize(body["prompt"])) + body["n_predict"] for body in toy.requests if "prompt" in body
        ]
    assert max(sizes) <= context
    assert not [check for check in found.values() if check.result in ("fail", "warn")]
    assert found["recall"].result == ("pass" if context > 512 else "skip")


@pytest.mark.parametrize(
    ("together", "alone", "result"),
    [
        (39, 76, "fail"),
        (34, 86, "fail"),
        (47, 79, "fail"),
        (74, 86, "warn"),
        (71, 79, "warn"),
        (153, 76, "pass"),
    ],
)
def test_scaling_in_the_field_cases(together, alone, result):
    assert gpu.judge_scaling(together, alone, 4).result == result


@pytest.mark.parametrize(("ratio", "result"), [(0.3, "fail"), (3.0, "pass")])
def test_scaling_is_measured(ratio, result):
    with faulty.running(step=0.0015, total={2: ratio, 3: ratio, 4: ratio}, context=128) as toy:
        assert run(toy, ["gpu-scaling"], device="vulkan")["gpu-scaling"].result == result


LOADED = "0.00.554.745 I load_tensors: offloaded {}/37 layers to GPU\n"


@pytest.mark.parametrize(
    ("log", "result", "evidence"),
    [
        (LOADED.format(37) + "graph: nodes = 999, splits = 2, input objects = 4", "pass", "2 graph splits"),
        (
            LOADED.format(37) + "graph (pp bs=512, tg bs=4): nodes = 9 / 8, splits = 2 / 74, i",
            "warn",
            "74 graph",
        ),
        (LOADED.format(37) + "graph splits = 74 (with bs=512), 2 (with bs=1)", "warn", "74 graph"),
        (LOADED.format(30) + "graph splits = 90", "warn", "7 layers run on the CPU"),
        (LOADED.format(30) + LOADED.format(37) + "graph splits = 2", "pass", "37 of 37"),
        (
            LOADED.format(37)
            + "layer 0 is assigned to device HRX0 but Flash Attention is assigned to device CPU (",
            "warn",
            "Flash Attention has no GPU kernel",
        ),
        ("listening", "skip", "does not say"),
    ],
)
def test_what_fell_to_the_cpu(log, result, evidence):
    with connect("localhost") as http:
        check = gpu.check_offload(Target(Client(http), device="hrx"), log)
    assert (check.result, evidence in check.detail) == (result, True), check.detail


@pytest.mark.parametrize(("faults", "result"), [([], "pass"), (["mixed-vectors"], "fail"), (["nan"], "fail")])
def test_embeddings(faults, result):
    with faulty.running(*faults) as toy:
        assert run(toy, mode="embedding")["embedding"].result == result


def speculate(rng, mistake):
    """Rejection sampling from a draft q for a target p, as an engine does it, or with a known mistake."""
    p, q = [0.45, 0.35, 0.2], [0.1, 0.2, 0.7]

    def token():
        (drafted,) = rng.choices(range(3), q)
        if mistake == "accepts all" or rng.random() < p[drafted] / q[drafted]:
            return drafted
        rest = p if mistake == "resamples from p" else [max(a - b, 0) for a, b in zip(p, q, strict=True)]
        return rng.choices(range(3), rest)[0]

    plain = [rng.choices(range(3), p, k=10) for _ in range(64)]
    return distribution.p_value([[token() for _ in range(10)] for _ in range(64)], plain, rng)


def test_p_values_are_uniform_for_sound_speculation():
    found = [speculate(random.Random(seed), None) for seed in range(100)]
    assert min(found) > distribution.ALPHA
    assert 3 <= sum(p <= 0.1 for p in found) <= 18


@pytest.mark.parametrize(("mistake", "least"), [("accepts all", 10), ("resamples from p", 5)])
def test_biased_speculation_is_caught(mistake, least):
    assert sum(speculate(random.Random(seed), mistake) <= distribution.ALPHA for seed in range(10)) >= least


def test_samples_that_never_vary_have_no_p_value():
    assert distribution.p_value([[1, 2]] * 64, [[1, 2]] * 64, random.Random(0)) is None


def test_regressions():
    def named(**found):
        return [
            (needless("") if result is None else Check(result, "")).named(name)
            for name, result in found.items()
        ]

    before = named(a="pass", b="pass", c="skip", d="fail", e="pass", f="skip", g="pass")
    after = named(a="skip", b="warn", c="fail", d="fail", e=None, f="warn", g="pass")
    assert [check.name for check in regressions(before, after)] == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("text", "character"),
    [
        ("G" * 10, "G"),
        (" ! ! ! ! ! ! ! ! ", "!"),
        ("Hi" + "?" * 30, "?"),
        ("...", None),
        ("", None),
        (" " * 40, None),
    ],
)
def test_runs(text, character):
    assert markers.run_of(text) == character


@pytest.mark.parametrize("workload", workloads.WORKLOADS)
@pytest.mark.parametrize("tokens", [128, 1000, 20000])
def test_prompts_have_their_size_and_do_not_loop(workload, tokens):
    with faulty.running() as toy, connect(toy.url) as http:
        prompt = workloads.Writer(Client(http)).prompt(workload, random.Random(1), tokens)
    assert tokens * 0.95 - 40 <= len(toy.tokenize(prompt.body + prompt.cue)) <= tokens + 8
    assert not workloads.loops(prompt.body[:600])
    assert workloads.loops(prompt.body[:100] * 4)


def test_a_stream_that_breaks_off_is_an_error():
    with (
        faulty.running("cut") as toy,
        connect(toy.url) as http,
        pytest.raises(ServerError, match="before the answer"),
    ):
        Client(http).stream(markers.recall_prompt("ABCD123"), 8)


def test_a_stream_that_trickles_meets_its_deadline():
    with (
        faulty.running(step=0.05) as toy,
        connect(toy.url) as http,
        pytest.raises(ServerError, match=r"in 1 s"),
    ):
        Client(http, patience=1).stream(workloads.Prompt("a"), 500)


@pytest.fixture
def socket():
    return str(folders.socket_dir() / "toy.sock")


@pytest.mark.parametrize("faults", [[], ["weak"], ["random-weights"]])
def test_the_self_check_lets_through(socket, faults):
    with faulty.running(*faults, path=socket) as toy:
        self_check(socket, 16, 256)
    assert len(toy.requests) == 4


def test_the_self_check_refuses_a_leak(socket):
    with faulty.running("leak", path=socket), pytest.raises(RefusedError, match="another prompt's") as caught:
        self_check(socket, 2, 256)
    assert "--no-self-check" in caught.value.hint


def test_the_self_check_reports_an_engine_that_fails(socket):
    with faulty.running("error", path=socket), pytest.raises(OnebitError, match="ErrorDeviceLost") as caught:
        self_check(socket, 2, 256)
    assert caught.value.exit_code == 1
