"""A Responses request, as a chat request."""

from typing import Any

from onebit.gateway.apis.messages import Content, as_text, image_part, join, tool_call
from onebit.gateway.apis.request_editor import (
    RequestEditor,
    object_at,
    objects_at,
    require,
    type_of,
    typed,
    without_nulls,
)
from onebit.gateway.apis.responses.tools import Toolbox
from onebit.gateway.apis.tools import MODES, choice_among
from onebit.gateway.apis.verdicts import VERDICTS
from onebit.wire import Json

_SAME_IN_CHAT = ("model", "stream", "temperature", "top_p", "parallel_tool_calls")
_TABLE = VERDICTS["responses"]


class _Answer:
    """The items of one turn of the assistant's, which are one message in chat."""

    def __init__(self) -> None:
        self.thoughts: list[str] = []
        self.said: list[Content] = []
        self.calls: list[Json] = []

    def message(self) -> Json:
        more = {"reasoning_content": join(self.thoughts) or None, "tool_calls": self.calls or None}
        return {"role": "assistant", "content": join(self.said)} | without_nulls(more)


class _Reader:
    def __init__(self, editor: RequestEditor, toolbox: Toolbox) -> None:
        self._editor, self._toolbox = editor, toolbox
        self._turns: list[Json | _Answer] = []

    def _part(self, part: Json) -> Content:
        type_name = part.get("type")
        if type_name in ("input_text", "output_text", "reasoning_text", "summary_text", "text", "refusal"):
            return typed(part, "refusal" if type_name == "refusal" else "text", "")
        if type_name == "input_image" and part.get("image_url"):
            return image_part(typed(part, "image_url", ""))
        if type_name == "input_audio" and part.get("audio_url"):
            return {
                "type": "input_audio",
                "input_audio": {"data": part["audio_url"], "format": part.get("format")},
            }
        if type_name in ("input_image", "input_audio", "input_file", "input_video_reference"):
            file = {key: part.get(key) for key in ("file_id", "file_data", "filename")}
            return {"type": "file", "file": without_nulls(file)}
        self._editor.note("block-as-text", type_name)
        return as_text(part)

    def _content(self, item: Json, key: str) -> Content:
        given = item.get(key)
        return given if isinstance(given, str) else join(map(self._part, objects_at(item, key)))

    def _answer(self) -> _Answer:
        if not (self._turns and isinstance(answer := self._turns[-1], _Answer)):
            self._turns.append(answer := _Answer())
        return answer

    def read(self, item: Json) -> None:
        type_name = type_of(item) or "message"
        if type_name == "message" and item.get("role") == "assistant":
            self._answer().said.append(self._content(item, "content"))
        elif type_name == "message":
            self._turns.append({"role": typed(item, "role", ""), "content": self._content(item, "content")})
        elif type_name in ("function_call", "custom_tool_call"):
            is_custom = type_name == "custom_tool_call"
            arguments = {"input": item.get("input")} if is_custom else typed(item, "arguments", "")
            self._answer().calls.append(
                tool_call(typed(item, "call_id", ""), self._toolbox.name_of(item), arguments)
            )
        elif type_name in ("function_call_output", "custom_tool_call_output"):
            result = {"role": "tool", "tool_call_id": typed(item, "call_id", "")}
            self._turns.append(result | {"content": self._content(item, "output")})
        elif type_name == "reasoning":
            if (
                isinstance(thought := self._content(item, "content") or self._content(item, "summary"), str)
                and thought
            ):
                self._answer().thoughts.append(thought)
            else:
                self._editor.note("reasoning-dropped")
        elif type_name not in ("additional_tools", "configuration_update"):
            self._editor.note("item-as-text", type_name)
            text, last = (
                as_text(item | {"tools": None} if type_name == "tool_search_output" else item),
                self._turns[-1] if self._turns else None,
            )
            if (
                isinstance(last, _Answer) and last.calls
            ):  # A turn of its own would part them from their results.
                last.said.append(text)
            else:
                self._turns.append({"role": "user", "content": text})

    def messages(self) -> list[Json]:
        return [each.message() if isinstance(each, _Answer) else each for each in self._turns]


def _with_updates(editor: RequestEditor, items: list[Json], toolbox: Toolbox) -> Json:
    """Some items change the request's tools and options. A template shows those once, so the last ones hold."""
    sent = editor.document
    toolbox.add(objects_at(sent, "tools"))
    for item in items:
        if (type_name := item.get("type")) in ("additional_tools", "tool_search_output"):
            editor.note("tools-updated")
            toolbox.add(objects_at(item, "tools"))
        elif type_name == "configuration_update":
            sent = sent | {key: object_at(sent, key) | object_at(item, key) for key in ("reasoning", "text")}
    return sent


def _tool_choice(sent: Json, toolbox: Toolbox) -> Any:
    if not isinstance(choice := sent.get("tool_choice"), dict) or type_of(choice) in MODES:
        return choice
    if type_of(choice) != "allowed_tools":
        return choice_among([toolbox.name_of(choice)])
    allowed = objects_at(choice, "tools")
    namespaces = {typed(each, "name", "") for each in allowed if type_of(each) == "namespace"}
    names = [toolbox.name_of(each) for each in allowed if type_of(each) in ("function", "custom")]
    names += [name for name, each in toolbox.declared.items() if each.namespace in namespaces]
    return choice_among(names, typed(choice, "mode", "auto"))


def _options(sent: Json) -> Json:
    text = object_at(sent, "text")
    form = object_at(text, "format")
    if type_of(form) == "json_schema":
        form = {
            "type": "json_schema",
            "json_schema": {key: each for key, each in form.items() if key != "type"},
        }
    alternatives = typed(sent, "top_logprobs", 0)
    wants_logprobs = alternatives or "message.output_text.logprobs" in typed(sent, "include", list[Any]())
    return {
        "max_tokens": sent.get("max_output_tokens"),
        "reasoning_effort": object_at(sent, "reasoning").get("effort"),
        "response_format": form or None,
        "verbosity": text.get("verbosity"),
        **({"logprobs": True, "top_logprobs": alternatives or 1} if wants_logprobs else {}),
    }


def as_chat(editor: RequestEditor, toolbox: Toolbox) -> Json:
    _TABLE.check(editor)
    require(editor.document, "input")
    given = editor.document.get("input")
    items = (
        [{"role": "user", "content": given}]
        if isinstance(given, str)
        else objects_at(editor.document, "input")
    )
    # A reference may leave out its type, as a message may.
    items = [
        each if each.get("type") or "role" in each else each | {"type": "item_reference"} for each in items
    ]
    _TABLE.check_each(editor, "item", items)
    sent, reader = _with_updates(editor, items, toolbox), _Reader(editor, toolbox)
    if instructions := typed(sent, "instructions", ""):
        reader.read({"role": "system", "content": instructions})
    for item in items:
        reader.read(item)
    editor.may_truncate = sent.get("truncation") == "auto"
    own = {
        "messages": reader.messages(),
        "tools": list(toolbox.functions.values()) or None,
        "tool_choice": _tool_choice(sent, toolbox),
    }
    chat = _TABLE.passed_on(sent, _SAME_IN_CHAT) | without_nulls(_options(sent) | own)
    return chat | without_nulls(object_at(sent, "extra_params"))
