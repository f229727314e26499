"""GPUs from sysfs and from the engine, `--device auto`, and the doctor."""

import socket

import pytest

from onebit.host.machine import read_machine
from tests.support import headers, machines
from tests.support.cli import onebit, onebit_json
from tests.support.machines import GIB
from tests.support.planning import call, plan, refusal, value, warned
from tests.support.serving import serving, until
from tests.support.standin import HALO, behave, journal, standin

IGPU = "AMD Radeon Graphics (RADV RAPHAEL_MENDOCINO) (32256 MiB, 32000 MiB free)"
R9700 = "AMD Radeon AI PRO R9700 (RADV GFX1201) (32624 MiB, 32558 MiB free)"
LLVMPIPE = "llvmpipe (LLVM 19.1.7, 256 bits) (128000 MiB, 128000 MiB free)"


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


def test_a_gpu_device_never_runs_quietly_on_the_cpu(tmp_path, tiny, sysroot):
    machines.strix_halo(sysroot)
    (sysroot / "dev/dri/renderD128").chmod(0o444)
    for devices in ([], [HALO], [f"Vulkan0: {LLVMPIPE}"]):
        binary = standin(tmp_path / "e", devices=devices)
        failed = onebit("serve", tiny, "--device", "vulkan", "--llama-server", binary, code=4).stderr
        assert "/dev/dri/renderD128" in failed
        assert "usermod" in failed
    assert not journal(binary, "start")


@pytest.mark.parametrize(("gpu", "expected"), [([], "Vulkan0"), (["--gpu", "c1:00.0"], "Vulkan1")])
def test_a_late_gpu_is_awaited_and_chosen_by_identity(tmp_path, tiny, sysroot, gpu, expected):
    machines.r9700_beside_igpu(sysroot)
    binary = standin(tmp_path / "e", devices=[f"Vulkan0: {R9700}", f"Vulkan1: {IGPU}"], late_devices=True)
    with serving(tiny, "--device", "vulkan", "-np", "1", "--llama-server", binary, *gpu):
        assert value(journal(binary, "start")[0], "--device") == expected


def test_the_wait_for_a_gpu_is_bounded(tmp_path, tiny):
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
def test_auto_and_all_wait_for_a_late_gpu_too(tmp_path, tiny, sysroot, home, how):
    machines.strix_halo(sysroot)
    binary = standin(tmp_path / "e", devices=[HALO], late_devices=True)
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
