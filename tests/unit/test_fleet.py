"""Swaps and reloads, on simulated engines."""

import asyncio
import math
from contextlib import suppress
from dataclasses import replace

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from onebit.engines.faults import Failure
from onebit.errors import EngineError, NotNowError, OnebitError, RefusedError
from onebit.gateway.errors import ApiError
from onebit.runtime.memory_arbiter import fewest_to_unload
from onebit.runtime.served_model import TURN_SECONDS
from onebit.runtime.tasks import now
from tests.support.simulated_fleet import LOAD_SECONDS, World, model, simulate


@pytest.fixture(autouse=True, scope="module")
def no_watchdog():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("onebit.runtime.supervisor.watch", lambda *_: asyncio.Event().wait())
        yield


def simulated(scenario):
    def test():
        simulate(scenario())

    return test


async def soon(work):
    """Starts it, and lets it come as far as it can in half a load's time."""
    task = asyncio.ensure_future(work)
    await asyncio.sleep(LOAD_SECONDS / 2)
    return task


async def loaded(*plans, **server):
    world = World(*plans, **server)
    for plan in plans:
        await world.ask(plan.name)
    return world


@simulated
async def test_a_new_model_that_is_asked_for_during_its_reload_answers_itself():
    world = await loaded(model("a"), model("b"), fallback_model="b")
    reload = await soon(world.reload(model("b", 1, "--new"), model("c")))
    assert not reload.done()
    answers = await asyncio.gather(*map(world.ask, "abc"))
    assert answers == [("a",), ("b", "--new"), ("c",)]
    assert await reload == {"restarted": ["b"], "added": ["c"], "removed": ["a"], "cut": []}
    assert (world.states(), world.mib_in_use) == ({"b": "ready", "c": "ready"}, 2)


@simulated
async def test_a_reload_that_fails_changes_nothing():
    world = await loaded(model("a", keep_loaded=True), model("b"), model("d"), max_queue=7)
    plans = (model("d", 1, "--new"), model("b", 1, "--bad"), model("c"))
    reload = await soon(world.reload(*plans, max_queue=9))
    held = [asyncio.ensure_future(world.ask(name)) for name in "bdc"]
    with pytest.raises(EngineError, match=r"Nothing has changed.* b did not start: .*--bad"):
        await reload
    assert [await held[0], await held[1]] == [("b",), ("d",)]
    with pytest.raises(NotNowError, match="c is not served"):
        await held[2]
    assert world.states() == {"a": "ready", "b": "ready", "d": "ready"}
    assert (world.fleet.server.max_queue, world.fleet.models["a"].keep_loaded) == (7, True)
    assert world.starts.count(("a",)) == 1
    with pytest.raises(ApiError, match="no model 'c'"):
        await world.ask("c")


@simulated
async def test_a_model_that_made_room_for_a_failed_reload_comes_back():
    world = await loaded(model("a", 2, keep_loaded=True), model("b"), memory_budget=3)
    with pytest.raises(EngineError):
        await world.reload(model("b"), model("c", 2, "--bad", preload=True))
    assert (world.states(), world.overdrafts) == ({"a": "ready", "b": "ready"}, [])


@simulated
async def test_a_name_that_a_failed_reload_would_move_stays_with_its_model():
    world = await loaded(model("b"), replace(model("a"), aliases=("a", "x")))
    reload = await soon(world.reload(replace(model("b", 1, "--bad"), aliases=("b", "x")), model("a")))
    assert await world.ask("x") == ("a",)
    await asyncio.gather(reload, return_exceptions=True)


@simulated
async def test_the_last_model_left_does_not_answer_for_a_removed_one():
    world = await loaded(model("a"), model("b"))
    await world.reload(model("b"))
    with pytest.raises(ApiError, match="no model 'a'"):
        await world.ask("a")
    assert await world.ask(None) == ("b",)


@simulated
async def test_a_lone_model_hands_its_held_requests_to_its_successor():
    world = await loaded(model("a"))
    reload = await soon(world.reload(model("b")))
    assert await world.ask("a") == ("b",)
    assert (await reload)["restarted"] == ["b"]


@simulated
async def test_as_many_as_fit_stay_and_the_least_recently_used_leaves():
    world = World(model("a"), model("b"), model("c"), memory_budget=2)
    for name in "abac":
        await world.ask(name)
    assert world.states() == {"a": "ready", "b": "unloaded", "c": "ready"}


@simulated
async def test_a_lower_budget_unloads_the_least_recently_used():
    world = await loaded(model("a"), model("b"), model("c"))
    await world.reload(model("a"), model("b"), model("c"), memory_budget=2)
    assert world.states() == {"a": "unloaded", "b": "ready", "c": "ready"}


@simulated
async def test_restarted_models_that_no_longer_fit_together_are_tried_in_turn():
    world = await loaded(model("a"), model("b"), memory_budget=3)
    reload = await soon(world.reload(model("a", 2, "--big"), model("b", 2, "--big")))
    assert await asyncio.gather(world.ask("a"), world.ask("b")) == [("a", "--big"), ("b", "--big")]
    assert ((await reload)["restarted"], world.overdrafts) == (["a", "b"], [])


