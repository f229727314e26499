"""A Messages request, as a chat request."""

import re
from typing import Any

from onebit.gateway.apis.messages import Content, as_text, function_tool, image_part, join, tool_call
from onebit.gateway.apis.presets import THINKING_SWITCH, read_field, with_value
from onebit.gateway.apis.request_editor import (
    RequestEditor,
    object_at,
    objects_at,
    require,
    type_of,
    typed,
    without_nulls,
)
from onebit.gateway.apis.tools import MODES, choice_among
from onebit.gateway.apis.verdicts import VERDICTS
from onebit.wire import Json, dig, dumps

# Claude Code's first line differs between conversations. Its pairs may run straight on into the instructions.
_BILLING_LINE = re.compile(r"x-anthropic-billing-header:(?:(?:[ \t]*[\w.-]+=[^;\s]*;?)+|.*)\s*")
_THINKS = {"enabled": True, "disabled": False}
_TABLE = VERDICTS["messages"]


def _blocks(holder: Json, key: str) -> list[Json]:
    given = holder.get(key)
    return [{"type": "text", "text": given}] if isinstance(given, str) else objects_at(holder, key)


def _media(source: Json, is_image: bool) -> Json:
    url = source.get("url") or f"data:{source.get('media_type')};base64,{source.get('data')}"
    if type_of(source) == "file":
        return {"type": "file", "file": {"file_id": source.get("file_id")}}
    return image_part(url) if is_image else {"type": "file", "file": {"file_data": url}}


def _key_of(tool: Json) -> str:
    return typed(tool, "name", "") or type_of(tool)


class _Reader:
    def __init__(self, editor: RequestEditor) -> None:
        self._editor = editor
        self.messages: list[Json] = []
        self.effort = dig(editor.document, "output_config", "effort")
        self._tools = {_key_of(tool): tool for tool in objects_at(editor.document, "tools")}
        self._removed: set[str] = set()

    def _content(self, holder: Json, key: str = "content") -> Content:
        given = holder.get(key)
        return given if isinstance(given, str) else join(map(self._part, objects_at(holder, key)))

    def _part(self, block: Json) -> Content:
        """What a block says in its turn, as a text or as parts."""
        type_name = block.get("type")
        if "citations" in block:
            _TABLE.check_each(self._editor, "block", [block])
        if type_name == "text":
            return typed(block, "text", "")
        if type_name == "image":
            return _media(object_at(block, "source"), is_image=True)
        if type_name == "tool_reference":
            return {"type": "tool_reference", "name": typed(block, "tool_name", "")}
        if type_name in ("document", "search_result"):
            return self._document(block)
        if type_name in ("tool_addition", "tool_removal"):
            self._change_tools(block)
            return ""
        if type_name == "compaction" and block.get("content"):
            for change in objects_at(block, "tool_changes"):
                self._change_tools(change)
            return typed(block, "content", "")
        if type_name in ("redacted_thinking", "fallback"):
            self._editor.note("block-dropped", type_name)
            return ""
        self._editor.note("block-as-text", type_name)
        return as_text(block)

    def _document(self, block: Json) -> Content:
        about = [typed(block, "title", ""), typed(block, "context", "")]
        if block["type"] == "search_result":
            body = join([typed(block, "source", ""), self._content(block)])
        elif type_of(source := object_at(block, "source")) in ("text", "content"):
            body = typed(source, "data", "") or self._content(source)
        else:
            return join([*about, _media(source, is_image=False)])
        self._editor.note("document-as-text")
        return join([*about, body])

    def _change_tools(self, block: Json) -> None:
        """A template shows tools once, at the start, so it shows those that hold at the end."""
        named = object_at(block, "tool")
        definition = object_at(named, "definition")
        name = _key_of(definition or named)
        if block.get("type") == "tool_removal":
            self._removed.add(name)
        elif tool := definition or self._tools.get(name):
            self._tools[name] = tool | {"defer_loading": False}
            self._removed.discard(name)
        self._editor.note("tools-updated")

    def _result(self, block: Json) -> Json:
        content = self._content(block)
        if block.get("is_error") or block.get("status") == "failed":
            content = join(["Error:", content or "the tool failed."], gap=" ")
        elif block.get("status") == "running":
            content = join([content, "[still running]"])
        return {"role": "tool", "tool_call_id": typed(block, "tool_use_id", ""), "content": content}

    def read_system(self) -> None:
        texts = []
        for text in map(self._part, _blocks(self._editor.document, "system")):
            if isinstance(text, str) and (line := _BILLING_LINE.match(text)):
                self._editor.note("billing-line-removed")
                text = text[line.end() :]
            texts.append(text)
        if system := join(texts):
            self.messages.append({"role": "system", "content": system})

    def read_message(self, given: Json, is_cleared: bool) -> None:
        """A tool's result is a block of the user's here, and a message of its own in chat."""
        role, before = typed(given, "role", ""), len(self.messages)
        said: list[Content] = []
        thoughts: list[str] = []
        calls: list[Json] = []
        for block in _blocks(given, "content"):
            type_name = block.get("type")
            if type_name == "tool_result":
                if said:
                    self.messages.append({"role": role, "content": join(said)})
                    said = []
                self.messages.append(self._result(block))
            elif type_name == "tool_use":
                calls.append(
                    tool_call(typed(block, "id", ""), typed(block, "name", ""), block.get("input") or {})
                )
            elif type_name == "thinking":
                thoughts.append(typed(block, "thinking", ""))
            else:
                said.append(self._part(block))
        message = {"role": role, "content": join(said) if said else ""}
        if thoughts:
            message["reasoning_content"] = join(thoughts)
        if calls:
            message["tool_calls"] = calls
        if role == "system":
            self.effort = dig(given, "output_config", "effort") or self.effort
            if is_cleared or not message["content"]:
                return
        if message["content"] or calls or thoughts or len(self.messages) == before:
            self.messages.append(message)

    def tools(self) -> list[Json]:
        """Anthropic runs or defines a tool such as `web_search`, so the request does not say how to call it."""
        offered, can_search = [], True
        for name, tool in self._tools.items():
            if type_of(tool) not in ("", "custom") and "input_schema" not in tool:
                self._editor.note("tool-dropped", tool["type"])
                can_search &= not tool["type"].startswith("tool_search")
            elif name not in self._removed:
                offered.append(tool)
        return [_function(tool, can_search) for tool in offered]


