"""OpenAI's chat and completion routes, and the engine's own, which frame errors alike."""

from typing import Any

from onebit.gateway.dialects import tool_choice
from onebit.gateway.dialects.base import Dialect
from onebit.gateway.dialects.draft import Draft
from onebit.gateway.dialects.fields import Fields
from onebit.gateway.dialects.turns import Turns
from onebit.gateway.errors import ApiError, dumps


class OpenAI(Dialect):
    def error_document(self, error: ApiError) -> dict[str, Any]:
        return {"error": {"message": error.message, "type": error.type, "code": error.status, **error.fields}}

    def error_event(self, error: ApiError) -> bytes:
        return b"data: " + dumps(self.error_document(error)) + b"\n\n"


class Completion(OpenAI):
    fields = Fields({})


class Chat(Completion):
    turns = Turns()

    def repair(self, draft: Draft) -> None:
        tool_choice.narrow(draft)


OPENAI, COMPLETION, CHAT = OpenAI(), Completion(), Chat()
