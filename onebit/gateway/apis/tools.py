"""What the engine cannot do with tools by itself: keep to some of them, and offer them beside a schema."""

import re
from collections.abc import Iterable
from typing import Any

from onebit.gateway.apis.answers import ChoiceRewriter
from onebit.gateway.apis.messages import add_instruction, function_tool
from onebit.gateway.apis.request_editor import RequestEditor, object_at, objects_at, type_of, typed
from onebit.gateway.errors import ApiError
from onebit.wire import Json, dig, json_object

MODES = {"auto": "auto", "none": "none", "any": "required", "required": "required"}
"""By the type of a `tool_choice` in Anthropic's form, which some clients send to the other APIs too."""
_ANSWER_TOOL = "final_answer"
_ABOUT_THE_ANSWER_TOOL = "Gives the user your final answer. Call it when you need no other tool."
_AROUND_THE_ANSWER = re.compile(r'\s*\{\s*"answer"\s*:\s*')


def name_of(tool: Any) -> str:
    return str(dig(tool, "function", "name"))


def choice_among(names: Iterable[str], mode: str = "required") -> Json:
    """The chat API's `tool_choice` for some of the tools."""
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def narrow_choice(editor: RequestEditor) -> None:
    """The engine takes any object for `auto`. So only the tools that may be called are offered."""
    if mode := MODES.get(type_of(editor.document.get("tool_choice"))):
        editor.set("tool_choice", mode)
        editor.note("tool-choice-narrowed")
    choice, tools = editor.document.get("tool_choice"), editor.list_at("tools")
    if choice == "required" and not tools:
        raise ApiError(400, "`tool_choice` asks for a call, and there is no tool that the model could call.")
    if not isinstance(choice, dict):
        return
    allowed = object_at(choice, "allowed_tools") or {"mode": "required", "tools": [choice]}
    names, mode = set(map(name_of, objects_at(allowed, "tools"))), typed(allowed, "mode", "auto")
    chosen = [tool for tool in tools if name_of(tool) in names]
    if names.difference(map(name_of, chosen)) or (mode == "required" and not chosen):
        raise ApiError(400, "`tool_choice` must name function tools that are among the request's `tools`.")
    editor.set("tools", chosen)
    editor.set("tool_choice", mode)
    editor.note("tool-choice-narrowed")


def _asked_schema(document: Json) -> Any:
    """As the engine reads it. None where the answer is free text."""
    form = document.get("response_format")
    schema = dig(form, "json_schema", "schema") or dig(form, "schema") or document.get("json_schema")
    return schema or ({"type": "object"} if type_of(form) in ("json_object", "json_schema") else None)


def _moved(schema: Any, to: str) -> Any:
    """Makes a schema's references to its own parts hold at another place."""
    if isinstance(schema, list):
        return [_moved(each, to) for each in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, to) for key, value in schema.items()}
    if isinstance(target := schema.get("$ref"), str) and target.startswith("#"):
        moved["$ref"] = to + target[1:]
    return moved


def offer_schema_as_tool(editor: RequestEditor) -> None:
    """Held to a schema, the engine would let the model call no tool. So the schema becomes one more tool."""
    tools, choice = editor.list_at("tools"), editor.document.get("tool_choice", "auto")
    if not tools or choice == "none" or (schema := _asked_schema(editor.document)) is None:
        return
    editor.remove("response_format", "json_schema")
    if choice != "auto":  # The answer is to be a call, so it has no text for the schema to shape.
        return
    name, taken = _ANSWER_TOOL, set(map(name_of, tools))
    while name in taken:
        name += "_"
    # As one argument it is JSON in every template, where each of several strings might be free text.
    answer = _moved(schema, "#/properties/answer")
    parameters = {"type": "object", "properties": {"answer": answer}, "required": ["answer"]}
    editor.set("tools", [*tools, function_tool(name, [_ABOUT_THE_ANSWER_TOOL], parameters)])
    editor.set("tool_choice", "required")
    add_instruction(
        editor, f"Always call a tool. Give your final answer by calling {name}, and never as plain text."
    )
    editor.note("schema-as-tool")
    editor.rewrite_answer(_AnswerFromCall(name))


class _Calls:
    """What one choice has called so far."""

    def __init__(self) -> None:
        self.real: dict[int, int] = {}
        """For each call of a client's tool, its index as the engine gave it and as the client gets it."""
        self.answers: dict[int, list[str]] = {}


class _AnswerFromCall(ChoiceRewriter):
    """Makes that tool's call the answer's text. Other text would break the schema, so it counts as reasoning."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._choices: dict[int, _Calls] = {}

    def change(self, choice: Json) -> bool:
        calls = self._choices.setdefault(choice.get("index", 0), _Calls())
        said = choice.get("message") or choice.setdefault("delta", {})
        if text := said.get("content"):
            said["reasoning_content"], said["content"] = said.get("reasoning_content", "") + text, None
        for at, call in enumerate(said.pop("tool_calls", ())):
            index = call.get("index", at)
            if index in calls.answers or name_of(call) == self._name:
                calls.answers.setdefault(index, []).append(dig(call, "function", "arguments") or "")
                continue
            shown = calls.real.setdefault(index, len(calls.real))
            said.setdefault("tool_calls", []).append(call | {"index": shown} if "index" in call else call)
        # An answer beside other calls was given without their results.
        if (reason := choice.get("finish_reason")) and calls.answers and not calls.real:
            arguments = "".join(next(iter(calls.answers.values())))
            start = _AROUND_THE_ANSWER.match(arguments)
            text = arguments[start.end() :] if start else ""
            is_whole = json_object(arguments.encode()) is not None
            said["content"] = text.rstrip()[:-1].rstrip() if is_whole else text
            choice["finish_reason"] = "length" if reason == "length" else "stop"
        return True
