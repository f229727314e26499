"""GPUs from sysfs, `--device auto`, fitting into memory, and the doctor."""

import re
import socket
import time

import pytest

from onebit.host.machine import gfx_name, read_machine
from tests import headers, machines
from tests.cli import onebit, onebit_json
from tests.machines import GIB
from tests.planning import call, plan, refusal, value, warned
from tests.serving import serving, until
from tests.standin import HALO, behave, journal, standin

IGPU = "AMD Radeon Graphics (RADV RAPHAEL_MENDOCINO) (32256 MiB, 32000 MiB free)"
R9700 = "AMD Radeon AI PRO R9700 (RADV GFX1201) (32624 MiB, 32558 MiB free)"
LLVMPIPE = "llvmpipe (LLVM 19.1.7, 256 bits) (128000 MiB, 128000 MiB free)"


def pools(found):
    return {each["name"]: each["needed_bytes"] / GIB for each in found["memory"]["pools"]}


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (machines.strix_halo, [("gfx1151", True, 120)]),
        (lambda root: machines.strix_halo(root, pages_limit=16 << 20), [("gfx1151", True, 64)]),
        (machines.strix_halo_carved, [("gfx1151", True, 15.5)]),
        (machines.strix_point, [("gfx1150", True, 31)]),
        (machines.r9700_beside_igpu, [("gfx1201", False, 31), ("gfx1036", True, 31)]),
        (machines.no_gpu, []),
    ],
)
def test_gpus_are_read_and_survive_a_snapshot(tmp_path, sysroot, monkeypatch, make, expected):
    make(sysroot)
    found = read_machine()
    assert [(gpu.gfx, gpu.unified, gpu.gtt_total / GIB) for gpu in found.gpus] == expected
    call("doctor", "--snapshot", tmp_path / "copy")
    assert "not an empty folder" in refusal(2, "--snapshot", tmp_path / "copy", command="doctor")
    monkeypatch.setenv("ONEBIT_SYSROOT", str(tmp_path / "copy"))
    assert read_machine() == found
    assert not [path for path in (tmp_path / "copy").rglob("properties") if "unique_id" in path.read_text()]


def test_gfx_steps_are_hex():
    assert gfx_name(90010) == "gfx90a"


def test_p10_a_60_gib_model(tmp_path, monkeypatch):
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
    assert re.search(r"Weights of up to 1\d\.\d GiB would", message)
    assert "memory" in warned(plan(model, "--no-memory-check"))

    advice = refusal(3, smaller := headers.model(tmp_path / "n.gguf", gib=24, layers=64))
    assert plan(smaller, *re.search(r"fits with (--gpu-layers.*?)\. ", advice)[1].split())["memory"]["fits"]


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
    assert "unknown-architecture" in warned(found)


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
        assert whole - pools(plan(model, "-c", "1k", "--", *passed.split()))["VRAM"] == pytest.approx(
            moved, abs=0.1
        )


def test_auto_says_what_it_chose_and_why(tmp_path, tiny, sysroot):
    def auto(*devices):
        return plan(tiny, "--llama-server", standin(tmp_path / "e", devices=devices))

    machines.no_gpu(sysroot)
    assert "cpu-only" in warned(auto(f"Vulkan0: {LLVMPIPE}"))
    assert (
        value(auto(f"Vulkan0: {LLVMPIPE}", "Vulkan1: NVIDIA H100 (81559 MiB, 81000 MiB free)"), "--device")
        == "Vulkan1"
    )
    machines.r9700_beside_igpu(sysroot)
    found = auto(f"ROCm0: {IGPU}", f"ROCm1: {R9700}")
    assert (found["device"], value(found, "--device")) == ("hip", "ROCm1")
    assert "Not vulkan" in next(each["why"] for each in found["reasons"] if each["target"] == "--device")


