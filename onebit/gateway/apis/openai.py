"""OpenAI's chat and completion routes, and the engine's own, which frame errors alike."""

from typing import Any

from onebit.gateway.apis.base import Dialect
from onebit.gateway.apis.editor import RequestEditor
from onebit.gateway.apis.fields import Fields
from onebit.gateway.apis.turns import Turns, type_of
from onebit.gateway.errors import ApiError
from onebit.wire import dumps


def _name_in(holder: Any) -> Any:
    """The chat API keeps a name under `function`, and the others beside `type`."""
    named = holder.get("function", holder) if isinstance(holder, dict) else None
    return named.get("name") if isinstance(named, dict) else None


def narrow(editor: RequestEditor, required: Any = "required") -> None:
    """Offers only the named tool. `required` is how this API asks for a call to any tool."""
    choice, tools = editor.document.get("tool_choice"), editor.list_at("tools")
    if not tools or type_of(choice) in ("", "auto", "any", "none"):
        return
    if type_of(choice) not in ("function", "tool"):
        editor.note("tool-choice-ignored", type_of(choice))
        return
    chosen = [tool for tool in tools if _name_in(tool) == _name_in(choice)]
    if not chosen:
        raise ApiError(400, "`tool_choice` names a tool that is not among the request's `tools`.")
    editor.set("tools", chosen)
    editor.set("tool_choice", required)
    editor.note("tool-choice-narrowed")


class OpenAI(Dialect):
    def error_document(self, error: ApiError) -> dict[str, Any]:
        return {"error": {"message": error.message, "type": error.type, "code": error.status, **error.fields}}

    def error_event(self, error: ApiError) -> bytes:
        return b"data: " + dumps(self.error_document(error)) + b"\n\n"


class Completion(OpenAI):
    fields = Fields({})


class Chat(Completion):
    turns = Turns()

    def repair(self, editor: RequestEditor) -> None:
        narrow(editor)


OPENAI, COMPLETION, CHAT = OpenAI(), Completion(), Chat()
