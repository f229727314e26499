"""What counts as a sign of life while an engine loads."""

import asyncio
import os
from types import SimpleNamespace

from onebit.runtime import warm_up
from onebit.runtime.child import Child


def test_a_load_that_only_redraws_a_progress_bar_is_left_alone(monkeypatch):
    """Each round takes 1 s on the watch, and 10 s without a sign would end the load."""
    rounds = []

    async def load():
        child = Child(["sh", "-c", r"while :; do printf '\r#'; sleep 0.01; done"], os.environ, print, str)

        async def is_loaded(_):
            while not child.read():
                await asyncio.sleep(0.005)
            rounds.append(None)
            return len(rounds) > 12

        plan = SimpleNamespace(
            settings=SimpleNamespace(stall_timeout=1),
            model=SimpleNamespace(size=0),
            memory=SimpleNamespace(paged=0, total_bytes=0),
        )
        engine = SimpleNamespace(child=child, plan=plan, kind=SimpleNamespace(is_loaded=is_loaded))
        monkeypatch.setattr(warm_up, "Watch", lambda *_, **__: SimpleNamespace(end_round=lambda: len(rounds)))
        monkeypatch.setattr(child, "bytes_taken_in", lambda: 0)
        try:
            await warm_up.await_load(engine, lambda _: None)
        finally:
            await child.stop(0)

    asyncio.run(load())
    assert len(rounds) == 13
