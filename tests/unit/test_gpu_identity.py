"""Each GPU in an engine's list is known by what its driver reports, whatever its name and place."""

import pytest

from onebit.builds import probe
from onebit.config.devices import device_profile
from onebit.host.machine import read_machine
from onebit.plan import gpus
from onebit.plan.gpu_choice import pick
from tests.support import machines

RYZEN = "AMD Ryzen 9 7900X 12-Core Processor (RADV RAPHAEL_MENDOCINO) (32256 MiB, 32000 MiB free)"
XTX = "AMD Radeon RX 7900 XTX (RADV NAVI31) (24560 MiB, 24000 MiB free)"
R9700 = "AMD Radeon AI PRO R9700 (RADV GFX1201) (32624 MiB, 32558 MiB free)"
RX9070 = "AMD Radeon RX 9070 XT (RADV GFX1201) (16304 MiB, 15000 MiB free)"


@pytest.fixture
def matched(monkeypatch):
    """Gives each device, best first, from what the engine prints."""

    def match(*devices, log="", device="vulkan", env=None):
        profile = device_profile(device)
        lines = "".join(f"  {profile.prefix}{at}: {each}\n" for at, each in enumerate(devices))
        monkeypatch.setattr(probe, "ask", lambda *_, **__: f"{log}\nAvailable devices:\n{lines}")
        return gpus.matched(probe.list_devices(None, env or {}), read_machine(), profile)

    return match


def known(found):
    return [(each.id, each.gpu and each.gpu.card, each.integrated) for each in found]


@pytest.mark.parametrize("has_kfd", [True, False])
def test_a_ryzen_7900x_is_not_a_radeon_7900(sysroot, matched, has_kfd):
    machines.machine(sysroot, 62, ("7900xtx", 23.98, 31), ("raphael", 0.5, 31))
    for path in [] if has_kfd else sysroot.rglob("properties"):
        path.unlink()
    found = matched(RYZEN, XTX)
    assert known(found) == [("Vulkan1", "card0", False), ("Vulkan0", "card1", True)]
    assert pick(found, "7900").id == "Vulkan1"


def test_a_ryzen_is_integrated_even_where_sysfs_shows_nothing(sysroot, matched):
    assert known(matched(RYZEN, XTX)) == [("Vulkan1", None, False), ("Vulkan0", None, True)]


def test_cards_of_one_chip_are_told_apart_by_their_memory(sysroot, matched):
    machines.machine(sysroot, 62, ("r9700", 31.86, 31), ("9070xt", 15.92, 31))
    assert known(matched(RX9070, R9700)) == [("Vulkan1", "card0", False), ("Vulkan0", "card1", False)]


def test_cards_of_one_model_are_paired_in_pci_order(sysroot, matched):
    machines.two_radeons(sysroot)
    found = matched(RX9070.replace("16304", "16100"), RX9070)
    assert known(found) == [("Vulkan0", "card0", False), ("Vulkan1", "card1", False)]


def test_vulkans_own_word_decides_what_is_integrated(sysroot, matched):
    arc = "Intel(R) Arc(tm) A770 Graphics (DG2) (16288 MiB, 16000 MiB free)"
    log = "ggml_vulkan: 0 = New chip (x) | uma: 1 | fp16: 1\nggml_vulkan: 1 = Arc (x) | uma: 0 | fp16: 1"
    found = matched("New chip (65536 MiB, 60000 MiB free)", arc, log=log)
    assert known(found) == [("Vulkan1", None, False), ("Vulkan0", None, True)]


def test_hips_chip_decides_between_equal_memories_unless_it_is_overridden(sysroot, matched):
    machines.machine(sysroot, 62, ("raphael", 0.5, 31), ("r9700", 31, 31))
    same = "AMD Radeon Graphics (31744 MiB, 31000 MiB free)"
    log = "  Device 0: AMD Radeon Graphics, gfx1201 (0x1201), VMM: no\n  Device 1: AMD, gfx1036 (0x1036), VMM: no"
    assert known(matched(same, same, log=log, device="hip")) == [
        ("ROCm0", "card1", False),
        ("ROCm1", "card0", True),
    ]
    pretended = matched(
        same, log="Device 0: AMD, gfx1100 (0x1100)", device="hip", env={"HSA_OVERRIDE_GFX_VERSION": "11.0.0"}
    )
    assert pretended[0].gpu
