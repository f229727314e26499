"""What the estimate counts where, by the pinned engine's own rules."""

import pytest

from onebit.config.layers import Layer, Stack, derived
from onebit.engines.llama.planning.flags import flags_of
from onebit.engines.llama.planning.memory import Estimator
from onebit.engines.registry import make_plan
from onebit.plan.pools import Accelerator
from scripts import check_memory, hollow_model, shapes
from scripts.hollow_model import Type
from tests.support import headers, machines
from tests.support.planning import facts_for, plan, plan_for, refusal, value

MIB, GIB = 1 << 20, 1 << 30
CARDS = [Accelerator(f"Vulkan{at}", "", 32 * GIB) for at in range(2)]
HALO = [Accelerator("Vulkan0", "", GIB // 2, 120 * GIB)]
MOE = hollow_model.facts(shapes.mixture_of_experts(), Type.Q4_K)
HYBRID = hollow_model.facts(shapes.delta_net())
GEMMA = hollow_model.facts(shapes.sliding_window())
FLASH_NEXT = hollow_model.facts(shapes.flash_next(), Type.Q4_K)


def on_devices(found):
    return [size for _, size in found.memory.demand.devices]


@pytest.mark.parametrize("model", [HYBRID, GEMMA])
def test_the_engine_is_held_to_the_checkpoints_that_are_counted(model):
    def kept(**settings):
        found = plan_for(model, CARDS[:1], parallel=2, **settings)
        count = int(value(found.argv, "--ctx-checkpoints"))
        assert found.memory.checkpoints == 2 * count * found.parking.fixed_bytes > 0
        return count

    assert kept(ctx_per_slot=16384) == 4
    assert kept() == 8
    assert kept(ram=4) == 4
    assert kept(args="--ctx-checkpoints 20") == 20


def test_a_model_that_can_rewind_keeps_no_checkpoints():
    found = plan_for(MOE, CARDS)
    assert (value(found.argv, "--ctx-checkpoints"), found.memory.checkpoints) == (None, 0)
    assert plan_for(GEMMA, CARDS, args="--swa-full").parking.fixed_bytes == 0


@pytest.mark.parametrize(
    ("kind", "width", "ubatch"),
    [
        ("gemma3", 2560, None),
        ("qwen3vl_merger", 2560, None),
        ("gemma4v", 2560, None),
        ("gemma4v", 5376, "1280"),
    ],
)
def test_only_an_image_that_is_attended_to_whole_widens_the_micro_batch(kind, width, ubatch):
    projector = hollow_model.facts(shapes.projector(kind, width), Type.F16)
    assert value(plan_for(GEMMA, CARDS, projector=projector).argv, "-ub") == ubatch


def test_a_micro_batch_too_small_for_an_image_is_warned_of():
    projector = hollow_model.facts(shapes.projector("gemma3"), Type.F16)
    assert [each.id for each in plan_for(GEMMA, projector=projector, ubatch_size=64).warnings] == [
        "image-over-ubatch"
    ]


def test_logits_are_counted_for_the_slots_and_not_for_a_whole_micro_batch():
    assert plan_for(GEMMA, CARDS, ctx_size=4096, ubatch_size=2048).memory.parts["compute"] < 600 * MIB


@pytest.mark.parametrize(
    ("passed", "paged"),
    [
        ("", True),
        ("--load-mode none", True),
        ("--lazy-mode auto", False),
        ("--lazy-mode auto --load-mode mmap", True),
        ("--lazy-mode off", False),
    ],
)
def test_a_lookup_table_on_an_integrated_gpu_is_read_lazily_or_counted(passed, paged):
    found = plan_for(FLASH_NEXT, HALO, ram=125, args=passed, ctx_size=4096)
    assert (found.memory.paged > 27 * GIB) is paged
    assert found.memory.paged + found.memory.parts["weights"] == FLASH_NEXT.size
    assert value(found.argv, "--lazy-mode") == (passed.split()[1] if "lazy" in passed else "on")


@pytest.mark.parametrize(
    ("make", "vulkan", "hip"),
    [
        (lambda root: machines.machine(root, 94, ("halo", 32, 47)), 78.5, 47),
        (machines.strix_halo_carved, 111, 95.5),
    ],
)
def test_hip_on_an_apu_has_the_larger_of_carve_out_and_gtt(tiny, sysroot, make, vulkan, hip):
    make(sysroot)
    for device, expected in (("vulkan", vulkan), ("hip", hip)):
        pools = plan(tiny, "--device", device)["memory"]["pools"][:-1]
        assert sum(each["capacity_bytes"] for each in pools) == expected * GIB


def test_the_first_override_that_matches_places_a_tensor():
    def placed(overrides):
        return on_devices(plan_for(MOE, CARDS, ctx_size=4096, args=f"-ts 1,1 -ot {overrides}"))

    one_layer = sum(
        each.size for each in MOE.tensors if each.name.startswith("blk.0.") and "exps" in each.name
    )
    first, second = placed("exps=CPU")
    assert placed(r"blk\.0\.ffn_.*_exps=Vulkan1,exps=CPU") == [first, second + one_layer]
    assert placed(r"exps=CPU,blk\.0\.ffn_.*_exps=Vulkan1") == [first, second]


def test_the_expert_cache_is_shared_out_like_the_layers():
    without, cached = (
        on_devices(plan_for(MOE, CARDS, ctx_size=4096, args=f"-ts 3,1 -cmoe --moe-cache-mib {size}"))
        for size in (0, 4900)
    )
    assert [(b - a) // MIB for a, b in zip(without, cached, strict=True)] == [3700, 1200]


def test_a_table_in_a_further_shard_is_counted(tmp_path, tiny, sysroot):
    machines.strix_halo(sysroot)
    table = [("per_layer_token_embd.weight", (1024, 3 << 20), headers.F16)]
    shard = headers.write(tmp_path / "ple.gguf", "qwen3", {}, table)
    assert plan(tiny, "--", "--ple", shard)["memory"]["paged_bytes"] == 6 * GIB
    assert plan(tiny, "--", "--ple", shard, "--lazy-mode", "off")["memory"]["weights_bytes"] > 6 * GIB
    assert "no such file" in refusal(2, tiny, "--", "--ple", tmp_path / "missing.gguf")


def test_nemotron_hs_feed_forward_layers_keep_nothing():
    parts = plan_for(hollow_model.facts(shapes.nemotron_h()), ctx_size=4096).memory.parts
    attending, recurrent = 4, 27
    assert parts["kv"] == attending * 4096 * 8 * 256 * 2
    assert parts["state"] == recurrent * (3 * 12288 + 128 * 10240) * 4


@pytest.mark.parametrize(
    ("passed", "holder"),
    [("", 0), ("--mmproj-device Vulkan1", 1), ("--mmproj-device none", None), ("--no-mmproj-offload", None)],
)
def test_the_projector_is_on_the_first_device_unless_told(passed, holder):
    projector = hollow_model.facts(shapes.projector("gemma3"), Type.F16)
    without, with_it = (
        on_devices(plan_for(GEMMA, CARDS, ctx_size=4096, args=f"-ts 1,1 {passed}", projector=each))
        for each in (None, projector)
    )
    assert [b - a > projector.size for a, b in zip(without, with_it, strict=True)] == [
        holder == 0,
        holder == 1,
    ]


def test_a_draft_runs_beside_its_targets_output_layer():
    target, draft = (hollow_model.facts(each) for each in (shapes.qwen3(), shapes.qwen3(28, 1024, 3072, 16)))
    found = plan_for(target, CARDS, draft=draft, args="-ts 1,1", ctx_size=4096)
    alone = plan_for(target, CARDS, args="-ts 1,1", ctx_size=4096)
    assert value(found.argv, "--spec-draft-device") == "Vulkan1"
    assert [a - b > draft.size for a, b in zip(on_devices(found), on_devices(alone), strict=True)] == [
        False,
        True,
    ]


def test_a_saved_sequence_has_a_fixed_part_and_a_part_for_each_token():
    flags = flags_of(["", "-c", "65536", "--ctx-checkpoints", "4"])
    saved = Estimator(facts_for(HYBRID), flags).saved_state(flags)
    assert (saved.token_bytes, saved.fixed_bytes // MIB) == (8 * 4 * 512 * 2, 50)
    assert saved.checkpoint_bytes == 4 * saved.fixed_bytes


@pytest.mark.parametrize(("seconds", "expected"), [("8", 8), ("-1", 0)])
def test_the_engines_sleep_becomes_idle_unload(tiny, seconds, expected):
    given = {"model": str(tiny), "device": "cpu", "args": ("--sleep-idle-seconds", seconds)}
    found = make_plan(
        Stack((Layer(derived("config"), {"idle_unload": 60.0}), Layer(derived("test"), given))), strict=False
    )
    assert found.settings.idle_unload == expected
    assert "--sleep-idle-seconds" not in found.argv


# MiB on the GPU and on the host, from `python -m scripts.check_memory --device vulkan` on an H100 or H200.
PEAKS_ON_A_GPU = {
    "plain": (8883, 814),
    "moe-experts-in-ram": (14415, 5685),
    "mla": (10236, 674),
    "hybrid": (5679, 1391),
    "hybrid-mtp": (6252, 1467),
    "qwen4exp": (9928, 1428),
    "draft": (13128, 837),
    "gemma3-projector": (6277, 1947),
    "qwen-projector": (7177, 1534),
}


@pytest.mark.parametrize("name", PEAKS_ON_A_GPU)
def test_plans_cover_the_peaks_measured_on_a_gpu(name):
    case, (gpu, host) = check_memory.cases()[name], PEAKS_ON_A_GPU[name]
    found = plan_for(
        hollow_model.facts(case.shape, case.kind),
        CARDS[:1],
        draft=case.draft and hollow_model.facts(case.draft),
        projector=case.projector and hollow_model.facts(case.projector, Type.F16),
        **{"parallel": 2, "ctx_per_slot": 16384, "park_ram": 0, **case.settings},
    )
    demand = found.memory.demand
    assert on_devices(found)[0] >= gpu * MIB
    assert demand.host >= host * MIB
    assert demand.total <= 1.1 * (gpu + host) * MIB
