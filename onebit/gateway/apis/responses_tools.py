"""The Responses API's tools that are not plain functions, which the engine would drop."""

from dataclasses import dataclass
from typing import Any

from onebit.gateway.apis.request_editor import Json, RequestEditor
from onebit.gateway.apis.turns import type_of
from onebit.wire import dumps, json_object

_FREE_TEXT = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's whole input, as plain text."}},
    "required": ["input"],
}


@dataclass(frozen=True)
class _Original:
    namespace: str | None
    name: str
    is_custom: bool
    """A custom tool takes free text instead of JSON."""


def _joined_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name.lstrip('_')}" if namespace else name


def _key_of(item: Json) -> tuple[str | None, str]:
    return str(item["namespace"]) if item.get("namespace") else None, str(item.get("name"))


def _described(tool: Json, more: str) -> Json:
    return tool | {"description": f"{tool.get('description') or ''}\n\n{more}".strip()}


def _as_function(tool: Json) -> Json:
    form = tool.get("format")
    if isinstance(form, dict) and form.get("definition"):
        tool = _described(tool, f"The input follows this {form.get('syntax')} grammar:\n{form['definition']}")
    return {"type": "function", "description": tool.get("description") or "", "parameters": _FREE_TEXT}


class Toolbox:
    """Offers namespaced and custom tools as functions, and gives calls back as the client declared the tools."""

    def __init__(self, tools: Any) -> None:
        self._given = tools if isinstance(tools, list) else []
        self._functions: list[Any] = []
        self._dropped: list[str] = []
        self._taken = {str(tool.get("name")) for tool in self._given if type_of(tool) == "function"}
        self._names: dict[tuple[str | None, str], str] = {}
        self.originals: dict[str, _Original] = {}
        """By the name that the model knows."""
        for tool in self._given:
            if type_of(tool) == "namespace" and isinstance(tool.get("tools"), list):
                self._add_namespace(tool)
            else:
                self._add(tool, None)

    def _add_namespace(self, group: Json) -> None:
        first, namespace = len(self._functions), str(group.get("name") or "")
        for tool in group["tools"]:
            self._add(tool, namespace)
        # The group's description may be long, so it is given once.
        if group.get("description") and len(self._functions) > first:
            about = f"About all {_joined_name(namespace, '*')} tools: {group['description']}"
            self._functions[first] = _described(self._functions[first], about)

    def _add(self, tool: Any, namespace: str | None) -> None:
        type_name = type_of(tool)
        if type_name == "function" and not namespace:
            self._functions.append(tool)
        elif type_name in ("function", "custom") and isinstance(tool.get("name"), str):
            name = _joined_name(namespace, tool["name"])
            if name in self._taken:
                name += f"_{len(self._functions)}"
            self._taken.add(name)
            self._names[namespace, tool["name"]] = name
            self.originals[name] = _Original(namespace, tool["name"], type_name == "custom")
            given = {key: value for key, value in tool.items() if value is not None}
            self._functions.append((_as_function(given) if type_name == "custom" else given) | {"name": name})
        else:
            self._dropped.append(type_name or "untyped")

    def offer(self, editor: RequestEditor) -> None:
        for original in self.originals.values():
            editor.note("custom-tool-as-function" if original.is_custom else "namespace-flattened")
        for type_name in self._dropped:
            editor.note("tool-dropped", type_name)
        if self.originals or self._dropped:
            editor.set("tools", self._functions)
        choice = editor.document.get("tool_choice")
        if isinstance(choice, dict) and (key := _key_of(choice)) in self._names:
            editor.set("tool_choice", {"type": "function", "name": self._names[key]})

    def as_offered(self, item: Any, editor: RequestEditor) -> Any:
        """Rewrites an earlier call or result as the model wrote or read it."""
        type_name = type_of(item)
        if type_name == "custom_tool_call_output":
            return item | {"type": "function_call_output"}
        if type_name == "custom_tool_call":
            editor.note("custom-tool-as-function")
            item = item | {"type": "function_call", "arguments": dumps({"input": item.get("input")}).decode()}
        elif type_name == "function_call" and item.get("namespace"):
            editor.note("namespace-flattened")
        else:
            return item
        key = _key_of(item)
        return item | {"name": self._names.get(key) or _joined_name(*key)}

    def as_declared(self, item: Any) -> Any:
        """Rewrites an item of the answer."""
        original = self.originals.get(item.get("name")) if type_of(item) == "function_call" else None
        if original is None:
            return item
        item = item | {"name": original.name}
        if original.namespace:
            item["namespace"] = original.namespace
        if original.is_custom:
            arguments = item.pop("arguments", "")
            parsed = json_object(arguments.encode()) or {}
            item |= {"type": "custom_tool_call", "input": parsed.get("input", arguments)}
        return item
