"""One model's parked conversations and shared prefixes: in memory, or with `--keep-cache` on disk."""

import asyncio
import math
import resource
import shutil
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from onebit.config.values import MIB, show_bytes
from onebit.engines.slots import Copied, CopyError, MemoryFile
from onebit.host.machine import memory
from onebit.plan.values import Plan
from onebit.scheduler import kept_files
from onebit.scheduler.fingerprint import Fingerprint
from onebit.scheduler.kept_files import KeptFiles, Seal
from onebit.scheduler.state import HALF_LIFE_SECONDS, Cached, Eviction

_MOST_IN_MEMORY = 256
_SHARE_OF_DESCRIPTORS = 8
_MOST_EVICTIONS = 1024
_SPARE_MEMORY = 512 * MIB

Save = Callable[[Path], Awaitable[Copied]]


def _places_in_memory() -> int:
    """Each file takes a descriptor."""
    return min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // _SHARE_OF_DESCRIPTORS, _MOST_IN_MEMORY)


@dataclass(eq=False, slots=True)
class ParkedFile:
    path: Path
    size: int
    used_at: float
    in_memory: MemoryFile | None = None
    seal: Seal | None = None
    """Of a file on disk."""
    readers: int = 0
    """Requests that have been promised it. It is not dropped while there are any."""
    first_user: str | None = None
    """Of a shared prefix: the name of the conversation that it was computed for."""
    was_reused: bool = False

    @property
    def place(self) -> str:
        return "memory" if self.in_memory else "disk"


