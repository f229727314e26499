"""What an engine holds, and when that costs it its life."""

import os
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onebit.host.process_memory import HeldMemory, held_by, sizes_in
from onebit.plan.pools import Accelerator, Demand
from onebit.runtime.leaks import LeakWatch, Situation
from tests.support.machines import GIB, put
from tests.support.simulated_fleet import model

IDLE, BUSY = 1000, 0


def on_gpu(**settings):
    """8 GiB on the GPU, and 5 GiB of RAM of which 4 are a prompt cache that starts empty."""
    plan, gpu = model("a", **settings), Accelerator("Vulkan0", "", 24 * GIB)
    return replace(
        plan, memory=replace(plan.memory, prompt_cache=4 * GIB, demand=Demand(5 * GIB, ((gpu, 8 * GIB),)))
    )


def held(gpu=8, ram=1):
    return HeldMemory(resident=100 * GIB, unreclaimable=int(ram * GIB), gpu=int(gpu * GIB))


def watched(*readings, **settings):
    watch = LeakWatch()
    return watch, [watch.observe(1, on_gpu(**settings), each, now=0) for each in readings]


def open_gpu(root, descriptor, client, figures):
    folder = root / f"proc/{os.getpid()}"
    put(
        folder / f"fdinfo/{descriptor}",
        f"pos:\t0\ndrm-client-id:\t{client}\ndrm-pdev:\t0000:c1:00.0\n{figures}",
    )
    (folder / "fd").mkdir(exist_ok=True)
    (folder / f"fd/{descriptor}").symlink_to("/dev/dri/renderD128")


def test_gpu_memory_counts_each_client_once_and_does_not_add_kfds_figure(sysroot):
    assert held_by(os.getpid()).gpu is None
    old = "drm-memory-vram:\t1048576 KiB\ndrm-memory-gtt: \t2097152 KiB\ndrm-memory-cpu: \t64 KiB"
    open_gpu(sysroot, 5, 17, old)
    open_gpu(sysroot, 6, 17, old)
    open_gpu(
        sysroot, 7, 18, "drm-resident-vram:\t1024 MiB\ndrm-resident-gtt:\t0\ndrm-memory-vram:\t1048576 KiB"
    )
    assert held_by(os.getpid()).gpu == 4 * GIB
    put(sysroot / f"sys/class/kfd/kfd/proc/{os.getpid()}/vram_4321", 6 * GIB)
    found = held_by(os.getpid())
    assert found.gpu == 6 * GIB
    assert found.resident > 1 << 20 and found.unreclaimable > 1 << 20


@given(st.text("Vm:RS kB1-\n\t"), st.integers(0, 1 << 40))
def test_a_size_is_read_whatever_lines_come_before_it(noise, kib):
    assert sizes_in(f"{noise}\nVmRSS:\t  {kib} kB\n")["VmRSS"] == kib << 10


@pytest.mark.parametrize(
    ("later", "settings", "warning"),
    [
        (held(gpu=8.9, ram=5.9), {"leak_margin": 2048}, None),
        (held(gpu=8.9, ram=5), {}, None),
        (held(gpu=9.1), {}, "GPU memory has grown to 9.1 GiB, and 8.0 GiB was planned"),
        (held(ram=6.1), {}, "RAM has grown to 6.1 GiB, and 5.0 GiB was planned"),
        (held(gpu=8.2), {"leak_margin": 100}, "GPU memory has grown"),
        (held(gpu=20), {"leak_margin": 0}, None),
        (held(ram=50), {"cache_ram": -1}, None),
    ],
)
def test_growth_past_the_plan_and_its_margin_is_a_leak_and_is_announced_once(later, settings, warning):
    watch, (first, second, third) = watched(held(), later, later, **settings)
    assert first is third is None
    assert warning in second.message if warning else second is None
    assert watch.wants_replacement(Situation(0, IDLE, 1, False)) == bool(warning)


def test_an_engine_that_was_too_large_from_its_start_is_reported_and_left_alone():
    watch, (first, _) = watched(held(gpu=16), held(gpu=16.5))
    assert (first.id, watch.wants_replacement(Situation(9999, IDLE, 1, True))) == ("over-plan", False)


def test_a_busy_engine_is_replaced_only_when_memory_is_short_or_no_idle_moment_comes():
    watch, _ = watched(held(), held(gpu=12))
    cases = [Situation(1, BUSY, 1, False), Situation(1, BUSY, 1, True), Situation(601, BUSY, 1, False)]
    assert [watch.wants_replacement(each) for each in cases] == [False, True, True]


@pytest.mark.parametrize(
    ("answered", "short", "gaps"),
    [(1, False, [300, 600, 1200, 2400, 3600, 3600]), (0, True, [300, 600, 1200]), (1, True, [70, 70, 70])],
)
def test_a_leak_that_comes_back_at_once_is_no_restart_loop(answered, short, gaps):
    watch, plan, times, now = LeakWatch(), on_gpu(), [], 0
    while len(times) <= len(gaps):
        now += 10
        for reading in (held(), held(gpu=12))[watch.held is not None :]:
            watch.observe(len(times), plan, reading, now)
        if watch.wants_replacement(Situation(now, IDLE, answered, short)):
            watch.replaced(now)
            times.append(now)
    assert [later - earlier for earlier, later in pairwise(times)] == gaps
