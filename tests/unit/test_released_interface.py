"""Every command, option and setting of the release is still there, and takes what it took."""

import pytest

from tests.support.release import commands, recorded
from tests.support.release.shapes import lost_keys, lost_values, shape


def test_every_command_keeps_its_arguments_and_options():
    current = commands.commands({name.split()[0] for name in recorded("commands")})
    for name, was in recorded("commands").items():
        now = current[name]
        assert now["required"] <= was["required"], name
        assert len(now["arguments"]) >= len(was["arguments"]), name
        pairs = [*zip(was["arguments"], now["arguments"], strict=False)]
        pairs += [
            (takes, now["options"].get(option, f"no {option}")) for option, takes in was["options"].items()
        ]
        assert [(old, new) for old, new in pairs if old != new and (old, new) != ("one", "many")] == [], name


def test_every_setting_keeps_its_key_and_its_choices():
    assert lost_values(recorded("settings"), commands.settings()) == []


@pytest.mark.parametrize(
    ("current", "lost"),
    [
        ({"models": [{"name": "b", "draft": "d", "new": 1}]}, []),
        ({"models": [{"name": 1, "draft": None}]}, [".models[].name was string, and is number"]),
        ({"models": [{"name": "b"}]}, [".models[].draft was null, and is missing"]),
    ],
)
def test_the_comparison_allows_more_keys_and_sees_a_lost_or_changed_one(current, lost):
    assert lost_keys(shape({"models": [{"name": "a", "draft": None}]}), shape(current)) == lost
