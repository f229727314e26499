"""The engine's answers, rewritten as Ollama gives them: one JSON object a line."""

import math
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from onebit import wire
from onebit.gateway.apis.base import AnswerRewriter
from onebit.gateway.apis.request_editor import Json
from onebit.gateway.errors import ApiError
from onebit.gateway.records import Record
from onebit.wire import dumps, json_object

_DONE = b"data: [DONE]"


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


def _object_from_engine(body: bytes) -> Json:
    if (found := json_object(body)) is None:
        raise ApiError(502, "The engine's answer is not a JSON object.")
    return found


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


@dataclass
class _ToolCall:
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)


def _probability(entry: Json, alternatives: int) -> Json:
    own = {key: entry.get(key) for key in ("token", "logprob", "bytes")}
    others = [_probability(each, 0) for each in (entry.get("top_logprobs") or [])[:alternatives]]
    return own | {"top_logprobs": others} if others else own


class GenerationRewriter(AnswerRewriter):
    """Reads the engine's chat, completion and infill answers. Text goes on at once, and calls when they are whole."""

    def __init__(self, lines: Lines, record: Record, top_logprobs: int | None) -> None:
        self._lines, self._record, self._top_logprobs = lines, record, top_logprobs
        self._calls: dict[int, _ToolCall] = {}
        self._reason = "stop"

    def must_see(self, data: bytes) -> bool:
        return True

    def rewrite_events(self, data: bytes) -> bytes:
        objects = []
        for event in wire.split_events(data):
            chunk = wire.event_payload(event) or {}
            text, thinking, more = self._read(chunk)
            if text or thinking or more:
                objects.append(self._lines.make(text, thinking) | more)
            if event.startswith(_DONE) or chunk.get("stop") is True:
                # Some clients read calls only from a line that is not the last.
                if calls := self._whole_calls():
                    objects.append(self._lines.make(calls=calls))
                objects.append(self._lines.make() | self._ending())
        return b"".join(dumps(each) + b"\n" for each in objects)

    def rewrite_body(self, body: bytes) -> bytes:
        text, thinking, more = self._read(_object_from_engine(body))
        return dumps(self._lines.make(text, thinking, self._whole_calls()) | more | self._ending())

    def _read(self, chunk: Json) -> tuple[str, str, Json]:
        """Notes a chunk's calls and its ending. Gives its text, its thinking, and any probabilities."""
        choice = (chunk.get("choices") or [chunk])[0]
        said = choice.get("delta") or choice.get("message") or choice
        if choice.get("finish_reason") == "length" or choice.get("stop_type") == "limit":
            self._reason = "length"
        for at, piece in enumerate(said.get("tool_calls") or ()):
            call, function = (
                self._calls.setdefault(piece.get("index", at), _ToolCall()),
                piece.get("function", {}),
            )
            call.id, call.name = call.id or piece.get("id") or "", call.name + (function.get("name") or "")
            call.arguments.append(function.get("arguments") or "")
        more = {}
        entries = (choice.get("logprobs") or {}).get("content") or choice.get("completion_probabilities")
        if entries and self._top_logprobs is not None:
            more["logprobs"] = [_probability(each, self._top_logprobs) for each in entries]
        thinking = said.get("reasoning_content") or said.get("reasoning") or ""
        return said.get("content") or said.get("text") or "", thinking, more

    def _whole_calls(self) -> list[Json]:
        """Leaves out a call that the limit cut short, since its arguments are no object."""
        found: list[Json] = []
        for call in self._calls.values():
            text = "".join(call.arguments) or ("" if self._reason == "length" else "{}")
            if (arguments := json_object(text.encode())) is not None:
                function = {"index": len(found), "name": call.name, "arguments": arguments}
                found.append(
                    {"id": call.id or f"call_{len(found)}", "index": len(found), "function": function}
                )
            elif self._reason != "length":
                raise ApiError(502, "The model called a tool with arguments that are not a JSON object.")
        return found

    def _ending(self) -> Json:
        usage, now = self._record.usage, time.monotonic()
        decode_seconds = usage.figure("predicted_ms") / 1000 or now - (usage.first_token_at or usage.sent_at)
        return {
            "done": True,
            "done_reason": self._reason,
            **_totals(self._record),
            "prompt_eval_duration": _nanoseconds(usage.prefill_seconds or 0),
            "eval_count": usage.completion_tokens,
            "eval_duration": _nanoseconds(decode_seconds),
        }


def _unit_length(vector: list[float]) -> list[float]:
    length = math.hypot(*vector) or 1.0
    return [value / length for value in vector]


@dataclass
class Embeddings(AnswerRewriter):
    model: str | None
    """None for the old route, which gives one vector and nothing else."""
    dimensions: int
    """0 for all."""
    record: Record

    def rewrite_body(self, body: bytes) -> bytes:
        data: list[Any] = sorted(_object_from_engine(body).get("data", ()), key=lambda each: each["index"])
        vectors = [_unit_length(each["embedding"][: self.dimensions or None]) for each in data]
        if self.model is None:
            return dumps({"embedding": vectors[0] if vectors else []})
        return dumps({"model": self.model, "embeddings": vectors, **_totals(self.record)})
