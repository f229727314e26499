"""Making room in memory for a model, by unloading others.

A model first claims its room: it picks who must leave so that it fits beside those that stay and the earlier
claims, and lets their turns end. It then waits until enough of them have gone. Claims that make another model
leave are made in order of arrival, so nobody starves. A model that fits beside everyone who stays claims at once.
"""

import asyncio
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeVar

from onebit.config.schema import Settings
from onebit.errors import RefusedError
from onebit.plan import pools
from onebit.plan.pools import Demand
from onebit.plan.values import Plan
from onebit.runtime.log import Log
from onebit.runtime.served_model import TURN_SECONDS, ServedModel
from onebit.runtime.supervisor import ModelState
from onebit.runtime.tasks import Tasks, now

T = TypeVar("T")
_FREEING_SECONDS = 1.5


class _UnwantedError(Exception):
    pass


def _eviction_order(model: ServedModel) -> tuple[bool, float]:
    """Idle models go before busy ones, and the least recently used first."""
    return bool(model.leases), model.last_used


def fewest_to_unload(candidates: list[T], fits_without: Callable[[list[T]], bool]) -> list[T] | None:
    """Takes from the front, and spares each that need not go. None if all of them are not enough."""
    if not fits_without(leaving := candidates):
        return None
    for spared in reversed(candidates):
        if fits_without(fewer := [each for each in leaving if each is not spared]):
            leaving = fewer
    return leaving


def _share_a_device(one: Demand, other: Demand) -> bool:
    """Unloading a model frees GPU memory only for those that share a card with it."""
    ours, theirs = ({device.identity for device, _ in each.devices} for each in (one, other))
    return not ours.isdisjoint(theirs)


