"""Booking each request: in the list of recent ones, the log, its model's history, its key's usage and the metrics."""

import asyncio
import time
from collections import deque
from typing import Any
from weakref import WeakKeyDictionary

from onebit.config.keys import Role
from onebit.errors import OnebitError
from onebit.gateway.metrics import DEPTHS, Metrics, depth_of
from onebit.gateway.records import Record, log_line
from onebit.host import usage_log
from onebit.plan.values import Notice
from onebit.runtime.fleet import Fleet
from onebit.runtime.log import Log
from onebit.runtime.served_model import ServedModel
from onebit.runtime.tasks import as_onebit_error
from onebit.scheduler.request import Caller

_ENOUGH_DRAFTED = 128
_LONG_TURN = 2048
_UNCACHED_TURNS = 4
KEPT_REQUESTS = 1000
_KEPT_FOR_A_KEY = 200


class History:
    def __init__(self) -> None:
        self.requests = 0
        self.recent: deque[dict[str, Any]] = deque(maxlen=120)
        self.warnings: dict[str, Notice] = {}
        self._drafts: dict[str, deque[tuple[int, int]]] = {depth: deque(maxlen=50) for depth in DEPTHS}
        self._uncached_turns = 0

    def add(self, record: Record) -> tuple[dict[str, Any], list[Notice]]:
        """Gives the request's figures, and the warnings that are new."""
        usage, ended_at = record.usage, record.ended_at or time.monotonic()
        known, prompt, cached = set(self.warnings), usage.prompt_tokens, record.reused_tokens
        self.recent.append(
            {
                "time": time.time() - (time.monotonic() - ended_at),
                "ttft_seconds": record.ttft_seconds,
                "tokens_per_second": usage.tokens_per_second(ended_at),
                "prompt_tokens": prompt,
                "cached_tokens": cached,
                "completion_tokens": usage.completion_tokens,
            }
        )
        if drafted := int(usage.figure("draft_n")):
            self._drafts[depth_of(prompt)].append((drafted, int(usage.figure("draft_n_accepted"))))
            self._set("acceptance-collapse", self._collapse())
        if prompt >= _LONG_TURN and usage.tells_of_cache:
            self._uncached_turns = self._uncached_turns + 1 if cached < prompt // 20 else 0
            self._set("no-cache-reuse", self._no_reuse())
        return self.recent[-1], [notice for name, notice in self.warnings.items() if name not in known]

    def _set(self, name: str, found: tuple[str, str] | None) -> None:
        if found:
            self.warnings[name] = Notice(name, *found)
        else:
            self.warnings.pop(name, None)

    def acceptance(self) -> list[dict[str, Any]]:
        return [
            {"depth": depth, "drafted": sum(d for d, _ in each), "accepted": sum(a for _, a in each)}
            for depth, each in self._drafts.items()
        ]

    def _collapse(self) -> tuple[str, str] | None:
        rates = [
            (e["depth"], e["accepted"] / e["drafted"])
            for e in self.acceptance()
            if e["drafted"] >= _ENOUGH_DRAFTED
        ]
        hint = "Speculation is costing speed there. Compare with `onebit bench`, or use --spec none."
        for depth, rate in rates:
            shallow = f"{rates[0][1]:.2f} at {rates[0][0]}"
            if rate < rates[0][1] / 4 and rates[0][1] >= 0.3:
                return (
                    f"Draft acceptance falls from {shallow} prompt tokens to {rate:.2f} at {depth}.",
                    hint,
                )
            if rate < 0.02:
                return f"Draft acceptance is {rate:.2f} at {depth} prompt tokens.", hint
        return None

    def _no_reuse(self) -> tuple[str, str] | None:
        if self._uncached_turns < _UNCACHED_TURNS:
            return None
        return (
            f"{self._uncached_turns} long prompts in a row reused nothing of the prompt cache.",
            "If they are one conversation, the client changes the prompt's start, or --cache-ram is too small.",
        )


