"""OpenAI's Responses API, which Codex speaks."""

import re
import secrets
from collections.abc import Callable
from functools import partial
from typing import Any

from onebit import wire
from onebit.engines.running import EngineRequest
from onebit.gateway.apis import openai
from onebit.gateway.apis.base import AnswerRewriter
from onebit.gateway.apis.fields import Fields
from onebit.gateway.apis.openai import OpenAI
from onebit.gateway.apis.request_editor import Json, RequestEditor
from onebit.gateway.apis.responses_tools import Toolbox
from onebit.gateway.apis.turns import (
    ASSISTANT,
    CALL,
    RESULT,
    Content,
    Role,
    Turns,
    changed_at,
    parts_at,
    type_of,
    types_in,
)
from onebit.gateway.errors import ApiError
from onebit.plan.values import Limits
from onebit.runtime.engine import Engine
from onebit.scheduler.request import RequestForm
from onebit.wire import dig, dumps, json_object

_LIMIT_KEYS = ("n_predict", "max_completion_tokens", "max_output_tokens", "max_tokens")
_ROLES = {"function_call": CALL, "function_call_output": RESULT, "reasoning": ASSISTANT}
_RESPONSE_ID = re.compile(rb'"(resp_\w+)"')
_ERROR_CODES = {"exceed_context_size_error": "context_length_exceeded"}


class _Items(Turns):
    """Calls, results and reasoning are items of their own, beside the messages."""

    key = "input"
    instruction_key = "instructions"
    text_type = "input_text"
    keeps_plain_text = False
    media = {"input_image": "image", "input_file": "file"}  # noqa: RUF012 (never changed)

    def role(self, item: Any) -> Role:
        return _ROLES.get(type_of(item)) or super().role(item)

    def part_types(self, items: list[Any]) -> set[str]:
        return types_in(parts_at(items, "content")) | types_in(parts_at(items, "output"))

    def map_content(self, item: Json, change: Callable[[Content], Content]) -> Json:
        return changed_at(item, "output" if type_of(item) == "function_call_output" else "content", change)

    def map_call_ids(self, item: Json, change: Callable[[Any], Any]) -> Json:
        return changed_at(item, "call_id", change)

    def map_arguments(self, item: Json, change: Callable[[Any], Any]) -> Json:
        return changed_at(item, "arguments", change)


def _accepted(toolbox: Toolbox, editor: RequestEditor, item: Any) -> Any:
    """Rewrites an item that the API allows and the engine refuses. None for one that holds nothing to read."""
    type_name = type_of(item)
    if type_name.startswith("custom_tool_call") or (type_name == "function_call" and "namespace" in item):
        return toolbox.as_offered(item, editor)
    if not type_name and isinstance(item, dict) and item.get("role") == "assistant":
        editor.note("item-typed")
        return item | {"type": "message"}
    return _completed_reasoning(item, editor) if type_name == "reasoning" else item


def _completed_reasoning(item: Json, editor: RequestEditor) -> Json | None:
    """The engine demands both `summary` and `content`, and reads only the first part of the latter."""
    parts = parts_at([item], "content")
    if len(parts) == 1 and "summary" in item:
        return item
    texts = [dig(part, "text") for part in parts or parts_at([item], "summary")]
    if text := "\n\n".join(each for each in texts if isinstance(each, str)):
        editor.note("reasoning-completed")
        return item | {"summary": [], "content": [{"type": "reasoning_text", "text": text}]}
    editor.note("reasoning-dropped")
    return None


