"""The real scheduler, slot set-up and tickets: granting, waiting and cancelling, on a clock that never waits."""

import asyncio
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import SimpleNamespace
from unittest.mock import Mock, patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onebit.config.keys import Key, Role
from onebit.engines.capabilities import Capabilities
from onebit.engines.running import EngineRequest
from onebit.engines.slots import Copied
from onebit.plan.values import Limits
from onebit.runtime.engine import ActiveRequest
from onebit.scheduler.fingerprint import UNKNOWN, Conversation
from onebit.scheduler.model_queue import ModelQueue
from onebit.scheduler.order import PATIENCE_SECONDS
from onebit.scheduler.request import Caller, RequestStats, Task
from onebit.scheduler.reservation import Reservation
from onebit.scheduler.slot_setup import SlotSetup
from onebit.scheduler.state import SlotRequest
from onebit.scheduler.ticket import Ticket
from tests.support.given_costs import given_costs
from tests.support.simulated_fleet import World, model, simulate
from tests.support.talks import GB, HYBRID, PLAIN, talk

CANCEL_SECONDS = 2


def now():
    return asyncio.get_running_loop().time()


class Rig:
    """A queue and its scheduler, over an engine whose copies take `copy_seconds`."""

    def __init__(self, slots=1, sizes=PLAIN, pool=None, room=100 * GB, copy_seconds=0):
        async def copy(_, slot, path):
            await asyncio.sleep(copy_seconds)
            return Copied(self.slots[slot].cached.tokens or 1000, 1, copy_seconds)

        async def prefill(*_):
            return b'{"timings": {"prompt_n": 12000}}'

        api = Mock(save=copy, restore=copy, prefill=prefill, adapters=lambda _: [])
        api.erase = lambda *_: asyncio.sleep(0)
        limits = Limits(slots, pool or 1 << 20, 1 << 16, 1 << 16, kv_unified=bool(pool))
        self.engine = SimpleNamespace(
            plan=replace(model("a"), limits=limits, parking=replace(sizes, memory_bytes=room)),
            capabilities=Capabilities(slots=api),
            cache_key="key",
            scale_changes=0,
            ended=asyncio.get_running_loop().create_future(),
            await_cancellation=lambda _: asyncio.sleep(CANCEL_SECONDS),
        )
        self.log = Mock()
        self.scheduler = ModelQueue(self.log, given_costs).scheduler_for(self.engine)
        self.slots, self.starts, self.ends = self.scheduler.state.slots, {}, {}

    async def serve(self, request, seconds):
        """Takes a request from the queue to its slot's release, as the proxy does."""
        grant = await self.scheduler.wait_for_turn(request)
        self.starts[request.number] = now()
        setup, sent, finished = SlotSetup(self.scheduler, grant, RequestStats()), False, False
        try:
            await setup.prepare(EngineRequest("/", {}, None), Conversation([], [], "messages"))
            sent = True
            await asyncio.sleep(seconds)
            finished = True
        finally:
            if sent:
                setup.finish(finished, finished)
            self.scheduler.release(grant, ActiveRequest(1))
            self.ends[request.number] = now() + (0 if finished else CANCEL_SECONDS)

    async def start(self, number, seconds, content=UNKNOWN, **more):
        request = SlotRequest(number, now(), content, **more)
        task = asyncio.create_task(self.serve(request, seconds))
        await asyncio.sleep(0)
        return task

    async def check_all_is_released(self):
        await asyncio.sleep(60)
        assert not self.scheduler.state.running and not self.scheduler.state.pending_caches
        assert not any(file.readers for file in self.scheduler.parked.files.values())
        assert not self.log.error.called
        await self.scheduler.parked.free_memory("gone")


@contextmanager
def nothing_of_the_machine():
    async def in_place(function, *args):
        return function(*args)

    clock = SimpleNamespace(monotonic=now)
    with (
        patch("asyncio.to_thread", in_place),
        patch("onebit.scheduler.parked.memory", lambda: (None, None)),
        patch("onebit.scheduler.scheduler.time", clock),
        patch("onebit.scheduler.slot_setup.time", clock),
    ):
        yield


def simulated(scenario):
    def test():
        with nothing_of_the_machine():
            simulate(scenario())

    return test


@simulated
async def test_a_slot_goes_to_the_next_in_line_the_moment_it_is_released():
    rig = Rig()
    await asyncio.gather(*[await rig.start(number, 10) for number in (1, 2, 3)])
    assert rig.starts == {1: 0, 2: 10, 3: 20}
    await rig.check_all_is_released()


@simulated
async def test_one_that_leaves_the_queue_holds_nobody_up():
    rig = Rig()
    first, leaving, last = [await rig.start(number, 10) for number in (1, 2, 3)]
    leaving.cancel()
    await asyncio.gather(first, last)
    assert rig.starts == {1: 0, 3: 10}
    await rig.check_all_is_released()


