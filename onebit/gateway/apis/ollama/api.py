"""How Ollama's API frames errors, streams and keep-alives."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from onebit.engines.base import EngineRequest
from onebit.gateway.apis.base import AnswerRewriter, Dialect
from onebit.gateway.apis.editor import RequestEditor
from onebit.gateway.errors import ApiError
from onebit.runtime.engine import Engine
from onebit.wire import dumps

if TYPE_CHECKING:
    from onebit.gateway.call import Call


class Ollama(Dialect):
    """Its clients parse every line of a stream as JSON, so there can be no comment and no blank line."""

    passes_engine_errors = False
    stream_type = "application/x-ndjson"

    def comment(self, text: str) -> bytes:
        return b""

    def error_status(self, error: ApiError) -> int:
        if error.status == 501 and error.from_the_engine:  # The model lacks an ability, such as infill.
            return 400
        return 503 if error.status == 429 else error.status

    def error_document(self, error: ApiError) -> dict[str, Any]:
        return {"error": f"{error.message} {error.fields.get('hint') or ''}".strip()}

    def error_event(self, error: ApiError) -> bytes:
        return dumps(self.error_document(error)) + b"\n"


class Rewritten(Ollama):
    """The dialect of one request that has been rewritten for a route of the engine's."""

    def __init__(
        self,
        path: str,
        like: Dialect,
        new_answer: Callable[[], AnswerRewriter],
        empty_line: Callable[[], dict[str, Any]] = dict,
        ignored_options: tuple[str, ...] = (),
    ) -> None:
        self._path, self.fields, self.turns = path, like.fields, like.turns
        self._new_answer, self._empty_line, self._ignored_options = new_answer, empty_line, ignored_options

    def engine_path(self, call: "Call") -> str:
        return self._path

    def editor(self, call: "Call") -> RequestEditor:
        editor = super().editor(call)
        for option in self._ignored_options:
            editor.note("option-ignored", option)
        return editor

    def answer(self, call: "Call", request: EngineRequest, engine: Engine) -> AnswerRewriter:
        return self._new_answer()

    def keep_alive(self) -> bytes:
        return dumps(self._empty_line()) + b"\n"


OLLAMA = Ollama()
