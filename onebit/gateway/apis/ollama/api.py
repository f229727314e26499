"""How Ollama's API frames errors, streams and keep-alives."""

from collections.abc import Callable
from typing import Any

from onebit.engines.running import EngineRequest
from onebit.gateway.apis.base import AnswerRewriter, Api
from onebit.gateway.apis.openai import CHAT, COMPLETION, NATIVE, OPENAI
from onebit.gateway.apis.request_editor import Json, RequestEditor
from onebit.gateway.errors import ApiError
from onebit.runtime.engine import Engine
from onebit.wire import dumps

_API_OF_PATH = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": COMPLETION,
    "/infill": NATIVE,
    "/v1/embeddings": OPENAI,
}


class Ollama(Api):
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
    """The API of one request that has been rewritten for a route of the engine's."""

    def __init__(
        self,
        path: str,
        new_answer: Callable[[], AnswerRewriter],
        empty_line: Callable[[], dict[str, Any]] = dict,
        ignored_options: tuple[str, ...] = (),
    ) -> None:
        like = _API_OF_PATH[path]
        self.engine_path, self.form, self.last_event = path, like.form, like.last_event
        self.fields, self.turns = like.fields, like.turns
        self._new_answer, self._empty_line, self._ignored_options = new_answer, empty_line, ignored_options

    async def adapt(self, editor: RequestEditor, engine: Engine, model: str | None, uses_slot: bool) -> None:
        for option in self._ignored_options:
            editor.note("option-ignored", option)
        await super().adapt(editor, engine, model, uses_slot)

    def answer(self, sent: Json, request: EngineRequest, engine: Engine) -> AnswerRewriter:
        return self._new_answer()

    def keep_alive(self) -> bytes:
        return dumps(self._empty_line()) + b"\n"


OLLAMA = Ollama()