@simulated
async def test_a_grant_that_crosses_a_cancellation_is_passed_on():
    rig = Rig()
    grant = await rig.scheduler.wait_for_turn(SlotRequest(1))
    leaving, last = [await rig.start(number, 10) for number in (2, 3)]
    rig.scheduler.release(grant)
    assert rig.slots[0].request.number == 2
    leaving.cancel()
    await last
    assert rig.starts == {3: 0}
    await rig.check_all_is_released()


@simulated
async def test_after_a_hang_up_the_slot_stays_taken_until_the_engine_has_let_go():
    rig = Rig()
    leaving, waiting = [await rig.start(number, 10) for number in (1, 2)]
    await asyncio.sleep(3)
    leaving.cancel()
    await waiting
    assert rig.starts == {1: 0, 2: 3 + CANCEL_SECONDS}
    await rig.check_all_is_released()


@simulated
async def test_a_copy_outlives_its_client_and_keeps_the_slot_until_it_ends():
    rig = Rig(copy_seconds=5)
    await (await rig.start(1, 1, talk("a", 3)))
    began = now()
    leaving, waiting = await rig.start(2, 1, talk("b", 3, system="other")), await rig.start(3, 1)
    await asyncio.sleep(1)
    leaving.cancel()
    await waiting
    assert rig.starts[3] == began + 5
    assert talk("a", 3) in [each.content for each in rig.scheduler.parked.files]
    await rig.check_all_is_released()


@simulated
async def test_when_the_engine_ends_those_that_wait_are_told_to_ask_the_next():
    rig = Rig()
    assert await rig.scheduler.wait_for_turn(SlotRequest(1))
    waiting = asyncio.create_task(rig.scheduler.wait_for_turn(SlotRequest(2)))
    await asyncio.sleep(1)
    rig.engine.ended.set_result(None)
    assert [await waiting, await rig.scheduler.wait_for_turn(SlotRequest(3))] == [None, None]


@pytest.mark.parametrize("earlier", ["is counted", "leaves"])
def test_a_ticket_keeps_its_place_while_it_is_counted_and_carries_its_caller(earlier):
    async def scenario():
        world, granted = World(model("a")), []
        served, queue = world.fleet.models["a"], ModelQueue(world.log)

        async def ask(key, counting_seconds):
            stats = RequestStats(Caller(Role.USER, key_number=key))
            async with Ticket(world.fleet, served, queue, stats, Task.EMBED) as ticket:
                scheduler = await ticket.scheduler()
                await asyncio.sleep(counting_seconds)
                outgoing = EngineRequest("/", {}, None)
                grant = await ticket.wait_for_turn(scheduler, outgoing, Reservation(1, 0, 0))
                granted.append(grant.request.caller.key_number)
                scheduler.release(grant)

        slow, quick = asyncio.create_task(ask(1, 20)), asyncio.create_task(ask(2, 0))
        await asyncio.sleep(10)
        assert (granted, queue.waiting) == ([], 2)
        if earlier == "leaves":
            slow.cancel()
        await asyncio.wait([slow, quick])
        assert granted == ([2] if earlier == "leaves" else [1, 2])
        assert not (queue.requests or queue.awaiting_token_count or served.leases)

    simulate(scenario())


def sent_by(key, user=None):
    return Caller(Role.USER, Key(key, key, Role.USER, (), ""), user=user)


@pytest.mark.parametrize("other", [sent_by("b"), sent_by("a", "another")])
def test_one_request_waits_for_one_slot_and_not_for_two_hundred_of_another_key_or_user(other):
    async def scenario():
        rig = Rig(slots=2)
        flood = [await rig.start(number, 10, caller=sent_by("a")) for number in range(201)]
        await asyncio.sleep(3 * PATIENCE_SECONDS + 5)
        await (await rig.start(201, 10, caller=other))
        assert rig.starts[201] == 100
        await asyncio.gather(*flood)
        assert [number for number in rig.starts if number != 201] == list(range(201))

    with nothing_of_the_machine():
        simulate(scenario())


@simulated
async def test_many_end_users_win_their_key_no_more_turns_and_starve_none_of_its_own():
    rig = Rig()
    senders = [sent_by("a", "regular")] * 3 + [sent_by("a", str(at)) for at in range(6)] + [sent_by("b")] * 3
    await asyncio.gather(*[await rig.start(at, 1, caller=each) for at, each in enumerate(senders)])
    assert "".join(senders[number].key_id for number in rig.starts) == "aababab" + "a" * 5


