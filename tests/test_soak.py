from tests.soak import soak


def test_a_short_soak_loses_nothing_silently_and_leaks_nothing(home):
    outcomes = soak(home, requests=60, seed=1, faults=3)
    assert outcomes["answered"] >= 30
    assert outcomes["fault: kill"] == outcomes["fault: freeze"] == outcomes["fault: reload"] == 1
