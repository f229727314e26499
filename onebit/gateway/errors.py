"""An error for a client, before its API has framed it."""

from typing import Any

from onebit.config.keys import Role
from onebit.engines.running import UnservableError
from onebit.errors import OnebitError
from onebit.wire import error_fields, json_or_text

_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_TOO_LARGE = "The request's body is larger than the engine takes. llama-server's limit is 100 MiB."


class ApiError(Exception):
    from_the_engine = False
    """Whether the message is the engine's, which may quote the request."""

    def __init__(self, status: int, message: str, retry_after: int | None = None, **fields: Any) -> None:
        super().__init__(message)
        self.status, self.message, self.retry_after, self.fields = status, message, retry_after, fields

    @classmethod
    def from_onebit(cls, error: OnebitError) -> "ApiError":
        if isinstance(error, UnservableError):
            return cls(error.status, error.message, **error.fields)
        return cls(503, error.message, 5, hint=error.hint, exit_code=error.exit_code)

    @classmethod
    def from_engine(cls, status: int | None, body: bytes) -> "ApiError":
        """Keeps every field that the engine gave. An error within a stream has no status, so its code may be one."""
        unexplained = _TOO_LARGE if status == 413 else f"The engine answered with status {status or 500}."
        answer = json_or_text(body)
        fields = error_fields((answer[:1000] or unexplained) if isinstance(answer, str) else answer)
        code = fields.get("code")
        status = status or (code if isinstance(code, int) and 400 <= code < 600 else 500)
        error = cls(status, fields.pop("message"))
        error.fields, error.from_the_engine = fields, True
        return error

    @property
    def type(self) -> str:
        return _TYPES.get(self.status, _TYPES[400] if self.status < 500 else "server_error")


def not_allowed(what: str, role: Role = Role.ADMIN) -> ApiError:
    if role is Role.OWNER:
        return ApiError(403, f"{what} is the owner's.")
    return ApiError(
        403, f"{what} is an administrator's. The owner makes such a key with `onebit key add NAME --admin`."
    )


class EngineGoneError(Exception):
    """The request has not reached the engine, and can wait for the next one."""
