"""Who gets into the engine when: first come, first served, by slots and by room in a shared KV pool."""

import asyncio
from collections import deque
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Cost:
    slots: int
    tokens: int


def output_allowed(prompt: int, share: int, pool: int) -> int:
    """A short prompt and its answer stay within one slot's share, so that such requests run side by side.

    A longer one may still write a whole share, and waits for the room.
    """
    return max(min(share - prompt if prompt <= share // 2 else share, pool - prompt), 0)


class Admission:
    def __init__(self, slots: int, pool: int) -> None:
        self.slots, self.pool = slots, pool
        self.busy = self.reserved = 0
        self._waiting: deque[tuple[Cost, asyncio.Future[None]]] = deque()

    def _take(self, cost: Cost) -> bool:
        """A request that is larger than everything runs alone."""
        if self.busy and (self.busy + cost.slots > self.slots or self.reserved + cost.tokens > self.pool):
            return False
        self.busy += cost.slots
        self.reserved += cost.tokens
        return True

    async def enter(self, cost: Cost) -> None:
        if not self._waiting and self._take(cost):
            return
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting.append((cost, turn))
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self.leave(cost)
            elif (cost, turn) in self._waiting:
                self._waiting.remove((cost, turn))
                self._admit()
            raise

    def leave(self, cost: Cost) -> None:
        self.busy -= cost.slots
        self.reserved -= cost.tokens
        self._admit()

    def _admit(self) -> None:
        while self._waiting and (self._waiting[0][1].cancelled() or self._take(self._waiting[0][0])):
            _, turn = self._waiting.popleft()
            if not turn.cancelled():
                turn.set_result(None)
