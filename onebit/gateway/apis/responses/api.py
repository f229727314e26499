"""How the Responses API reaches the engine, and how it frames errors."""

import secrets

from onebit import wire
from onebit.gateway.apis.base import Api, EngineApi
from onebit.gateway.apis.chat import CHAT
from onebit.gateway.apis.request_editor import RequestEditor
from onebit.gateway.apis.responses import requests
from onebit.gateway.apis.responses.answers import Response
from onebit.gateway.apis.responses.tools import Toolbox
from onebit.gateway.errors import ApiError
from onebit.gateway.records import Record
from onebit.plan.values import Plan
from onebit.wire import Json

_OVERFLOW = "exceed_context_size_error"


class Responses(Api):
    conversation_key = "input"

    def translate(self, editor: RequestEditor, record: Record, plan: Plan) -> EngineApi:
        sent, toolbox = editor.document, Toolbox(editor)
        editor.document = requests.as_chat(editor, toolbox)
        editor.rewrite_answer(Response(record.usage, sent, toolbox.declared))
        return CHAT

    def count_document(self, tokens: int) -> Json:
        return {"input_tokens": tokens, "object": "response.input_tokens"}

    def reports_in_stream(self, error: ApiError) -> bool:
        """Codex takes any 400 for a faulty request. It shortens its history only after `response.failed`."""
        return error.fields.get("type") == _OVERFLOW

    def error_event(self, error: ApiError) -> bytes:
        """Two events. The SDKs raise at the first, for its `error` key; Codex reads its cause from the second."""
        document = self.error_document(error)
        code = document["error"]["type"]
        response: Json = {
            "id": error.fields.get("response_id") or f"resp_{secrets.token_hex(16)}",
            "object": "response",
            "status": "failed",
            "output": [],
            "error": {
                "code": "context_length_exceeded" if code == _OVERFLOW else code,
                "message": error.message,
            },
        }
        first = document | {"type": "error", "code": code, "message": error.message, "param": None}
        return wire.named_event(first) + wire.named_event({"type": "response.failed", "response": response})


RESPONSES = Responses()
