"""What --profile and --all come to, and saving profiles."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from onebit.config import profiles
from onebit.errors import UsageError
from tests.support import headers
from tests.support.planning import plan, refusal, value, write_profile

BOTH = ("--profile", "a", "--profile", "b")


@pytest.fixture(autouse=True)
def two_profiles(home, tiny):
    (home / "config.yaml").write_text("device: cpu\n")
    write_profile(home, "a", f"model: {tiny}\nthreads: 1\n")
    write_profile(home, "b", f"model: {tiny}\n")


def test_model_options_beside_all_apply_to_every_model(home):
    headers.model(home / "models" / "loose.gguf")
    plans = plan("--all", "--threads", "3", "--mmproj", "none", "--", "--seed", "7")["plans"]
    found = [(each["name"], value(each, "-t"), value(each, "--seed")) for each in plans]
    assert found == [("a", "3", "7"), ("b", "3", "7"), ("loose", "3", "7")]


@pytest.mark.parametrize("typed", [("--alias", "x"), ("--draft", "x"), ("x",)])
def test_what_names_one_model_is_refused_beside_several(typed):
    assert "is for one model" in refusal(2, "--all", *typed)


def test_profiles_that_cannot_be_served_together_are_a_usage_error(home, tiny):
    write_profile(home, "a", f"model: {tiny}\nport: 1\nalias: same")
    write_profile(home, "b", f"model: {tiny}\nport: 2\nalias: Same")
    assert "disagree on port" in refusal(2, *BOTH)
    assert "both named" in refusal(2, *BOTH, "--port", "0")


def test_a_file_named_like_another_models_profile_is_served_under_its_folder(home):
    headers.model(home / "models" / "A.gguf")
    assert [each["name"] for each in plan("--all")["plans"]] == ["a", "b", "models/A"]


def test_folders_are_listed_no_more_often_for_more_profiles(home, monkeypatch):
    listed = []

    def counted(original):
        def wrapper(path="."):
            listed.append(path)
            return original(path)

        return wrapper

    def listings_for(count):
        for at in range(count):
            headers.model(home / "models" / f"m{at}.gguf")
            write_profile(home, f"p{at}", f"model: m{at}\nextends: B\n")
        listed.clear()
        assert len(plan("--all")["plans"]) == count + 2
        return sum(Path(str(each)).is_relative_to(home) for each in listed)

    for name in ("scandir", "listdir"):
        monkeypatch.setattr(os, name, counted(getattr(os, name)))
    assert 0 < listings_for(2) == listings_for(6)


def test_of_two_saves_of_one_new_name_at_once_one_is_refused(monkeypatch):
    both_writing, write = threading.Barrier(2, timeout=0.1), profiles.write_atomic

    def slow_write(*args):
        with pytest.raises(threading.BrokenBarrierError):
            both_writing.wait()
        write(*args)

    monkeypatch.setattr(profiles, "write_atomic", slow_write)
    with ThreadPoolExecutor() as pool:
        saves = [pool.submit(profiles.save, "new", {"threads": threads}) for threads in (1, 2)]
    (winner,) = [threads for threads, save in zip((1, 2), saves, strict=True) if not save.exception()]
    assert isinstance(saves[2 - winner].exception(), UsageError)
    assert profiles.stack("new").settings.threads == winner
