"""The engine's answers, as Ollama gives them: one JSON object a line."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from onebit.gateway.apis.answers import (
    TEXT,
    THINKING,
    TOOL_CALL,
    AnswerRewriter,
    Block,
    BlockKind,
    TranslatedAnswer,
    logprobs_with,
    object_from_engine,
)
from onebit.gateway.apis.embeddings import unit_length
from onebit.gateway.apis.ollama import context
from onebit.gateway.errors import ApiError
from onebit.gateway.records import Record
from onebit.wire import Json, dumps, json_object


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def _nanoseconds(seconds: float) -> int:
    return max(int(seconds * 1e9), 0)


def _totals(record: Record) -> Json:
    return {
        "total_duration": _nanoseconds(time.monotonic() - record.usage.arrived_at),
        "load_duration": _nanoseconds(record.load_seconds),
        "prompt_eval_count": record.usage.prompt_tokens,
    }


@dataclass(frozen=True)
class Lines:
    """Makes the objects of one answer to /api/chat or /api/generate."""

    model: str
    """As the client named it."""
    is_chat: bool

    def make(self, text: str = "", thinking: str = "", calls: list[Json] | None = None) -> Json:
        said: Json = {"role": "assistant", "content": text} if self.is_chat else {"response": text}
        if thinking:
            said["thinking"] = thinking
        if calls:
            said["tool_calls"] = calls
        body = {"message": said} if self.is_chat else said
        return {"model": self.model, "created_at": timestamp(time.time()), **body, "done": False}


class Generation(TranslatedAnswer):
    """Text goes on at once, and calls when they are whole."""

    def __init__(
        self, lines: Lines, record: Record, top_logprobs: int | None, turns: list[Json] | None
    ) -> None:
        """`turns` are those to give back as the `context`, with the answer after them."""
        super().__init__(record.usage)
        self._lines, self._record, self._top_logprobs, self._turns = lines, record, top_logprobs, turns

    def _logprobs(self, entries: list[Json]) -> Json:
        is_wanted = entries and self._top_logprobs is not None
        return {"logprobs": logprobs_with(entries, self._top_logprobs or 0)} if is_wanted else {}

    def _text(self, kind: BlockKind) -> str:
        return "".join(block.text for block in self.blocks if block.kind is kind)

    def grow(self, block: Block, piece: str, logprobs: list[Json]) -> Iterator[Json]:
        if block.kind is not TOOL_CALL:
            line = self._lines.make(piece) if block.kind is TEXT else self._lines.make(thinking=piece)
            yield line | self._logprobs(logprobs)

    def end(self) -> Iterator[Json]:
        if calls := self._whole_calls():  # Some clients read calls only from a line that is not the last.
            yield self._lines.make(calls=calls)
        yield self._lines.make() | self._ending()

    def whole(self) -> Json:
        line = self._lines.make(self._text(TEXT), self._text(THINKING), self._whole_calls())
        return (
            line | self._logprobs([each for block in self.blocks for each in block.logprobs]) | self._ending()
        )

    def encode(self, event: Json) -> bytes:
        return dumps(event) + b"\n"

    def _whole_calls(self) -> list[Json]:
        """Leaves out a call that the limit cut short, since its arguments are no object."""
        found: list[Json] = []
        for block in (each for each in self.blocks if each.kind is TOOL_CALL):
            if (arguments := json_object(block.text.encode())) is not None:
                function = {"index": len(found), "name": block.name, "arguments": arguments}
                found.append({"id": block.call_id, "index": len(found), "function": function})
            elif not self.was_cut:
                raise ApiError(502, "The model called a tool with arguments that are not a JSON object.")
        return found

    def _ending(self) -> Json:
        usage, now = self.usage, time.monotonic()
        decode_seconds = usage.figure("predicted_ms") / 1000 or now - (usage.first_token_at or usage.sent_at)
        answer = {"role": "assistant", "content": self._text(TEXT)}
        return {
            "done": True,
            "done_reason": "length" if self.was_cut else "stop",
            **({"context": context.pack([*self._turns, answer])} if self._turns else {}),
            **_totals(self._record),
            "prompt_eval_duration": _nanoseconds(usage.prefill_seconds or 0),
            "eval_count": usage.completion_tokens,
            "eval_duration": _nanoseconds(decode_seconds),
        }


@dataclass
class Vectors(AnswerRewriter):
    model: str | None
    """None for the old route, which gives one vector and nothing else."""
    dimensions: int
    """0 for all."""
    record: Record

    def rewrite_body(self, body: bytes) -> bytes:
        data: list[Any] = sorted(object_from_engine(body).get("data", ()), key=lambda each: each["index"])
        vectors = [unit_length(each["embedding"][: self.dimensions or None]) for each in data]
        if self.model is None:
            return dumps({"embedding": vectors[0] if vectors else []})
        return dumps({"model": self.model, "embeddings": vectors, **_totals(self.record)})
