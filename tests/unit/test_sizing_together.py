"""Models that are served together are sized together, and a lone one uses what its machine has."""

from dataclasses import replace
from unittest.mock import patch

import pytest
from gguf import GGMLQuantizationType as Type
from hypothesis import given, settings
from hypothesis import strategies as st

from onebit.config.layers import derived
from onebit.engines.llama.planning import planner
from onebit.errors import RefusedError
from onebit.plan.pools import Accelerator, fit_together
from onebit.plan.purposes import NEEDED_CONTEXT
from onebit.server import sizing_together
from onebit.server.sizing_together import size_together
from scripts import hollow_model, shapes
from tests.support import headers, machines
from tests.support.planning import facts_for, plan, plan_for, refusal, value, warned, write_profile

GIB = 1 << 30
CODER = shapes.mixture_of_experts()
HOUSEHOLD = {
    "coder": (CODER, Type.Q4_K, "purpose: agent"),
    "big": (shapes.gpt_oss(), Type.MXFP4, ""),
    "editor": (shapes.qwen3(), Type.Q4_K, "purpose: editor"),
}


def cards(*sizes):
    return [Accelerator(f"Vulkan{at}", "", int(size * GIB)) for at, size in enumerate(sizes)]


@pytest.fixture
def household(home, sysroot, tmp_path):
    machines.strix_halo(sysroot)

    def write(**more):
        for name, (shape, kind, text) in HOUSEHOLD.items():
            file = hollow_model.write(tmp_path / f"{name}-file.gguf", shape, kind)
            write_profile(home, name, f"model: {file}\ndevice: vulkan\n{more.get(name, text)}\n")

    write()
    return write


def planned(*names):
    found = plan(*(word for name in names for word in ("--profile", name)))
    return {each["name"]: each for each in found["plans"]}, warned(found)


def test_models_whose_weights_fit_give_up_slots_and_stay_together(household):
    alone = plan("--profile", "coder")
    together, warnings = planned(*HOUSEHOLD)
    assert not warnings
    assert (alone["slots"], together["coder"]["ctx_per_slot"]) == (4, alone["ctx_per_slot"])
    assert 1 < together["coder"]["slots"] < 4
    said = next(each for each in together["coder"]["warnings"] if each["id"] == "sized-together")
    assert f"gives up {4 - together['coder']['slots']} of its 4 slots" in said["message"]
    assert plan("--profile", "editor")["memory"]["total_bytes"] < 8 * GIB


def test_what_the_user_set_stays_and_the_others_give_more(household):
    household(coder="parallel: 4\nctx_per_slot: 64k\npark_ram: 8G", editor="")
    together, warnings = planned(*HOUSEHOLD)
    coder = together["coder"]
    assert (coder["slots"], coder["ctx_per_slot"], coder["memory"]["prompt_cache_bytes"]) == (
        4,
        65536,
        8 * GIB,
    )
    assert (warnings, together["editor"]["slots"], "sized-together" in warned(coder)) == (set(), 1, False)


def test_models_that_must_swap_anyway_keep_their_sizes_beside_their_helpers(household, home):
    write_profile(home, "other", "extends: big\nctx_per_slot: 60k")
    together, warnings = planned("big", "other", "editor")
    assert (warnings, together["big"]["slots"], together["other"]["slots"]) == ({"will-swap"}, 4, 4)


def test_a_model_that_can_never_load_beside_a_kept_one_is_said_at_once(household, home):
    write_profile(home, "kept", "extends: big\nkeep_loaded: true")
    assert "keep_loaded never lets kept leave" in refusal(3, "--profile", "kept", "--profile", "big")
    served = [each["name"] for each in plan("--all")["plans"]]
    assert ("big" in served, "kept" in served, "coder" in served) == (False, True, True)


def test_a_model_that_is_left_out_does_not_keep_the_others_from_staying_together(household):
    found = plan("--all", "--memory-budget", "50G")
    assert ([each["name"] for each in found["plans"]], warned(found)) == (["coder", "editor"], set())


def test_an_idle_card_gives_slots_unless_another_chat_model_is_served(home, sysroot, tmp_path):
    machines.machine(sysroot, 62, *[("7900xtx", 24, 31)] * 2)
    file = hollow_model.write(tmp_path / "coder.gguf", CODER, Type.Q4_K)
    alone = plan_for(hollow_model.facts(CODER, Type.Q4_K), cards(24, 24))
    assert (alone.limits.slots, alone.placement.gpus, alone.placement.expert_layers_in_ram) == (4, 2, 0)
    for name in "ab":
        write_profile(home, name, f"model: {file}\ndevice: vulkan\nctx_per_slot: 32k")
    together, warnings = planned("a", "b")
    assert sorted(value(each, "--device") for each in together.values()) == ["Vulkan0", "Vulkan1"]
    assert "will-swap" not in warnings


def test_a_pool_is_taken_and_a_smaller_cache_type_is_named_before_many_experts_go_to_ram():
    coder = hollow_model.facts(CODER, Type.Q4_K)
    pooled = plan_for(coder, cards(16, 16), parallel=4)
    assert (pooled.limits.shares_a_pool, pooled.limits.longest_context) == (True, 131072)
    assert pooled.placement.expert_layers_in_ram <= 3 and value(pooled.argv, "-ctk") is None
    for asked in ({"ctx_per_slot": 65536}, {"args": "--no-kv-unified"}):
        kept = plan_for(coder, cards(16, 16), parallel=4, **asked)
        assert not kept.limits.shares_a_pool and kept.placement.expert_layers_in_ram > 24
        assert "--cache-type q8_0" in next(
            each.hint for each in kept.warnings if each.id == "cache-crowds-experts"
        )


