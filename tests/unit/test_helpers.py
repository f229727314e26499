"""The tests' own helpers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from scripts import testbed

_IMPORT_ALL = """
import importlib, pkgutil, scripts.testbed, tests

def refuse(*argv, **_):
    raise SystemExit(f"Importing {name} ran {argv}")

scripts.testbed._run = refuse
for _, name, _ in pkgutil.walk_packages(tests.__path__, "tests."):
    importlib.import_module(name)
"""


def test_importing_a_test_or_a_helper_builds_and_downloads_nothing():
    environment = {name: value for name, value in os.environ.items() if name != "ONEBIT_TEST_ENGINE"}
    checkout = Path(__file__).parents[2]
    done = subprocess.run(
        [sys.executable, "-c", _IMPORT_ALL], cwd=checkout, env=environment, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()


def test_a_test_that_needs_an_engine_which_is_not_built_says_so_and_builds_none(monkeypatch, tmp_path):
    monkeypatch.setattr(testbed, "FOLDER", tmp_path)
    monkeypatch.setattr(testbed, "_ENVIRONMENT", {})
    monkeypatch.setattr(testbed, "_run", None)
    with pytest.raises(testbed.SetupError, match="make test"):
        testbed.pinned_engine.__wrapped__()
