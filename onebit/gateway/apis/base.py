"""What differs between the APIs that clients speak."""

import re
from typing import Any

from onebit import wire
from onebit.gateway.apis.request_editor import RequestEditor
from onebit.gateway.errors import ApiError
from onebit.gateway.records import Record
from onebit.plan.values import Plan
from onebit.runtime.engine import Engine
from onebit.wire import Json


class Api:
    """A client's side: how its requests are read, and how its errors and streams are framed."""

    conversation_key: str | None = None
    """The request's field that holds the conversation."""
    model_keys: tuple[str, ...] = ("model",)
    """The fields that may name the model, strongest first."""
    stream_type = wire.EVENT_STREAM

    def streams(self, document: Json) -> bool:
        return document.get("stream") is True

    def translate(self, editor: RequestEditor, record: Record, plan: Plan) -> "EngineApi":
        """Puts the request into one of the engine's APIs, and gives that. It needs no running engine."""
        return ANY_API

    def count_document(self, tokens: int) -> Json:
        return {"input_tokens": tokens}

    def keep_alive(self, document: Json) -> bytes:
        return b": keep-alive\n\n"

    def comment(self, text: str) -> bytes:
        """Words a line of text so that a stream's reader skips it. Empty where the API has no such thing."""
        return f": {text}\n\n".encode()

    def error_status(self, error: ApiError) -> int:
        return error.status

    def reports_in_stream(self, error: ApiError) -> bool:
        """Whether a client that asked for a stream looks for this error only there."""
        return False

    def error_document(self, error: ApiError) -> dict[str, Any]:
        return {"error": {"message": error.message, "type": error.type, "code": error.status, **error.fields}}

    def error_event(self, error: ApiError) -> bytes:
        """The end of a stream that fails after it has begun."""
        return wire.Event.of(self.error_document(error)).encode()


class EngineApi(Api):
    """One that engines speak too. This class is for the routes of which onebit knows nothing more."""

    path = ""
    """Where a request goes that was translated into it."""
    last_event: re.Pattern[bytes] | None = None
    """Matches in the last event of a whole stream. A model's text cannot, since quotes and line ends are escaped."""

    def translate(self, editor: RequestEditor, record: Record, plan: Plan) -> "EngineApi":
        return self

    async def adapt(self, editor: RequestEditor, engine: Engine) -> None:
        """Makes the request that this engine will get. It starts over if the engine is replaced meanwhile."""


ANY_API = EngineApi()
