"""What `onebit serve` does when its engine fails the self-check."""

from tests.support import faulty
from tests.support.cli import onebit


def serve(tiny, folder, fault, *more, code):
    engine = faulty.program(folder, faults=[fault])
    setup = ("--llama-server", engine, "--device", "cpu", "-np", 2, "-c", 512, "--port", 0)
    return onebit("serve", tiny, *setup, *more, code=code, timeout=120).stderr


def test_a_leak_is_refused(tiny, tmp_path):
    assert "a leak between slots" in serve(tiny, tmp_path, "leak", code=3)


def test_a_freeze_is_noticed_by_the_stall_timeout(tiny, tmp_path):
    said = serve(tiny, tmp_path, "freezes-on-markers", "--stall-timeout", 2, code=5)
    assert "The engine is frozen" in said
