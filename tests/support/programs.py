"""Programs that come from system packages, which not every user can install."""

import shutil

import pytest

from scripts import testbed


def needed(program, *other_names):
    """The program's path. Without it the test is skipped, except in CI, where it fails."""
    if found := next(filter(None, map(shutil.which, (program, *other_names))), None):
        return found
    reason = f"{program} is not installed. On Debian it is in the package {testbed.FOR_TESTS[program]}."
    if testbed.IN_CI:
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)
