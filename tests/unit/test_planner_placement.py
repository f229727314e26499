"""Where a model goes: one GPU, several, experts in RAM; and what the user's own flags make of that."""

import re
from dataclasses import replace

import pytest

from onebit.bench.tune.space import neighbouring_placements
from onebit.cli.main import run
from onebit.engines.llama.planning import planner
from onebit.errors import RefusedError, UsageError
from onebit.plan.pools import Accelerator
from scripts import hollow_model, placement_table, shapes
from scripts.hollow_model import Type
from tests.support import machines
from tests.support.planning import call, facts_for, plan, plan_for, refusal, value, warned, write_profile

GIB = 1 << 30
DENSE_21 = hollow_model.facts(shapes.delta_net_27b(), Type.Q6_K)
DENSE_14 = hollow_model.facts(shapes.delta_net_27b(), Type.Q4_K)
SMALL = hollow_model.facts(shapes.sliding_window())
MOE_30B = hollow_model.facts(shapes.mixture_of_experts(), Type.Q4_K)
MOE_120B = hollow_model.facts(shapes.gpt_oss(), Type.MXFP4)


def cards(*sizes):
    return [Accelerator(f"Vulkan{at}", f"card {at}", int(size * GIB)) for at, size in enumerate(sizes)]


def ids(found):
    return {each.id for each in found.warnings}


@pytest.fixture
def files(tmp_path):
    shapes_by_name = {
        "small": (shapes.sliding_window(), Type.Q8_0),
        "dense": (shapes.delta_net_27b(), Type.Q6_K),
        "medium": (shapes.delta_net(), Type.F16),
        "70b": (shapes.llama_70b(), Type.Q8_0),
        "120b moe": (shapes.gpt_oss(), Type.MXFP4),
    }
    return lambda name: hollow_model.write(tmp_path / f"{name}.gguf", *shapes_by_name[name])


@pytest.mark.parametrize("model", [DENSE_21, DENSE_14])
def test_a_model_too_large_for_one_card_uses_both(model):
    found = plan_for(model, cards(16, 16))
    assert (value(found.argv, "--device"), found.limits.ctx_per_slot) == ("Vulkan0,Vulkan1", 65536)
    assert value(found.argv, "-ts") == ",".join(map(str, found.placement.split))
    assert (found.placement.summary, ids(found)) == ("2 GPUs", set())


def test_no_more_cards_are_used_than_the_context_and_the_slots_need():
    assert value(plan_for(SMALL, cards(16, 16)).argv, "--device") == "Vulkan0"
    assert value(plan_for(DENSE_21, cards(16, 16, 16), parallel=1).argv, "--device") == "Vulkan0,Vulkan1"


def test_unequal_cards_are_about_equally_full():
    first, second, _ = plan_for(DENSE_21, cards(24, 8)).memory.pools
    assert first.needed_bytes / first.capacity_bytes == pytest.approx(
        second.needed_bytes / second.capacity_bytes, abs=0.08
    )


@pytest.mark.parametrize("model", [MOE_30B, MOE_120B])
def test_the_fewest_expert_layers_go_to_ram_and_the_plan_says_so(model):
    found = plan_for(model, cards(16), ram=62)
    in_ram = int(value(found.argv, "--n-cpu-moe"))
    assert (found.limits.ctx_per_slot, value(found.argv, "-ngl")) == (65536, "99")
    assert f"experts of {in_ram}/{model.layers} layers in RAM" in found.placement.summary
    assert re.search(r"reads \d+% of the weights", found.placement.cost)
    card = found.memory.pools[0]
    one_layer = sum(each.size for each in model.tensors if re.match(r"blk\.0\.ffn_\w+_exps", each.name))
    assert GIB <= card.capacity_bytes - card.needed_bytes < GIB + one_layer


def test_a_second_card_comes_before_experts_in_ram():
    assert plan_for(MOE_30B, cards(16, 16)).placement.summary == "2 GPUs"
    one, two = (plan_for(MOE_120B, gpus, ram=62).placement for gpus in (cards(16), cards(16, 16)))
    assert 0 < two.expert_layers_in_ram < one.expert_layers_in_ram


