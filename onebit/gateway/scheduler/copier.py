"""Moving caches between an engine's slots and the parked files, and timing it."""

import time
from dataclasses import replace
from pathlib import Path

from onebit.gateway.scheduler.parked import Parked
from onebit.gateway.scheduler.state import EMPTY, Cached, Slot, State
from onebit.kinds.slots import Copied, CopyError, CopyNotTriedError, SlotAbility
from onebit.runtime.engine import Engine
from onebit.runtime.log import Log

_MOST_SETBACKS = 4
_PAUSE_SECONDS = 600


class Copier:
    """A copy that fails costs time and never a request: the engine computes what is missing."""

    def __init__(self, ability: SlotAbility, engine: Engine, state: State, parked: Parked, log: Log) -> None:
        self._ability, self._engine, self._state, self._parked, self._log = (
            ability,
            engine,
            state,
            parked,
            log,
        )
        self._setbacks = 0
        self._paused_until = 0.0
        self.seconds = 0.0
        """Spent copying, in all."""

    @property
    def works(self) -> bool:
        return self._engine.plan.parking.possible and time.monotonic() >= self._paused_until

    def stop_for_good(self) -> None:
        self._paused_until = float("inf")

    def note_success(self) -> None:
        self._setbacks = 0

    def note_setback(self, cause: str) -> None:
        """An engine on which copies keep failing, or keep being of no use, is spared them for a while."""
        if self._engine.ended.done():
            return
        self._setbacks += 1
        if self._setbacks < _MOST_SETBACKS:
            self._log.detail(f"[{self._engine.plan.name}] {cause}.")
            return
        self._setbacks = 0
        self._paused_until = max(self._paused_until, time.monotonic() + _PAUSE_SECONDS)
        self._log.warning(
            f"[{self._engine.plan.name}] {cause}. No conversation is parked for {_PAUSE_SECONDS // 60} minutes. "
            "If that recurs, give the engine a prompt cache of its own, with --cache-ram 8G --park-ram 0."
        )

    def _timed(self, copied: Copied) -> Copied:
        self.seconds += copied.seconds
        self._engine.progressed_at = time.monotonic()
        return copied

    async def park(self, slot: Slot, memory_too: bool = True) -> Cached | None:
        cached, costs = slot.cached, self._state.costs

        async def save(target: Path) -> Copied:
            copied = self._timed(await self._ability.save(self._engine, slot.id, target))
            costs.saving.saw(copied.size, copied.seconds)
            if not copied.tokens:
                raise CopyError("the engine had emptied the slot")
            return copied

        expected = costs.file_bytes(cached.tokens, cached.content.turns)
        in_slots = [each.cached.content for each in self._state.slots]
        try:
            return await self._parked.put(cached, expected, save, in_slots, memory_too)
        except (CopyError, OSError) as error:
            self.note_setback(f"Slot {slot.id} was not parked: {error}")
            return None

    async def bring_back(self, slot: Slot, source: Cached) -> bool:
        if (file := self._parked.files.get(source)) is None:
            return False
        if not file.path.exists():  # Another model's files have pushed it out, or the user has.
            await self._parked.drop(source)
            return False
        try:
            copied = self._timed(await self._ability.restore(self._engine, slot.id, file.path))
        except CopyNotTriedError as error:
            self._log.detail(
                f"[{self._engine.plan.name}] A parked conversation was not brought back: {error}."
            )
            return False
        except CopyError as error:
            slot.cached = EMPTY
            # Also when the engine died of it: the next one must not be given the same file.
            await self._parked.drop(source, "evicted, since its file could not be read")
            self.note_setback(f"A parked conversation was not brought back: {error}")
            return False
        self._state.costs.restoring.saw(copied.size, copied.seconds)
        slot.copyable = True
        slot.cached, file.used_at = replace(source, tokens=copied.tokens), time.monotonic()
        return True

    async def clear(self, slot: Slot) -> None:
        slot.cached = EMPTY
        await self._ability.erase(self._engine, slot.id)
