"""A test that lacks a system package is skipped with the package's name, but never in CI."""

import pytest

from scripts import testbed
from tests.support.programs import needed


@pytest.mark.parametrize(
    ("in_ci", "outcome"), [(False, pytest.skip.Exception), (True, pytest.fail.Exception)]
)
def test_a_missing_program_skips_or_fails(tmp_path, monkeypatch, in_ci, outcome):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(testbed, "IN_CI", in_ci)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="libglib2") as raised:
        needed("gio")
    assert raised.type is outcome