@simulated
async def test_a_model_that_fits_loads_while_another_drains():
    world = World(model("a", 4), model("b", 4), model("c"), memory_budget=6)
    await world.ask("a")
    long = await soon(world.ask("a", seconds=100))
    queued = [await soon(world.ask("b"))]
    await asyncio.sleep(TURN_SECONDS + 1)
    queued.append(await soon(world.ask("a")))
    assert await world.ask("c") == ("c",)
    assert not long.done()
    assert world.states() == {"a": "draining", "b": "waiting", "c": "ready"}
    details = [world.fleet.models[name].supervisor.detail for name in "ab"]
    assert details == ["Its running requests may finish.", "Waiting for a to unload."]
    assert await asyncio.gather(long, *queued) == [("a",), ("b",), ("a",)]


@simulated
async def test_two_clients_of_models_that_must_swap_cost_a_load_each():
    world = World(model("a", 4), model("b", 4), memory_budget=6)

    async def client(name):
        for _ in range(10):
            await world.ask(name, seconds=1)
            await asyncio.sleep(0.2)

    await asyncio.gather(client("a"), client("b"))
    assert world.starts == [("a",), ("b",)]


@simulated
async def test_a_backlog_holds_another_model_up_for_one_turn_and_loses_no_request():
    world, slot = await loaded(model("a", 4), memory_budget=6), asyncio.Lock()
    await world.reload(model("a", 4), model("b", 4))
    backlog = [await soon(world.ask("a", seconds=2, slots=slot)) for _ in range(200)]
    began = now()
    await world.ask("b")
    assert TURN_SECONDS < now() - began < TURN_SECONDS + 2 + 2
    assert await asyncio.gather(*backlog) == [("a",)] * 200
    assert (world.starts, world.overdrafts) == ([("a",), ("b",), ("a",)], [])


@simulated
async def test_a_model_that_has_been_idle_gives_way_at_once_and_parks_into_what_is_spare():
    world, rooms = World(model("a", 4), model("b", 4), memory_budget=7), []
    for each in world.supervisors:
        each.plan = replace(each.plan, ram_total=64 << 30)
    await world.ask("a")
    a = world.fleet.models["a"]

    async def save(room):
        rooms.append(room)

    a.supervisor.engine.park_slots = save
    await asyncio.sleep(5)
    began = now()
    await world.ask("b")
    assert (now() - began < 1.5, rooms, world.fleet.may_keep_cache(a)) == (True, [3 << 20], True)
    await world.fleet.unload(a)
    assert not world.fleet.may_keep_cache(a)


@simulated
async def test_nobody_is_swapped_out_for_a_client_that_has_left():
    world = World(model("a", 4), model("b", 4), memory_budget=6)
    await world.ask("a")
    long, leaving = await soon(world.ask("a", seconds=100)), await soon(world.ask("b"))
    leaving.cancel()
    await long
    assert (world.states(), await world.ask("b")) == ({"a": "ready", "b": "unloaded"}, ("b",))


@simulated
async def test_a_model_that_a_reload_replaces_finishes_its_queue_though_its_room_is_needed():
    world, slot = await loaded(model("a", 4), model("c"), memory_budget=6), asyncio.Lock()
    queued = [await soon(world.ask("a", seconds=2, slots=slot)) for _ in range(4)]
    await world.reload(model("b", 4, preload=True), model("c"))
    assert await asyncio.gather(*queued) == [("a",)] * 4


@simulated
async def test_a_model_that_cannot_fit_beside_a_kept_one_is_refused():
    world = World(model("a", 2, keep_loaded=True), model("b", 2), memory_budget=3)
    await world.ask("a")
    with pytest.raises(RefusedError, match="kept loaded"):
        await world.ask("b")
    assert world.states() == {"a": "ready", "b": "unloaded"}


@simulated
async def test_a_clients_idle_time_replaces_the_setting_until_the_model_is_unloaded():
    world = await loaded(model("a", idle_unload=1e-9), model("b"))
    a, b = world.fleet.models.values()
    a.keep_alive, b.keep_alive = math.inf, 0
    world.fleet.unload_idle()
    await asyncio.sleep(1)
    assert (world.states(), b.keep_alive) == ({"a": "ready", "b": "unloaded"}, None)


@simulated
async def test_a_reload_lets_a_long_answer_finish_unless_a_drain_timeout_was_given():
    world = await loaded(model("a"), drain_timeout=0)
    long = await soon(world.ask("a", seconds=100))
    changes = await world.reload(model("a", 1, "--new"))
    assert (await long, changes["cut"]) == (("a",), [])
    long = await soon(world.ask("a", seconds=100))
    assert (await world.reload(model("a"), given={"drain_timeout"}))["cut"] == ["a"]
    with pytest.raises(AssertionError, match="stopped under a request"):
        await long


@simulated
async def test_a_replacement_lets_answers_finish_saves_conversations_and_holds_newcomers():
    world = await loaded(model("a"), drain_timeout=0, given={"drain_timeout"})
    member, saves = world.fleet.models["a"], []

    async def save(room):
        saves.append(room > 0)

    member.supervisor.engine.park_slots = save
    long = await soon(world.ask("a", seconds=100))
    restart = await soon(world.fleet.restart(member, unload_drain_seconds=600))
    await asyncio.gather(long, restart, world.ask("a"))
    assert (saves, len(world.starts)) == ([True], 2)


