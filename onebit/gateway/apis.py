"""The APIs that the engine speaks, and what an error looks like in each."""

from dataclasses import dataclass
from typing import Any, Literal

import orjson

from onebit.errors import OnebitError

Dialect = Literal["openai", "responses", "anthropic"]


@dataclass(frozen=True)
class Route:
    dialect: Dialect = "openai"
    uses_slot: bool = False
    limit_keys: tuple[str, ...] = ()
    """The fields that limit the output, strongest first. Empty for a route that generates no text."""
    counter: str | None = None
    """The engine's route that counts this request's prompt."""
    last_event: tuple[bytes, ...] = ()
    """One of these is in the last event of a whole stream."""


_LIMITS = ("n_predict", "max_completion_tokens", "max_tokens")
_DONE = (b"data: [DONE]",)
_CHAT = Route("openai", True, _LIMITS, "/v1/chat/completions/input_tokens", _DONE)
_NATIVE = Route("openai", True, _LIMITS, None, (b'"stop":true', b'"stop": true'))
_RESPONSES = Route(
    "responses",
    True,
    ("n_predict", "max_completion_tokens", "max_output_tokens", "max_tokens"),
    "/v1/responses/input_tokens",
    (b"response.completed", b"response.incomplete", b"response.failed"),
)
_COMPUTES = (
    "/embedding",
    "/embeddings",
    "/rerank",
    "/reranking",
    "/audio/transcriptions",
    "/audio/speech",
    "/tts",
)
_ROUTES = {
    **{prefix + path: Route(uses_slot=True) for path in (*_COMPUTES, "/systemone") for prefix in ("", "/v1")},
    **dict.fromkeys(("/chat/completions", "/v1/chat/completions"), _CHAT),
    **dict.fromkeys(("/completion", "/completions", "/infill"), _NATIVE),
    **dict.fromkeys(("/responses", "/v1/responses"), _RESPONSES),
    "/v1/completions": Route("openai", True, _LIMITS, None, _DONE),
    "/v1/messages": Route(
        "anthropic", True, ("max_tokens",), "/v1/messages/count_tokens", (b"message_stop",)
    ),
    "/v1/messages/count_tokens": Route("anthropic"),
}
OTHER = Route()

_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def route_of(method: str, path: str) -> Route:
    return _ROUTES.get(path, OTHER) if method == "POST" else OTHER


class ApiError(Exception):
    def __init__(self, status: int, message: str, retry_after: int | None = None, **fields: Any) -> None:
        super().__init__(message)
        self.status, self.message, self.retry_after, self.fields = status, message, retry_after, fields

    @classmethod
    def from_onebit(cls, error: OnebitError) -> "ApiError":
        return cls(503, error.message, 5, hint=error.hint, exit_code=error.exit_code)

    @classmethod
    def from_engine(cls, status: int, body: bytes) -> "ApiError":
        """Keeps every field that the engine gave."""
        try:
            found = orjson.loads(body)
        except orjson.JSONDecodeError:
            found = body.decode(errors="replace")[:1000] or f"The engine answered with status {status}."
        found = found.get("error", found) if isinstance(found, dict) else found
        fields = dict(found) if isinstance(found, dict) else {"message": found}
        error = cls(
            fields["code"] if isinstance(fields.get("code"), int) else status, str(fields.pop("message", ""))
        )
        error.fields = fields
        return error

    def document(self, dialect: Dialect) -> dict[str, Any]:
        kind = _TYPES.get(self.status, _TYPES[400] if self.status < 500 else "server_error")
        if dialect == "anthropic":
            kind = kind.replace("server_error", "api_error")
            return {"type": "error", "error": {**self.fields, "type": kind, "message": self.message}}
        return {"error": {"message": self.message, "type": kind, "code": self.status, **self.fields}}

    def event(self, dialect: Dialect) -> bytes:
        document = self.document(dialect)
        if dialect == "responses":
            # The Responses API's own event; `error` beside it is what makes the SDKs raise.
            document |= {
                "type": "error",
                "code": document["error"]["type"],
                "message": self.message,
                "param": None,
            }
        name = b"" if dialect == "openai" else b"event: error\n"
        return name + b"data: " + dumps(document) + b"\n\n"


def dumps(value: Any) -> bytes:
    try:
        return orjson.dumps(value)
    except TypeError:  # A path that is not UTF-8.
        import json

        return json.dumps(value).encode()
