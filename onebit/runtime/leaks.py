"""Judging what an engine really holds against its plan. It reads nothing, and is told the time."""

import math
from dataclasses import dataclass
from typing import Any

from onebit.config.values import GIB, MIB, show_bytes
from onebit.host.process_memory import HeldMemory
from onebit.plan.values import Notice, Plan

_FIRST_PAUSE_SECONDS = 300
_LONGEST_PAUSE_SECONDS = 3600
_SHORTEST_LIFE_SECONDS = 60
_IDLE_SECONDS = 2
_WAIT_FOR_IDLE_SECONDS = 600


@dataclass(frozen=True)
class Situation:
    now: float
    idle_seconds: float
    """0 while the model has a request."""
    answered: int
    """By this engine."""
    memory_is_short: bool


def planned_on_gpu(plan: Plan) -> int:
    return sum(size for device, size in plan.memory.demand.devices if not device.worker)


def _margin(plan: Plan, planned: int) -> float:
    given = plan.settings.leak_margin
    if given is None:
        return max(GIB, planned // 10)
    return given * MIB if given else math.inf


def _growth(plan: Plan, first: HeldMemory, held: HeldMemory) -> str | None:
    """Describes growth that a new engine would undo. What it held from the start would only come back."""
    gpu, host = planned_on_gpu(plan), plan.memory.demand.host
    if held.gpu is not None and held.gpu > max(gpu, first.gpu or 0) + _margin(plan, gpu):
        return (
            f"The engine's GPU memory has grown to {show_bytes(held.gpu)}, and {show_bytes(gpu)} was planned."
        )
    caches = plan.memory.prompt_cache + plan.memory.checkpoints
    expected = max(host, first.unreclaimable + caches)
    if plan.settings.cache_ram != -1 and held.unreclaimable > expected + _margin(plan, host):
        return f"The engine's RAM has grown to {show_bytes(held.unreclaimable)}, and {show_bytes(host)} was planned."
    return None


def _underestimate(plan: Plan, held: HeldMemory) -> str | None:
    planned, total = plan.memory.demand.host + planned_on_gpu(plan), held.unreclaimable + (held.gpu or 0)
    if planned and plan.settings.cache_ram != -1 and total > planned + _margin(plan, planned):
        return f"The engine holds {show_bytes(total)}, and {show_bytes(planned)} was planned."
    return None


class LeakWatch:
    """One for each model. It outlives the engines, so that it can tell a leak that keeps coming back."""

    def __init__(self) -> None:
        self.held: HeldMemory | None = None
        self.warning: Notice | None = None
        self.replacements = 0
        self._engine: object = None
        self._first: HeldMemory | None = None
        self._first_seen_at = 0.0
        self._leaking_since: float | None = None
        self._replaced_at = -math.inf
        self._pause = 0.0

    def forget_engine(self) -> None:
        self.held = self.warning = self._engine = self._first = self._leaking_since = None

    def observe(self, engine: object, plan: Plan, held: HeldMemory, now: float) -> Notice | None:
        """Takes a reading of an engine that is ready. Gives a warning the first time that it applies."""
        if engine != self._engine or not self._first:
            self.forget_engine()
            self._engine, self._first, self._first_seen_at = engine, held, now
        self.held, before = held, self.warning
        if growth := _growth(plan, self._first, held):
            hint = "onebit replaces it between requests. --leak-margin sets how far it may grow."
            self.warning = Notice("memory-leak", growth, hint)
            self._leaking_since = now if self._leaking_since is None else self._leaking_since
        else:
            excess = _underestimate(plan, held)
            hint = "Leave it that much room: lower the context, or set --memory-floor."
            self.warning = Notice("over-plan", excess, hint) if excess else None
            self._leaking_since = None
        return self.warning if self.warning and not (before and before.id == self.warning.id) else None

    def wants_replacement(self, situation: Situation) -> bool:
        if self._leaking_since is None:
            return False
        now = situation.now
        if now - self._replaced_at < self._pause:
            # The leak came back early. Only a real shortage is worth another load, and only after real work.
            worked = situation.answered > 0 and now - self._first_seen_at >= _SHORTEST_LIFE_SECONDS
            return situation.memory_is_short and worked
        overdue = now - self._leaking_since >= _WAIT_FOR_IDLE_SECONDS
        return situation.idle_seconds >= _IDLE_SECONDS or situation.memory_is_short or overdue

    def replaced(self, now: float) -> None:
        """Each replacement that follows soon on the last doubles the pause before the next."""
        soon = now - self._replaced_at < 2 * max(self._pause, _FIRST_PAUSE_SECONDS)
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS) if soon else _FIRST_PAUSE_SECONDS
        self._replaced_at = now
        self.replacements += 1
        self.forget_engine()

    def to_json(self, plan: Plan) -> dict[str, Any]:
        held = self.held
        return {
            "resident_bytes": held and held.resident,
            "unreclaimable_bytes": held and held.unreclaimable,
            "gpu_bytes": held and held.gpu,
            "planned_host_bytes": plan.memory.demand.host,
            "planned_gpu_bytes": planned_on_gpu(plan),
            "leaking": self._leaking_since is not None,
            "replacements": self.replacements,
        }