class RequestLog:
    """Requests are booked in batches: done for each one, that work would delay its client, or the next."""

    def __init__(self, fleet: Fleet, log: Log, keeps_usage: bool) -> None:
        self._fleet, self._log = fleet, log
        self._metrics = Metrics()
        self._histories: WeakKeyDictionary[ServedModel, History] = WeakKeyDictionary()
        self._running: dict[str, Record] = {}
        self._unbooked: list[tuple[Record, ServedModel | None]] = []
        self._ended: deque[dict[str, Any]] = deque(maxlen=KEPT_REQUESTS)
        self._ended_by_key: dict[str, deque[dict[str, Any]]] = {}
        """An ordinary key's own, so that no other's requests push them out."""
        self._booked = 0
        self._keeps_usage, self._saving, self._saving_failed = keeps_usage, asyncio.Lock(), False
        self._usage, self._unsaved = usage_log.read_usage(), usage_log.Ledger()

    @property
    def usage(self) -> usage_log.Ledger:
        self.catch_up()
        return self._usage

    async def save_usage(self) -> None:
        """What cannot be written now is tried again at the next call."""
        async with self._saving:
            self.catch_up()
            saving, self._unsaved = self._unsaved, usage_log.Ledger()
            try:
                if saving and self._keeps_usage:
                    await asyncio.to_thread(usage_log.add_to_files, saving)
                    self._saving_failed = False
            except (OSError, OnebitError) as error:
                self._unsaved.add(saving.items())
                if not self._saving_failed:
                    self._log.warning(f"The keys' usage was not saved. {as_onebit_error(error).message}")
                self._saving_failed = True

    @property
    def metrics(self) -> Metrics:
        self.catch_up()
        return self._metrics

    def history(self, model: ServedModel) -> History:
        self.catch_up()
        return self._histories.get(model) or self._histories.setdefault(model, History())

    def open(self, record: Record) -> None:
        """Lists a request as running, until `close`."""
        self._running[record.id] = record

    def close(self, record: Record, uses_slot: bool) -> None:
        record.ended_at = time.monotonic()
        self._unbooked.append((record, self._fleet.models.get(record.model or "") if uses_slot else None))

    def catch_up(self) -> None:
        """Books the requests that have ended. Call it often, and last of all. Reading the accounts does it too."""
        ended, self._unbooked = self._unbooked, []
        for record, model in ended:
            self._book(record, model)

    def requests(self, caller: Caller, after: int, limit: int) -> dict[str, Any]:
        """Gives the requests that have ended, oldest first and numbered in that order, and the running ones."""
        self.catch_up()
        ended = self._ended if caller.role >= Role.ADMIN else self._ended_by_key.get(caller.key_id, ())
        running = [record for record in self._running.values() if caller.may_see(record.caller.key_id)]
        return {
            "requests": [entry for entry in ended if entry["number"] > after][-limit:] if limit else [],
            "running": [record.to_json() for record in running[:limit]],
        }

    def _book(self, record: Record, model: ServedModel | None) -> None:
        """`model` is None for a request that wanted no slot."""
        self._running.pop(record.id, None)
        self._booked += 1
        entry = record.to_json()
        entry["number"] = self._booked
        self._ended.append(entry)
        if record.caller.role is Role.USER:
            self._ended_by_key.setdefault(record.caller.key_id, deque(maxlen=_KEPT_FOR_A_KEY)).append(entry)
        write = self._log.info if record.outcome == "failed" and model else self._log.detail
        write(log_line(entry))
        if model:
            self._count(model, record)

    def _count(self, model: ServedModel, record: Record) -> None:
        history, usage = self.history(model), record.usage
        self._metrics.count(model.name, record.outcome)
        if record.outcome == "rejected":
            return
        history.requests += 1
        tokens = (usage.prompt_tokens, record.reused_tokens, usage.completion_tokens)
        account = usage_log.Account(usage_log.day_of(), record.caller.key_id, model.name)
        for ledger in (self._usage, self._unsaved):
            ledger[account].update(dict(zip(usage_log.FIGURES, (1, *tokens), strict=True)))
        if usage.succeeded and usage.prompt_tokens:
            figures, warnings = history.add(record)
            self._metrics.observe(model.name, figures, usage)
            for notice in warnings:
                self._log.warning(f"[{model.name}] {notice.message} {notice.hint}")
