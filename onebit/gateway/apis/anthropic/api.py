"""How the Messages API reaches the engine, and how it frames errors."""

from onebit import wire
from onebit.gateway.apis.anthropic import requests
from onebit.gateway.apis.anthropic.answers import Message
from onebit.gateway.apis.base import Api, EngineApi
from onebit.gateway.apis.chat import CHAT
from onebit.gateway.apis.request_editor import RequestEditor
from onebit.gateway.errors import ApiError
from onebit.gateway.records import Record
from onebit.plan.values import Plan
from onebit.wire import Json

_TELL_PROMPT_SIZE = {"return_progress": True}
_TELL_STOP_SEQUENCE = {"verbose": True, "response_fields": ["stopping_word"]}


class Anthropic(Api):
    conversation_key = "messages"

    def translate(self, editor: RequestEditor, record: Record, plan: Plan) -> EngineApi:
        editor.document = requests.as_chat(editor)
        if self.streams(editor.document):
            editor.llama_fields |= _TELL_PROMPT_SIZE
        if "stop" in editor.document:
            editor.llama_fields |= _TELL_STOP_SEQUENCE
        editor.rewrite_answer(Message(record.usage))
        return CHAT

    def error_document(self, error: ApiError) -> Json:
        named = error.type.replace("server_error", "api_error")
        return {"type": "error", "error": {**error.fields, "type": named, "message": error.message}}

    def error_event(self, error: ApiError) -> bytes:
        return wire.named_event(self.error_document(error))


ANTHROPIC = Anthropic()
