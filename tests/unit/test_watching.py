"""What may count against an engine: its own silence, and nothing that befalls onebit."""

import asyncio
import errno
import itertools
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock, patch

import pytest

from onebit.config.schema import Settings
from onebit.engines.capabilities import Capabilities
from onebit.engines.faults import EngineFaultError, Failure
from onebit.engines.running import NO_ANSWER, NOT_ASKED, EngineRequest, Port
from onebit.errors import NotNowError
from onebit.plan.values import Limits
from onebit.runtime import warm_up
from onebit.runtime.engine import ActiveRequest, Engine
from onebit.runtime.tasks import first_of
from onebit.runtime.watchdog import Watch, Watchdog

STALL = 0.02


def with_engine(monkeypatch, number, use, address=Path("/nowhere")):
    """Runs `use` with a llama-server to which every connection fails with that errno."""

    async def refuse(*_, **__):
        raise OSError(number, "It failed")

    async def run():
        monkeypatch.setattr(asyncio.get_running_loop(), "create_unix_connection", refuse)
        settings, memory = Settings(stall_timeout=STALL), SimpleNamespace(total_bytes=0)
        plan = SimpleNamespace(kind="llama", mode="chat", device="cpu", settings=settings, memory=memory)
        plan.limits = Limits(1, 8, 8, 8)
        engine = Engine(plan, SimpleNamespace(read=lambda: None, tail=()), address, "")
        try:
            return await use(engine)
        finally:
            await engine.end(Failure("stopped", ""))

    return asyncio.run(run())


async def watch_for_ten_stalls(engine):
    """A round lasts at least a quarter of a stall, however fast or slow the machine is."""
    rounds, enough, progress = itertools.count(), asyncio.Event(), engine.kind.progress

    def counted(*args):
        if next(rounds) == 40:
            enough.set()
        return progress(*args)

    with patch.object(engine.kind, "progress", counted):
        await first_of(Watchdog(engine).watch(), enough.wait())


@pytest.mark.parametrize("number", [errno.EMFILE, errno.ENFILE, errno.ENOMEM])
def test_onebits_own_shortage_never_costs_an_engine(monkeypatch, number):
    assert with_engine(monkeypatch, number, lambda engine: engine.call("/", timeout=60))[0] == NOT_ASKED
    with_engine(monkeypatch, number, watch_for_ten_stalls)
    with pytest.raises(NotNowError):
        with_engine(
            monkeypatch, number, lambda engine: engine.connect(EngineRequest("/", {}, None), ActiveRequest(1))
        )


def test_an_engine_that_takes_no_connection_is_frozen(monkeypatch):
    refused = errno.ECONNREFUSED
    assert with_engine(monkeypatch, refused, lambda engine: engine.call("/", timeout=60))[0] == NO_ANSWER
    with pytest.raises(EngineFaultError, match="frozen"):
        with_engine(monkeypatch, refused, watch_for_ten_stalls)


def test_a_freeze_during_the_warm_up_is_noticed_as_any_freeze(monkeypatch):
    async def start(engine):
        monkeypatch.setattr(engine.kind, "try_request", lambda *_: asyncio.sleep(3600))
        await warm_up.warm_up(engine)

    with pytest.raises(EngineFaultError, match="frozen"):
        with_engine(monkeypatch, errno.ECONNREFUSED, start)


def test_a_first_answer_that_shows_no_speed_of_writing_still_gives_a_bound(monkeypatch):
    async def start(engine):
        monkeypatch.setattr(engine.kind, "learn_capabilities", lambda _: asyncio.sleep(0, Capabilities()))
        monkeypatch.setattr(engine.kind, "try_request", lambda *_: asyncio.sleep(0, (200, {})))
        await warm_up.warm_up(engine)
        return engine.token_gaps

    assert with_engine(monkeypatch, errno.ECONNREFUSED, start)


def test_a_gap_in_which_onebit_did_not_run_counts_as_one_round(monkeypatch):
    watch, now = Watch(SimpleNamespace(not_asked_at=0, progressed_at=0), longest_round=3), time.monotonic()
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: now + 3600)
        assert watch.end_round() == 3


def test_a_server_that_other_machines_can_reach_is_refused(monkeypatch):
    listener = SimpleNamespace(status="LISTEN", laddr=SimpleNamespace(ip="0.0.0.0", port=1))
    monkeypatch.setattr(warm_up.psutil, "net_connections", lambda _: [listener])
    with pytest.raises(EngineFaultError, match="exposed"):
        with_engine(monkeypatch, errno.ECONNREFUSED, warm_up.warm_up, Port(1))


@pytest.mark.parametrize("trouble", [NO_ANSWER, NOT_ASKED])
def test_a_question_that_got_no_answer_says_nothing_of_what_the_engine_can_do(monkeypatch, trouble):
    async def start(engine):
        engine.plan.mode, layout = "chat", (200, {"prompt": "{prefix}|{suffix}"})
        engine.call = AsyncMock(side_effect=[(200, {}), (trouble, ""), (200, {}), layout, (404, "")])
        monkeypatch.setattr(engine.kind, "try_request", AsyncMock(return_value=(200, {})))
        monkeypatch.setattr(warm_up, "watch_for_freeze", lambda _: asyncio.Event().wait())
        monkeypatch.setattr(warm_up, "silent_load_seconds", lambda _: 3600)
        await warm_up.warm_up(engine)
        return engine.capabilities

    if trouble == NO_ANSWER:
        with pytest.raises(EngineFaultError, match="did not answer"):
            with_engine(monkeypatch, errno.ECONNREFUSED, start)
    else:
        assert with_engine(monkeypatch, errno.ECONNREFUSED, start).infill_layout == "{prefix}|{suffix}"
