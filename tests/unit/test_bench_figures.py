"""A benchmark's sums and reports, from given times."""

import json
from types import SimpleNamespace

import pytest

from onebit.bench import contention
from onebit.bench.lanes import compared
from onebit.bench.report import sheet_of
from onebit.bench.report_files import axis_end, html, markdown
from onebit.engines.generation import Generation
from onebit.verify.timing import Batch, Lane, LaneResult, summary
from tests.support.release import FOLDER, VERSIONS


def answer(first, ended, started=10):
    counts = {"prompt_tokens": 100, "cached_tokens": 0, "completion_tokens": 11}
    return Generation(**counts, started=started, first_token=first, ended=ended)


def test_the_sums():
    batch = Batch(((answer(11, 13), answer(12, 14), answer(18, 20)),))
    assert (batch.aggregate, batch.decode, batch.ttft) == (3.3, 5, 2)
    assert batch.prefill == 100  # The third stream waited for a slot.
    assert summary([90, None, 100, 120]) == {"median": 100, "min": 90, "max": 120, "spread": 0.3}


def test_a_slow_task_weighs_by_its_time_and_the_pause_between_tasks_not_at_all():
    batch = Batch(((answer(11, 12),), (answer(51, 60, started=50),)))
    assert (batch.seconds, batch.decode) == (12, pytest.approx(2))


@pytest.mark.parametrize(
    ("drafted", "shown"), [(True, "1.20x"), (None, "1.20x"), (False, "nothing was drafted")]
)
def test_there_is_no_speed_up_where_nothing_was_drafted(drafted, shown):
    def result(ended, **more):
        return LaneResult(Lane(), (Batch(((answer(11, ended),),)),), **more)

    lane = compared(result(15, drafted=drafted), result(16))
    assert sheet_of({"lanes": [lane], "repeats": 1}).rows[0][-1] == shown
    assert (lane["speedup"] is None) == (drafted is False)


@pytest.mark.parametrize(("largest", "end"), [(0.042, 0.06), (1, 1), (3.08, 4), (950, 1000), (1200, 1500)])
def test_an_axis_ends_at_a_round_number(largest, end):
    assert axis_end(largest) == pytest.approx(end)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_report_of_a_release_can_still_be_drawn(version):
    (path,) = FOLDER.glob(f"{version}/home/**/bench.json")
    report = json.loads(path.read_text())
    table = [line for line in path.with_suffix(".md").read_text().splitlines() if line.startswith("|")]
    assert "\n".join(table) in markdown(report)
    assert html(report).count('class="axis"') == 4


@pytest.mark.parametrize(("own_cores", "found"), [(1, True), (50, False)])
def test_only_the_cpu_time_of_others_contaminates(monkeypatch, own_cores, found):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now, sleep=lambda _: None)
    monkeypatch.setattr(contention, "time", clock)
    monkeypatch.setattr(contention, "_busy_seconds", lambda: 50 * clock.now)
    monkeypatch.setattr(contention, "_own_seconds", lambda _: own_cores * clock.now)
    watch = contention.LoadWatch()
    with watch.over(gpu=False):
        clock.now += 10
    assert bool(watch.findings) == found