def test_p11_a_gpu_device_never_runs_quietly_on_the_cpu(tmp_path, tiny, sysroot, engine):
    machines.strix_halo(sysroot)
    failed = onebit("serve", tiny, "--device", "vulkan", "--llama-server", engine, code=4).stderr
    assert "without the vulkan back end" in failed
    assert "onebit build --device vulkan" in failed
    (sysroot / "dev/dri/renderD128").chmod(0o444)
    for devices in ([], [HALO], [f"Vulkan0: {LLVMPIPE}"]):
        binary = standin(tmp_path / "e", devices=devices)
        failed = onebit("serve", tiny, "--device", "vulkan", "--llama-server", binary, code=4).stderr
        assert "/dev/dri/renderD128" in failed
        assert "usermod" in failed
    assert not journal(binary, "start")


@pytest.mark.parametrize(("gpu", "expected"), [([], "Vulkan0"), (["--gpu", "c1:00.0"], "Vulkan1")])
def test_p12_a_late_gpu_is_awaited_and_chosen_by_identity(tmp_path, tiny, sysroot, gpu, expected):
    machines.r9700_beside_igpu(sysroot)
    binary = standin(
        tmp_path / "e", devices=[f"Vulkan0: {R9700}", f"Vulkan1: {IGPU}"], devices_from=time.monotonic() + 3
    )
    with serving(tiny, "--device", "vulkan", "-np", "1", "--llama-server", binary, *gpu):
        assert value(journal(binary, "start")[0], "--device") == expected


def test_p12_the_wait_for_a_gpu_is_bounded(tmp_path, tiny):
    assert (
        "lists no vulkan GPU"
        in onebit("serve", tiny, "--device", "vulkan", "--llama-server", standin(tmp_path), code=5).stderr
    )


def test_every_finding_of_the_doctor_has_its_fix(sysroot, home):
    machines.strix_halo(sysroot, pages_limit=16 << 20, new_kernel=False)
    (sysroot / "dev/dri/renderD128").chmod(0o444)
    (home / "config.yaml").write_text("prot: 1")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        env = {"LLAMA_ARG_KV_UNIFIED": "1"}
        report = onebit_json("doctor", "--port", taken.getsockname()[1], env=env, code=1)
    bad = {each["name"]: each for each in report["checks"] if each["result"] != "pass"}
    assert bad.keys() >= {
        "config",
        "permissions",
        "gtt limit",
        "kernel",
        "libhsa",
        "engines",
        "environment",
        "port",
        "toolchain hrx",
    }
    assert all(each["fix"] for each in bad.values())
    assert "ttm.pages_limit=" in bad["gtt limit"]["fix"]


def test_the_default_plan_leaves_room_for_a_desktop(tmp_path, sysroot):
    machines.set_memory(sysroot, 15.5, available=11)
    starter = headers.model(tmp_path / "m.gguf", gib=2.4, layers=36, keys={"context_length": 40960})
    with serving(starter, "--llama-server", standin(tmp_path / "e")) as server:
        assert (server.model()["slots"], server.model()["ctx_per_slot"]) == (1, 40960)


@pytest.mark.parametrize("how", ["auto", "--all"])
def test_p12_auto_and_all_wait_for_a_late_gpu_too(tmp_path, tiny, sysroot, home, how):
    machines.strix_halo(sysroot)
    binary = standin(tmp_path / "e", devices=[HALO], devices_from=time.monotonic() + 3)
    device = "vulkan" if how == "--all" else "auto"
    (home / "config.yaml").write_text(
        f"llama_server: {binary}\nmodel_dirs: {tiny.parent}\ndevice: {device}\nparallel: 1"
    )
    with serving(*([how] if how == "--all" else [])) as server:
        assert server.model()["device"] == "vulkan"


def test_a_restart_waits_for_the_same_gpu_under_its_new_number(tmp_path, tiny, sysroot):
    machines.r9700_beside_igpu(sysroot)
    binary = standin(tmp_path / "e", devices=[f"Vulkan0: {R9700}", f"Vulkan1: {IGPU}"])
    with serving(tiny, "-np", "1", "--llama-server", binary) as server:
        behave(binary, devices=[f"Vulkan0: {IGPU}"])
        server.chat("do:lose")
        until(lambda: server.model()["state"] == "waiting")
        behave(binary, devices=[f"Vulkan0: {IGPU}", f"Vulkan1: {R9700}"])
        assert server.chat().status_code == 200
    assert [value(each, "--device") for each in journal(binary, "start")] == ["Vulkan0", "Vulkan1"]
