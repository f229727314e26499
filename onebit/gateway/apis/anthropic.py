"""Anthropic's Messages API, which Claude Code speaks."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from onebit import wire
from onebit.gateway.apis import openai
from onebit.gateway.apis.base import Api
from onebit.gateway.apis.fields import THINKING_SWITCH, Fields, Place
from onebit.gateway.apis.request_editor import Json, RequestEditor, map_list
from onebit.gateway.apis.turns import (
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
from onebit.scheduler.request import RequestForm
from onebit.wire import dig

# Claude Code's first line differs between conversations. Its pairs may run straight on into the instructions.
_BILLING_LINE = re.compile(r"x-anthropic-billing-header:(?:(?:[ \t]*[\w.-]+=[^;\s]*;?)+|.*)\s*")
_READ_AT_TOP = ("max_tokens", "temperature", "top_p", "top_k", "chat_template_kwargs", "id_slot")
_BLOCKS_THAT_THE_ENGINE_READS = ("text", "thinking", "image", "tool_use", "tool_result", "tool_reference")


def _blocks(item: Json, wanted: str) -> list[Json]:
    content = item.get("content")
    return [block for block in content if type_of(block) == wanted] if isinstance(content, list) else []


class _Messages(Turns):
    """A tool's result is a block in a message of the user's."""

    instruction_key = "system"
    media = {"image": "image", "document": "file"}  # noqa: RUF012 (never changed)

    def role(self, item: Any) -> Role:
        content = item.get("content") if isinstance(item, dict) else None
        for block in content if isinstance(content, list) else ():
            type_name = block.get("type") if isinstance(block, dict) else None
            if type_name == "tool_result":
                return RESULT
            if type_name == "tool_use":
                return CALL
        return super().role(item)

    def part_types(self, items: list[Any]) -> set[str]:
        blocks = parts_at(items, "content")
        return types_in(blocks) | types_in(parts_at(blocks, "content"))

    def count_calls(self, item: Json) -> int:
        return len(_blocks(item, "tool_use"))

    def map_content(self, item: Json, change: Callable[[Content], Content]) -> Json:
        def in_result(block: Any) -> Any:
            return changed_at(block, "content", change) if type_of(block) == "tool_result" else block

        return changed_at(item, "content", lambda content: change(map_list(content, in_result)))

    def map_call_ids(self, item: Json, change: Callable[[Any], Any]) -> Json:
        def in_block(block: Any) -> Any:
            return changed_at(block, "id" if type_of(block) == "tool_use" else "tool_use_id", change)

        return changed_at(item, "content", partial(map_list, change=in_block))

    def extend(self, item: Json, more: list[Content]) -> Json:
        def extended(content: Content) -> Content:
            return self.join([content, *more])

        if not (results := _blocks(item, "tool_result")):
            return changed_at(item, "content", extended)
        last = changed_at(results[-1], "content", extended)
        return item | {"content": [last if block is results[-1] else block for block in item["content"]]}

    def split_result(self, item: Json) -> tuple[Json, Json | None]:
        """The engine would put the user's words first, between the call and its result."""
        content = item.get("content")
        if not isinstance(content, list) or len(content) < 2:
            return item, None
        said = [block for block in content if type_of(block) != "tool_result"]
        if not said or len(said) == len(content):
            return item, None
        return item | {"content": _blocks(item, "tool_result")}, item | {"content": said}


def _without_billing_line(text: Any) -> Any:
    line = _BILLING_LINE.match(text) if isinstance(text, str) else None
    return text[line.end() :] if line else text


def _remove_billing_line(editor: RequestEditor) -> None:
    before = editor.document
    editor.set("system", _without_billing_line(before.get("system")))
    editor.map("system", lambda block: changed_at(block, "text", _without_billing_line))
    if editor.document is not before:
        editor.note("billing-line-removed")


def _readable(block: Any, editor: RequestEditor) -> Any:
    """The engine skips a block that it does not know. One that holds text becomes text; the rest are reported."""
    type_name = type_of(block)
    if type_name in _BLOCKS_THAT_THE_ENGINE_READS or not type_name:
        return block
    source = block.get("source")
    if type_name == "search_result":
        pieces = [block.get("title"), source, block.get("content")]
    elif type_name == "document" and type_of(source) in ("text", "content"):
        pieces = [block.get("title"), block.get("context"), source.get("data"), source.get("content")]
    else:
        pieces = []
    if pieces and isinstance(text := Anthropic.turns.join(pieces), str):
        editor.note("document-as-text")
        return Anthropic.turns.text_part(text)
    if type_name != "document":  # Any other document is a file, and is treated as images are.
        editor.note("block-dropped", type_name)
    return block


def _drop_built_in_tools(editor: RequestEditor) -> None:
    """Anthropic runs or defines a tool such as `web_search`. The engine would offer it with no parameters."""
    tools, kept = editor.list_at("tools"), []
    for tool in tools:
        if type_of(tool) in ("", "custom") or "input_schema" in tool:
            kept.append(tool)
            continue
        if (name := tool.get("name")) and name == dig(editor.document, "tool_choice", "name"):
            raise ApiError(400, "`tool_choice` names one of Anthropic's built-in tools, which onebit lacks.")
        editor.note("tool-dropped", tool["type"])
    if len(kept) < len(tools):
        editor.set("tools", kept)


class Anthropic(Api):
    form = RequestForm(_Messages.key, ("max_tokens",), default_output=4096)
    last_event = re.compile(rb'"type": ?"message_stop"')
    passes_engine_errors = False
    turns: Turns = _Messages()
    fields: Fields = Fields(
        {"stop": ("stop_sequences",), "reasoning_effort": ("output_config", "effort")},
        has_extra=True,
        read_at_top=frozenset(_READ_AT_TOP),
        also_read={"reasoning_budget_tokens": ("thinking", "budget_tokens")},
    )

    def translate_options(self, editor: RequestEditor) -> None:
        sent = editor.document

        def translate(name: str, field: Place, value: Any) -> None:
            if self.fields.read(sent, field) is None:
                self.fields.write(editor, field, value)
                editor.note(name)

        if type_of(sent.get("thinking")) == "disabled":
            translate("thinking-off", THINKING_SWITCH, False)
        if type_of(sent.get("tool_choice")) == "none":
            translate("tool-choice-none", ("tool_choice",), "none")
        if dig(sent, "tool_choice", "disable_parallel_tool_use") is True:
            translate("one-call-a-turn", ("parallel_tool_calls",), False)
        form = dig(sent, "output_config", "format") or sent.get("output_format")
        if type_of(form) == "json_schema" and sent.get("tools"):
            editor.note("schema-dropped")  # Held to a schema, the engine would let the model call no tool.
        elif type_of(form) == "json_schema":
            translate("schema-applied", ("response_format",), {"type": "json_schema", "json_schema": form})

    def repair(self, editor: RequestEditor) -> None:
        _remove_billing_line(editor)
        if self.turns.part_types(editor.list_at("messages")).difference(_BLOCKS_THAT_THE_ENGINE_READS):
            each_block = partial(map_list, change=partial(_readable, editor=editor))
            editor.map("messages", lambda item: self.turns.map_content(item, each_block))
        _drop_built_in_tools(editor)
        openai.narrow_tool_choice(editor, required={"type": "any"})

    def error_document(self, error: ApiError) -> dict[str, Any]:
        named = error.type.replace("server_error", "api_error")
        return {"type": "error", "error": {**error.fields, "type": named, "message": error.message}}

    def error_event(self, error: ApiError) -> bytes:
        return wire.named_event(self.error_document(error))


ANTHROPIC = Anthropic()
