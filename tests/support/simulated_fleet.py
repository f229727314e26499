"""The real fleet, supervisors and reload, over engines that exist only in memory, on a clock that never waits."""

import asyncio
import selectors
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from onebit.config.layers import Layer, Stack, derived
from onebit.config.schema import Settings
from onebit.engines.capabilities import Capabilities
from onebit.engines.faults import EngineFaultError, Failure
from onebit.gateway.model_names import find_model
from onebit.models.facts import ModelFacts
from onebit.plan.pools import Demand, Memory
from onebit.plan.values import EngineInfo, Limits, Plan
from onebit.runtime.engine import ActiveRequest
from onebit.runtime.fleet import Fleet
from onebit.runtime.launch import launch_of
from onebit.runtime.reload import reload
from onebit.runtime.supervisor import Hooks, Supervisor
from onebit.scheduler.request import Caller

LOAD_SECONDS = 1


def simulate(scenario):
    """Runs a coroutine. Time jumps to the next timer, and a scenario that would never end fails."""

    class Jumping(selectors.SelectSelector):
        now = 0.0

        def select(self, timeout=None):
            assert timeout is not None and self.now < 3600, "the scenario is stuck"
            self.now += timeout
            return []

    loop = asyncio.SelectorEventLoop(selector := Jumping())
    loop.time = lambda: selector.now
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        return runner.run(scenario)


def model(name, mib=1, *args, **settings):
    """The plan of a model that takes `mib`. With the argument `--bad`, its engine fails to load."""
    return Plan(
        kind="llama",
        name=name,
        aliases=(name,),
        argv=(name, *args),
        env={},
        device="cpu",
        mode="chat",
        limits=Limits(1, 1024, 1024, 1024),
        memory=Memory({}, 0, 0, 0, Demand(mib << 20), ()),
        engine=EngineInfo(Path("engine")),
        model=ModelFacts((Path(name),), {}, ()),
        stack=Stack((Layer(derived("test"), settings),)),
    )


class _Engine:
    def __init__(self, plan):
        loop = asyncio.get_running_loop()
        self.plan, self.argv, self.requests, self.answered = plan, plan.argv, set(), 0
        self.park_slots, self.cache_key, self.capabilities = None, "key", Capabilities()
        self.ended = loop.create_future()
        self.child = SimpleNamespace(exited=loop.create_future(), read=lambda: None, tail=[], stop=self._stop)

    async def end(self, failure):
        if not self.ended.done():
            self.ended.set_result(failure)

    async def _stop(self, _):
        await asyncio.sleep(0.1)
        return True


class _Supervisor(Supervisor):
    def __init__(self, plan, world):
        async def replan(plan, _):
            return plan

        super().__init__(plan, Hooks(replan, None), world.log)
        self._world = world
        world.supervisors.append(self)

    def start(self):
        super().start()
        self._world.saw_start(self.plan)

    def _launch(self):
        self.engine, self.launch = _Engine(self.plan), launch_of(self.plan)
        return self.engine

    async def _bring_up(self, engine):
        await asyncio.sleep(LOAD_SECONDS)
        if self._world.failing_loads:
            raise EngineFaultError(self._world.failing_loads.pop())
        if "--bad" in engine.argv:
            raise EngineFaultError(Failure("bad-argument", "The engine rejected --bad", retryable=False))


class World:
    def __init__(self, *plans, **server):
        self.lines, self.supervisors, self.starts, self.overdrafts = [], [], [], []
        self.failing_loads = []
        """How each of the next loads fails."""
        say = self.lines.append
        self.log = SimpleNamespace(info=say, detail=say, warning=say, error=say, path=Path("log"))
        self.fleet = Fleet(
            plans, Settings(**server), lambda plan: _Supervisor(plan, self), lambda _: True, self.log
        )

    @property
    def mib_in_use(self):
        return sum(each.plan.memory.demand.total for each in self.supervisors if each.active) >> 20

    def saw_start(self, plan):
        self.starts.append(plan.argv)
        if self.mib_in_use > (self.fleet.arbiter.limits.memory_budget or 1 << 30):
            self.overdrafts.append(plan.argv)

    def states(self):
        return {name: str(member.supervisor.state) for name, member in self.fleet.models.items()}

    async def ask(self, name, seconds=0.1, slots=None):
        """Goes a request's way, and gives the command line of the engine that answered."""
        member, work = find_model(self.fleet, Caller(), name), ActiveRequest(slots=1)
        await self.fleet.lease(member, work)
        try:
            await member.supervisor.ready()
            async with slots or nullcontext():
                engine = await member.supervisor.ready()
                with member.at_engine(engine, work):
                    await asyncio.sleep(seconds)
            assert not engine.ended.done(), "the engine was stopped under a request"
            return engine.argv
        finally:
            member.release(work)

    async def reload(self, *plans, **server):
        return await reload(self.fleet, plans, replace(self.fleet.server, **server), lambda: None)
