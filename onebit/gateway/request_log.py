"""Booking each request: in the list of recent ones, the log, its model's history and the metrics."""

import time
from collections import deque
from typing import Any
from weakref import WeakKeyDictionary

from onebit.gateway.metrics import History, Metrics
from onebit.gateway.records import Record, log_line
from onebit.runtime.fleet import Fleet
from onebit.runtime.log import Log
from onebit.runtime.served_model import ServedModel

KEPT_REQUESTS = 1000


class RequestLog:
    """Requests are booked in batches: done for each one, that work would delay its client, or the next."""

    def __init__(self, fleet: Fleet, log: Log) -> None:
        self._fleet, self._log = fleet, log
        self._metrics = Metrics()
        self._histories: WeakKeyDictionary[ServedModel, History] = WeakKeyDictionary()
        self._running: dict[str, Record] = {}
        self._unbooked: list[tuple[Record, ServedModel | None]] = []
        self._ended: deque[dict[str, Any]] = deque(maxlen=KEPT_REQUESTS)
        self._booked = 0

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

    def requests(self, after: int, limit: int) -> dict[str, Any]:
        """Gives the requests that have ended, oldest first and numbered in that order, and the running ones."""
        self.catch_up()
        count = min(self._booked - after, limit)
        return {
            "requests": list(self._ended)[-count:] if count > 0 else [],
            "running": [record.to_json() for record in list(self._running.values())[:limit]],
        }

    def _book(self, record: Record, model: ServedModel | None) -> None:
        """`model` is None for a request that wanted no slot."""
        self._running.pop(record.id, None)
        self._booked += 1
        entry = record.to_json()
        entry["number"] = self._booked
        self._ended.append(entry)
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
        if usage.succeeded and usage.prompt_tokens:
            figures, warnings = history.add(usage, record.ended_at or time.monotonic())
            self._metrics.observe(model.name, figures, usage)
            for notice in warnings:
                self._log.warning(f"[{model.name}] {notice.message} {notice.hint}")
