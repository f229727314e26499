"""A chat answer, as a message."""

import secrets
from collections.abc import Iterator

from onebit.engines.usage import Usage
from onebit.gateway.apis.answers import TEXT, THINKING, TOOL_CALL, Block, TranslatedAnswer
from onebit.wire import Json, dig, json_object

_DELTAS = {
    THINKING: ("thinking_delta", "thinking"),
    TEXT: ("text_delta", "text"),
    TOOL_CALL: ("input_json_delta", "partial_json"),
}


def _content(block: Block) -> Json:
    if block.kind is THINKING:
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    if block.kind is TEXT:
        return {"type": "text", "text": block.text}
    arguments = json_object(block.text.encode()) or {}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


def _usage(prompt: int, cached: int, written: int) -> Json:
    return {"input_tokens": prompt - cached, "cache_read_input_tokens": cached, "output_tokens": written}


class Message(TranslatedAnswer):
    def __init__(self, usage: Usage) -> None:
        super().__init__(usage)
        self._progress: Json = {}
        self._stop_sequence: str | None = None

    def note_chunk(self, chunk: Json) -> None:
        self._progress = chunk.get("prompt_progress") or self._progress
        if "__verbose" in chunk:
            self._stop_sequence = dig(chunk, "__verbose", "stopping_word") or None

    def _message(self, content: list[Json], ending: Json, usage: Json) -> Json:
        head = {
            "id": f"msg_{secrets.token_hex(16)}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
        }
        return head | {"content": content, **ending, "usage": usage}

    def _ending(self) -> Json:
        if self.was_cut:
            reason = "max_tokens"
        elif self._stop_sequence:
            reason = "stop_sequence"
        else:
            reason = "tool_use" if any(block.kind is TOOL_CALL for block in self.blocks) else "end_turn"
        return {"stop_reason": reason, "stop_sequence": self._stop_sequence}

    def _total(self) -> Json:
        return _usage(self.usage.prompt_tokens, self.usage.cached_tokens, self.usage.completion_tokens)

    def begin(self) -> Iterator[Json]:
        usage = _usage(self._progress.get("total", 0), self._progress.get("cache", 0), 0)
        unended = {"stop_reason": None, "stop_sequence": None}
        yield {"type": "message_start", "message": self._message([], unended, usage)}

    def open(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def grow(self, block: Block, piece: str, logprobs: list[Json]) -> Iterator[Json]:
        type_name, key = _DELTAS[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": type_name, key: piece}}

    def close(self, block: Block) -> Iterator[Json]:
        if block.kind is THINKING:
            signature = {"type": "signature_delta", "signature": ""}
            yield {"type": "content_block_delta", "index": block.index, "delta": signature}
        yield {"type": "content_block_stop", "index": block.index}

    def end(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._total()}
        yield {"type": "message_stop"}

    def whole(self) -> Json:
        return self._message(list(map(_content, self.blocks)), self._ending(), self._total())
