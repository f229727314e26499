import json
import subprocess
import sys

from tests.conftest import REAL_ENVIRONMENT


def test_a_short_soak_loses_nothing_silently_and_leaks_nothing(engine):
    """The soak itself checks each answer, and that memory, descriptors and disk end flat."""
    command = [sys.executable, "-m", "tests.support.soak", "120", "1"]
    done = subprocess.run(command, env=REAL_ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    figures = json.loads(done.stdout)
    assert figures["outcomes"]["answered"] >= 60
    assert figures["outcomes"]["fault: failed_reload"] == figures["outcomes"]["fault: freeze"] == 1
    assert figures["replayed"] == 15 and figures["copies"] >= 3
