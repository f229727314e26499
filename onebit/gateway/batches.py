"""Sending a large batch to embed or rank in parts, so that other requests get their turn in between."""

from collections import Counter
from typing import Any

import orjson

from onebit.engines.running import EngineRequest
from onebit.gateway.errors import ApiError
from onebit.plan.values import Plan
from onebit.scheduler.request import Task
from onebit.wire import Json, dumps, json_or_text

_FIELDS = {Task.EMBED: ("input", "content"), Task.SCORE: ("documents", "texts")}
_FIRST_PART_BYTES = 4096
_BYTES_AN_ITEM = 32
"""What an input costs the engine however short it is."""
_MOST_GROWTH = 4


def _size(item: Any) -> int:
    return _BYTES_AN_ITEM + len(item if isinstance(item, str) else dumps(item))


class Batch:
    """It outlives an engine, so that a swap or a restart loses no finished part."""

    def __init__(self, request: EngineRequest, task: Task, field: str, plan: Plan) -> None:
        self._request, self._task, self._field = request, task, field
        self._items: list[Any] = request.document[field]
        self._least_items, self._part_seconds = plan.limits.slots, plan.settings.max_pause / 2
        self._done = self._part_end = 0
        self._part_bytes: float = _FIRST_PART_BYTES
        self._first_answer: Any = None
        self._rows: list[Any] = []
        self._usage: Counter[str] = Counter()
        self.engine_seconds = 0.0

    @classmethod
    def of(cls, request: EngineRequest, task: Task, plan: Plan) -> "Batch | None":
        """None for a request that goes whole. A list with a number in it is one input of token ids."""
        field = next((each for each in _FIELDS.get(task, ()) if each in request.document), "")
        items = request.document.get(field)
        if not (plan.settings.max_pause and isinstance(items, list)) or int in map(type, items):
            return None
        batch = cls(request, task, field, plan)
        return batch if batch._end_of_part() < len(items) else None

    def _end_of_part(self) -> int:
        end, size = self._done, 0
        while end < len(self._items) and (size < self._part_bytes or end - self._done < self._least_items):
            end, size = end + 1, size + _size(self._items[end])
        return end

    def next_part(self) -> EngineRequest | None:
        self._part_end = self._end_of_part()
        part = {self._field: self._items[self._done : self._part_end]}
        return (
            EngineRequest(self._request.path, self._request.document | part, None)
            if part[self._field]
            else None
        )

    @property
    def _rows_key(self) -> str:
        return "data" if self._task is Task.EMBED else "results"

    def add(self, body: bytes, seconds: float) -> None:
        """Takes the answer to the latest part, and sizes the next by its time."""
        answer = json_or_text(body)
        try:
            rows = answer if isinstance(answer, list) else answer[self._rows_key]
            rows = [row | {"index": row["index"] + self._done} for row in rows]
            usage = {} if isinstance(answer, list) else answer.get("usage") or {}
            self._usage.update({name: count for name, count in usage.items() if isinstance(count, int)})
        except (AttributeError, KeyError, TypeError):
            raise ApiError(
                502, "The engine's answer to a part of the batch has no numbered results."
            ) from None
        # As objects, vectors would take four times the memory.
        self._rows += [orjson.Fragment(dumps(row)) for row in rows] if self._task is Task.EMBED else rows
        self._first_answer = self._first_answer or answer
        size = sum(map(_size, self._items[self._done : self._part_end]))
        self._part_bytes = size * min(self._part_seconds / max(seconds, 1e-6), _MOST_GROWTH)
        self._done, self.engine_seconds = self._part_end, self.engine_seconds + seconds

    def whole_answer(self) -> bytes:
        rows = self._rows
        if self._task is Task.SCORE:
            top = self._request.document.get("top_n")
            rows = sorted(rows, key=_score, reverse=True)[: top if type(top) is int and top > 0 else None]
        if isinstance(self._first_answer, list):
            return dumps(rows)
        return dumps(
            self._first_answer | {self._rows_key: rows} | ({"usage": self._usage} if self._usage else {})
        )


def _score(row: Json) -> float:
    return row.get("relevance_score") or row.get("score") or 0.0