def test_the_kernels_limit_is_named_where_it_costs_slots(sysroot, tmp_path):
    file = hollow_model.write(tmp_path / "big.gguf", shapes.gpt_oss(), Type.MXFP4)
    machines.machine(sysroot, 125, ("halo", 0.5, 62.5))
    found = plan(file, "--device", "vulkan")
    said = next(each for each in found["warnings"] if each["id"] == "gtt-limit")
    assert f"only {found['slots']} of 4 slots fit" in said["message"] and "pages_limit" in said["hint"]


def test_the_engines_own_prompt_cache_becomes_parking_once_there_are_keys(tiny, monkeypatch):
    assert value(plan(tiny, "--device", "cpu", "--cache-ram", "1G"), "--cache-ram") == "1024"
    monkeypatch.setenv("ONEBIT_API_KEY", "secret")
    found = plan(tiny, "--device", "cpu", "--", "--cache-ram", "1024")
    assert (value(found, "--cache-ram"), found["memory"]["prompt_cache_bytes"]) == ("0", GIB)


def test_a_base_model_with_tokens_to_fill_in_is_an_editors(tmp_path):
    tokens = {"tokenizer.ggml.tokens": ["a", "<|fim_prefix|>"]}
    purposes = [
        plan(headers.model(tmp_path / f"{name}.gguf", general=general), "--device", "cpu")["purpose"]
        for name, general in (("a", tokens), ("b", tokens | {"tokenizer.chat_template": "x"}), ("c", {}))
    ]
    assert purposes == ["editor", "general", "general"]


_MODELS = [
    hollow_model.facts(each) for each in (shapes.qwen3(12), shapes.delta_net(16), shapes.sliding_window(12))
]
_ASKED = st.fixed_dictionaries(
    {},
    optional={
        "parallel": st.integers(1, 4),
        "ctx_per_slot": st.sampled_from([4096, 32768]),
        "park_ram": st.sampled_from([0, 1024]),
        "purpose": st.sampled_from(["agent", "chat", "editor"]),
    },
)


class Machine:
    """Plans each model from its facts, and counts how often."""

    def __init__(self, ram, gpus):
        self.ram, self.gpus, self.plans_made = ram, gpus, 0

    def alone(self, at, asked):
        facts = facts_for(_MODELS[at % len(_MODELS)], self.gpus, self.ram, **asked)
        return self.plan(replace(facts.stack.over(derived("test"), alias=(str(at),)), profile=str(at)))

    def plan(self, stack):
        self.plans_made += 1
        facts = facts_for(_MODELS[int(stack.profile) % len(_MODELS)], self.gpus, self.ram)
        return planner.plan(replace(facts, stack=stack))


def fit(plans):
    return fit_together([each.memory.demand for each in plans], plans[0].ram_total, None)


@settings(max_examples=60)
@given(st.lists(_ASKED, min_size=2, max_size=3), st.integers(8, 40), st.sampled_from([(), (8,), (16,)]))
def test_a_set_fits_whenever_its_least_sizes_do_and_loses_only_what_onebit_chose(all_asked, ram, sizes):
    machine = Machine(ram, cards(*sizes))
    try:
        alone = [machine.alone(at, asked) for at, asked in enumerate(all_asked)]
    except RefusedError:
        return
    together, least = size_together(alone, machine.plan, None), []
    for at, (asked, was, now) in enumerate(zip(all_asked, alone, together, strict=True)):
        floor = min(NEEDED_CONTEXT[was.purpose], was.limits.ctx_per_slot)
        least.append(machine.alone(at, {"parallel": 1, "park_ram": 0, "ctx_per_slot": floor} | asked))
        sizes_now = {
            "parallel": now.limits.slots,
            "ctx_per_slot": now.limits.ctx_per_slot,
            "purpose": now.purpose,
        }
        assert asked.items() <= (sizes_now | {"park_ram": now.parking.memory_bytes >> 20}).items()
        assert now.memory.fits and now.limits.slots <= was.limits.slots
        assert floor <= now.limits.ctx_per_slot <= was.limits.ctx_per_slot
        assert now.limits == was.limits or "sized-together" in [each.id for each in now.warnings]
    assert fit(together) or not fit(least)
    assert size_together(alone, machine.plan, None) == together


def test_more_memory_never_gives_a_set_less():
    def worth(ram):
        machine = Machine(ram, ())
        plans = size_together([machine.alone(at, {}) for at in (0, 3, 6)], machine.plan, None)
        return fit(plans), fit(plans) and sum(each.limits.ctx_per_slot for each in plans)

    worths = [worth(ram) for ram in range(8, 48, 2)]
    assert worths == sorted(worths) and len(set(worths)) > 2


@pytest.mark.parametrize("gib_each", [0.5, 3, 40])
def test_four_hundred_profiles_take_no_more_work_each_than_a_hundred(gib_each):
    def work_each(count):
        machine = Machine(count * gib_each + 16, ())
        alone = [
            machine.alone(at, {"keep_loaded": at == 0, "purpose": ("chat", "editor")[at % 2]})
            for at in range(count)
        ]
        with patch.object(sizing_together, "fill_pools", wraps=sizing_together.fill_pools) as summing:
            size_together(alone, machine.plan, None)
        return machine.plans_made / count, summing.call_count / count

    assert all(many <= 1.5 * few for many, few in zip(work_each(400), work_each(100), strict=True))
