"""The flags for sharing an engine, with onebit's patches and without, and what its traffic may change in them."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onebit.engines.llama.kind import Llama
from onebit.engines.llama.planning import planner
from onebit.engines.llama.planning.flag_table import BUILT_IN, FlagTable
from onebit.engines.llama.planning.flags import flags_of
from onebit.engines.usage import Usage
from onebit.errors import RefusedError
from onebit.plan.pools import Accelerator
from onebit.plan.values import Limits
from onebit.runtime.traffic import Traffic
from onebit.wire import dumps
from scripts import hollow_model, shapes
from tests.support.planning import facts_for

PLAIN, WITH_HEAD = hollow_model.facts(shapes.qwen3()), hollow_model.facts(shapes.delta_net(mtp=True))
UNPATCHED = FlagTable(
    each for each in BUILT_IN.specs if each.names[0] not in ("--max-pause", "--spec-adaptive")
)


def planned(model, gib=32, patched=True, **settings):
    gpus = [Accelerator("Vulkan0", "a card", vram=int(gib * (1 << 30)))] if gib else []
    facts = facts_for(model, gpus, **settings)
    return planner.plan(
        facts if patched else replace(facts, engine=replace(facts.engine, flag_table=UNPATCHED))
    )


def value(plan, key):
    return flags_of(plan.argv).text(key, None)


@pytest.mark.parametrize(
    ("settings", "pause", "batch"),
    [
        ({}, "1", None),
        ({"max_pause": 0.25}, "0.25", None),
        ({"max_pause": 0}, None, None),
        ({"parallel": 1}, None, None),
        ({"patched": False}, None, "512"),
        ({"patched": False, "ubatch_size": 256}, None, "256"),
        ({"patched": False, "batch_size": 1024}, None, "1024"),
        ({"patched": False, "parallel": 1}, None, None),
        ({"patched": False, "max_pause": 0}, None, None),
    ],
)
def test_pauses_are_limited_by_the_patch_or_else_by_the_batch(settings, pause, batch):
    plan = planned(PLAIN, **{"parallel": 4, "ctx_size": 8192} | settings)
    assert (value(plan, "--max-pause"), value(plan, "-b")) == (pause, batch)
    assert bool(plan.limits.least_batch_size) == (settings == {"patched": False})


def test_a_lowered_batch_still_holds_every_streams_draft():
    plan = planned(PLAIN, patched=False, parallel=12, ctx_size=8192, spec="ngram-mod")
    assert plan.limits.batch_size >= plan.limits.least_batch_size > 12 * 65


def test_a_models_own_head_drafts_by_default_on_a_gpu_with_the_patch():
    plan = planned(WITH_HEAD)
    assert plan.speculation == "draft-mtp" and "--spec-adaptive" in plan.argv and not plan.warnings


def test_verify_checks_the_default_head_and_does_not_let_it_rest():
    more = Llama().settings_for_verify(planned(WITH_HEAD))
    checked = planned(WITH_HEAD, **more)
    assert checked.speculation == "draft-mtp" and "--no-spec-adaptive" in checked.argv


@pytest.mark.parametrize(
    "settings",
    [
        {"gib": 0},
        {"patched": False},
        {"spec": "none"},
        {"args": "--spec-type none"},
        {"batch_size": 8, "parallel": 4},
        {"gpu_layers": "0"},
    ],
)
def test_otherwise_the_head_is_left_unused(settings):
    assert planned(WITH_HEAD, **settings).speculation is None


@given(st.integers(20, 80).map(lambda quarters: quarters / 4))
def test_the_default_head_costs_no_context_slot_or_placement(gib):
    try:
        without = planned(WITH_HEAD, gib, spec="none")
    except RefusedError:
        return
    plan = planned(WITH_HEAD, gib)
    assert (plan.limits, plan.placement) == (without.limits, without.placement) and plan.memory.fits


def test_a_head_that_would_cost_context_is_pointed_out_instead():
    plan = planned(WITH_HEAD, 6.5)
    assert plan.speculation is None and "unused-mtp-head" in [each.id for each in plan.warnings]


def test_drafts_in_several_slots_of_a_hybrid_model_are_warned_of_without_the_patches():
    def warns(**settings):
        return "draft-rollback" in [each.id for each in planned(WITH_HEAD, spec="mtp", **settings).warnings]

    assert [warns(), warns(patched=False), warns(patched=False, parallel=1)] == [False, True, False]


LIMITS = Limits(4, 8192, 2048, 2048, batch_size=512, least_batch_size=128)


def after(requests, beside_others=True, **timings):
    traffic, usage = Traffic(), Usage()
    usage.read_body(dumps({"timings": timings}))
    for _ in range(requests):
        traffic.add(usage, LIMITS, beside_others)
    return traffic


@pytest.mark.parametrize(
    ("requests", "drafted", "accepted", "is_useless"),
    [
        (4, 600, 0, True),
        (4, 600, 20, True),
        (4, 298, 0, True),
        (3, 600, 0, False),
        (4, 3000, 150, False),
        (4, 48, 0, False),
    ],
)
def test_a_draft_is_useless_when_it_drafts_much_and_gives_few_of_the_tokens(
    requests, drafted, accepted, is_useless
):
    traffic = after(requests, predicted_n=300, draft_n=drafted, draft_n_accepted=accepted)
    assert bool(traffic.useless_draft()) == is_useless


@pytest.mark.parametrize(
    ("speed", "beside_others", "batch"),
    [(300, True, 256), (20, True, 128), (400, True, None), (20, False, None)],
)
def test_the_batch_is_lowered_only_once_it_has_paused_a_stream_too_long(speed, beside_others, batch):
    found = after(3, beside_others, prompt_n=1000, prompt_ms=1e6 / speed).long_pauses(LIMITS, 1)
    assert (found and found.settings["batch_size"]) == batch