class _Response(AnswerRewriter):
    """Says when an answer was cut short, which the engine does not, and gives calls their declared names."""

    def __init__(self, request: EngineRequest, limits: Limits, toolbox: Toolbox) -> None:
        self._request, self._limits, self._toolbox = request, limits, toolbox
        self._id: str | None = None
        self._custom_calls: set[str] = set()

    def must_see(self, data: bytes) -> bool:
        return bool(self._toolbox.originals) and b"function_call" in data

    def rewrite_events(self, data: bytes) -> bytes:
        if self._id is None and (found := _RESPONSE_ID.search(data)):
            self._id = found[1].decode()
        if b"response.completed" in data or self.must_see(data):
            return b"".join(map(self._event, wire.split_events(data)))
        return data

    def _event(self, event: bytes) -> bytes:
        document = wire.event_payload(event) or {}
        type_name = type_of(document)
        if type_name == "response.completed":
            changed = changed_at(document, "response", self._finished)
            if changed["response"].get("status") == "incomplete":
                changed = changed | {"type": "response.incomplete"}
        elif type_name.startswith("response.output_item."):
            changed = changed_at(document, "item", self._toolbox.as_declared)
            if type_of(changed.get("item")) == "custom_tool_call":
                self._custom_calls.add(changed["item"].get("id"))
        else:
            # A custom tool's input comes whole with its item. Pieces of the JSON around it would mislead.
            is_piece = (
                "function_call_arguments" in type_name and document.get("item_id") in self._custom_calls
            )
            return b"" if is_piece else event
        return event if changed is document else wire.named_event(changed)

    def rewrite_body(self, body: bytes) -> bytes:
        response = json_object(body)
        finished = response and self._finished(response)
        return body if finished is response else dumps(finished)

    def _finished(self, response: Json) -> Json:
        editor = RequestEditor(response)
        editor.map("output", self._toolbox.as_declared)
        if response.get("status") == "completed" and self._was_cut(response.get("usage") or {}):
            editor.set("status", "incomplete")
            editor.set("incomplete_details", {"reason": "max_output_tokens"})
        return editor.document

    def _was_cut(self, usage: Json) -> bool:
        """The request is read only now, since the scheduler may have lowered its limit."""
        asked = (self._request.document.get(key) for key in _LIMIT_KEYS)
        limit = next((each for each in asked if each is not None), -1)
        if not isinstance(limit, int | float) or limit < 0:
            limit = self._limits.default_output or self._limits.longest_context
        fills_context = usage.get("total_tokens", 0) >= self._limits.longest_context
        return bool(fills_context or usage.get("output_tokens", -1) >= limit)

    def explained(self, error: ApiError) -> ApiError:
        if self._id:
            error.fields["response_id"] = self._id
        return error


class Responses(OpenAI):
    form = RequestForm(_Items.key, _LIMIT_KEYS)
    last_event = re.compile(rb'"type": ?"response\.(completed|incomplete|failed)"')
    turns = _Items()
    fields = Fields(
        {"max_tokens": ("max_output_tokens",), "reasoning_effort": ("reasoning", "effort")},
        has_extra=True,
        also_read={"response_format": ("text", "format")},
    )

    def repair(self, editor: RequestEditor) -> None:
        toolbox = Toolbox(editor.document.get("tools"))
        toolbox.offer(editor)
        openai.narrow_tool_choice(editor)
        before = editor.document
        editor.map("input", partial(_accepted, toolbox, editor))
        if editor.document is not before:
            editor.set("input", [item for item in editor.list_at("input") if item is not None])

    def answer(self, sent: Json, request: EngineRequest, engine: Engine) -> AnswerRewriter:
        tools = sent.get("tools") if engine.plan.settings.adapt else None
        return _Response(request, engine.plan.limits, Toolbox(tools))

    def error_event(self, error: ApiError) -> bytes:
        """Two events. The SDKs raise at the first, for its `error` key; Codex reads its cause from the second."""
        document = self.error_document(error)
        code = document["error"]["type"]
        response: Json = {
            "id": error.fields.get("response_id") or f"resp_{secrets.token_hex(16)}",
            "object": "response",
            "status": "failed",
            "output": [],
            "error": {"code": _ERROR_CODES.get(code, code), "message": error.message},
        }
        first = document | {"type": "error", "code": code, "message": error.message, "param": None}
        return wire.named_event(first) + wire.named_event({"type": "response.failed", "response": response})


RESPONSES = Responses()