class MemoryArbiter:
    def __init__(
        self,
        limits: Settings,
        has_room_now: Callable[[Plan], bool],
        on_swapped_out: Callable[[ServedModel], None],
        tasks: Tasks,
        log: Log,
    ) -> None:
        self._on_swapped_out = on_swapped_out
        self.limits = limits
        """Gives the memory budget and the drain timeout."""
        self._has_room_now, self._tasks, self._log = has_room_now, tasks, log
        self._started: set[ServedModel] = set()
        self._claims: set[ServedModel] = set()
        self._swapped_out: set[ServedModel] = set()
        self._turn = asyncio.Lock()

    @property
    def residents(self) -> list[ServedModel]:
        """Gives every model that holds memory, also one that a reload has removed and that still drains."""
        self._started = {model for model in self._started if model.resident or model.departure}
        return sorted(self._started, key=_eviction_order)

    @property
    def _budget(self) -> int | None:
        return None if self.limits.memory_budget is None else self.limits.memory_budget << 20

    def set_limits(self, limits: Settings) -> None:
        """Wakes those that wait for their turn, since there may be room now."""
        self.limits = limits
        for model in (*self.residents, *self._claims):
            model.supervisor.changes.notify()

    def fit(self, models: Iterable[ServedModel]) -> bool:
        plans = [model.supervisor.plan for model in models]
        ram_total = next((plan.ram_total for plan in plans), None)
        return pools.fit_together([plan.memory.demand for plan in plans], ram_total, self._budget)

    def spare_host_bytes(self, plan: Plan) -> int:
        """What the models that stay or are about to load leave over. Nothing while one of them is short of memory."""
        models = [*(each for each in self.residents if each.staying), *self._claims]
        if any(each.resident and each.supervisor.state is ModelState.WAITING for each in models):
            return 0
        demands = [each.supervisor.plan.memory.demand for each in models]
        host = pools.fill_pools(demands, plan.ram_total)[-1]
        spare = (host.capacity_bytes or 0) - host.needed_bytes - (plan.settings.memory_floor << 20)
        in_budget = spare if self._budget is None else self._budget - sum(each.total for each in demands)
        return max(min(spare, in_budget), 0)

    async def admit(self, model: ServedModel) -> None:
        """Makes room for a model that has no engine, and starts it. None leaves for one whose clients have left."""
        try:
            while not await self._step(model):
                pass
            model.supervisor.start()
            self._started = {model, *self.residents}
        except _UnwantedError:
            pass
        finally:
            self._drop_claim(model)
            model.supervisor.show_waiting(None)

    def _drop_claim(self, model: ServedModel) -> None:
        self._claims.discard(model)
        model.supervisor.changes.notify()

    async def _step(self, model: ServedModel) -> bool:
        """True once the model can start."""
        if model not in self._claims:
            await self._claim(model)
        others = self.residents
        fits = self.fit([model, *others])
        if fits and (not others or self._has_room_now(model.supervisor.plan)):
            return True
        if leaving := {other.name: other.departure for other in others if other.departure}:
            model.supervisor.show_waiting(f"Waiting for {' and '.join(leaving)} to unload.")
            await asyncio.wait(leaving.values(), return_when=asyncio.FIRST_COMPLETED)
        elif not fits:  # A reload has changed the budget since the claim.
            self._drop_claim(model)
            await asyncio.sleep(0)
        elif self._swapped_out:  # What they have parked goes before any model does.
            while self._swapped_out:
                self._swapped_out.pop().swapped_out = False
            await asyncio.sleep(_FREEING_SECONDS)
        elif spare := self._would_free_memory(model, others):
            self.retire(spare[0], f"since free memory is short for {model.name}")
        else:
            return True
        return False

    def _would_free_memory(self, model: ServedModel, others: list[ServedModel]) -> list[ServedModel]:
        """The models to unload when other programs hold memory that the plan counted on."""
        plan = model.supervisor.plan
        demand = plan.memory.demand
        spare = [
            other for other in others if not (other.keep_loaded or self._cannot_unload_yet(other, model))
        ]
        in_ram = replace(plan, memory=replace(plan.memory, demand=Demand(demand.host)))
        if all(device.gtt is None for device, _ in demand.devices) and self._has_room_now(in_ram):
            return [each for each in spare if _share_a_device(each.plan.memory.demand, demand)]
        return spare

    async def _claim(self, model: ServedModel) -> None:
        since = now()
        # A reload does not queue, since those in the queue may be waiting for it.
        if model.supervisor.held or self._victims(model, wait_for_others=True) == []:
            await self._choose_victims(model, since)
        else:
            async with self._turn:
                await self._choose_victims(model, since)

    async def _choose_victims(self, model: ServedModel, since: float) -> None:
        while True:
            victims = self._victims(model, wait_for_others=True)
            if victims != [] and not (model.wanted or model.supervisor.held):
                raise _UnwantedError
            if victims is not None:
                left = max((each.turn_ends_at(since) for each in victims), default=0) - now()
                if left <= 0 or model.supervisor.held:
                    break
            elif self._victims(model, wait_for_others=False) is not None:
                left = math.inf
            else:
                raise RefusedError(
                    f"{model.name} does not fit beside the models that are kept loaded.",
                    "Remove keep_loaded from one, or raise --memory-budget.",
                )
            model.supervisor.show_waiting("Waiting for another model to have its turn.")
            changes = [other.supervisor.changes.next() for other in (model, *self.residents, *self._claims)]
            await asyncio.wait(changes, timeout=min(left, TURN_SECONDS), return_when=asyncio.FIRST_COMPLETED)
        self._claims.add(model)
        model.swapped_out = False
        for victim in victims:
            # A reload may be removing it, and it would then never return for the requests that it has.
            victim.swapped_out = not model.supervisor.held
            self.retire(victim, f"to make room for {model.name}", math.inf if victim.swapped_out else None)
        self._swapped_out = {each for each in (*self._swapped_out, *victims) if each.swapped_out}

    def _cannot_unload_yet(self, other: ServedModel, model: ServedModel) -> bool:
        """True while `other` has yet to start, or a reload is trying it."""
        return other in self._claims or (other.supervisor.held and not model.supervisor.held)

    def _victims(self, model: ServedModel, wait_for_others: bool) -> list[ServedModel] | None:
        """Gives who must leave, or None if that would not be enough."""
        others = [*(each for each in self.residents if each.staying), *self._claims]
        candidates = [
            other
            for other in sorted(others, key=_eviction_order)
            if not (other.keep_loaded or (wait_for_others and self._cannot_unload_yet(other, model)))
        ]
        return fewest_to_unload(
            candidates, lambda leaving: self.fit([model, *(each for each in others if each not in leaving)])
        )

    def shrink(self) -> None:
        """Sends models away, the least recently used first, until the rest fit."""
        staying = [each for each in self.residents if each.staying]
        for model in [each for each in staying if not each.keep_loaded]:
            if not self.fit(staying):
                staying.remove(model)
                self.retire(model, "to keep within the memory budget")

    def retire(
        self, model: ServedModel, why: str, unload_drain_seconds: float | None = None
    ) -> "asyncio.Task[None]":
        """The model takes no new requests, finishes those that it has, and stops.

        One that is swapped out finishes only those that are running. The others wait for its return.
        """
        if not model.departure:
            self._log.info(f"[{model.name}] Unloading {why}.")
            model.departure = self._tasks.spawn(
                self._depart(model, why, unload_drain_seconds or self.limits.unload_drain_seconds)
            )
        return model.departure

    async def _depart(self, model: ServedModel, why: str, unload_drain_seconds: float) -> None:
        """The watchdog bounds the wait: every request for a slot ends in an answer or a failure."""
        supervisor = model.supervisor
        try:
            while (count := model.unfinished) and not (supervisor.held or model.swapped_out):
                requests = "1 request" if count == 1 else f"{count} requests"
                supervisor.retire(f"Finishing {requests}, then unloading {why}.")
                await supervisor.changes.wait()
            spare = self.spare_host_bytes(model.plan) if model.swapped_out else 0
            await supervisor.stop(
                self.limits.drain_timeout, unload_drain_seconds=unload_drain_seconds, spare_bytes=spare
            )
            if not (supervisor.held or model.wanted):
                model.keep_alive = None
        finally:
            model.departure = None
        if model.swapped_out:
            self._on_swapped_out(model)
