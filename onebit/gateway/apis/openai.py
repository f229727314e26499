"""OpenAI's chat and completion routes, and the engine's own, which frame errors alike."""

import re
from typing import Any

from onebit.gateway.apis.base import Api
from onebit.gateway.apis.fields import CHAT_LIMIT_KEYS, Fields
from onebit.gateway.apis.request_editor import RequestEditor
from onebit.gateway.apis.turns import Turns, type_of
from onebit.gateway.errors import ApiError
from onebit.scheduler.request import RequestForm
from onebit.wire import Event


def _name_in(holder: Any) -> Any:
    """The chat API keeps a name under `function`, and the others beside `type`."""
    named = holder.get("function", holder) if isinstance(holder, dict) else None
    return named.get("name") if isinstance(named, dict) else None


def narrow_tool_choice(editor: RequestEditor, required: Any = "required") -> None:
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


class OpenAI(Api):
    def error_document(self, error: ApiError) -> dict[str, Any]:
        return {"error": {"message": error.message, "type": error.type, "code": error.status, **error.fields}}

    def error_event(self, error: ApiError) -> bytes:
        return Event.of(self.error_document(error)).encode()


class Completion(OpenAI):
    form = RequestForm(limit_keys=CHAT_LIMIT_KEYS)
    last_event = re.compile(rb"^data: \[DONE\]", re.MULTILINE)
    fields = Fields({})


class Native(Completion):
    """llama-server's own routes for completion."""

    last_event = re.compile(rb'"stop": ?true')


class Chat(Completion):
    form = RequestForm(Turns.key, CHAT_LIMIT_KEYS)
    turns = Turns()

    def repair(self, editor: RequestEditor) -> None:
        narrow_tool_choice(editor)


OPENAI, COMPLETION, NATIVE, CHAT = OpenAI(), Completion(), Native(), Chat()
