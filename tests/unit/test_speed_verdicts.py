"""The verdict on a candidate engine's speed, from given figures."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onebit.bench.verdict import LANES, SpeedRule, judge

BASELINE = {lane: [100.0] * 3 for lane in LANES}


def test_the_field_case_is_slower():
    def steady(*figures):
        return {lane: [figure] * 3 for lane, figure in zip(LANES, figures, strict=False)}

    old, new = steady(121.29, 109.92, 18.38, 18.79, 25.92), steady(116.87, 105.84, 17.73, 17.94, 24.62)
    verdict, why = judge(SpeedRule(), old, new)
    assert verdict == "slower"
    assert "concurrent -5.0%" in why


@pytest.mark.parametrize(
    ("lanes", "rule", "busy", "verdict"),
    [
        ({"decode": [106, 107, 106]}, SpeedRule(), False, "better"),
        ({"decode": [105, 105, 105]}, SpeedRule(), False, "no-gain"),
        ({"decode": [110, 110, 104]}, SpeedRule(), False, "inconclusive"),
        ({"decode": [106, 107, 106]}, SpeedRule(min_gain=10), False, "no-gain"),
        ({"decode": [150, 150, 150]}, SpeedRule(targets=("prefill",)), False, "no-gain"),
        (
            {"decode": [150, 150, 150], "prefill": [97, 97, 97]},
            SpeedRule(targets=("decode",)),
            False,
            "slower",
        ),
        ({"decode": [150, 150, 150], "prefill": [80, 80, 100]}, SpeedRule(), False, "inconclusive"),
        ({"prefill": [98, 98, 98]}, SpeedRule(), False, "no-gain"),
        ({"prefill": [97, 97, 99]}, SpeedRule(), False, "no-gain"),
        ({"decode": [110, 110, 110]}, SpeedRule(), True, "inconclusive"),
        ({"decode": [90, 90, 90]}, SpeedRule(), True, "inconclusive"),
        ({"decode": [150, 150, 150]}, SpeedRule(), True, "better"),
        ({"decode": [50, 50, 50]}, SpeedRule(), True, "slower"),
    ],
)
def test_verdicts(lanes, rule, busy, verdict):
    assert judge(rule, BASELINE, BASELINE | lanes, busy=busy)[0] == verdict


def test_the_same_files_are_no_gain_whatever_was_measured():
    assert judge(SpeedRule(), BASELINE, BASELINE | {"decode": [150] * 3}, identical=True)[0] == "no-gain"


def test_each_repeat_is_compared_with_its_own_neighbour():
    assert judge(SpeedRule(), {"decode": [100, 110, 120]}, {"decode": [130, 118, 108]})[0] == "inconclusive"


def for_each_lane(repeats):
    return st.fixed_dictionaries(dict.fromkeys(LANES, repeats))


def three(values):
    return st.lists(values, min_size=3, max_size=3)


SPEEDS = for_each_lane(three(st.floats(1, 1000)) | three(st.integers(100, 104)))
# Whole percentages, so that many fall on a limit. A lane's repeats lie near each other, as real ones do.
CHANGES = for_each_lane(st.integers(-5, 10).flatmap(lambda least: three(st.integers(least, least + 4))))


@given(SPEEDS)
def test_an_engine_against_its_own_speeds_is_no_gain(speeds):
    assert judge(SpeedRule(min_gain=0, max_loss=0), speeds, speeds)[0] == "no-gain"


@given(SPEEDS, CHANGES, st.lists(st.sampled_from(LANES), min_size=1, unique=True))
def test_the_verdict_follows_each_repeats_change_whatever_the_speeds(baseline, changes, targets):
    candidate = {
        lane: [speed * (1 + percent / 100) for speed, percent in zip(speeds, changes[lane], strict=True)]
        for lane, speeds in baseline.items()
    }
    verdict, _ = judge(SpeedRule(targets=tuple(targets)), baseline, candidate)
    always_down = any(all(percent < -2 for percent in changes[lane]) for lane in LANES)
    always_up = any(all(percent > 5 for percent in changes[lane]) for lane in targets)
    assert (verdict == "slower") == always_down
    assert (verdict == "better") == (always_up and not always_down)


@pytest.mark.parametrize(("speed", "verdict"), [(80.0, "better"), (70.0, "slower")])
def test_a_long_prompt_may_give_way_to_a_chat_but_only_so_far(speed, verdict):
    candidate = BASELINE | {"gaps": [200.0] * 3, "prefill-shared": [speed] * 3}
    assert judge(SpeedRule(), BASELINE, candidate)[0] == verdict
