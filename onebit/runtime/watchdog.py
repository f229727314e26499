"""Judging a running engine by its progress. Neither silence nor a healthy /health says anything about that."""

import asyncio
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

from onebit.runtime.engine import Engine, error_text
from onebit.runtime.failures import EngineFaultError, Failure, recognise, worker_lost

_SLOWDOWN = 4
_FASTEST_ASSUMED = 50.0
_UNSEEN_SPEED = 10.0
_RAISE = "If the model is merely slow, raise --stall-timeout."


def prefill_allowance(tokens: int, speeds: Sequence[float]) -> float:
    """Seconds that one batch may take without a sign of life: at a quarter of the slowest speed seen."""
    return tokens / min(min(speeds, default=_UNSEEN_SPEED) / _SLOWDOWN, _FASTEST_ASSUMED)


def _position(slot: dict[str, Any]) -> tuple[Any, int, int]:
    following = slot.get("next_token") or {}
    decoded = (following[0] if isinstance(following, list) else following).get("n_decoded", 0)
    return slot.get("id_task"), slot.get("n_prompt_tokens_processed", 0), decoded


class Watchdog:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._positions: dict[Any, tuple[int, int]] = {}
        self._decoding: set[Any] = set()
        self._answered_at = self._moved_at = time.monotonic()
        self._unread = 0

    @property
    def _stall(self) -> float:
        return self._engine.plan.facts.stack.settings.stall_timeout

    async def watch(self) -> NoReturn:
        engine = self._engine
        workers = await _worker_addresses(engine)
        while True:
            interval = min(1.0, self._stall / 4)
            with suppress(TimeoutError):
                await asyncio.wait_for(engine.suspect.wait(), interval)
            if engine.suspect.is_set():
                await self._try_own_request()
            await _check_workers(engine, workers)
            slots = await engine.busy_slots(interval)
            # Older engines answer /slots only between batches, but /health at any time.
            if slots is not None or (await engine.call("/health", timeout=interval))[0]:
                self._answered_at = time.monotonic()
            self._judge(slots, time.monotonic())

    def _observe(self, slots: list[dict[str, Any]], now: float) -> None:
        positions = {task: (read, decoded) for task, read, decoded in map(_position, slots)}
        if positions != self._positions:
            earlier = {task: self._positions[task] for task in positions if task in self._positions}
            read = sum(positions[task][0] - before[0] for task, before in earlier.items())
            if read >= 32:
                self._engine.saw_prefill(read, now - self._moved_at)
            advanced = {task for task, before in earlier.items() if positions[task][1] > before[1]}
            self._decoding = (self._decoding & positions.keys()) | advanced
            self._positions, self._moved_at, self._unread = positions, now, 0

    def _judge(self, slots: list[dict[str, Any]] | None, now: float) -> None:
        engine = self._engine
        if slots is not None:
            self._observe(slots, now)
        work = [each for each in engine.work if not each.waits_on_client]
        if slots == [] and not work:
            self._moved_at, self._unread = now, 0
        if now - max(self._answered_at, engine.progressed_at) > self._stall:
            message = f"The engine is frozen: it has answered nothing for {now - self._answered_at:.0f} s"
            raise EngineFaultError(Failure("frozen", message, "See `dmesg`."))

        if slots is None or len(self._decoding) < max(len(work), len(self._positions)):
            self._unread = max(self._unread, sum(each.unread_tokens for each in (*work, *engine.abandoned)))
        allowance = prefill_allowance(min(self._unread, engine.plan.batch_size), engine.prefill_speeds)
        if (silent := now - max(self._moved_at, engine.progressed_at)) > self._stall + allowance:
            raise EngineFaultError(
                Failure("stalled", f"The engine made no progress for {silent:.0f} s", _RAISE)
            )

    async def _try_own_request(self) -> None:
        """An error's text may echo a prompt, so only the failure of a request of our own counts."""
        engine = self._engine
        engine.suspect.clear()
        status, answer = await engine.try_request(min(self._stall / 2, 5))
        if status >= 500:
            text = error_text(answer)
            raise EngineFaultError(
                recognise([text]) or Failure("decode-failed", "Every request fails", line=text)
            )


async def _worker_addresses(engine: Engine) -> dict[str, tuple[Any, ...]]:
    """The workers that the engine is seen to be connected to."""
    addresses: dict[str, tuple[Any, ...]] = {}
    for endpoint in engine.plan.facts.stack.settings.rpc:
        host, _, port = endpoint.rpartition(":")
        with suppress(OSError):
            found = await asyncio.get_running_loop().getaddrinfo(host, int(port), family=socket.AF_INET)
            for address in engine.child.peers() & {each[4] for each in found}:
                addresses[endpoint] = address
    return addresses


async def _check_workers(engine: Engine, workers: dict[str, tuple[Any, ...]]) -> None:
    """A worker cannot be asked while the engine is attached, but the engine's connection to it can be seen."""
    peers = engine.child.peers() if workers else set()
    if gone := [endpoint for endpoint, address in workers.items() if address not in peers]:
        await asyncio.sleep(0.2)  # An engine that has died has no connections either.
        raise EngineFaultError(worker_lost(gone))
