"""Moving caches between an engine's slots and the parked files, and timing it."""

import asyncio
import time
from dataclasses import replace
from pathlib import Path

from onebit.engines.faults import Failure
from onebit.engines.slots import Copied, CopyError, CopyNotTriedError, SlotApi
from onebit.runtime.engine import Engine
from onebit.runtime.log import Log
from onebit.scheduler.parked import ParkedCaches, ParkedFile
from onebit.scheduler.state import EMPTY, Cached, Slot, State

_MOST_SETBACKS = 4
_PAUSE_SECONDS = 600


class SlotCopier:
    """A copy that fails costs time and never a request: the engine computes what is missing."""

    def __init__(
        self, slot_api: SlotApi, engine: Engine, state: State, parked: ParkedCaches, log: Log
    ) -> None:
        self._slot_api, self._engine, self._log = slot_api, engine, log
        self._state, self._parked = state, parked
        self._setbacks = 0
        self._paused_until = 0.0
        self.seconds = 0.0
        """Spent copying, in all."""

    @property
    def works(self) -> bool:
        engine = self._engine
        return (
            engine.plan.parking.possible
            and not engine.scale_changes
            and time.monotonic() >= self._paused_until
        )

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
        self._paused_until = time.monotonic() + _PAUSE_SECONDS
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
            copied = self._timed(await self._slot_api.save(self._engine, slot.id, target))
            costs.saving.saw(copied.size, copied.seconds)
            if not copied.tokens:
                raise CopyError("the engine had emptied the slot")
            if self._engine.scale_changes:
                raise CopyError("the adapters' scales were changed meanwhile")
            return copied

        expected = costs.file_bytes(cached.tokens, cached.content.turns)
        in_slots = [each.cached.content for each in self._state.slots]
        try:
            return await self._parked.put(cached, expected, save, in_slots, memory_too)
        except (CopyError, OSError) as error:
            self.note_setback(f"Slot {slot.id} was not parked: {error}")
            return None

    async def _restore_checked(self, slot: Slot, file: ParkedFile) -> Copied:
        """A kept file is hashed while the engine reads it. Hashing first would add half to the restore's time.

        Should it be damaged, the engine must go: erasing a slot leaves its cells as they are, and attention spreads
        a NaN even from a cell that is masked.
        """
        if not file.seal:
            return await self._slot_api.restore(self._engine, slot.id, file.path)
        try:
            stream = file.path.open("rb")
        except OSError as error:
            raise CopyNotTriedError(error.strerror) from None
        restoring = asyncio.ensure_future(self._slot_api.restore(self._engine, slot.id, file.path))
        try:
            if await asyncio.to_thread(file.seal.is_intact, stream):
                return await restoring
            await self._engine.condemn(Failure("damaged-cache", f"{file.path} is damaged", "Check the disk."))
            raise CopyError("its checksum is wrong")
        finally:
            stream.close()
            restoring.cancel()

    async def restore(self, slot: Slot, source: Cached) -> bool:
        if (file := self._parked.files.get(source)) is None:
            return False
        if file.seal and not file.seal.is_untouched(file.path):
            await self._parked.drop(source)  # Most often, another model's files have pushed it out.
            return False
        try:
            copied = self._timed(await self._restore_checked(slot, file))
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
        if self._engine.scale_changes:
            await self.clear(slot)
            return False
        self._state.costs.restoring.saw(copied.size, copied.seconds)
        slot.copyable, slot.scales, file.was_reused = True, 0, True
        slot.cached, file.used_at = replace(source, tokens=copied.tokens), time.monotonic()
        return True

    async def clear(self, slot: Slot) -> None:
        slot.cached = EMPTY
        if await self._slot_api.erase(self._engine, slot.id):
            slot.key_ids = set()
