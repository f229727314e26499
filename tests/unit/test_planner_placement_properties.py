"""What holds for every placement."""

from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from onebit.engines.llama.planning.flags import flags_of, parse
from onebit.engines.llama.planning.memory import Estimator
from onebit.errors import RefusedError
from onebit.plan.pools import Accelerator
from scripts import hollow_model, shapes
from tests.support.planning import facts_for, plan_for

GIB = 1 << 30
MODELS = {
    "plain": hollow_model.facts(shapes.qwen3(12, 5120, 25600)),
    "window": hollow_model.facts(shapes.sliding_window(12)),
    "moe": hollow_model.facts(shapes.mixture_of_experts(16)),
    "mla": hollow_model.facts(shapes.latent_attention(10)),
    "hybrid": hollow_model.facts(shapes.delta_net(16, 5120, 17408)),
    "large moe": hollow_model.facts(shapes.gpt_oss(8)),
}
_MODELS = st.sampled_from(list(MODELS))
_CARDS = st.lists(st.integers(8, 64).map(lambda quarters: quarters / 4), min_size=1, max_size=3)
_RAM = st.integers(4, 48)
_SIZES = st.fixed_dictionaries(
    {},
    optional={
        "parallel": st.integers(1, 4),
        "ctx_size": st.sampled_from([4096, 32768, 98304]),
        "cache_type": st.just("q8_0"),
    },
)
_PLACING = st.lists(
    st.sampled_from(
        [
            "-ts 2,1",
            "-ncmoe 3",
            "-cmoe",
            "-ngl 7",
            "-ngl 99",
            "-nkvo",
            "-mg 0",
            "-ub 1024",
            r"-ot blk\.1\.=CPU",
        ]
    ),
    max_size=2,
    unique_by=lambda each: each.split()[0],
).map(" ".join)


def cards(sizes):
    return [
        Accelerator(f"Vulkan{at}", "", int(size * GIB)) for at, size in enumerate(sorted(sizes, reverse=True))
    ]


def planned(name, gpus, **more):
    try:
        return plan_for(MODELS[name], gpus, **more)
    except RefusedError as error:
        assert "does not fit" in error.message
        return None


@settings(max_examples=80)
@given(_MODELS, _CARDS | st.none(), _RAM, _SIZES, _PLACING)
def test_a_plan_fits_its_pools_and_keeps_what_the_user_set(name, sizes, ram, asked, placing):
    gpus = cards(sizes) if sizes else [Accelerator("Vulkan0", "", 2 * GIB, ram * GIB // 2)]
    if not (found := planned(name, gpus, ram=ram, args=placing, **asked)):
        return
    assert all(pool.needed_bytes <= pool.capacity_bytes for pool in found.memory.pools)
    flags = flags_of(found.argv)
    for each in parse(placing.split(), "", None):
        assert (flags.get(each.key).values, flags.get(each.key).on) == (each.values, each.on)
    stated = {
        "parallel": found.limits.slots,
        "ctx_size": flags.number("-c", 0),
        "cache_type": flags.text("-ctk"),
    }
    assert asked.items() <= stated.items()
    assert not found.placement.layers_on_cpu or "-ngl 7" in placing

    # The command line alone, read as the engine reads it, gives the devices what the plan counted.
    named = [next(each for each in gpus if each.id == device) for device in flags.text("--device").split(",")]
    facts = replace(facts_for(MODELS[name], gpus, ram=ram), accelerators=tuple(named))
    assert Estimator(facts, flags).estimate(flags).demand.devices == found.memory.demand.devices


def worth(found):
    """In the order in which the planner gives things up."""
    if found is None:
        return (0,)
    return (
        found.limits.ctx_per_slot,
        -found.placement.expert_layers_in_ram,
        found.limits.slots,
        -found.placement.gpus,
    )


@settings(max_examples=80)
@given(
    _MODELS,
    _CARDS,
    _RAM,
    _SIZES,
    st.sampled_from(["a larger card", "another card", "more RAM"]),
    st.integers(1, 24),
)
def test_more_memory_never_gives_a_worse_plan(name, sizes, ram, asked, change, quarters):
    more = quarters / 4
    larger_sizes = {"a larger card": [sizes[0] + more, *sizes[1:]], "another card": [*sizes, 2 + more]}.get(
        change, sizes
    )
    before = planned(name, cards(sizes), ram=ram, **asked)
    after = planned(name, cards(larger_sizes), ram=ram + more if change == "more RAM" else ram, **asked)
    assert worth(after) >= worth(before)
