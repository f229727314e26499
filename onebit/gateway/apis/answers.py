"""Changing an engine's answer on its way to the client: in a few places, or into another API."""

import secrets
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import accumulate, chain

from onebit import wire
from onebit.engines.usage import Usage
from onebit.gateway.errors import ApiError
from onebit.wire import Json


def object_from_engine(body: bytes) -> Json:
    if (found := wire.json_object(body)) is None:
        raise ApiError(502, "The engine's answer is not a JSON object.")
    return found


def logprobs_with(entries: list[Json], alternatives: int) -> list[Json]:
    """The engine gives none unless it is asked for at least one alternative, and it adds its tokens' ids."""

    def plain(entry: Json) -> Json:
        return {key: entry.get(key) for key in ("token", "logprob", "bytes")}

    return [
        plain(entry) | {"top_logprobs": list(map(plain, (entry.get("top_logprobs") or [])[:alternatives]))}
        for entry in entries
    ]


class AnswerRewriter:
    """One successful answer on its way to the client. This class changes nothing."""

    def rewrite_events(self, data: bytes) -> bytes:
        """Takes one or more whole events of a stream, and gives what to send for them, which may be nothing."""
        return data

    def rewrite_body(self, body: bytes) -> bytes:
        """Takes an answer that is not streamed."""
        return body

    def explain(self, error: ApiError) -> None:
        """Adds what the client needs to an error that is about to end the stream."""


class ChoiceRewriter(AnswerRewriter, ABC):
    """Changes the choices of a chat or a completion, streamed or not."""

    @abstractmethod
    def change(self, choice: Json) -> bool:
        """Changes it in place, and says whether it did."""

    def _changes(self, document: Json) -> bool:
        return sum(map(self.change, document.get("choices") or ())) > 0

    def rewrite_events(self, data: bytes) -> bytes:
        chunks = ((wire.event_payload(event) or {}, event) for event in wire.split_events(data))
        return b"".join(wire.Event.of(each).encode() if self._changes(each) else raw for each, raw in chunks)

    def rewrite_body(self, body: bytes) -> bytes:
        document = object_from_engine(body)
        return wire.dumps(document) if self._changes(document) else body


class BlockKind(Enum):
    THINKING = auto()
    TEXT = auto()
    TOOL_CALL = auto()


THINKING, TEXT, TOOL_CALL = BlockKind


@dataclass(slots=True)
class Block:
    """A run of thinking or of text, or one call of a tool, whose pieces are its arguments."""

    kind: BlockKind
    index: int
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class TranslatedAnswer(AnswerRewriter, ABC):
    """Reads a chat or a completion as blocks, one after another. A subclass writes them in its API."""

    def __init__(self, usage: Usage) -> None:
        self.usage = usage
        """The relay keeps it up to date."""
        self.blocks: list[Block] = []
        self.model = ""
        self.was_cut = False
        """Whether it reached its limit, or the end of the context."""
        self._calls: dict[int, Block] = {}
        self._unplaced_logprobs: list[Json] = []
        self._has_begun = False

    def note_chunk(self, chunk: Json) -> None:
        """Is shown every chunk, or the whole answer, before its text is read."""

    def begin(self) -> Iterator[Json]:
        return iter(())

    def open(self, block: Block) -> Iterator[Json]:
        return iter(())

    @abstractmethod
    def grow(self, block: Block, piece: str, logprobs: list[Json]) -> Iterator[Json]: ...

    def close(self, block: Block) -> Iterator[Json]:
        return iter(())

    @abstractmethod
    def end(self) -> Iterator[Json]: ...

    @abstractmethod
    def whole(self) -> Json:
        """The answer, for a client that asked for no stream."""

    def encode(self, event: Json) -> bytes:
        return wire.named_event(event)

    def rewrite_events(self, data: bytes) -> bytes:
        events: list[Json] = []
        for event in wire.split_events(data):
            if event.startswith(wire.DONE_EVENT):
                events += self._leave_block()
                events += self.end()
            elif chunk := wire.event_payload(event):
                events += self._read(chunk)
        return b"".join(map(self.encode, events))

    def rewrite_body(self, body: bytes) -> bytes:
        for _ in chain(self._read(object_from_engine(body)), self._leave_block()):
            pass  # Only the blocks are wanted.
        return wire.dumps(self.whole())

    def _read(self, chunk: Json) -> Iterator[Json]:
        self.model = chunk.get("model") or self.model
        self.note_chunk(chunk)
        if "prompt_progress" not in chunk:
            yield from self._begin_once()
        for choice in chunk.get("choices") or ():
            if choice.get("index"):
                continue
            said = choice.get("delta") or choice.get("message") or choice
            self.was_cut |= choice.get("finish_reason") == "length"
            self._unplaced_logprobs += wire.dig(choice.get("logprobs") or {}, "content") or ()
            text = said.get("content") or said.get("text")
            if thinking := said.get("reasoning_content") or said.get("reasoning"):
                later = self._logprobs_after(thinking, text) if text else []
                yield from self._write(THINKING, thinking)
                self._unplaced_logprobs = later
            if text:
                yield from self._write(TEXT, text)
            for at, call in enumerate(said.get("tool_calls") or ()):
                yield from self._write_call(call.get("index", at), call.get("id"), call.get("function") or {})

    def _logprobs_after(self, thinking: str, text: str) -> list[Json]:
        """A whole answer has one list for all its tokens. This takes off those from where the text begins."""
        entries = self._unplaced_logprobs
        tokens = [entry.get("token") or "" for entry in entries]
        start = "".join(tokens).find(text[:16], len(thinking))
        count = bisect_right(list(accumulate(map(len, tokens))), start)
        self._unplaced_logprobs = entries[:count]
        return entries[count:]

    def _begin_once(self) -> Iterable[Json]:
        had_begun, self._has_begun = self._has_begun, True
        return () if had_begun else self.begin()

    def _leave_block(self) -> Iterator[Json]:
        yield from self._begin_once()
        if self.blocks:
            last = self.blocks[-1]
            if last.kind is TOOL_CALL and not (last.pieces or self.was_cut):
                yield from self._add(last, "{}")
            yield from self.close(last)

    def _enter(self, block: Block) -> Iterator[Json]:
        yield from self._leave_block()
        self.blocks.append(block)
        yield from self.open(block)

    def _add(self, block: Block, piece: str) -> Iterator[Json]:
        logprobs, self._unplaced_logprobs = self._unplaced_logprobs, []
        block.pieces.append(piece)
        block.logprobs += logprobs
        return self.grow(block, piece, logprobs)

    def _write(self, kind: BlockKind, piece: str) -> Iterator[Json]:
        if not self.blocks or self.blocks[-1].kind is not kind:
            yield from self._enter(Block(kind, len(self.blocks)))
        yield from self._add(self.blocks[-1], piece)

    def _write_call(self, index: int, call_id: str | None, function: Json) -> Iterator[Json]:
        """A piece with an id of its own starts a new call, since some servers give every call the index 0."""
        block = self._calls.get(index)
        if block is None or (call_id and call_id != block.call_id):
            call_id = call_id or f"call_{secrets.token_hex(12)}"
            block = self._calls[index] = Block(
                TOOL_CALL, len(self.blocks), call_id, function.get("name") or ""
            )
            yield from self._enter(block)
        if arguments := function.get("arguments"):
            yield from self._add(block, arguments)
