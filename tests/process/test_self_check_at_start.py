"""What `onebit serve` does when its engine fails the self-check."""

import pytest

from onebit.builds import store
from tests.support import faulty, machines
from tests.support.cli import onebit
from tests.support.serving import serving


def serve(tiny, folder, fault, *more, code):
    engine = faulty.program(folder, faults=[fault])
    setup = ("--llama-server", engine, "--device", "cpu", "-np", 2, "-c", 512, "--port", 0)
    return onebit("serve", tiny, *setup, *more, code=code, timeout=120).stderr


def test_a_leak_is_refused(tiny, tmp_path):
    assert "a leak between slots" in serve(tiny, tmp_path, "leak", code=3)


def test_a_freeze_is_noticed_by_the_stall_timeout(tiny, tmp_path):
    said = serve(tiny, tmp_path, "freezes-on-markers", "--stall-timeout", 2, code=5)
    assert "The engine is frozen" in said


@pytest.fixture
def on_hip(tiny, tmp_path, sysroot):
    """Gives the options for one slot of a Strix Halo, on an engine with these faults."""
    machines.strix_halo(sysroot)

    def options(*faults, pin=None):
        gpu = "ROCm0: AMD Radeon 8060S Graphics (122880 MiB, 122880 MiB free)"
        binary = faulty.program(tmp_path / "hip", faults=faults, devices=[gpu])
        store.save_engine(store.EngineRecord("hip", binary, pin=pin, devices=("hip", "cpu")))
        return tiny, "--engine", "hip", "--device", "hip", "-np", 1, "-c", 4096

    return options


@pytest.mark.parametrize(
    ("fault", "said"), [("ubatch", "but not from one of about"), ("weak", "cannot be checked")]
)
def test_hip_on_an_apu_serves_only_once_it_has_read_a_long_prompt(on_hip, fault, said):
    error = onebit("serve", *on_hip(fault), "--port", 0, code=3, timeout=60).stderr
    assert said in error and "--ignore-rule hip-apu-verify" in error


@pytest.mark.parametrize(("faults", "pin"), [((), None), (("weak",), "upstream")])
def test_a_sound_engine_passes_that_check_and_the_pin_needs_none(on_hip, faults, pin):
    with serving(*on_hip(*faults, pin=pin)) as server:
        assert server.model()["warnings"] == []