def _function(tool: Json, may_defer: bool) -> Json:
    examples = [f"Example input: {dumps(each).decode()}" for each in objects_at(tool, "input_examples")]
    descriptions = [typed(tool, "description", ""), *examples]
    function = function_tool(typed(tool, "name", ""), descriptions, object_at(tool, "input_schema"))
    return function | {"defer_loading": True} if may_defer and tool.get("defer_loading") else function


def _options(sent: Json) -> dict[str, Any]:
    choice, thinking = object_at(sent, "tool_choice"), object_at(sent, "thinking")
    form = object_at(object_at(sent, "output_config"), "format") or object_at(sent, "output_format")
    named = choice_among([typed(choice, "name", "")]) if choice else None
    return {
        "stop": sent.get("stop_sequences"),
        "thinking_budget_tokens": thinking.get("budget_tokens"),
        "tool_choice": MODES.get(type_of(choice), named),
        "parallel_tool_calls": False if choice.get("disable_parallel_tool_use") else None,
        "response_format": {"type": "json_schema", "json_schema": {"name": "answer"} | form}
        if form
        else None,
    }


def as_chat(editor: RequestEditor) -> Json:
    _TABLE.check(editor)
    require(editor.document, "messages")
    sent, reader = editor.document, _Reader(editor)
    reader.read_system()
    messages = objects_at(sent, "messages")
    last_user = next((at for at in reversed(range(len(messages))) if messages[at].get("role") == "user"), 0)
    for at, message in enumerate(messages):
        reader.read_message(message, at < last_user and message.get("clear_at") == "next_user_message")
    own = {"messages": reader.messages, "tools": reader.tools() or None, "reasoning_effort": reader.effort}
    chat = _TABLE.passed_on(sent, ("model", "max_tokens", "stream")) | without_nulls(_options(sent) | own)
    chat |= without_nulls(object_at(sent, "extra_params"))
    thinks = _THINKS.get(type_of(sent.get("thinking")))
    if thinks is not None and read_field(chat, THINKING_SWITCH) is None:
        return with_value(chat, THINKING_SWITCH, thinks)
    return chat
