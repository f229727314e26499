"""Context, slots and pools on machines read from sysfs."""

import re

import pytest

from onebit.host.machine import gfx_name
from tests.support import headers, machines
from tests.support.machines import GIB
from tests.support.planning import plan, refusal, warned


def pools(found):
    return {each["name"]: each["needed_bytes"] / GIB for each in found["memory"]["pools"]}


def test_gfx_steps_are_hex():
    assert gfx_name(90010) == "gfx90a"


def test_a_large_model_fills_the_pools_that_its_machine_has(tmp_path, monkeypatch):
    model = headers.model(tmp_path / "m.gguf", gib=60, layers=64)

    def on(root):
        monkeypatch.setenv("ONEBIT_SYSROOT", str(root))

    on(machines.strix_halo_carved(tmp_path / "a"))
    assert pools(plan(model))["VRAM"] > 60
    on(machines.strix_halo(tmp_path / "b"))
    found = pools(plan(model))
    assert found["host"] > found["GTT"] > 60
    on(machines.machine(tmp_path / "c", 32, ("r9700", 16, 16)))
    message = refusal(3, model)
    assert "weights 60.0 GiB + KV" in message
    assert re.search(
        r"Weights of up to \d\.\d GiB would fit with 32768 tokens: take a smaller model", message
    )
    assert "memory" in warned(plan(model, "--no-memory-check"))

    advice = refusal(3, smaller := headers.model(tmp_path / "n.gguf", gib=24, layers=64))
    assert plan(smaller, *re.search(r"fits with (--gpu-layers \d+)", advice)[1].split())["memory"]["fits"]


def test_gtt_is_never_added_to_ram(tmp_path, sysroot):
    machines.machine(sysroot, 62, ("halo", 0.5, 120))
    assert "host" in refusal(3, headers.model(tmp_path / "m.gguf", gib=70))


def test_a_misfit_names_the_largest_context_that_fits(tmp_path, sysroot):
    machines.r9700_beside_igpu(sysroot)
    model = headers.model(tmp_path / "m.gguf", gib=20, layers=64, keys={"context_length": 262144})
    largest = int(re.search(r"fits is -c (\d+)", refusal(3, model, "-c", "256k"))[1])
    assert plan(model, "-c", largest)["ctx_per_slot"] == largest
    refusal(3, model, "-c", largest + 256)
    assert (plan(model)["slots"], plan(model)["ctx_per_slot"]) == (1, largest - 4096)  # 1 GiB is left spare.


@pytest.mark.parametrize(
    ("options", "slots", "each"),
    [
        ("", 4, 65536),
        ("-c 8k", 1, 8192),
        ("-c 8k -np 4", 4, 2048),
        ("--ctx-per-slot 1000", 4, 1024),
        ("-np 2", 2, 65536),
        ("--device hrx", 1, 32768),
        ("--device hrx -np 4", 4, 8192),
    ],
)
def test_default_sizes_ignore_free_memory(tmp_path, sysroot, options, slots, each):
    machines.set_memory(machines.strix_halo(sysroot), 125, available=1)
    found = plan(headers.model(tmp_path / "m.gguf", keys={"context_length": 262144}), *options.split())
    assert (found["slots"], found["ctx_per_slot"]) == (slots, each)


def test_kv_of_qwen3_0_6b(tmp_path):
    assert (
        plan(headers.model(tmp_path / "m.gguf", layers=28), "-c", "4096")["memory"]["kv_bytes"] == 448 << 20
    )


def test_the_two_slot_field_setup_is_admitted_on_its_own_machine(tmp_path, sysroot):
    machines.strix_halo(sysroot)
    keys = {
        "context_length": 262144,
        "embedding_length": 2560,
        "attention.head_count_kv": 2,
        "vocab_size": 248320,
    }
    keys |= {"attention.key_length": 256, "attention.value_length": 256, "attention.indexer.key_length": 128}
    keys |= {"ssm.conv_kernel": 4, "ssm.inner_size": 6144, "ssm.state_size": 128, "ssm.group_count": 16}
    paths = [tmp_path / f"flash-0000{at}-of-00004.gguf" for at in range(1, 5)]
    headers.model(paths[0], "qwen4exp", gib=76.9, layers=48, keys=keys)
    for at, path in enumerate(paths[1:]):
        table = [("per_layer_token_embd.weight", (1024, int(26.8 * GIB / 2048)), headers.F16)]
        headers.write(path, "qwen4exp", {}, [] if at else table)
    found = plan(paths[0], "--profile", "flash-next-vulkan-dual")
    assert (found["slots"], found["ctx_per_slot"], round(found["memory"]["paged_bytes"] / GIB)) == (
        2,
        262144,
        27,
    )
    assert 62 < pools(found)["GTT"] < 78
    assert "unknown-architecture" not in warned(found)


def test_tensors_kept_on_the_cpu_move_pools(tmp_path, sysroot):
    machines.r9700_beside_igpu(sysroot)
    experts = [(f"blk.{at}.ffn_up_exps.weight", (1024, 1 << 20), headers.F16) for at in range(8)]
    model = headers.model(tmp_path / "m.gguf", tensors=experts)
    whole = pools(plan(model, "-c", "1k"))["VRAM"]
    for passed, moved in (
        ("-cmoe", 16),
        ("-ncmoe 3", 6),
        (r"-ot blk\.[01]\.ffn_up_exps=CPU", 4),
        ("-ngl 5", 8),
    ):
        assert whole - pools(plan(model, "-c", "1k", "--", "--no-op-offload", *passed.split()))[
            "VRAM"
        ] == pytest.approx(moved, abs=0.1)
