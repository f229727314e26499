"""A chat answer, as a response."""

import itertools
import secrets
import time
from collections.abc import Iterator, Mapping

from onebit.engines.usage import Usage
from onebit.gateway.apis.answers import TEXT, THINKING, TOOL_CALL, Block, TranslatedAnswer, logprobs_with
from onebit.gateway.apis.responses.tools import Declared
from onebit.gateway.errors import ApiError
from onebit.wire import Json, json_object, named_event

_ECHOED: Json = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "metadata": None}
"""The fields of a request that its response repeats, with their defaults."""
_ID_PREFIXES = {THINKING: "rs", TEXT: "msg", TOOL_CALL: "fc"}
_EVENTS = {THINKING: "reasoning_text", TEXT: "output_text", TOOL_CALL: "function_call_arguments"}


class Response(TranslatedAnswer):
    def __init__(self, usage: Usage, sent: Json, declared: Mapping[str, Declared]) -> None:
        super().__init__(usage)
        self._sent, self._declared = sent, declared
        self._token, self._created_at = secrets.token_hex(16), int(time.time())
        self._sequence = itertools.count()

    def _response(self, status: str) -> Json:
        echoed = {
            key: default if self._sent.get(key) is None else self._sent[key]
            for key, default in _ECHOED.items()
        }
        head = {"id": f"resp_{self._token}", "object": "response", "created_at": self._created_at}
        return head | {"status": status, "model": self.model, "output": [], "store": False, **echoed}

    def _tool(self, block: Block) -> Declared:
        return self._declared.get(block.name) or Declared("", block.name, is_custom=False)

    def _id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._token}{block.index}"

    def _logprobs(self, entries: list[Json]) -> list[Json]:
        return logprobs_with(entries, self._sent.get("top_logprobs") or 0)

    def _part(self, block: Block) -> Json:
        if block.kind is THINKING:
            return {"type": "reasoning_text", "text": block.text}
        logprobs = self._logprobs(block.logprobs)
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}

    def _item(self, block: Block, is_open: bool = False) -> Json:
        is_cut = self.was_cut and block is self.blocks[-1]
        item = {
            "id": self._id(block),
            "status": "in_progress" if is_open else "incomplete" if is_cut else "completed",
        }
        if block.kind is not TOOL_CALL:
            own = (
                {"type": "message", "role": "assistant"}
                if block.kind is TEXT
                else {"type": "reasoning", "summary": []}
            )
            return item | own | {"content": [] if is_open else [self._part(block)]}
        tool, text = self._tool(block), block.text
        item |= {"call_id": block.call_id, "name": tool.name} | (
            {"namespace": tool.namespace} if tool.namespace else {}
        )
        if tool.is_custom:
            return item | {
                "type": "custom_tool_call",
                "input": (json_object(text.encode()) or {}).get("input", text),
            }
        return item | {"type": "function_call", "arguments": text}

    def _event(self, name: str, block: Block, /, **fields: object) -> Json:
        within = {} if block.kind is TOOL_CALL else {"content_index": 0}
        return (
            {"type": f"response.{name}", "item_id": self._id(block), "output_index": block.index}
            | within
            | fields
        )

    def begin(self) -> Iterator[Json]:
        for name in ("response.created", "response.in_progress"):
            yield {"type": name, "response": self._response("in_progress")}

    def open(self, block: Block) -> Iterator[Json]:
        item = self._item(block, is_open=True)
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind is not TOOL_CALL:
            yield self._event("content_part.added", block, part=self._part(block))

    def grow(self, block: Block, piece: str, logprobs: list[Json]) -> Iterator[Json]:
        if block.kind is TEXT:
            yield self._event("output_text.delta", block, delta=piece, logprobs=self._logprobs(logprobs))
        elif (
            block.kind is THINKING or not self._tool(block).is_custom
        ):  # Else the pieces are of the JSON around it.
            yield self._event(f"{_EVENTS[block.kind]}.delta", block, delta=piece)

    def close(self, block: Block) -> Iterator[Json]:
        item, done = self._item(block), f"{_EVENTS[block.kind]}.done"
        if block.kind is not TOOL_CALL:
            (part,) = item["content"]
            yield self._event(done, block, **{key: part[key] for key in ("text", "logprobs") if key in part})
            yield self._event("content_part.done", block, part=part)
        elif "input" in item:
            yield self._event("custom_tool_call_input.done", block, input=item["input"])
        else:
            yield self._event(done, block, name=item["name"], arguments=item["arguments"])
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def end(self) -> Iterator[Json]:
        response = self.whole()
        yield {"type": f"response.{response['status']}", "response": response}

    def whole(self) -> Json:
        prompt, written = self.usage.prompt_tokens, self.usage.completion_tokens
        return self._response("incomplete" if self.was_cut else "completed") | {
            "completed_at": int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if self.was_cut else None,
            "output": list(map(self._item, self.blocks)),
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": self.usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": written,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": prompt + written,
            },
        }

    def encode(self, event: Json) -> bytes:
        event["sequence_number"] = next(self._sequence)
        return named_event(event)

    def explain(self, error: ApiError) -> None:
        error.fields["response_id"] = f"resp_{self._token}"
