"""The table that `onebit requests` prints."""

import time

from onebit.cli.requests import _table
from onebit.gateway.records import Record


def test_requests_of_another_day_stand_under_its_date():
    noon = time.mktime((2024, 3, 5, 12, 0, 0, 0, 0, -1))
    entries = [Record().to_json() | {"time": noon + later} for later in (0, 60, 86400)]
    starts = [text.split()[0] for text in _table(entries)]
    assert starts == ["Time", "2024-03-05", "12:00:00", "12:01:00", "2024-03-06", "12:00:00"]