def test_context_is_given_up_last_and_with_a_warning():
    found = plan_for(DENSE_14, cards(16))
    assert found.placement.summary == "1 GPU"
    assert found.limits.ctx_per_slot < 32768
    hint = next(each.hint for each in found.warnings if each.id == "small-context")
    layers = re.search(r"--gpu-layers (\d+)", hint)[1]
    assert plan_for(DENSE_14, cards(16), gpu_layers=layers).limits.ctx_per_slot >= 32768
    assert "small-context" not in ids(plan_for(DENSE_14, cards(16), ctx_size=4096))


def test_dense_layers_never_go_to_the_cpu_unasked():
    with pytest.raises(RefusedError) as refused:
        plan_for(DENSE_21, cards(16))
    assert "-c 2048" not in refused.value.hint
    assert refused.value.hint.index("smaller quant") < refused.value.hint.index("--gpu-layers")


def test_each_way_out_of_a_refusal_works():
    model = hollow_model.facts(shapes.qwen3())
    with pytest.raises(RefusedError) as refused:
        plan_for(model, cards(16), parallel=4, ctx_size=131072)
    ways = refused.value.hint
    slots, total = map(int, re.search(r"--parallel (\d+) -c (\d+)", ways).groups())
    changes = [
        {"cache_type": re.search(r"--cache-type (\w+)", ways)[1]},
        {"parallel": slots, "ctx_size": total},
        {"ctx_size": int(re.search(r"fits is -c (\d+)", ways)[1])},
        {"gpu_layers": re.search(r"--gpu-layers (\d+)", ways)[1]},
    ]
    for change in changes:
        assert plan_for(model, cards(16), **{"parallel": 4, "ctx_size": 131072} | change).memory.fits


def test_the_users_own_placing_is_kept_and_named_in_a_refusal(sysroot, files):
    assert value(plan_for(MOE_30B, cards(16), args="-ncmoe 40").argv, "-ncmoe", "--n-cpu-moe") == "40"
    with pytest.raises(RefusedError) as refused:
        plan_for(MOE_30B, cards(16), args="-ncmoe 0")
    assert "Leave out -ncmoe" in refused.value.hint
    machines.two_radeons(sysroot)
    assert "--gpu all" in refusal(3, files("dense"), "--gpu", "c1:00.0")


@pytest.mark.parametrize(
    ("gpu", "devices"),
    [
        ("all", "Vulkan1,Vulkan2"),
        ("ALL", "Vulkan1,Vulkan2"),
        ("c3:00.0, c2:00.0", "Vulkan2,Vulkan1"),
        ("vulkan1,raphael", "Vulkan1,Vulkan0"),
        ("2,1", "Vulkan2,Vulkan1"),
        ("0", "Vulkan0"),
    ],
)
def test_gpu_takes_all_or_a_list(sysroot, files, gpu, devices):
    machines.machine(sysroot, 62, ("raphael", 0.5, 31), ("9070xt", 16, 31), ("9070xt", 16, 31))
    found = plan(files("small"), "--gpu", gpu)
    assert value(found, "--device") == devices
    assert all(found["placement"]["split"])


@pytest.mark.parametrize(
    ("devices", "is_unknown"), [("Vulkan7", True), ("Vulkan1,ROCm0", True), ("Vulkan1,Vulkan0", False)]
)
def test_a_passed_device_that_the_plan_cannot_count_on_is_named(sysroot, files, devices, is_unknown):
    machines.two_radeons(sysroot)
    assert ("unknown-device" in warned(plan(files("small"), "--", "--device", devices))) == is_unknown


def test_a_carve_out_that_holds_nothing_is_not_shown(sysroot, files, capsys):
    machines.strix_halo(sysroot)
    assert run(["plan", str(files("small"))]) == 0
    assert "Pools    GTT " in capsys.readouterr().out


def test_a_profile_may_give_its_gpus_as_a_yaml_list(home, sysroot, files):
    machines.two_radeons(sysroot)
    write_profile(home, "a", f"model: {files('small')}\ngpu:\n  - c2:00.0\n  - c1:00.0")
    assert value(plan("--profile", "a"), "--device") == "Vulkan1,Vulkan0"


def test_a_gpus_number_is_not_looked_for_in_its_name(sysroot, files):
    machines.machine(sysroot, 62, ("9070xt", 16, 31), ("7900xtx", 24, 31))
    assert "No GPU here matches" in refusal(5, files("small"), "--gpu", "2")