class ParkedCaches:
    """Outlives an engine that crashes or is restarted, for as long as its slots' files fit the next one."""

    def __init__(self, key: str, plan: Plan, warn: Callable[[str], None]) -> None:
        self.key, self.plan, self._warn = key, plan, warn
        self.files: dict[Cached, ParkedFile] = {}
        self.evicted: dict[bytes, Eviction] = {}
        """By its last mark, what became of each recent conversation that is no longer anywhere."""
        self.kept = KeptFiles(plan.kept_cache_dir, key) if plan.kept_cache_dir else None
        self._writing = asyncio.Lock()
        self._disk_failed = False
        for cached, path, seal in self.kept.listed() if self.kept else ():
            self.files[cached] = ParkedFile(path, seal.size, cached.used_at, seal=seal)

    @property
    def _disk_limit(self) -> int:
        return self.plan.settings.keep_cache_limit * MIB if self.kept else 0

    @property
    def largest_file(self) -> int:
        return max(self.plan.parking.memory_bytes, self._disk_limit)

    @property
    def limit(self) -> int:
        return self.plan.parking.memory_bytes + self._disk_limit

    @property
    def unused_prefixes(self) -> int:
        lately = time.monotonic() - HALF_LIFE_SECONDS
        return sum(
            not file.was_reused and file.used_at > lately and cached.is_shared_prefix
            for cached, file in self.files.items()
        )

    def note_evicted(self, cached: Cached, reason: str) -> None:
        if cached.content.turns:
            self.evicted[cached.content.marks[-1]] = Eviction(reason, cached.used)
            if len(self.evicted) > _MOST_EVICTIONS:
                del self.evicted[next(iter(self.evicted))]

    def forget_missing_files(self) -> None:
        """While this model was unloaded, other models' files may have pushed its own out."""
        for cached in [each for each, file in self.files.items() if not file.path.exists()]:
            del self.files[cached]
            self.note_evicted(cached, "evicted")

    def note_use(self, content: Fingerprint) -> None:
        """A shared prefix stays fresh for as long as any conversation that began with it goes on."""
        for cached, file in self.files.items():
            if cached.is_shared_prefix and content.extends(cached.content):
                file.used_at, file.first_user = time.monotonic(), file.first_user or content.name
                file.was_reused |= content.name != file.first_user
                if not file.in_memory:
                    kept_files.touch(file.path)

    async def drop(self, cached: Cached, reason: str | None = "evicted") -> None:
        if (file := self.files.pop(cached, None)) is None:
            return
        if reason:
            self.note_evicted(cached, reason)
        # Freeing gigabytes takes long enough to hold up every stream.
        if file.in_memory:
            await asyncio.to_thread(file.in_memory.close)
        else:
            await asyncio.to_thread(kept_files.remove, file.path)

    def _in_memory(self) -> list[Cached]:
        return [cached for cached, file in self.files.items() if file.in_memory]

    @property
    def bytes_in_memory(self) -> int:
        return sum(file.size for file in self.files.values() if file.in_memory)

    async def free_memory(self, reason: str, keep_bytes: int = 0) -> None:
        """The longest unused go first."""
        for cached in sorted(self._in_memory(), key=lambda each: self.files[each].used_at):
            if self.bytes_in_memory > keep_bytes:
                await self.drop(cached, reason)

    async def _make_room(self, size: int, in_slots: Collection[Fingerprint]) -> bool:
        """Drops first what a slot holds a later turn of, then what should save the least for the room it takes."""
        places, limit, now = _places_in_memory(), self.plan.parking.memory_bytes, time.monotonic()

        def order(cached: Cached) -> tuple[bool, float]:
            file = self.files[cached]
            outdated = not cached.is_shared_prefix and any(each.extends(cached.content) for each in in_slots)
            tokens = cached.tokens * (1 if file.was_reused else cached.return_probability)
            worth = math.log2(max(tokens, 1) / max(file.size, limit / places, 1))
            return not outdated, worth - (now - file.used_at) / HALF_LIFE_SECONDS

        while True:
            held = self._in_memory()
            if len(held) < places and self.bytes_in_memory + size <= limit:
                return True
            if size > limit:
                return False
            if not (unread := [each for each in held if not self.files[each].readers]):
                return False
            await self.drop(min(unread, key=order))

    async def _to_memory(
        self, cached: Cached, expected: int, save: Save, in_slots: Collection[Fingerprint]
    ) -> Cached | None:
        if not await self._make_room(expected, in_slots):
            return None
        available = memory()[1]
        if (
            available is not None
            and available - expected < self.plan.settings.memory_floor * MIB + _SPARE_MEMORY
        ):
            return None
        file, stored = MemoryFile(), None
        try:
            copied = await save(file.path)
            if await self._make_room(copied.size, in_slots):
                stored = replace(cached, tokens=copied.tokens)
                self.files[stored] = ParkedFile(file.path, copied.size, time.monotonic(), file)
            return stored
        finally:
            if stored is None:
                file.close()

    async def _to_disk(self, kept: KeptFiles, cached: Cached, expected: int, save: Save) -> Cached:
        partial = kept.new_partial()
        try:
            if (free := shutil.disk_usage(kept.folder).free) < expected:
                raise CopyError(f"it needs about {show_bytes(expected)}, and {show_bytes(free)} is free")
            copied = await save(partial)
            if copied.size > self._disk_limit:
                raise CopyError(f"its {show_bytes(copied.size)} are over --keep-cache-limit")
            stored = replace(cached, tokens=copied.tokens)
            seal = await asyncio.to_thread(Seal.of, partial)
            path = await asyncio.to_thread(kept.keep, partial, stored, seal)
        finally:
            with suppress(OSError):
                partial.unlink()
        self.files = {each: found for each, found in self.files.items() if found.path != path}
        self.files[stored] = ParkedFile(path, copied.size, time.monotonic(), seal=seal)
        return stored

    async def _trim_disk(self, kept: KeptFiles) -> None:
        spared = {file.path for file in self.files.values() if file.readers}
        removed = await asyncio.to_thread(kept.trim, self._disk_limit, spared)
        for cached in [each for each, file in self.files.items() if file.path in removed]:
            await self.drop(cached)

    async def put(
        self, cached: Cached, expected: int, save: Save, in_slots: Collection[Fingerprint], memory_too: bool
    ) -> Cached | None:
        """Saves to disk if it is kept there, else to memory. None when there is no room. Raises CopyError."""
        async with self._writing:
            stored = None
            if self.kept and expected <= self._disk_limit:
                try:
                    stored, self._disk_failed = await self._to_disk(self.kept, cached, expected, save), False
                except (CopyError, OSError) as error:
                    if not self._disk_failed:
                        cause = error.strerror if isinstance(error, OSError) else error
                        self._warn(f"A conversation was not kept in {self.kept.folder}: {cause}.")
                    self._disk_failed = True
            if stored is None and memory_too:
                stored = await self._to_memory(cached, expected, save, in_slots)
            if stored:
                await self._drop_earlier_turns(stored)
                if self.kept and stored in self.files and not self.files[stored].in_memory:
                    await self._trim_disk(self.kept)
            return stored if stored in self.files else None

    async def _drop_earlier_turns(self, newest: Cached) -> None:
        """A file on disk gives way only to another on disk, so that a full disk costs nothing that was kept."""
        on_disk = not self.files[newest].in_memory
        for cached, file in list(self.files.items()):
            same_sort = cached is not newest and cached.is_shared_prefix == newest.is_shared_prefix
            replaceable = not file.readers and (file.in_memory or on_disk)
            if same_sort and replaceable and newest.content.extends(cached.content):
                await self.drop(cached, reason=None)
