"""What onebit can ask of an engine's slots: to run a request in a given one, and to save and restore one."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onebit.engines.running import EngineRequest, RunningEngine
from onebit.plan.values import Plan


class CopyError(Exception):
    """A slot was not saved or restored. The message is the cause, and quotes no prompt."""


class CopyNotTriedError(CopyError):
    """onebit could not even ask, so neither the file nor the slot has been touched."""


@dataclass(frozen=True)
class SlotAction:
    """A client's own request to save, restore or erase a slot."""

    slot: int
    action: str


@dataclass(frozen=True)
class Copied:
    tokens: int
    size: int
    seconds: float


@dataclass(frozen=True)
class SlotOptions:
    """What a request itself says about slots."""

    slot: int | None = None
    reuses: bool = True
    """False when it asks to be computed afresh."""
    copyable: bool = True
    """False when its cache depends on something that a slot's file does not record."""
    is_stateless: bool = False
    """True when the engine starts it from nothing, whatever its slot holds."""


class MemoryFile:
    """A file that lives in this process's memory, and that a child can open by a path. It cannot outlive us."""

    def __init__(self) -> None:
        self._descriptor = os.memfd_create("onebit-parked")
        os.fchmod(self._descriptor, 0o600)
        self.path = Path(f"/proc/{os.getpid()}/fd/{self._descriptor}")

    def close(self) -> None:
        os.close(self._descriptor)


class SlotApi(ABC):
    @abstractmethod
    def options(self, request: EngineRequest) -> SlotOptions: ...

    @abstractmethod
    def pin_slot(self, request: EngineRequest, slot: int) -> None:
        """Makes the request run in that slot."""

    @abstractmethod
    def forbid_reuse(self, request: EngineRequest) -> None:
        """Makes the request compute all of its prompt, whatever the engine has cached."""

    @abstractmethod
    async def prefill(
        self, engine: RunningEngine, path: str, document: dict[str, Any], slot: int
    ) -> bytes | None:
        """Computes a request's prompt in that slot, and writes next to nothing. Gives the answer, if it is one."""

    @abstractmethod
    async def save(self, engine: RunningEngine, slot: int, target: Path) -> Copied:
        """Raises CopyError unless the whole slot is in the file."""

    @abstractmethod
    async def restore(self, engine: RunningEngine, slot: int, source: Path) -> Copied:
        """Raises CopyError, after which the slot is empty."""

    @abstractmethod
    async def erase(self, engine: RunningEngine, slot: int) -> bool:
        """Whether the slot is now empty."""

    @abstractmethod
    def action_in(self, method: str, path: str, query: Mapping[str, str]) -> SlotAction | None: ...

    @abstractmethod
    def sets_scales(self, method: str, path: str) -> bool:
        """Whether a client's request sets the scales of the model's adapters."""

    @abstractmethod
    def adapters(self, plan: Plan) -> list[str]:
        """The words of the command that give the model adapters."""

    async def copy(self, engine: RunningEngine, from_slot: int, to_slot: int) -> bool:
        """Copies one slot to another through memory. False when the engine cannot."""
        if not engine.plan.parking.possible:
            return False
        file = MemoryFile()
        try:
            await self.save(engine, from_slot, file.path)
            await self.restore(engine, to_slot, file.path)
        except CopyError:
            return False
        finally:
            file.close()
        return True