@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 3), st.booleans()), max_size=20),
    st.integers(1, 3),
)
def test_a_key_with_no_slot_is_passed_by_no_key_twice_and_an_unsure_request_meets_no_other_key(script, slots):
    async def scenario():
        rig, wrong = Rig(slots), []
        grant = rig.scheduler._grant

        def checked_grant(request, choice):
            together = {request, *rig.scheduler.state.running}
            if len({each.caller for each in together}) > 1 and any(
                each.may_take_any_slot for each in together
            ):
                wrong.append(request)
            return grant(request, choice)

        rig.scheduler._grant = checked_grant
        tasks = []
        for number, (key, seconds, is_unsure) in enumerate(script):
            await asyncio.sleep(0.001)
            more = {"caller": sent_by(key), "may_take_any_slot": is_unsure and slots > 1}
            tasks.append(await rig.start(number, seconds, **more))
        await asyncio.gather(*tasks)
        assert not wrong
        if slots == 1:
            order = [script[number][0] for number in rig.starts]
            for at, key in enumerate(order[2:], 2):
                since = order[1:at][::-1]
                passed_by = since[: since.index(key)] if key in since else since
                assert len(passed_by) == len(set(passed_by))

    with nothing_of_the_machine():
        simulate(scenario())


@dataclass(frozen=True)
class Arrival:
    after: int
    lasts: int
    gives_up_after: int | None
    name: str
    turns: int
    slots: int
    tokens: int
    asked_slot: int | None
    can_pin_slot: bool


_TALKS = {(name, turns): talk(name, turns, name[0]) for name in ("a1", "a2", "b1") for turns in (1, 3, 5)}
arrivals = st.builds(
    Arrival,
    after=st.sampled_from([0, 0, 5, 40]),
    lasts=st.sampled_from([5, 20, 100]),
    gives_up_after=st.sampled_from([None, None, None, 0, 5, 50]),
    name=st.sampled_from(["a1", "a2", "b1"]),
    turns=st.sampled_from([1, 3, 5]),
    slots=st.sampled_from([1, 1, 1, 2]),
    tokens=st.sampled_from([18000, 30000, 60000]),
    asked_slot=st.sampled_from([None, None, None, 0]),
    can_pin_slot=st.booleans(),
)


def check_choice(state, request, choice):
    taken = [choice.slot, *choice.also, *choice.clear]
    assert len(set(taken)) == len(taken) and all(slot.request is None for slot in taken)
    assert 1 + len(choice.also) == request.slots and request.asked_slot in (None, choice.slot.id)
    assert set(choice.park) <= set(taken)
    if choice.source:
        assert choice.source in state.parked and choice.source.content.shared_marks(request.content)
    for slot in choice.park:
        assert (
            state.costs.file_bytes(slot.cached.tokens, slot.cached.content.turns) <= state.most_parked_bytes
        )
    if state.pool:
        staying = [slot.cached.tokens for slot in state.idle if slot not in taken]
        assert request.tokens + sum(each.tokens for each in state.running) + sum(staying) <= state.pool


@given(
    st.lists(arrivals, max_size=14),
    st.sampled_from([PLAIN, HYBRID]),
    st.sampled_from([None, 64000]),
    st.sampled_from([0, GB, 100 * GB]),
)
def test_nothing_is_overfilled_or_left_taken_and_no_later_request_delays_an_overdue_one(
    script, sizes, pool, room
):
    async def scenario():
        rig, arrived, tasks, wrong = Rig(3, sizes, pool, room), {}, [], []
        grant = rig.scheduler._grant

        def checked_grant(request, choice):
            try:
                check_choice(rig.scheduler.state, request, choice)
            except AssertionError as error:  # A timer's callback would swallow it.
                wrong.append(error)
            return grant(request, choice)

        async def client(request, each):
            try:
                await asyncio.wait_for(rig.serve(request, each.lasts), each.gives_up_after)
            except TimeoutError:
                rig.ends.setdefault(request.number, now())

        rig.scheduler._grant = checked_grant
        for number, each in enumerate(script):
            await asyncio.sleep(each.after)
            arrived[number], content = now(), _TALKS[each.name, each.turns]
            request = SlotRequest(
                number, now(), content, each.slots, each.tokens, each.asked_slot, each.can_pin_slot
            )
            tasks.append(asyncio.create_task(client(request, each)))
        await asyncio.gather(*tasks)
        await rig.check_all_is_released()
        assert not wrong
        return arrived, rig.starts, rig.ends

    with nothing_of_the_machine():
        arrived, starts, ends = simulate(scenario())
    for number, start in starts.items():
        overdue_at = arrived[number] + PATIENCE_SECONDS + 1
        earlier_end = max((ends[each] for each in range(number)), default=0)
        # Until each earlier one had started or left, others could pass on its behalf.
        first_in_line_at = max([overdue_at, *(starts.get(each, ends[each]) for each in range(number))])
        passed = [ends[each] for each in starts if starts[each] <= first_in_line_at and each != number]
        assert start <= max(overdue_at, earlier_end, *passed) + 1