def test_a_ryzens_gpu_is_never_added_unasked_but_a_strix_halo_is_a_choice(tmp_path, monkeypatch, files):
    monkeypatch.setenv(
        "ONEBIT_SYSROOT", str(machines.machine(tmp_path / "a", 62, ("raphael", 0.5, 31), ("9070xt", 16, 31)))
    )
    refusal(3, files("dense"))
    monkeypatch.setenv(
        "ONEBIT_SYSROOT", str(machines.machine(tmp_path / "b", 125, ("halo", 0.5, 120), ("9070xt", 16, 31)))
    )
    assert [value(plan(files(name)), "--device") for name in ("small", "dense")] == ["Vulkan1", "Vulkan0"]


@pytest.mark.parametrize("device", ["vulkan", "hip"])
def test_where_the_kernels_limit_on_gtt_is_all_that_is_short_the_plan_says_so(sysroot, files, device):
    machines.machine(sysroot, 120, ("halo", 0.5, 60))
    ways = refusal(3, files("70b"), "--device", device)
    assert ways.index("ttm.pages_limit=") < ways.index("smaller quant")
    held_back = plan(files("120b moe"), "--device", device)
    assert "gtt-limit" in warned(held_back) and "RAM" not in held_back["placement"]["cost"]

    pages = int(re.search(r"pages_limit=(\d+)", ways)[1])
    machines.put(sysroot / "sys/class/drm/card0/device/mem_info_gtt_total", pages * 4096)
    for name in ("70b", "120b moe"):
        found = plan(files(name), "--device", device)
        assert found["placement"]["summary"] == "1 GPU" and "gtt-limit" not in warned(found)


@pytest.mark.parametrize(
    ("gpu", "model", "passed", "unpinned"),
    [
        (("halo", 0.5, 50), "120b moe", "", True),
        (("halo", 0.5, 50), "70b", "-ngl 30", True),
        (("halo", 0.5, 50), "120b moe", "--load-mode mmap", False),
        (("halo", 0.5, 110), "120b moe", "", False),
        (("halo", 0.5, 110), "120b moe", "-ncmoe 2", True),
        (("halo", 0.5, 70), "70b", "-c 2048", True),
        (("9070xt", 16, 31), "120b moe", "", False),
        (("9070xt", 16, 31), "120b moe", "--no-mmap", True),
        (("9070xt", 16, 62), "120b moe", "--no-mmap", False),
    ],
)
def test_weights_in_ram_are_not_pinned_where_gtt_has_no_room_for_them(
    sysroot, files, gpu, model, passed, unpinned
):
    machines.machine(sysroot, 125, gpu)
    assert ("--no-host" in plan(files(model), "--", *passed.split())["argv"]) == unpinned


def test_hip_splits_only_over_cards_of_one_chip(sysroot, files):
    machines.machine(sysroot, 62, ("9070xt", 16, 31), ("7900xtx", 16, 31))
    assert "--gpu all, with an engine built for each" in refusal(3, files("dense"), "--device", "hip")
    assert value(plan(files("dense"), "--device", "vulkan"), "--device") == "Vulkan0,Vulkan1"


def test_a_tensor_split_is_followed_in_the_engines_order(sysroot, files):
    machines.machine(sysroot, 62, ("9070xt", 16, 31), ("r9700", 32, 31))
    found = plan(files("small"), "--", "-ts", "1,3")
    assert (value(found, "--device"), value(found, "-ts")) == ("Vulkan0,Vulkan1", "1,3")
    assert found["placement"]["split"] == [9, 26]
    assert "unused-shares" in warned(plan(files("small"), "--", "-ts", "1,1,1"))


@pytest.mark.parametrize("passed", ["-mg 1", "-mg 1 -sm none"])
def test_the_main_gpu_is_followed(passed):
    found = plan_for(SMALL, cards(16, 16), args=passed)
    assert [value(found.argv, name) for name in ("--device", "-mg", "-sm")] == [
        "Vulkan0,Vulkan1",
        "1",
        "none",
    ]
    assert [each.id for each in found.accelerators] == ["Vulkan1"]
    with pytest.raises(UsageError, match="names no device"):
        plan_for(SMALL, cards(16), args=passed)


