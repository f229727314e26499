"""What the checks conclude from given figures, logs and samples."""

import random

import pytest

from onebit.engines.generation import Generation
from onebit.server import markers
from onebit.verify.client import Client, ServerError
from onebit.verify.probes import draft, gpu, recall
from onebit.verify.probes.ability import Ability
from onebit.verify.results import Check, not_applicable, regressions
from onebit.verify.target import Target
from onebit.verify.timing import Batch, Meter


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
def test_scaling_compares_all_slots_with_one_stream(monkeypatch, ratio, result):
    def batch(_, lane, repeat):
        seconds = 1 if lane.concurrency == 1 else lane.concurrency / ratio
        return Batch(((Generation(completion_tokens=64, ended=seconds),) * lane.concurrency,))

    monkeypatch.setattr(Meter, "warm_up", lambda *_: None)
    monkeypatch.setattr(Meter, "batch", batch)
    check = gpu.check_scaling(Target(None, slots=4, device="vulkan"))
    assert (check.result, f"{ratio:.2f}x" in check.detail) == (result, True)


class DenserThanItsSample:
    """A chat server of 4096 tokens, on which a long text has a tenth more tokens than a short one suggests."""

    native = False

    def ask(self, prompt, limit, **_):
        tokens = 3 + round(len(prompt.body) * (0.275 if len(prompt.body) > 500 else 0.25))
        if tokens + limit > 4096:
            raise ServerError("The prompt is too long.", 400)
        return Generation(prompt.body, prompt_tokens=tokens, acceptance=0.5)


@pytest.mark.parametrize("check", [recall.check_recall, draft.check_acceptance])
@pytest.mark.parametrize("has_tokenizer", [False, True])
def test_a_prompt_of_estimated_length_still_fits_its_slot(check, has_tokenizer):
    target = Target(Client(None, native=has_tokenizer), ctx_per_slot=4096, speculation="draft")
    assert check(target, Ability(DenserThanItsSample(), (), recalled=3)).result == "pass"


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
    check = gpu.check_offload(Target(None, device="hrx"), log)
    assert (check.result, evidence in check.detail) == (result, True), check.detail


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
    return draft.p_value([[token() for _ in range(10)] for _ in range(64)], plain, rng)


def test_p_values_are_uniform_for_sound_speculation():
    found = [speculate(random.Random(seed), None) for seed in range(40)]
    assert min(found) > draft.ALPHA
    assert 4 <= sum(p <= 0.25 for p in found) <= 16


@pytest.mark.parametrize(("mistake", "least"), [("accepts all", 4), ("resamples from p", 2)])
def test_biased_speculation_is_caught(mistake, least):
    assert sum(speculate(random.Random(seed), mistake) <= draft.ALPHA for seed in range(4)) >= least


def test_samples_that_never_vary_have_no_p_value():
    assert draft.p_value([[1, 2]] * 64, [[1, 2]] * 64, random.Random(0)) is None


def test_regressions():
    def named(**found):
        return [
            (not_applicable("") if result is None else Check(result, "")).named(name)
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
    assert markers.repeated_character(text) == character
