"""The self-check, on scripted answers."""

import asyncio
import re

import pytest

from onebit.engines.generation import CHAT, NATIVE
from onebit.errors import OnebitError, RefusedError
from onebit.server.self_check import self_check


class Scripted:
    """`say` gets the request's own marker and the engine, and gives the answer's text."""

    def __init__(self, say=lambda own, _: own, routes=(NATIVE, CHAT), otherwise=404):
        self.say, self.routes, self.otherwise = say, routes, otherwise
        self.markers, self.answered, self.copies = [], [], []

    async def post(self, path, body):
        if path not in self.routes:
            return self.otherwise, {"error": {"message": "No such thing"}}
        self.markers.append(own := re.search(r"[A-Z]{4}\d{3}", str(body))[0])
        await asyncio.sleep(0)
        self.answered.append(body)
        text = self.say(own, self)
        return 200, {"content": text} if path == NATIVE else {"choices": [{"message": {"content": text}}]}

    async def copy(self, source, target):
        self.copies.append((source, target))
        return True

    def check(self, slots=4, copies=False):
        asyncio.run(self_check(self.post, slots, 256, self.copy if copies else None))


@pytest.mark.parametrize("route", [NATIVE, CHAT])
@pytest.mark.parametrize("say", [lambda own, _: own, lambda *_: "a secret"])
def test_a_sound_or_weak_model_is_let_through(route, say):
    engine = Scripted(say, [route])
    engine.check(slots=16)
    assert len(engine.answered) == (7 if route == NATIVE else 4)


@pytest.mark.parametrize("route", [NATIVE, CHAT])
def test_a_leak_is_refused(route):
    with pytest.raises(RefusedError, match=r"in 3 of 4 answers.*another prompt's") as caught:
        Scripted(lambda _, engine: engine.markers[0], [route]).check()
    assert "--no-self-check" in caught.value.hint


@pytest.mark.parametrize(
    ("status", "said"),
    [(404, "answered 404"), (200, "answered 200"), (500, "answered 500"), (0, "no answer")],
)
def test_an_engine_that_writes_no_text_never_passes(status, said):
    with pytest.raises(OnebitError, match=said) as caught:
        Scripted(routes=(), otherwise=status).check()
    assert caught.value.exit_code == 1


def test_a_copied_slot_is_asked_beside_a_newcomer():
    engine = Scripted()
    engine.check(slots=2, copies=True)
    assert engine.copies == [(0, 1)]
    assert len(set(engine.markers)) == 3
    assert engine.markers[-1] == engine.markers[0]
    assert (engine.answered[-1]["id_slot"], engine.answered[-1]["cache_prompt"]) == (1, True)


@pytest.mark.parametrize(
    ("after_copy", "said"),
    [(lambda engine: engine.markers[1], "a leak after a slot was copied"), (lambda _: "G" * 10, "corrupt")],
)
def test_a_copy_that_goes_wrong_is_refused(after_copy, said):
    with pytest.raises(RefusedError, match=said):
        Scripted(lambda own, engine: after_copy(engine) if engine.copies else own).check(copies=True)


@pytest.mark.parametrize(("slots", "busy"), [(3, [0, 2]), (4, [0, 1, 3]), (16, [0, 1, 3])])
def test_a_leak_from_an_idle_slot_between_busy_ones_is_refused(slots, busy):
    first_round = min(slots, 4)
    engine = Scripted(lambda own, engine: engine.markers[1] if len(engine.answered) > first_round else own)
    with pytest.raises(RefusedError, match="a leak beside an idle slot"):
        engine.check(slots)
    assert [body["id_slot"] for body in engine.answered[first_round:]] == busy


def test_cancelling_it_ends_its_requests():
    async def scenario():
        waiting, arrived = set(), asyncio.Event()

        async def frozen(*_):
            waiting.add(task := asyncio.current_task())
            arrived.set()
            try:
                await asyncio.Event().wait()
            finally:
                waiting.remove(task)

        check = asyncio.create_task(self_check(frozen, 4, 256))
        await arrived.wait()
        check.cancel()
        await asyncio.wait([check])
        assert check.cancelled() and not waiting

    asyncio.run(scenario())