@pytest.mark.parametrize(
    ("passed", "context"),
    [
        ("--fit on", 32768),
        ("--fit true", 32768),
        ("-ngl auto", 32768),
        ("--fit-ctx 8192", 8192),
        ("--fit-ctx 16k", 16384),
        ("--fit-ctx 100000", 100096),
    ],
)
def test_the_engines_own_fit_is_followed(passed, context):
    found = plan_for(DENSE_21, cards(16), args=passed)
    assert (value(found.argv, "-fit", "--fit"), found.limits.ctx_per_slot) == ("on", context)
    assert value(found.argv, "-ngl") in (None, "auto")
    assert found.placement.by_engine
    assert found.placement.layers_on_cpu > 0
    assert not {"-ts", "--n-cpu-moe"} & set(plan_for(MOE_120B, cards(16, 16), args=passed).argv)


@pytest.mark.parametrize("off", ["off", "0", "false", "disabled"])
def test_the_engines_fit_is_off_however_that_is_spelled(off):
    found = plan_for(MOE_30B, cards(16), args=f"--fit {off}")
    assert not found.placement.by_engine and value(found.argv, "--n-cpu-moe")


def test_two_models_get_a_card_each(home, sysroot, files):
    machines.two_radeons(sysroot)
    for name in "abc":
        write_profile(home, name, f"model: {files('medium')}")
    _, two = call("plan", "--profile", "a", "--profile", "b")
    assert [value(each, "--device") for each in two["plans"]] == ["Vulkan0", "Vulkan1"]
    assert not two["warnings"]
    _, three = call("plan", "--profile", "a", "--profile", "b", "--profile", "c")
    swaps = [each["message"] for each in three["warnings"] if each["id"] == "will-swap"]
    assert [each.partition(":")[0] for each in swaps] == ["a and c will have to swap"]


def test_spreading_leaves_the_large_card_to_the_model_that_needs_it(home, sysroot, files):
    machines.machine(sysroot, 62, ("r9700", 32, 31), ("9070xt", 16, 31))
    write_profile(home, "a", f"model: {files('small')}")
    write_profile(home, "b", f"model: {files('dense')}")
    _, found = call("plan", "--profile", "a", "--profile", "b")
    assert [value(each, "--device") for each in found["plans"]] == ["Vulkan1", "Vulkan0"]


def test_a_card_that_a_profile_names_is_kept(home, sysroot, files):
    machines.two_radeons(sysroot)
    write_profile(home, "a", f"model: {files('medium')}")
    write_profile(home, "b", f"model: {files('medium')}\ngpu: c1:00.0")
    _, found = call("plan", "--profile", "a", "--profile", "b")
    assert [value(each, "--device") for each in found["plans"]] == ["Vulkan1", "Vulkan0"]


def test_the_neighbours_of_a_placement_keep_its_sizes():
    found = plan_for(MOE_30B, cards(16))
    in_ram, changes = int(value(found.argv, "--n-cpu-moe")), list(neighbouring_placements(found))
    assert {(each["parallel"], each["ctx_size"]) for each in changes} == {(1, 65536)}
    assert plan_for(MOE_30B, cards(16), **changes[0]).placement.expert_layers_in_ram == in_ram - 1

    def neighbours(model, gpus):
        return [each.get("args") or each["gpu"] for each in neighbouring_placements(plan_for(model, gpus))]

    assert neighbours(SMALL, cards(16)) == []
    assert neighbours(SMALL, cards(16, 16)) == ["all", "Vulkan1"]
    first, second = plan_for(DENSE_21, cards(16, 16)).placement.split
    assert ("-ts", f"{first + 8},{second - 8}") in neighbours(DENSE_21, cards(16, 16))


def test_a_misfit_is_shown_as_evenly_spread_as_it_can_be():
    found = plan_for(MOE_120B, cards(16, 16), ram=62, args="-ncmoe 16", memory_check=False)
    first, second, _ = found.memory.pools
    assert "memory" in ids(found)
    assert abs(first.needed_bytes - second.needed_bytes) < 2 * GIB


def test_the_table_in_the_manual_is_the_planners():
    assert placement_table.table() in placement_table.PAGE.read_text()


def test_a_model_far_smaller_than_its_cards_is_still_split_evenly():
    tiny = hollow_model.facts(shapes.qwen3(30, 256, 512, 8))
    first, second = planner.plan(
        replace(facts_for(tiny, cards(96, 96), ctx_size=256), may_choose_gpus=False)
    ).memory.pools[:2]
    assert first.needed_bytes == pytest.approx(second.needed_bytes, abs=8 << 20)
