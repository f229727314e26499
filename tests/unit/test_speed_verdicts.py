"""The verdict on a candidate engine's speed, from given figures."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onebit.bench.verdict import LANES, SpeedRule, judge

BASELINE = {lane: [100.0] * 3 for lane in LANES}


def test_the_field_case_is_slower():
    def steady(*figures):
        return {lane: [figure] * 3 for lane, figure in zip(LANES, figures, strict=True)}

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


@given(st.fixed_dictionaries({lane: st.lists(st.floats(1, 1000), min_size=3, max_size=3) for lane in LANES}))
def test_an_engine_against_itself_is_never_better(noise):
    assert judge(SpeedRule(min_gain=0), BASELINE, noise, identical=True)[0] == "no-gain"
