"""A program written against the release gets the same exit codes, statuses, JSON keys and metric names."""

import pytest

from tests.support.release import recorded, tour
from tests.support.release.shapes import lost_keys, lost_values


@pytest.mark.parametrize("part", tour.PARTS)
def test_what_the_release_offered_is_still_offered(part, engine, tmp_path, monkeypatch):
    with tour.new_machine(tmp_path, monkeypatch) as home:
        visit = tour.Tour(home, engine)
        getattr(visit, part)()
    losses = []
    for step, was in recorded("tour")[part].items():
        now = visit.steps[step]
        lost = lost_keys(was.pop("keys", {}), now.get("keys", {})) + lost_values(was, now)
        losses += [f"{step}: {loss}" for loss in lost]
    assert losses == []
