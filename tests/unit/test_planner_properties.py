"""What holds for every plan, whatever the layers say."""

from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from onebit.config.devices import device_profile
from onebit.config.layers import Layer, Stack, derived
from onebit.engines.llama.planning import planner
from onebit.engines.llama.planning.facts import EngineFacts, Facts
from onebit.errors import OnebitError
from onebit.host.machine import Machine
from onebit.models.facts import ModelFacts
from onebit.models.gguf import Tensor
from onebit.plan.environment import applied
from onebit.plan.pools import Accelerator
from tests.support.planning import value

DISPATCH = "GGML_HRX_DISABLE_DISPATCH"
_ARGS = [
    "-np 1",
    "-np 3",
    "--parallel=8",
    "-np -1",
    "-kvu",
    "-no-kvu",
    "--no_kv_unified",
    "-c 4096",
    "--ctx_size=0",
    "-ub 64",
]
_LISTS = st.text("a, qwen.ti", max_size=8) | st.just("qwen.attention")
_ENVS = st.fixed_dictionaries(
    {},
    optional={
        DISPATCH: _LISTS,
        "LLAMA_ARG_N_PARALLEL": st.sampled_from("14"),
        "LLAMA_ARG_KV_UNIFIED": st.sampled_from("01"),
    },
)
_LAYERS = st.fixed_dictionaries(
    {},
    optional={
        "parallel": st.integers(1, 16),
        "ctx_per_slot": st.integers(1, 70000),
        "args": st.lists(st.sampled_from(_ARGS), max_size=3).map(lambda each: tuple(" ".join(each).split())),
        "env": _ENVS,
        "unset_env": st.just((DISPATCH,)),
    },
)


@given(
    st.sampled_from(["hrx", "hrx", "vulkan", "hip", "cpu"]),
    st.sampled_from([None, "hrx", "upstream"]),
    st.lists(_LAYERS, max_size=3),
    _ENVS,
    st.integers(1, 40),
)
def test_the_planners_invariants(device, family, layers, inherited, gib):
    keys = {
        "block_count": 32,
        "context_length": 131072,
        "embedding_length": 4096,
        "attention.head_count": 32,
        "attention.head_count_kv": 8,
    }
    metadata = {"general.architecture": "llama", **{f"llama.{key}": each for key, each in keys.items()}}
    model = ModelFacts((Path("/m.gguf"),), metadata, (Tensor("blk.0.w", "F16", gib << 30),))
    stack = Stack(tuple(Layer(derived(str(at)), each) for at, each in enumerate(layers)))
    gpus = () if device == "cpu" else (Accelerator("X0", "", 48 << 30),)
    engine = EngineFacts(Path("/e"), family=family)
    facts = Facts(
        "m", stack, device_profile(device), "", engine, Machine(64 << 30), model, gpus, inherited=inherited
    )
    try:
        found = planner.plan(facts)
    except OnebitError as error:
        assert "does not fit" in error.message
        return
    env = applied(found.env, inherited)
    assert found == planner.plan(facts)
    assert found.memory.fits
    assert int(value(found.argv, "-np", "--parallel")) == found.limits.slots
    assert found.limits.slots * found.limits.ctx_per_slot <= found.limits.ctx_size
    assert value(found.argv, "--device")
    assert value(found.argv, "-c", "--ctx-size")
    assert not [name for name in env if name.startswith("LLAMA_ARG_")]
    layout = [word for word in found.argv if "kvu" in word or "unified" in word]
    assert len(layout) == 1
    if device == "hrx" and found.limits.slots > 1:
        assert layout == ["-kvu"]
        assert env[DISPATCH].split(",").count("qwen.attention") == 1
        assert all(entry and entry == entry.strip() for entry in env[DISPATCH].split(","))
