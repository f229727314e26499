"""The Responses API's tools, as the plain functions that a model knows."""

from dataclasses import dataclass

from onebit.gateway.apis.messages import function_tool
from onebit.gateway.apis.request_editor import RequestEditor, object_at, objects_at, type_of, typed
from onebit.wire import Json, dumps

_FREE_TEXT = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's whole input, as plain text."}},
    "required": ["input"],
}


@dataclass(frozen=True)
class Declared:
    namespace: str
    name: str
    is_custom: bool
    """A custom tool takes free text instead of JSON."""


def _joined_name(namespace: str, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name.lstrip('_')}" if namespace else name


def _descriptions(tool: Json) -> list[str]:
    texts, form = [typed(tool, "description", "")], object_at(tool, "format")
    if form.get("definition"):
        texts.append(f"The input follows this {form.get('syntax')} grammar:\n{form['definition']}")
    if schema := tool.get("output_schema"):
        texts.append(f"The result follows this schema: {dumps(schema).decode()}")
    return texts


class Toolbox:
    def __init__(self, editor: RequestEditor) -> None:
        self._editor = editor
        self.functions: dict[str, Json] = {}
        self.declared: dict[str, Declared] = {}
        """Both are by the name that the model knows."""
        self._names: dict[tuple[str, str], str] = {}

    def add(self, tools: list[Json]) -> None:
        """A tool that comes again replaces the earlier one."""
        for tool in tools:
            if type_of(tool) != "namespace":
                self._add(tool, "", "")
                continue
            self._editor.note("namespace-flattened")
            namespace, about = typed(tool, "name", ""), typed(tool, "description", "")
            for member in objects_at(tool, "tools"):
                self._add(
                    member, namespace, about and f"About all {_joined_name(namespace, '*')} tools: {about}"
                )
                about = ""  # It may be long, so it is given once.

    def _add(self, tool: Json, namespace: str, about_namespace: str) -> None:
        type_name = type_of(tool)
        if type_name not in ("function", "custom"):
            self._editor.note("tool-dropped", type_name or "untyped")
            return
        declared = Declared(namespace, typed(tool, "name", ""), type_name == "custom")
        if declared.is_custom:
            self._editor.note("custom-tool-as-function")
        if (key := (namespace, declared.name)) not in self._names:
            name = _joined_name(*key)
            self._names[key] = f"{name}_{len(self._names)}" if name in self.declared else name
        name, parameters = (
            self._names[key],
            _FREE_TEXT if declared.is_custom else object_at(tool, "parameters"),
        )
        self.declared[name] = declared
        self.functions[name] = function_tool(name, [*_descriptions(tool), about_namespace], parameters)

    def name_of(self, holder: Json) -> str:
        """What the model knows the tool as that a call or a choice names."""
        key = typed(holder, "namespace", ""), typed(holder, "name", "")
        return self._names.get(key) or _joined_name(*key)