@simulated
async def test_a_replacement_is_retried_like_any_restart_and_a_reload_after_it_is_not():
    world = await loaded(model("a"))
    world.failing_loads = [Failure("out-of-memory", "The GPU's memory has not come back yet")]
    await world.fleet.restart(world.fleet.models["a"])
    assert (world.states(), world.failing_loads) == ({"a": "ready"}, [])
    world.failing_loads = [Failure("out-of-memory", "The new plan is too large")]
    with pytest.raises(NotNowError, match="Nothing has changed"):
        await world.reload(model("a", 1, "--new"))


_PLANS = st.dictionaries(
    st.sampled_from("abcd"),
    st.tuples(st.integers(1, 3), st.sampled_from(["--old", "--new", "--bad"]), st.booleans()),
    min_size=2,
).map(lambda found: [model(n, mib, f"--mib={mib}", arg, preload=pre) for n, (mib, arg, pre) in found.items()])
_EVENTS = st.one_of(
    st.tuples(
        st.sampled_from(["ask", "ask", "ask", "hang up", "unload", "restart"]), st.sampled_from("abcd")
    ),
    st.tuples(st.just("reload"), st.tuples(_PLANS, st.integers(3, 6))),
)


async def _act(world, action, argument):
    with suppress(OnebitError, ApiError):
        if action == "ask":
            assert (await world.ask(argument, seconds=0.4))[0] == argument
        elif action == "hang up":
            with suppress(TimeoutError):
                await asyncio.wait_for(world.ask(argument, seconds=1), 0.3)
        elif action == "reload":
            await world.reload(*argument[0], memory_budget=argument[1])
        elif member := world.fleet.models.get(argument):
            await getattr(world.fleet, action)(member)


@settings(max_examples=40, phases=[Phase.generate])
@given(_PLANS, st.lists(st.tuples(st.sampled_from([0, 0.05, 0.6]), _EVENTS), min_size=6, max_size=20))
def test_under_any_events_the_named_model_answers_within_the_budget_and_nobody_waits_for_ever(plans, events):
    async def scenario():
        world, tasks = World(*plans, memory_budget=4), []
        for pause, event in events:
            await asyncio.sleep(pause)
            tasks.append(asyncio.ensure_future(_act(world, *event)))
        await asyncio.gather(*tasks)
        await asyncio.sleep(3 * LOAD_SECONDS)
        assert not world.overdrafts
        assert world.mib_in_use <= world.fleet.server.memory_budget
        assert set(world.states().values()) <= {"ready", "unloaded", "failed"}
        assert not [line for line in world.lines if "Unexpected" in line]
        assert not any(each.leases or each.waiting for each in world.fleet.models.values())
        await world.fleet.close(1, NotNowError("Stopping."))
        assert world.mib_in_use == 0

    simulate(scenario())


@given(st.lists(st.integers(1, 9), max_size=6), st.integers(0, 15), st.integers(1, 12))
def test_eviction_frees_enough_and_no_more(sizes, kept, wanted):
    def fits_without(leaving):
        return wanted + kept + sum(size for at, size in enumerate(sizes) if at not in leaving) <= 20

    leaving = fewest_to_unload(list(range(len(sizes))), fits_without)
    assert (leaving is None) == (wanted + kept > 20)
    if leaving is not None:
        assert fits_without(leaving)
        assert not any(fits_without(set(leaving) - {spared}) for spared in leaving)


@simulated
async def test_an_unload_during_a_restart_unloads_the_new_engine():
    world = await loaded(model("a"))
    served = world.fleet.models["a"]
    running, restart = await soon(world.ask("a", seconds=5)), await soon(world.fleet.restart(served))
    await asyncio.gather(running, restart, world.fleet.unload(served))
    assert (world.states(), len(world.starts)) == ({"a": "unloaded"}, 2)


@simulated
async def test_a_model_that_waits_its_turn_loads_as_soon_as_a_reload_raises_the_budget():
    plans = [model(name, 6) for name in "abc"]
    world = World(*plans, memory_budget=10)
    long, second, third = [await soon(world.ask(name, seconds=600 if name == "a" else 1)) for name in "abc"]
    reload = await soon(world.reload(*plans, memory_budget=100))
    await third
    assert not long.done()
    await asyncio.gather(long, second, reload)


@simulated
async def test_a_request_that_comes_as_a_departing_model_fails_blocks_nobody():
    world, later = World(model("a")), []
    served, world.failing_loads = world.fleet.models["a"], [Failure("crash", "It crashed")]
    supervisor = served.supervisor
    supervisor._hooks = replace(
        supervisor._hooks, gave_up=lambda _: later.append(asyncio.create_task(world.ask("a")))
    )
    first = await soon(world.ask("a"))
    await world.fleet.unload(served)
    with pytest.raises(NotNowError, match="crashed"):
        await first
    assert await later[0] == ("a",)
