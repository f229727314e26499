"""Background work loses no exception."""

import asyncio
import errno

from onebit.runtime.tasks import Tasks
from tests.support.simulated_fleet import simulate


def test_a_repeated_step_goes_on_after_an_error_which_is_reported_once_without_its_text():
    reports, rounds = [], []

    def step():
        rounds.append(None)
        if len(rounds) <= 3:
            raise ValueError("a private prompt")
        if len(rounds) == 5:
            raise OSError(errno.ENOSPC, "No space left on device", "/some/file")

    async def scenario():
        Tasks(reports.append).repeat(1, step)
        await asyncio.sleep(8.5)

    simulate(scenario())
    assert len(rounds) == 8
    assert reports[0].startswith("Unexpected ValueError at ") and "private" not in reports[0]
    assert reports[1:] == ["/some/file: No space left on device."]


def test_a_task_that_nobody_awaits_has_its_exception_reported():
    reports = []

    async def broken():
        raise KeyError

    async def scenario():
        Tasks(reports.append).spawn(broken())
        await asyncio.sleep(1)

    simulate(scenario())
    assert [each.split()[1] for each in reports] == ["KeyError"]
